"""A left eye is drawn as its printout is, and every kind of eye can be drawn."""

import base64
import io
import re
from datetime import date
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.image import imread
from msgspec.structs import replace

from gateway.record.chart import fold
from gateway.record.facts import Baseline, ExamReport
from gateway.record.identity import PatientId, Person
from gateway.web.console import wording
from gateway.web.console.drawing import fields
from gateway.web.console.drawing.disc import disc
from gateway.web.console.drawing.timeline import timelines
from gateway.web.console.eye import views
from gateway.web.console.patient_report import report
from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import GRIDS, Pattern
from ml.results import Assessment, Forecast, Interval
from tests.support.console import falling

WHO = PatientId("HOSPITAL", "1")
SIDES = [(Eye.OD, 1), (Eye.OS, -1)]


def chart_of(exams, born=date(1950, 1, 1)):
    person = Person("Sample", "Patient", born)
    return fold(ExamReport(patient=WHO, key=str(n), exam=e, person=person) for n, e in enumerate(exams))[WHO]


def nasal_step(pattern):
    """Blind in the superior nasal quadrant."""
    return tuple(0.0 if x < 0 < y else 30.0 for x, y in GRIDS[pattern])


def parts(svg, tag, kind=None):
    return [p for p in ElementTree.fromstring(svg).iter(tag) if kind is None or p.get("class") == kind]


def corners(part):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](-?[\d.]+) (-?[\d.]+)", part.get("d"))]


def pixels(svg):
    return imread(io.BytesIO(base64.b64decode(parts(svg, "image")[0].get("href").partition(",")[2])))


@pytest.mark.parametrize(("eye", "temporal"), SIDES)
@pytest.mark.parametrize("pattern", Pattern)
def test_superior_nasal_loss_is_drawn_up_and_away_from_the_blind_spot(pattern, eye, temporal):
    values = nasal_step(pattern)
    grey = fields.greyscale(pattern, eye, values)
    image = pixels(grey)
    middle = len(image) // 2
    assert image[middle - 10, 30 - 10 * temporal] < 0.1
    assert min(image[middle - 10, 30 + 10 * temporal], image[middle + 1, 30 - 10 * temporal]) > 0.8
    assert all(float(spot.get("cx")) * temporal > 0 for spot in parts(grey, "ellipse"))

    zeros = [text for text in parts(fields.sensitivities(pattern, eye, values), "text") if text.text == "0"]
    levels = [4 * (value == 0) for value in values]
    (solid,) = parts(fields.symbols("probability", pattern, eye, levels, values, ""), "path", "p4")
    places = [(float(text.get("x")), float(text.get("y"))) for text in zeros] + corners(solid)
    assert len(places) == 2 * values.count(0)
    assert all(x * temporal < 0 and y < 0 for x, y in places)


def test_a_point_that_was_not_measured_is_left_blank():
    values = [None if place == (-9, 9) else 10.0 for place in GRIDS[Pattern.P24_2]]
    image = pixels(fields.greyscale(Pattern.P24_2, Eye.OD, values))
    assert image[24 - 9, 30 - 9] == 1 and image[24 - 9, 30 - 15] < 0.3


@pytest.mark.parametrize(("eye", "temporal"), SIDES)
def test_the_inferior_disc_is_set_against_the_superior_field(eye, temporal):
    field = Exam(eye, date(2020, 1, 1), pattern=Pattern.P24_2, sensitivity=nasal_step(Pattern.P24_2))
    thickness = {"rnfl_superior": 120, "rnfl_inferior": 55, "rnfl_nasal": 70, "rnfl_temporal": 66}
    sectors = views(chart_of([field, Exam(eye, field.day, values=thickness)]), {})[eye].sectors
    found = {sector.name: (sector.rnfl, sector.total_deviation < -10) for sector in sectors}
    assert (found["inferotemporal"], found["superotemporal"]) == ((55, True), (120, False))
    labels = {text.text: text for text in parts(disc(eye, sectors), "text")}
    assert float(labels["55"].get("y")) > 0 > float(labels["66"].get("x")) * temporal


def test_the_fan_starts_at_the_last_field_and_on_its_scale():
    exams = falling()
    last = exams[-1].values["md"]
    found = Assessment(
        eye=Eye.OD, bundle="1", last_test=exams[-1].day, fields_used=8, summary="", device_md=True
    )
    ahead = [Forecast(2, Interval(last - 5, last - 7, last - 3), None)]
    found = replace(found, last_field=exams[-1].day, md=Interval(last, last - 1, last + 1), forecast=ahead)
    svg = timelines([views(chart_of(exams), {Eye.OD: found})[Eye.OD]])[Eye.OD]
    start, end = corners(parts(svg, "path", "forecast")[0])
    assert corners(parts(svg, "path", "test")[-1]) == [start]
    assert end[0] > start[0] and end[1] > start[1]


def test_tests_before_a_new_baseline_stay_on_the_chart_and_leave_the_regression():
    exams = [replace(exam, values=exam.values | {"rnfl_mean": 80.0}) for exam in falling()]
    chart = chart_of(exams)
    chart.decisions = [Baseline(patient=WHO, by="sample", eye=Eye.OD, day=exams[5].day)]
    svg = timelines([views(chart, {})[Eye.OD]])[Eye.OD]
    assert (len(parts(svg, "path", "earlier")), len(parts(svg, "path", "test"))) == (2 * 5, 2 * 3)
    (start, _), *_ = corners(parts(svg, "path", "baseline")[0])
    assert [corners(line)[0][0] for line in parts(svg, "path", "regression")] == [start, start]


@st.composite
def any_exam(draw):
    pattern, day = (
        draw(st.none() | st.sampled_from(Pattern)),
        draw(st.dates(date(2015, 1, 1), date(2020, 1, 1))),
    )
    names = (
        ["md", "vfi", "false_positive_pct", "stimulus_size"]
        if pattern
        else ["iop", "rnfl_mean", "rnfl_superior"]
    )
    values = draw(
        st.dictionaries(st.sampled_from(names), st.sampled_from([1.0, 5.0, 20.0, 80.0]), min_size=not pattern)
    )
    points = {}
    if pattern and (layer := draw(st.sampled_from([None, "sensitivity", "total_deviation"]))):
        cycle = draw(st.lists(st.sampled_from([None, -1.0, 0.0, 28.0]), min_size=1, max_size=3))
        points[layer] = tuple(cycle[n % len(cycle)] for n in range(len(GRIDS[pattern])))
    return Exam(draw(st.sampled_from(Eye)), day, values=values, pattern=pattern, **points)


@settings(max_examples=150)
@given(st.lists(any_exam(), min_size=1, max_size=7), st.sampled_from([None, date(1950, 1, 1)]))
def test_any_mix_of_exams_makes_a_report_of_sound_pictures(exams, born):
    html = report(chart_of(exams, born), [])
    for svg in re.findall(r"<svg.*?</svg>", html, re.DOTALL):
        ElementTree.fromstring(svg)
        assert not re.search(r"\b(nan|inf)\b", re.sub(r'href=".*?"', "", svg))
    assert not re.search(r'(href|src)="(?!data:)', html)


def test_numbers_claim_no_certainty_and_no_negative_zero():
    assert [wording.percent(p) for p in (0.0001, 0.31, 0.9999)] == ["<1%", "31%", ">99%"]
    assert [wording.signed(v) for v in (-0.04, 0.26, np.nan)] == ["0.0", "+0.3", wording.NOTHING]
    assert wording.prose("a 10-2 on 2024-03-02, at -1 dB") == "A 10-2 on 2 Mar 2024, at \N{MINUS SIGN}1 dB"
