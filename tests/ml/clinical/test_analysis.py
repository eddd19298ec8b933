from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ml.clinical.analysis import analyse
from ml.clinical.events import OUT_OF_RANGE, Alert
from ml.clinical.exams import Exam, Eye, History, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.norms import normal
from ml.clinical.series import Source
from ml.clinical.staging import Stage
from ml.clinical.trends import oct_trends

START, BORN = date(2020, 1, 1), date(1960, 1, 1)
ARCUATE = [(-9, 15), (-3, 15), (3, 15), (-9, 9), (-15, 9)]


def day(years):
    return START + timedelta(round(years * 365.25))


def points(values):
    return tuple(None if np.isnan(value) else float(value) for value in values)


def field(years, td=0.0, pattern=Pattern.P24_2, at=None, **more):
    """A noiseless field, `td` from normal everywhere or at the places `at`."""
    loss = td * np.array([at is None or place in at for place in GRIDS[pattern]])
    sensitivity = points(normal(pattern, 60 + years) + loss)
    return Exam(Eye.OD, day(years), pattern=pattern, sensitivity=sensitivity, id=f"{pattern}@{years}", **more)


def summary(years, md, pattern=Pattern.P24_2):
    return Exam(Eye.OD, day(years), pattern=pattern, values={"md": md}, id=f"md@{years}")


def scan(years, thickness, device):
    return Exam(Eye.OD, day(years), values={"rnfl_mean": thickness}, device=device, id=f"oct@{years}")


def history(*exams, birth_date=BORN, **more):
    return History(Eye.OD, tuple(sorted(exams, key=lambda exam: exam.day)), birth_date, **more)


def test_md_trend_gives_the_rate_of_loss_beyond_ageing():
    (trend,) = analyse(history(*(field(year, -1.5 * year) for year in range(5)))).md
    assert (trend.line.rate, trend.line.first, trend.line.last) == pytest.approx((-1.5, 0, -6), abs=0.01)
    assert trend.line.established


def test_ageing_is_not_loss_when_the_birth_date_is_unknown():
    (trend,) = analyse(history(*(field(year) for year in range(5)), birth_date=None)).md
    assert trend.line.rate == pytest.approx(0, abs=0.002)


@pytest.mark.parametrize("years", [(0, 3), (0, 0.01, 0.02), (1, 1, 1)])
def test_too_few_or_too_close_tests_get_no_line(years):
    analysis = analyse(history(*(field(year, -n) for n, year in enumerate(years))))
    assert len(analysis.md[0].values) == len(years)
    assert analysis.md[0].line is None
    assert analysis.pointwise is None


def test_a_switch_from_device_md_to_points_makes_no_trend():
    trends = analyse(history(*(summary(y, -2) for y in range(4)), *(field(y) for y in range(4, 7)))).md
    assert [(t.source, len(t.values)) for t in trends] == [(Source.DEVICE, 4), (Source.RECOMPUTED, 3)]
    assert [t.line.rate for t in trends] == pytest.approx([0, 0], abs=0.001)


def test_a_switch_from_device_deviations_to_sensitivities_makes_no_trend():
    early = [replace(field(y), sensitivity=None, total_deviation=(-2.0,) * 54) for y in range(3)]
    analysis = analyse(history(*early, *(field(y) for y in range(3, 7))))
    assert [trend.source for trend in analysis.md] == [Source.RECOMPUTED, Source.DEVICE_POINTS]
    assert np.nanmax(np.abs(analysis.pointwise.rate)) < 0.001
    assert analysis.fields[0].indices.md == pytest.approx(-2)


def test_a_field_with_points_and_a_device_md_joins_both_trends():
    trends = analyse(history(*(field(y, values={"md": -2.0}) for y in range(3)))).md
    assert [(t.source, round(t.values[0])) for t in trends] == [(Source.RECOMPUTED, 0), (Source.DEVICE, -2)]


def test_wider_humphrey_patterns_join_the_24_2_trend_but_an_octopus_does_not():
    patterns = [Pattern.P30_2, Pattern.P24_2, Pattern.P24_2C, Pattern.G1]
    analysis = analyse(history(*(field(y, -y, pattern) for y, pattern in enumerate(patterns))))
    assert [(t.instrument, len(t.values)) for t in analysis.md] == [("24-2", 3), ("G1", 1)]
    assert analysis.md[0].line.rate == pytest.approx(-1, abs=0.01)
    assert [len(each.indices.td) for each in analysis.fields] == [76, 54, 64, 61]
    assert [len(each.marks) for each in analysis.fields[:3]] == [76, 54, 64]


def test_an_eye_with_only_10_2s_has_their_trend():
    analysis = analyse(history(*(field(y, -2 * y, Pattern.P10_2) for y in range(4))))
    assert (analysis.md, analysis.alert, analysis.pointwise) == ([], None, None)
    assert analysis.central_md[0].line.rate == pytest.approx(-2, abs=0.01)
    assert analysis.central_pointwise.worsening


def test_rnfl_is_never_joined_across_devices():
    cirrus = [scan(0, 90, "Cirrus"), scan(1, 89, "CIRRUS "), scan(2, 88, "cirrus"), scan(3, 87, "Cirrus")]
    trends = oct_trends([*cirrus, *(scan(y, 70, "Spectralis") for y in (4, 5, 6)), scan(7, 50, None)])
    assert [trend.instrument for trend in trends] == ["Cirrus", "Spectralis", ""]
    assert [trend.line.rate for trend in trends[:2]] == pytest.approx([-1, 0], abs=0.01)


def test_tests_that_do_not_count_are_drawn_but_bend_no_trend():
    early, excluded, unreliable = field(0, 5), field(2.5, -9), field(3.5, -9)
    odd = [field(4.5, -9, strategy=Strategy.SWAP), field(4.6, 5, values={"stimulus_size": 5, "md": 4})]
    exams = [early, excluded, unreliable, *odd, *(field(y) for y in range(1, 5))]
    analysis = analyse(history(*exams, excluded=frozenset({excluded.id}), baseline=day(1)), {unreliable.id})
    (trend,) = analysis.md
    assert trend.days == [day(y) for y in range(1, 5)]
    drawn = [each.indices and round(each.indices.md) for each in analysis.fields if not each.in_trends]
    assert drawn == [5, -9, -9, None, None]


def test_three_points_worse_twice_is_possible_and_three_times_is_likely():
    losses = [0, 0, -10, -10, -10, 0]
    analysis = analyse(history(*(field(y, loss, at=ARCUATE[:3]) for y, loss in enumerate(losses))))
    expected = [Alert.BASELINE, Alert.BASELINE, Alert.NONE, Alert.POSSIBLE, Alert.LIKELY, Alert.NONE]
    assert [each.alert for each in analysis.fields] == expected
    assert {GRIDS[Pattern.P24_2][i] for i in np.flatnonzero(analysis.fields[4].marks == 3)} == {*ARCUATE[:3]}


@pytest.mark.parametrize("at", [ARCUATE[:2], None], ids=["two points", "diffuse loss"])
def test_no_event_without_three_points_of_local_loss(at):
    assert analyse(history(*(field(y, -10 * (y > 1), at=at) for y in range(5)))).alert is Alert.NONE


def test_blind_points_are_out_of_range_and_a_blind_field_is_never_called_stable():
    assert (
        analyse(history(*(field(y, -40, at=ARCUATE) for y in range(3)))).fields[2].marks == OUT_OF_RANGE
    ).sum() == 5
    assert analyse(history(*(field(y, -25) for y in range(4)))).alert is Alert.TOO_DEPRESSED


def test_pointwise_regression_and_poplr_find_local_loss():
    noise = np.random.default_rng(0).normal(0, 0.5, (7, 54))
    rate = np.array([-2 * (place in ARCUATE) for place in GRIDS[Pattern.P24_2]])
    found = analyse(history(*(field(y, rate * y + noise[y]) for y in range(7)))).pointwise
    assert {GRIDS[Pattern.P24_2][i] for i in np.flatnonzero(found.change == -1)} == set(ARCUATE)
    assert found.worsening
    assert found.poplr() < 0.05


def test_points_that_are_never_seen_do_not_hide_loss_from_poplr():
    lower = np.array([y < 0 for _, y in GRIDS[Pattern.P24_2]])
    noise = np.random.default_rng(0).normal(0, 1, (7, 54))
    rows = [np.where(lower, normal(Pattern.P24_2, 60 + y) - 0.3 * y + noise[y], -1) for y in range(7)]
    exams = [replace(field(y), sensitivity=points(row)) for y, row in enumerate(rows)]
    assert analyse(history(*exams)).pointwise.poplr() < 0.01


@pytest.mark.parametrize(
    ("exam", "stage", "by_md"),
    [
        (field(0), Stage.EARLY, False),
        (field(0, -7), Stage.MODERATE, False),
        (field(0, -13), Stage.SEVERE, False),
        (field(0, -20, at=[(3, 3)]), Stage.MODERATE, False),
        (field(0, -20, at=[(3, 3), (-3, -3)]), Stage.SEVERE, False),
        (field(0, -40, at=[(3, 3)]), Stage.SEVERE, False),
        (field(0, -12, at=GRIDS[Pattern.P24_2][10:18]), Stage.MODERATE, False),
        (summary(0, -6), Stage.EARLY, True),
        (summary(0, -12), Stage.MODERATE, True),
        (summary(0, -12.1), Stage.SEVERE, True),
        (summary(0, -13, Pattern.P10_2), None, True),
    ],
)
def test_stage_is_the_worst_that_any_criterion_gives(exam, stage, by_md):
    (staged,) = analyse(history(exam)).fields
    assert (staged.stage, staged.staged_by_md_alone) == (stage, by_md)


@st.composite
def any_exam(draw):
    pattern = draw(st.sampled_from([*Pattern, Pattern.P24_2, Pattern.P24_2, None]))
    values = draw(st.dictionaries(st.sampled_from(["md", "vfi", "rnfl_mean"]), st.floats(0, 25)))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    given_points = {}
    for name in draw(st.sets(st.sampled_from(["sensitivity", "total_deviation"]))) if pattern else ():
        row = random.integers(-1, 36, len(GRIDS[pattern])).astype(float)
        row[random.random(len(row)) < draw(st.sampled_from([0, 0.5, 0.98, 1]))] = np.nan
        given_points[name] = points(row)
    return Exam(Eye.OD, day(draw(st.integers(0, 4))), values=values, pattern=pattern, **given_points)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(any_exam(), min_size=1, max_size=9))
def test_any_history_gives_finite_trends_without_a_warning(exams):
    analysis = analyse(history(*exams))
    assert len(analysis.fields) == sum(exam.pattern is not None for exam in exams)
    for trend in analysis.md + analysis.vfi + analysis.central_md + oct_trends(history(*exams).exams):
        assert np.isfinite([*trend.values, *(trend.line or ())]).all()
    if analysis.pointwise:
        assert 0 < analysis.pointwise.poplr() <= 1
