"""Mapping files, and the three worked examples."""

from datetime import date, datetime, timedelta, timezone

import pytest

from gateway.formats.hl7.mapping import BadMapping
from gateway.formats.hl7.reader import Reader
from gateway.record.identity import PatientId
from gateway.settings import Settings
from ml.clinical.exams import NOT_SEEN, Exam, Eye, Strategy
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from tests.hl7.messages import (
    SENS,
    charted,
    charts,
    exam,
    exams,
    eye,
    grid,
    md,
    msh,
    obr,
    obx,
    oru,
    points,
    problem,
    read,
)
from tests.support.dialects import DIALECTS, EXAMPLES, MAPPINGS

WHEN = datetime(2024, 3, 12, 9, 42, tzinfo=timezone(timedelta(hours=-5)))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("pattern", Pattern)
def test_every_dialect_gives_the_same_exams(dialect, pattern):
    values = {"md": -4.5, "psd": 3.25, "false_positive_pct": 7, "duration_s": 390}
    rest = (None if i in BLIND_SPOT[pattern] else value for i, value in enumerate(grid(pattern)) if i > 1)
    sensitivity = (NOT_SEEN, None, *rest)
    sent = [
        Exam(side, WHEN.date(), WHEN, values, pattern, sensitivity, strategy=Strategy.SITA_FAST)
        for side in Eye
    ]
    reading = read(DIALECTS[dialect](sent, "007", date(1956, 2, 14)), mappings_dir=MAPPINGS)
    assert reading.problems == []
    assert {fact.patient for fact in reading.facts} == {PatientId("HOSPITAL", "007")}
    fields = "eye", "day", "time", "values", "pattern", "sensitivity", "strategy"
    assert [[getattr(fact.exam, name) for name in fields] for fact in reading.facts] == [
        [getattr(original, name) for name in fields] for original in sent
    ]


@pytest.mark.parametrize(
    ("name", "count", "deviations"),
    [("field-review", 2, [-6.9, -2.3]), ("octopus-export", 2, [-4.6, -1.1]), ("clinic-record", 6, [-5.5])],
)
def test_an_example_is_held_until_its_mapping_is_there(name, count, deviations):
    body = (EXAMPLES / "messages" / f"{name}.hl7").read_bytes()
    assert (bool(read(body).problems), charted(body)) == (True, [])
    found = charted(body, mappings_dir=MAPPINGS)
    assert (len(found), [e.values["md"] for e in found if e.pattern]) == (count, deviations)
    assert not any(chart.incomplete for chart in charts(body, mappings_dir=MAPPINGS).values())


def test_an_order_can_have_a_section_for_each_eye(mapped):
    found = exams(oru(eye("OS"), md("-1"), eye("OD"), md("-2")), **mapped("eye: {grouping: sections}"))
    assert [(e.eye, e.values["md"]) for e in found] == [("OS", -1), ("OD", -2)]


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("OBR-13", oru(md(), order=obr(f13="2"))),
        ("OBX-13.2", oru(md(f13="x^2"))),
        ("ZEY-1", oru("ZEY|2", md())),
    ],
)
def test_the_eye_can_be_in_any_field_and_any_word(field, body, mapped):
    reader = Reader(Settings(**mapped(f"eye: {{fields: [{field}]}}\nwords: {{1: OD, 2: OS}}")))
    other = body.replace(b"|2|", b"|1|").replace(b"^2\r", b"^1\r").replace(b"|2\r", b"|1\r")
    assert [reader.read(each).facts[0].exam.eye for each in (body, other, body)] == ["OS", "OD", "OS"]


def test_points_can_be_mirrored_by_the_sender(mapped):
    settings = mapped("points: {orientation: right-eye}")
    assert exam(oru(eye("OS"), *points("OD")), **settings).sensitivity == grid()


def test_points_can_be_numbered_in_an_order_of_the_senders_own(mapped):
    places = ", ".join(f'"{x},{y}"' for x, y in reversed(GRIDS[Pattern.G1]))
    settings = mapped(f"points: {{order: listed, orientation: right-eye, places: [{places}]}}")
    results = [obx(SENS, value, f4=n) for n, value in enumerate(reversed(grid(Pattern.G1)), 1)]
    assert exam(oru(eye("OS"), *results), **settings).sensitivity == grid(Pattern.G1)


def test_numbered_points_need_an_order_and_a_pattern(mapped):
    results = [obx(f"S{number}", 20) for number in range(1, 55)]
    assert "points.order" in problem(oru(eye(), *results), **mapped("codes: {'S{n}': sensitivity}")).cause
    settings = mapped("codes: {'S{n}': sensitivity}\npoints: {order: rows}")
    assert "pattern is not named" in problem(oru(eye(), *results[1:]), **settings).cause


def test_the_most_specific_mapping_reads_a_sender(tmp_path):
    for name, sender in (
        ("a", "{}"),
        ("b", "{application: perimeter}"),
        ("c", "{application: PERI*, facility: X}"),
    ):
        (tmp_path / f"{name}.yaml").write_text(f"sender: {sender}\ndevice: {name}")
    headers = msh(), msh(f3="OTHER"), msh(f3="PERI2", f4="X")
    assert [exam(oru(header=header), mappings_dir=tmp_path).device for header in headers] == ["b", "a", "c"]


def test_two_mappings_cannot_claim_one_sender(tmp_path):
    for name in "a.yaml", "b.yml":
        (tmp_path / name).write_text("sender: {application: X}")
    with pytest.raises(BadMapping, match=r"b\.yml and .*a\.yaml"):
        Reader(Settings(mappings_dir=tmp_path))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("timezone: Mars/Olympus", "line 2: timezone"),
        ("charset: klingon", "line 2: charset: 'klingon' is not a character set"),
        ("\n\ntimzone: UTC", "line 4: timzone: no such setting"),
        ("codes:\n  A: md\n  B: rnfl_maen", "line 4: codes.B.is: 'rnfl_maen' is not known; try rnfl_mean"),
        ("codes:\n  A:\n    is: md\n    eye: up", "line 5: codes.A.eye"),
        ("codes:\n  A: {is: md, unit: kPa}", "line 3: codes.A: Mean deviation is measured in dB"),
        ("codes:\n  A: md\n  A: psd", "line 4: found duplicate key"),
        ("codes:\n  a: md\n  A: psd", "line 2: codes: A is there twice"),
        ("codes:\n  P{q}: sensitivity", "line 2: codes: P{q}: a code may hold"),
        ("eye:\n  fields:\n    - OBR-15\n    - site", "line 5: eye.fields.1: 'site' is not a field"),
        ("points: {order: listed}", "line 2: points: 'order: listed' and 'places' go together"),
        ("codes:\n\tA: md", "line 3: found character"),
    ],
)
def test_a_bad_mapping_stops_the_start_and_names_its_line(text, error, mapped):
    with pytest.raises(BadMapping) as raised:
        Reader(Settings(**mapped(text)))
    assert f"sender.yaml, {error}" in str(raised.value)
