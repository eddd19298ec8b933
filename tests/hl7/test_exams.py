"""Reading results in Isopter's own layout, and in the variations that need no mapping."""

import os
import time
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.formats.hl7 import exam_oru
from gateway.formats.hl7.reader import Reader
from gateway.record.facts import Unread
from gateway.record.findings import reading_order
from gateway.record.identity import PatientId, Person
from gateway.record.messages import State
from gateway.settings import Settings
from ml.clinical.exams import MEASURES, NOT_SEEN, Exam, Eye, Kind, Sex, Strategy
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from tests.hl7.messages import (
    EYES,
    MD,
    SENS,
    charts,
    exam,
    exams,
    eye,
    grid,
    join,
    md,
    msh,
    obr,
    obx,
    oru,
    pid,
    points,
    problem,
    read,
)  # fmt: skip

READER = Reader(Settings())


def pattern(value):
    return obx("PATTERN^Test pattern^99ISO", value, kind="CWE")


def test_a_field_is_read_with_its_patient_and_order():
    strategy = obx("STRATEGY^Test strategy^99ISO", "111815^SITA Standard^DCM", kind="CWE", f18="HFA 3")
    unseen = obx(SENS, "<^0", "dB", "SN", f4="-3,21")
    reading = read(
        oru(eye(), pattern("111800^24-2^DCM"), strategy, md(), obx(SENS, 27, "dB", f4="-9,21"), unseen)
    )
    (report,) = reading.facts
    assert (reading.sender, reading.control_id, reading.type) == ("PERIMETER|EYECLINIC", "M1", "ORU^R01")
    assert (report.patient, report.key) == (PatientId("HOSPITAL", "100234"), "PERIMETER|VF1")
    assert report.person == Person("Sample", "Patient", date(1956, 2, 14), sex=Sex.FEMALE)
    when = datetime(2024, 3, 12, 14, 42, tzinfo=UTC)
    sensitivity = (27, NOT_SEEN, *[None] * 52)
    assert report.exam == Exam(
        Eye.OD,
        when.date(),
        when,
        {"md": -4.12},
        Pattern.P24_2,
        sensitivity,
        None,
        Strategy.SITA_STANDARD,
        "HFA 3",
    )


@pytest.mark.parametrize("side", EYES)
@pytest.mark.parametrize("which", Pattern)
def test_points_are_placed_as_tested_in_any_order(side, which):
    found = exam(oru(eye(side), *reversed(points(side, which))))
    assert (found.eye, found.pattern, found.sensitivity) == (side, which, grid(which))


@pytest.mark.parametrize("side", Eye)
@pytest.mark.parametrize("separator", ["^", " ", ",", ", ", ";"])
def test_a_list_is_in_the_order_of_that_eyes_printout(side, separator):
    by_place = dict(zip(GRIDS[Pattern.P24_2], grid(), strict=True))
    values = [by_place[x if side is Eye.OD else -x, y] for x, y in reading_order(Pattern.P24_2, side)]
    assert exam(oru(eye(side), obx(SENS, separator.join(map(str, values)), kind="NA"))).sensitivity == grid()


def test_a_list_may_be_padded_into_a_square():
    by_place = dict(zip(GRIDS[Pattern.P24_2], grid(), strict=True))
    rows = ["^".join(str(by_place.get((x, y), "")) for x in range(-27, 28, 6)) for y in range(27, -28, -6)]
    assert exam(oru(eye(), obx(SENS, "~".join(rows), kind="NA"))).sensitivity == grid()


def test_a_total_deviation_of_minus_one_is_a_value_and_an_unseen_point_has_lost_all():
    td = "TD^Total deviation^99ISO"
    found = exam(oru(eye(), obx(td, -1, f4="-9,21"), obx(td, "<^0", f4="-3,21"), obx(td, -31, f4="3,21")))
    assert found.total_deviation[:3] == (-1, -27, -31)


@pytest.mark.parametrize(
    ("result", "name", "value"),
    [
        (obx(MD, "^-4.5", "dB", "SN"), "md", -4.5),
        (obx(MD, "=^-4.5^^", "dB^decibel^UCUM", "SN"), "md", -4.5),
        (obx(MD, " -4,5 dB", kind="ST"), "md", -4.5),
        (obx("X^MD^L^422859007^Mean deviation^SCT", "+1."), "md", 1),
        (obx("422859007", "-2"), "md", -2),
        (obx("131254^^DCM", "^2^/^16", kind="SN"), "fixation_loss_pct", 12.5),
        (obx("131250^^DCM", "0.05"), "false_positive_pct", 5),
        (obx("252129004^^SCT", "^6^:^32", kind="SN"), "duration_s", 392),
        (obx("252129004^^SCT", "6.5", "min"), "duration_s", 390),
        (obx("FOVEA^^99ISO", "<^0", kind="SN"), "fovea", NOT_SEEN),
        (obx("STIMULUS_SIZE^^99ISO", "5^Size V^L", kind="CWE"), "stimulus_size", 5),
        (obx("79880-1^^LN", "20/40", kind="ST"), "acuity_logmar", 0.3),
        (obx("419775003^^SCT", "0.5", "decimal"), "acuity_logmar", 0.3),
        (obx("41633001^^SCT", "15", "mmHg"), "iop", 15),
        (obx("131264^^DCM", "0.085", "mm"), "rnfl_mean", 85),
    ],
)
def test_values_come_in_any_type_and_fitting_unit(result, name, value):
    assert exam(oru(eye(), result)).values == {name: value}


@pytest.mark.parametrize(
    ("results", "order"),
    [
        ([eye("OS"), md()], obr()),
        ([eye("L"), md()], obr()),
        ([eye("1290031003^^SCT"), md()], obr()),
        ([md()], obr(f4="VF^Visual field, left eye^L")),
        ([md()], obr(f4="HVF-OS")),
        ([md()], obr(f15="^^^EYE&Eye^L&Left")),
        ([md()], obr(f15="^^^8966001&&SCT")),
        ([md()], obr(f46="LT")),
        ([md(f4="OS")], obr()),
        ([md(f20="7771000^^SCT")], obr()),
        ([obx("131248^Mean deviation, left eye^DCM", 1)], obr()),
        ([eye("OS"), md()], obr(f4="92083^Visual field, unilateral or bilateral^C4")),
        ([obx("86290-4^^LN", 80, "um"), obx("OCT_SIGNAL^^99ISO", 8)], obr(f4="86291-2^^LN")),
    ],
)
def test_the_eye_is_found_in_each_usual_place(results, order):
    assert exam(oru(*results, order=order)).eye is Eye.OS


@pytest.mark.parametrize(
    ("results", "order", "where", "cause"),
    [
        ([md()], obr(), "OBR^1^15", "which eye"),
        ([md()], obr(f4="VF^Visual field^L"), "OBR^1^15", "which eye"),
        ([eye("OU"), md()], obr(), "OBX^2^3", "which eye"),
        ([eye("3"), md()], obr(), "OBX^1^5", "names no eye"),
        ([eye("18944008^Left eye^SCT"), md()], obr(), "OBX^1^5", "different eyes"),
        ([eye("OD"), eye("OS"), md()], obr(), "OBX^1^5", "both"),
        ([eye("OD"), md()], obr(f15="^^^^L"), "OBX^1^5", "both"),
        ([eye("OD"), obx("86290-4^^LN", 80)], obr(), "OBX^2^3", "both"),
        ([obx("79892-6^^LN", 15), md()], obr(), "OBX^2^3", "which eye"),
        ([eye("OS"), *points("OD")], obr(), "OBX^2^4", "right eye's grid"),
        ([eye(), *points(), obx(SENS, 9, f4="3,3")], obr(), "OBX^2^4", "two values"),
        ([eye(), obx(SENS, 9, f4="50,50")], obr(), "OBX^2^4", "no known test pattern"),
        ([eye(), obx(SENS, 9, f4="1")], obr(), "OBX^2^5", "needs its place"),
        ([eye(), obx(SENS, "^".join(["20"] * 53), kind="NA")], obr(), "OBX^2^5", "53 points"),
        ([eye(), pattern("10-2"), obx(SENS, "^".join(["20"] * 54))], obr(), "OBX^3^5", "68 are expected"),
        ([eye(), pattern("111803^60-4^DCM"), md()], obr(), "OBX^2^5", "not a known test pattern"),
        ([eye(), *points()[:9], obx(SENS, 99, f4="3,3")], obr(), "OBX^11^5", "outside"),
        ([eye(), obx(SENS, 9, "asb", f4="3,3")], obr(), "OBX^2^6", "dB"),
        ([eye(), md(), md("-1")], obr(), "OBX^3^5", "two values"),
        ([eye(), md("-99")], obr(), "OBX^2^5", "outside"),
        *(
            ([eye(), md(text)], obr(), "OBX^2^5", "")
            for text in ("1e1", "inf", "1_0", "1^2", "1~2", ">^3", "٣")
        ),
        ([eye(), md("-1\r2")], obr(), "OBX^2^5", "not a value"),
        ([eye(), obx(MD, 1, "mmHg")], obr(), "OBX^2^6", "measured in dB"),
        ([eye(), obx("419775003^^SCT", "0.5")], obr(), "OBX^2^6", "needs a unit"),
        ([eye(), md(f11="Q")], obr(), "OBX^2^11", "status"),
        ([eye(), md()], obr(f25="Q"), "OBR^1^25", "status"),
        ([eye(), md()], obr(f7=""), "OBR^1^7", "no date"),
        *(
            ([eye(), md()], obr(f7=when), "OBR^1^7", "not a date")
            for when in ("20240230", "202403", "03/12/2024")
        ),
        ([eye(), md()], obr(f7="29990101"), "OBR^1^7", "future"),
        (
            [eye(), md(f14="20230101"), obx("131249^^DCM", 2, f14="20240312")],
            obr(),
            "OBR^1^7",
            "several days",
        ),
        ([eye(), obx("PDF^Report^L", "^AP^PDF^Base64^AAAA", kind="ED")], obr(), "OBR^1^4", "no measurement"),
        ([eye(), md(), obx("FP^False positives^L", 30)], obr(), "OBX^3^3", "false_positive_pct"),
        ([eye(), md(), *(obx(f"Q{n}", 20) for n in range(54))], obr(), "OBX^42^3", "a point"),
        ([eye(), md(), obx("Q", "^".join(["20"] * 54), kind="NA")], obr(), "OBX^3^3", "list of numbers"),
        ([obx("77^Mean deviation^L", 1)], obr(f4="123^^L"), "OBX^1^3", "not mapped"),
    ],
)
def test_an_exam_that_cannot_be_trusted_is_held_with_its_place_and_cause(results, order, where, cause):
    body = oru(*results, order=order)
    found = problem(body)
    assert (found.where, cause in found.cause) == (where, True), found
    assert [chart.incomplete for chart in charts(body).values()] == [True]


def test_an_exam_before_the_patients_birth_is_held():
    assert "birth" in problem(oru(patient=pid(f7="20250101"))).cause


def test_a_readable_resend_clears_the_mark_but_the_other_eye_does_not():
    held, later = oru(eye("OD"), md("x")), msh(f7="20240313101500-0500")
    assert [chart.incomplete for chart in charts(held, oru(eye("OD"), md(), header=later)).values()] == [
        False
    ]
    assert [chart.incomplete for chart in charts(held, oru(eye("OS"), md(), header=later)).values()] == [True]


def test_both_eyes_can_share_an_order():
    found = exams(oru(pattern("10-2"), md("-1", f4="OD"), md("-2", f4="OS")))
    assert [(e.eye, e.values["md"], e.pattern) for e in found] == [("OD", -1, "10-2"), ("OS", -2, "10-2")]


def test_a_pattern_does_not_make_a_field_of_the_other_eyes_pressure():
    found = exams(oru(pattern("24-2"), md(f4="OD"), obx("79893-4^^LN", 15)))
    assert [(e.eye, e.kind) for e in found] == [("OD", Kind.FIELD), ("OS", Kind.CLINICAL)]


def test_the_ordered_pattern_counts_only_where_nothing_else_says():
    order = obr(f4="HVF^Humphrey visual field 10-2 SITA Fast")
    assert (exam(oru(order=order)).pattern, exam(oru(order=order)).strategy) == ("10-2", Strategy.SITA_FAST)
    assert exam(oru(eye(), *points(), order=order)).pattern == "24-2"


def test_a_fault_in_one_order_leaves_the_other_orders_and_patients_standing():
    second = pid(f3="2^^^HOSPITAL^MR")
    reading = read(
        join(msh(), pid(), obr(), eye(), md(), second, obr(), eye(), md("x"), obr(f3="B"), eye(), md())
    )
    assert [(f.patient.number, isinstance(f, Unread)) for f in reading.facts] == [
        ("100234", False),
        ("2", True),
        ("2", False),
    ]
    assert [found.where for found in reading.problems] == ["OBX^4^5"]


def test_notes_documents_and_unknown_segments_are_passed_over():
    wrapped = obx("PDF^Report^L", "^AP^PDF^Base64^" + "QUJD\r\n" * 20_000, kind="ED")
    extras = [
        obx("111855^GHT^DCM", "111847", kind="CWE"),
        *(obx(f"PD{n}^Pattern deviation", 1) for n in range(54)),
    ]
    body = oru("ZVF|1|left", eye(), "NTE|1||the left lid\nwas taped", wrapped, *extras, "NTE|2", md())
    assert exam(body) == exam(oru())


def test_results_that_are_not_about_eyes_are_skipped():
    body = oru(
        obx("2345-7^Glucose^LN", "x", f11="?"), obx("MD^Doctor^L", "A"), order=obr(f4="24323-8^Panel^LN")
    )
    assert read(body).state is State.SKIPPED


def test_an_eye_result_under_no_order_or_patient_is_not_lost():
    assert exam(join(msh(), pid(), eye(), md(f14="20240312"))).day == date(2024, 3, 12)
    assert problem(join(msh(), obr(), eye(), md())).where == "PID^1"


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_the_senders_offset_and_day_are_kept_in_any_time_zone(zone, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", zone)
        time.tzset()
        found = exam(oru(order=obr(f7="20240301233000-0600")), timezone=zone)
    time.tzset()
    assert (found.day, found.time.isoformat()) == (date(2024, 3, 1), "2024-03-01T23:30:00-06:00")


@pytest.mark.parametrize(
    ("sent", "header", "zone", "expected"),
    [
        ("202403011430", "20240301", "America/Chicago", "2024-03-01T14:30:00-06:00"),
        ("202411030130", "20241103", "America/Chicago", "2024-11-03T01:30:00-05:00"),
        ("2024030114", "202403011500+0100", None, "2024-03-01T14:00:00+01:00"),
        ("20240301143000.25+0530^S", "20240301", None, "2024-03-01T14:30:00.250000+05:30"),
        ("202403011430", "202403011500", None, None),
        ("20240301", "202403011500+0100", "Pacific/Auckland", None),
        ("20240301-0600", "", None, None),
    ],
)
def test_a_time_has_an_offset_or_is_only_a_day(sent, header, zone, expected):
    found = exam(oru(order=obr(f7=sent), header=msh(f7=header)), timezone=zone)
    assert (f"{found.day:%Y%m%d}", found.time and found.time.isoformat()) == (sent[:8], expected)


@st.composite
def any_exam(draw):
    names = draw(
        st.sets(st.sampled_from(sorted(MEASURES.keys() - {"max_luminance"})), min_size=1, max_size=6)
    )
    values = {
        n: draw(st.integers(max(0, int(MEASURES[n].low)) * 4, int(MEASURES[n].high) * 4)) / 4 for n in names
    }
    field = any(MEASURES[name].kind is Kind.FIELD for name in names)
    which = draw(st.sampled_from(Pattern)) if field else None
    chance = draw(st.randoms(use_true_random=True))

    def layer(low):
        # A third are left out, so that the rest need not fit the MD.
        gaps = {*BLIND_SPOT[which], *range(1, 76, 3)}
        rest = (
            None if index in gaps else chance.choice([None, -1.0, chance.randint(low, 4000) / 100])
            for index in range(1, len(GRIDS[which]))
        )
        return (5.0, *rest) if draw(st.booleans()) else None

    if which is Pattern.G1 and "md" in values:
        values["md"] = -abs(values["md"])
    zone = timezone(timedelta(minutes=draw(st.integers(-720, 840))))
    when = draw(st.datetimes(datetime(1990, 1, 1), datetime(2024, 1, 1))).replace(microsecond=0, tzinfo=zone)
    return Exam(
        draw(st.sampled_from(Eye)),
        when.date(),
        draw(st.sampled_from([when, None])),
        values,
        which,
        which and layer(0),
        layer(-4000) if which not in (None, Pattern.G1) else None,
        which and draw(st.sampled_from([None, *Strategy])),
        draw(st.sampled_from([None, "Cirrus 6000", "A|B^C"])),
    )


TEXT = st.text("aZ0é漢|^~\\&#\r\x0b\x1c", max_size=12).map(lambda text: f"a{text}z")


@given(any_exam(), TEXT, st.text("A0|^~\\&", min_size=1, max_size=8))
def test_what_the_writer_writes_reads_back_the_same_whatever_came_before(original, name, number):
    patient, person = PatientId("urn:oid:1.2.3", number), Person(name, name, date(1950, 1, 1), deceased=False)
    (report,) = READER.read(exam_oru.oru(original, patient, person, order=name)).facts
    assert (report.exam, report.patient, report.person) == (original, patient, person)
    assert report.key == f"PERIMETER|{name}"
