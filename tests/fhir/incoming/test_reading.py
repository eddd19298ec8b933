import copy
import itertools
import json
from datetime import date, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.formats.fhir.observation import observation
from gateway.formats.fhir.terms import OWN_TAG
from gateway.record.chart import fold
from gateway.record.facts import Status, Unread
from gateway.record.findings import reading_order
from gateway.record.messages import State
from ml.clinical.exams import MEASURES, NOT_SEEN, Exam, Eye, Operation, Strategy
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from tests.support.fhir_input import (
    DCM,
    LOINC,
    MRN,
    OURS,
    SCT,
    WHEN,
    behind,
    blood_pressure,
    bundle,
    chart,
    coded,
    entry,
    field,
    measure,
    mrn,
    operation,
    patient,
    piece,
    point,
    read,
    ref,
    report,
    resource,
    shown,
    structure,
    who,
)


@pytest.mark.parametrize("eye", Eye)
@pytest.mark.parametrize("pattern", GRIDS)
def test_isopter_reads_what_it_writes(pattern, eye):
    count = len(GRIDS[pattern])
    values = {name: float(measure.high) for name, measure in MEASURES.items()} | {
        "fovea": NOT_SEEN,
        "md": -13,
    }
    del values["max_luminance"]
    sensitivity = (NOT_SEEN, None, *(float(n % 35) for n in range(count - 2)))
    deviation = tuple(None if n in BLIND_SPOT[pattern] else -n / 4 for n in range(count))
    time = datetime.fromisoformat(WHEN)
    exam = Exam(eye, time.date(), time, values, pattern, sensitivity, deviation, Strategy.SITA_FASTER, "HFA3")
    (fact,) = read(msgspec.json.encode(observation("x", exam, Status.FINAL, mrn()))).facts
    assert (fact.exam, fact.patient) == (exam, who())


def test_a_grid_may_be_one_series_in_the_printouts_order():
    values = [n % 30 for n in range(54)]
    series = {
        "origin": {"value": 0, "unit": "dB"},
        "period": 1,
        "dimensions": 1,
        "data": " ".join(map(str, values)),
    }
    one = field(eye="OS", component=[{"code": coded(OURS, "SENS"), "valueSampledData": series}])
    points = [point(*place, v) for place, v in zip(reading_order(Pattern.P24_2, Eye.OS), values, strict=True)]
    assert (
        chart(one).exams[0].exam.sensitivity
        == chart(field(eye="OS", component=points)).exams[0].exam.sensitivity
    )


PIECES = [piece("md", -4.1, id="a"), piece("psd", 3.2, id="b"), piece("fp", 2, id="c")]
BARE = [
    piece("md", -4.1, None, id="a", subject=None, effectiveDateTime=None),
    piece("psd", 3.2, None, id="b"),
    piece("fp", 2, None, id="c"),
]
FORMS = {
    "components": [field(component=[measure("md", -4.1), measure("psd", 3.2), measure("fp", 2)])],
    "one at a time": PIECES,
    "stamped apart": [
        one | {"effectiveDateTime": f"2021-03-02T09:42:0{n}-05:00"} for n, one in enumerate(PIECES)
    ],
    "report in a bundle": [bundle(report(*PIECES), *PIECES)],
    "contained": [report("#a", "#b", "#c", contained=PIECES)],
    "panel names the eye": [bundle(*BARE, field(component=None, hasMember=[*map(ref, BARE)]))],
    "title names the eye": [bundle(*BARE, report(*BARE, code={"text": "Visual field, right eye"}))],
    "a member names the eye": [
        bundle(
            *BARE,
            report(*BARE, "Observation/e"),
            field(eye=None, id="e", component=None, code=coded(OURS, "EYE"), valueString="OD"),
        )
    ],
    "panel with a value of its own, in a report": [
        bundle(report("Observation/p"), field(id="p", hasMember=[*map(ref, BARE[1:])]), *BARE[1:])
    ],
    "body structure": [
        bundle(structure(id="r"), *(one | {"bodySite": behind("BodyStructure/r")} for one in PIECES))
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_exam(form):
    for order in itertools.permutations(FORMS[form]):
        assert shown(chart(*order, *order)) == [("OD", {"md": -4.1, "psd": 3.2, "false_positive_pct": 2})]


def test_pieces_of_two_eyes_and_two_tests_stay_apart():
    later = {"effectiveDateTime": "2021-03-02T09:49:00-05:00"}
    central = field(component=None, code=coded(OURS, "PATTERN"), valueString="10-2", **later)
    sent = [*PIECES[:2], piece("md", -9, **later), central, piece("psd", 8, **later), piece("md", -1, "OS")]
    assert [(e.exam.eye, e.exam.pattern, e.exam.values) for e in chart(*sent).exams] == [
        ("OD", "24-2", {"md": -4.1, "psd": 3.2}),
        ("OD", "10-2", {"md": -9, "psd": 8}),
        ("OS", "24-2", {"md": -1}),
    ]


def test_pieces_that_cannot_be_paired_are_not_guessed():
    folded = chart(piece("md", -4), piece("md", -9), piece("psd", 3))
    assert (folded.exams, folded.incomplete) == ([], True)


def test_a_piece_is_no_exam_until_its_md_has_come():
    assert chart(piece("fp", 2)).exams == []


def test_a_reports_title_gives_its_members_their_pattern_and_strategy():
    title = coded(SCT, "103752008", text="Humphrey 10-2 SWAP")
    (found,) = chart(bundle(report(*PIECES, code=title), *PIECES)).exams
    assert (found.exam.pattern, found.exam.strategy) == (Pattern.P10_2, Strategy.SWAP)


def test_loinc_names_the_eye_of_an_oct():
    one = field(
        eye=None, component=None, code=coded(LOINC, "86290-4"), valueQuantity={"value": 0.08, "code": "mm"}
    )
    assert shown(chart(one)) == [("OS", {"rnfl_mean": 80})]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (field(eye=None), "which eye"),
        (piece("md", -4, None), "which eye"),
        (field(bodySite=coded(SCT, "40638003")), "both"),
        (field(bodySite=coded(SCT, "18944008", text="Left eye")), "both"),
        (field(code=coded(LOINC, "28629-4", text="Perimetry OS")), "both"),
        (field(component=[{"code": coded(LOINC, "79893-4"), "valueQuantity": {"value": 12}}]), "both"),
        (field(bodySite=behind("BodyStructure/9")), "BodyStructure/9 cannot be found"),
        (
            field(
                component=[point(27, 3, 20), point(-3, 21, 20), point(9, 21, 20), measure("md", 1)],
                method={"text": "24-2"},
            ),
            "left eye's grid",
        ),
        (field(component=[point(3, 3, 20), point(3, 3, 21)]), "two values"),
        (field(component=[point(3, 3, 99)]), "outside"),
        (field(component=[point(3, 3, 9) | {"extension": []}]), "needs its place"),
        (
            field(component=[point(3, 3, 9) | {"valueQuantity": {"value": 9, "comparator": ">"}}]),
            "comparator",
        ),
        (
            field(component=[measure("md", 1) | {"valueQuantity": {"value": 1, "unit": "mm"}}]),
            "measured in dB",
        ),
        (field(component=[{"code": coded(SCT, "422859007"), "valueBoolean": True}]), "must be a Quantity"),
        (field(method=coded(DCM, "111803")), "60-4"),
        (field(effectiveDateTime=None), "no date"),
        (field(effectiveDateTime="2021-03"), "not a whole date"),
        (field(effectiveDateTime="2999-01-01"), "future"),
        (field(effectiveDateTime="2021-03-02T09:42:00"), "offset"),
        (field(status="done"), "not a status"),
        (field(bodysite={}), "bodysite: R4 has no such element"),
        (field(modifierExtension=[{"url": "urn:x", "valueBoolean": True}]), "modifier"),
        (
            field(
                code={"text": "Humphrey visual field"},
                component=[{"code": {"text": "MD"}, "valueInteger": 1}],
            ),
            "no measurement",
        ),
        (report(), "no measurement"),
        (
            field(component=[measure("md", 1), point(3, 3, 9) | {"code": coded(OURS, "sens")}]),
            "Isopter's codes",
        ),
        (field(component=[measure("md", None), point(3, 3, 9)]), "with a number"),
        (field(component=[measure("psd", 3), {"code": {"text": "MD"}, "valueInteger": 1}]), "no MD"),
        (report("#b", contained=[PIECES[1]]), "no MD"),
        (report("#a", "#z", contained=[PIECES[0], piece("md", -9, id="z")]), "two values"),
        (report("Observation/1"), "Observation/1 cannot be found"),
        (bundle(report(PIECES[0], subject=mrn("2")), PIECES[0]), "different patients"),
        (bundle(field(eye="OS", hasMember=[ref(PIECES[0])]), PIECES[0]), "different eyes"),
    ],
)
def test_an_unreadable_exam_is_held_with_its_cause_and_marks_the_patient(sent, cause):
    reading = read(sent)
    assert cause in str(reading.problems[0])
    assert reading.facts and all(isinstance(fact, Unread) for fact in reading.facts)


@pytest.mark.parametrize(
    "sent",
    [
        blood_pressure(),
        blood_pressure(notFhir=1, subject=ref("Patient/unknown")),
        report("Observation/1", code=coded(LOINC, "58410-2")),
        operation("Appendectomy"),
        resource("RiskAssessment", status="final"),
        field(meta={"tag": [OWN_TAG]}),
        field(status="registered", component=None),
        bundle(blood_pressure(), resource("Encounter")),
    ],
)
def test_what_is_no_eye_exam_is_skipped(sent):
    reading = read(sent)
    assert reading.state is State.SKIPPED and reading.skipped


@pytest.mark.parametrize("make", [field, lambda md, **more: piece("md", md, **more)])
def test_statuses_hold_in_any_order(make):
    name = {"identifier": [{"system": "urn:x", "value": "VF1"}]}
    versions = [make(md, status=s, **name) for md, s in [(-1, "preliminary"), (-2, "final"), (-3, "amended")]]
    for order in itertools.permutations(versions):
        assert shown(chart(*order)) == [("OD", {"md": -3})]
        assert shown(chart(make(-3, status="entered-in-error", **name), *order)) == []


def test_withdrawing_a_report_withdraws_its_members():
    assert shown(chart(*PIECES, bundle(report(*PIECES, status="entered-in-error"), *PIECES))) == []


def test_a_refused_transaction_files_nothing_but_a_batch_files_the_rest():
    entries = entry(field()), entry(field(eye=None))
    assert {type(fact) for fact in read(bundle(*entries, type="transaction")).facts} == {Unread}
    assert shown(fold(read(bundle(*entries, type="batch")).facts)[who()]) == [("OD", {"md": -4.1})]


def test_a_time_in_utc_is_put_on_the_clinics_calendar():
    def day(when):
        return read(field(effectiveDateTime=when), timezone="America/Los_Angeles").facts[0].exam.day

    assert day("2021-03-03T01:00:00Z") == date(2021, 3, 2)
    assert day("2021-03-03T00:00:00Z") == day("2021-03-03") == date(2021, 3, 3)


def numbered(*identifiers, **settings):
    return read(
        bundle(patient(id="1", identifier=list(identifiers)), field(subject=ref("Patient/1"))), **settings
    )


def test_the_patients_number_is_chosen_by_authority_or_type_and_never_by_position():
    ours, other = mrn("007")["identifier"], {"system": "urn:other", "value": "9"}
    assert "ISOPTER_AUTHORITIES" in numbered(other, ours).problems[0].cause
    assert numbered(other, ours | {"type": coded("urn:v2", "MR")}).facts[0].patient == who("007")
    assert numbered(other, ours, authorities={"HOSPITAL": MRN}).facts[0].patient.authority == "HOSPITAL"
    assert "no medical record number" in numbered(other | {"type": coded("urn:v2", "SS")}).problems[0].cause


@pytest.mark.parametrize(
    "subject",
    [
        None,
        {"display": "Sample"},
        ref("Patient/2"),
        ref("Patient?name=Sample"),
        ref("Patient/1") | mrn("2"),
        mrn() | {"type": "Group"},
    ],
)
def test_a_patient_is_never_guessed(subject):
    reading = read(bundle(patient(id="1"), field(subject=subject)))
    assert "subject" in reading.problems[0].where
    assert not any(chart.exams for chart in fold(reading.facts).values())


def test_two_resources_under_one_reference_are_refused():
    reading = read(bundle(patient(id="1"), patient("2", id="1"), field(subject=ref("Patient/1"))))
    assert "two different resources" in reading.problems[0].cause


def test_a_conditional_reference_names_the_patient():
    assert chart(field(subject=ref(f"Patient?identifier={MRN}%7C100234"))).exams


def test_a_patient_gives_details_and_death():
    person = chart(patient(gender="female", birthDate="1956", deceasedDateTime="2022-01-01")).person
    assert (person.family, person.sex, person.deceased) == ("Sample", "F", True)
    assert (person.birth_date.year, person.birth_date_estimated) == (1956, True)


@pytest.mark.parametrize(
    "merge",
    [
        patient(link=[{"type": "replaced-by", "other": mrn("2")}]),
        patient("2", link=[{"type": "replaces", "other": mrn()}]),
        patient(identifier=[mrn()["identifier"] | {"use": "old"}, mrn("2")["identifier"]]),
    ],
)
def test_a_replaced_patients_exams_go_to_the_survivor(merge):
    assert shown(chart(field(), merge, number="2")) == [("OD", {"md": -4.1})]


def test_a_patient_sent_along_with_an_exam_cannot_silence_a_birth_date_conflict():
    along = bundle(patient(id="1", birthDate="1960-01-01"), field(subject=ref("Patient/1")))
    assert (
        chart(patient(meta={"lastUpdated": "2020-01-01T00:00:00Z"}, id="1"), along).person.birth_date.year
        == 1956
    )


def test_surgery_marks_its_eyes():
    both = operation("x", None, code=coded(SCT, "110473004"), bodySite=[coded(SCT, "40638003")])
    planned = operation(eye="OS", status="preparation")
    assert [(s.eye, s.operation) for s in chart(operation(), both, planned).surgeries] == [
        ("OD", Operation.CATARACT),
        ("OD", Operation.GLAUCOMA),
        ("OS", Operation.CATARACT),
    ]
    assert "which eye" in read(operation(eye=None)).problems[0].cause


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"[" * 100_000, "nested"),
        (b'{"resourceType":"Basic","x":' + b"[" * 64 + b"]" * 64 + b"}", "nested"),
        (b'{"resourceType":"Bundle","type":"batch","entry":[' + b"{}," * 10_000 + b"{}]}", "10,000 entries"),
        (b'{"resourceType":"Basic","x":[' + b"0," * 2_000_000 + b"0]}", "2,000,000 JSON values"),
        (json.dumps(field(component=[measure("md", 1)] * 3000)).encode(), "20,000 JSON values"),
        (b"<Observation/>", "not JSON"),
        (b'{\n"resourceType": "Observation",\n}', "line 3"),
        (b'{"a": 1}', "resourceType"),
        (b'{"isopter":1,', "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused(sent, cause):
    assert cause in read(sent).problems[0].cause


def test_brackets_in_text_are_not_nesting():
    assert chart(field(note=[{"text": ('\\"[{' + "\\" * 37) * 9000}])).exams


def test_panels_that_list_each_other_end():
    a, b = (
        field(id=id, component=None, hasMember=[ref(f"Observation/{other}"), ref(PIECES[0] | {"id": "m"})])
        for id, other in ("ab", "ba")
    )
    assert shown(chart(bundle(a, b, PIECES[0] | {"id": "m"}))) == [("OD", {"md": -4.1})]
    chain = [field(id=str(n), component=None, hasMember=[ref(f"Observation/{n + 1}")]) for n in range(300)]
    assert "nested" in read(bundle(*chain)).problems[0].cause


SEED = bundle(
    entry(patient(id="1", link=[{"type": "replaces", "other": mrn("2")}], meta={"lastUpdated": WHEN}), "PUT"),
    entry(structure(id="r"), "PUT"),
    entry(
        field(
            subject=ref("Patient/1"),
            bodySite=behind("BodyStructure/r"),
            issued=WHEN,
            identifier=[{"value": "1"}],
            component=[point(3, 3, 9), measure("fp", 1)],
        )
    ),
    entry(report("#a", contained=[PIECES[0]]), "PUT", "DiagnosticReport?identifier=1"),
    entry(operation()),
    type="batch",
)
ODD = [
    None,
    True,
    0,
    -1,
    1e308,
    10**30,
    "",
    " ",
    "\0",
    "#",
    "0000",
    "0001-01-01T00:00:00+14:00",
    "9999-12-31T23:59:59-14:00",
    "Patient/1",
    "Observation",
    [],
    [None],
    [[]],
    {},
    {"a": 1},
]


def places(value, path=()):
    for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, step)
        if isinstance(inner, dict | list):
            yield from places(inner, (*path, step))


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from([*places(SEED)]), st.sampled_from(ODD)), min_size=1, max_size=2))
def test_no_damage_makes_the_reader_or_the_chart_raise(changes):
    damaged = copy.deepcopy(SEED)
    for (*path, last), value in sorted(changes, key=lambda change: -len(change[0])):
        holder = damaged
        for step in path:
            holder = holder[step]
        holder[last] = value
    reading = read(damaged)
    assert reading == read(damaged)
    assert "exception" not in [problem.code for problem in reading.problems]
    assert reading.facts or reading.problems or reading.skipped
    fold(reading.facts)
    msgspec.json.encode(reading.facts)
