"""Identifiers, updates, merges and operations."""

from datetime import date

import pytest

from gateway.record.facts import Demographics, Merge
from gateway.record.identity import PatientId
from gateway.record.messages import State
from ml.clinical.exams import Eye, Operation
from tests.hl7.messages import charts, join, msh, oru, pid, problem, read, segment

SYSTEMS = {"authorities": {"HOSPITAL": "urn:oid:1.2.3"}}


def adt(event, *segments, **header):
    return join(msh(f9=f"ADT^{event}", **header), *segments)


def pr1(code, **fields):
    return segment("PR1", {1: 1, 3: code, 5: "20230601"}, fields)


@pytest.mark.parametrize(
    ("sent", "settings", "expected"),
    [
        ("007^^^hospital", {}, ("HOSPITAL", "007")),
        ("9^^^SSA^SS~007^^^HOSPITAL", {}, ("HOSPITAL", "007")),
        ("9^^^LAB^PI~007^^^HOSPITAL^MR", {}, ("HOSPITAL", "007")),
        ("9^^^OTHER^MR~007^^^HOSPITAL^MR", SYSTEMS, ("HOSPITAL", "007")),
        ("007^^^&1.2.3&ISO", SYSTEMS, ("HOSPITAL", "007")),
        ("007^^^GENERAL&1.2.3&ISO", SYSTEMS, ("HOSPITAL", "007")),
        ("007^^^&1.2.4&ISO", SYSTEMS, ("urn:oid:1.2.4", "007")),
        ("007", {}, ("EYECLINIC", "007")),
        ("007", {"default_authority": "HOSPITAL"}, ("HOSPITAL", "007")),
    ],
)
def test_the_patient_is_chosen_by_authority_and_type_never_by_position(sent, settings, expected):
    assert read(oru(patient=pid(f3=sent)), **settings).facts[0].patient == PatientId(*expected)


@pytest.mark.parametrize("sent", ["", '""', "1^^^A^MR~2^^^B^MR", "1^^^A~2^^^A", "9^^^SSA^SS", "1\\X00\\"])
def test_a_patient_is_never_guessed(sent):
    assert problem(oru(patient=pid(f3=sent))).where == "PID^1^3"


def test_a_mapping_names_the_authority_that_counts(mapped):
    settings = mapped("patient: {authority: b, known_as: HOSPITAL}")
    assert read(oru(patient=pid(f3="1^^^A^MR~2^^^B")), **settings).facts[0].patient == PatientId(
        "HOSPITAL", "2"
    )
    assert "from B" in problem(oru(patient=pid(f3="1^^^A^MR")), **settings).cause


def test_a_year_of_birth_is_an_estimate_and_an_impossible_date_is_held():
    person = read(oru(patient=pid(f7="1956"))).facts[0].person
    assert (person.birth_date, person.birth_date_estimated) == (date(1956, 7, 1), True)
    assert {problem(oru(patient=pid(f7=born))).where for born in ("19561340", "18000101", "29990101")} == {
        "PID^1^7"
    }


@pytest.mark.parametrize("event", ["A08", "A31"])
def test_an_update_changes_details_and_never_merges(event):
    (fact,) = read(adt(event, pid(f5="Renamed^Patient"), "MRG|9^^^HOSPITAL^MR")).facts
    assert (type(fact), fact.person.family) == (Demographics, "Renamed")


@pytest.mark.parametrize(
    ("event", "fields", "deceased"),
    [
        ("A08", {"f30": "Y"}, True),
        ("A03", {"f29": "20240101"}, True),
        ("A08", {"f30": "N"}, False),
        ("A08", {}, None),
    ],
)
def test_a_death_is_taken_from_any_event(event, fields, deceased):
    assert [chart.person.deceased for chart in charts(oru(), adt(event, pid(**fields))).values()] == [
        deceased
    ]


def test_other_events_are_skipped():
    assert read(adt("A01", pid(f3=""))).state is State.SKIPPED


@pytest.mark.parametrize("event", ["A40", "A47", "A34", "A18"])
@pytest.mark.parametrize("prior", ["9^^^HOSPITAL^MR", "9", "5^^^LAB^PI~9^^^HOSPITAL^MR"])
def test_a_merge_retires_the_prior_number(event, prior):
    (merge,) = read(adt(event, pid(), f"MRG|{prior}")).facts
    assert (merge.patient, merge.into) == (PatientId("HOSPITAL", "9"), PatientId("HOSPITAL", "100234"))


def test_merges_chain_and_bring_results_sent_under_a_retired_number():
    merges = adt(
        "A40", pid(f3="2^^^HOSPITAL"), "MRG|100234^^^HOSPITAL", pid(f3="3^^^HOSPITAL"), "MRG|2^^^HOSPITAL"
    )
    counts = {patient.number: len(chart.exams) for patient, chart in charts(merges, oru()).items()}
    assert counts == {"100234": 0, "2": 0, "3": 1}


def test_numbers_are_merged_only_within_their_own_authority():
    facts = read(adt("A40", pid(f3="1^^^A^MR~2^^^B^MR"), "MRG|4^^^B^MR~3^^^A^MR")).facts
    assert {(f.patient.number, f.into.number) for f in facts if isinstance(f, Merge)} == {
        ("3", "1"),
        ("4", "2"),
    }


@pytest.mark.parametrize(
    "segments", [[pid()], [pid(), "MRG|"], ["MRG|9"], [pid(f3="1^^^A~2^^^A"), "MRG|9^^^A"]]
)
def test_a_merge_that_is_unclear_is_held(segments):
    reading = read(adt("A40", *segments))
    assert (reading.state, reading.facts) == (State.HELD, [])


@pytest.mark.parametrize(
    ("procedure", "operation", "eyes"),
    [
        (pr1("66170^^C4", f16="LT"), Operation.GLAUCOMA, [Eye.OS]),
        (pr1("66984^^C4", f16="59~50"), Operation.CATARACT, [Eye.OD, Eye.OS]),
        (pr1("X^Phacoemulsification with IOL, right eye"), Operation.CATARACT, [Eye.OD]),
        (pr1("X", f4="Phaco-trabeculectomy OS"), Operation.GLAUCOMA, [Eye.OS]),
    ],
)
def test_eye_surgery_marks_the_chart(procedure, operation, eyes):
    (chart,) = charts(adt("A03", pid(), procedure)).values()
    assert [(s.eye, s.day, s.operation) for s in chart.surgeries] == [
        (e, date(2023, 6, 1), operation) for e in eyes
    ]


@pytest.mark.parametrize(
    "procedure", [pr1("66170^Trabeculectomy"), pr1("66170^Trabeculectomy right", f16="LT")]
)
def test_the_eye_of_an_operation_is_never_guessed(procedure):
    reading = read(adt("A03", pid(), procedure))
    assert (reading.facts, [found.where for found in reading.problems]) == ([], ["PR1^1^16"])


@pytest.mark.parametrize(
    "procedure", [pr1("27447^Left knee replacement"), pr1("66170", f5="29990101", f16="LT")]
)
def test_other_and_planned_operations_are_skipped(procedure):
    assert read(adt("A03", pid(), procedure)).state is State.SKIPPED


def test_an_operation_can_be_deleted():
    done = adt("A03", pid(), pr1("66170", f16="LT", f19="P1"))
    deleted = adt("A03", pid(), pr1("66170", f16="LT", f19="P1", f20="D"), f7="20240401")
    assert [chart.surgeries for chart in charts(deleted, done).values()] == [[]]
