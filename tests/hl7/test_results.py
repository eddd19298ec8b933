"""Results as outgoing ORU messages."""

from datetime import UTC, date, datetime

from gateway.formats.hl7 import conformance, result_oru
from gateway.formats.hl7.message import parse
from gateway.record.identity import PatientId
from gateway.record.messages import State
from gateway.record.results import Result, Version
from ml.clinical.exams import Eye
from ml.results import Assessment, Flag, FlagCode, Interval, Level, Model, Priority, Risk
from tests.hl7.messages import read

ASSESSMENT = Assessment(
    eye=Eye.OS,
    bundle="1.0",
    last_test=date(2024, 3, 12),
    fields_used=6,
    priority=Priority.REVIEW,
    summary="Worsening | fast\rOBX|9",
    md_rate=Interval(-1.234, -2, -0.5),
    progression=Risk(0.934, Level.HIGH),
    rapid_worsening=Risk(0.31, Level.MODERATE),
    absent={Model.CENTRAL_FIELD: "there are no point values"},
    flags=[
        Flag(FlagCode.RAPID_WORSENING, "See soon.", Priority.REVIEW),
        Flag(FlagCode.TOO_FEW_TESTS, "Test again.", Priority.WATCH),
    ],
)


def version(number=1, withdrawn=False):
    result = Result(
        patient=PatientId("HOSPITAL", "007"), assessment=ASSESSMENT, basis=[], withdrawn=withdrawn
    )
    return Version("p1-os", number, datetime(2024, 3, 13, tzinfo=UTC), result)


def segments(body, name):
    return [segment for segment in parse(body).every_segment() if segment.name == name]


def test_a_result_is_a_standard_oru_with_risks_in_percent():
    body = result_oru.oru(version())
    values = {obx.text(3): obx.text(5) for obx in segments(body, "OBX")}
    assert conformance.violations(parse(body)) == []
    assert (values["EYE"], values["SUMMARY"]) == ("8966001", ASSESSMENT.summary)
    assert [values[code] for code in ("PROGRESSION", "MD-RATE", "MD-RATE-LOW")] == ["93.4", "-1.23", "-2"]
    assert values["CENTRAL-FIELD"] == "Not assessed: there are no point values"


def test_later_versions_correct_the_first_and_a_withdrawal_has_no_values():
    bodies = [result_oru.oru(each) for each in (version(), version(2), version(3, withdrawn=True))]
    assert [(obr.text(3), obr.text(25)) for body in bodies for obr in segments(body, "OBR")] == [
        ("p1-os", status) for status in "FCX"
    ]
    assert len({segments(body, "MSH")[0].text(10) for body in [*bodies, result_oru.oru(version())]}) == 3
    assert {(obx.text(5), obx.text(11)) for obx in segments(bodies[2], "OBX")} == {("", "W")}


def test_nothing_shows_of_a_model_that_is_switched_off():
    body = result_oru.oru(version(), [Model.PROGRESSION]).lower()
    assert (b"rapid" in body, b"summary" in body, b"too-few-tests" in body) == (False, False, True)


def test_a_silent_model_does_not_show_through_the_priority():
    def priorities(*models):
        rows = segments(result_oru.oru(version(), models), "OBX")
        return [(obx.text(5), obx.text(8)) for obx in rows if obx.text(3) == "PRIORITY"]

    assert priorities(*Model) == priorities(Model.RAPID_WORSENING) == [("review", "A")]
    assert priorities(Model.PROGRESSION, Model.CENTRAL_FIELD) == []


def test_a_result_sent_again_with_other_models_has_another_control_id():
    bodies = result_oru.oru(version()), result_oru.oru(version(), [Model.PROGRESSION])
    assert len({segments(body, "MSH")[0].text(10) for body in bodies}) == 2


def test_our_own_result_is_skipped_when_it_echoes_back_under_another_sender():
    reading = read(result_oru.oru(version()).replace(b"|ISOPTER|", b"|ENGINE|"))
    assert (reading.state, "own result" in reading.skipped) == (State.SKIPPED, True)
