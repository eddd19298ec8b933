import json

import pytest

from gateway.formats.fhir.incoming.envelope import unpack
from gateway.record.facts import Exclusion
from gateway.store import messages, record, resources, tokens
from tests.support.fhir_input import (
    LOINC,
    SCT,
    behind,
    blood_pressure,
    bundle,
    coded,
    entry,
    field,
    mrn,
    operation,
    patient,
    piece,
    ref,
    report,
    structure,
    urn,
    who,
)
from tests.support.programs import eventually

NAMED = {"identifier": [{"system": "urn:x", "value": "VF1"}]}


def caught_up(site):
    follower = site.follower()
    eventually(lambda: follower.run() == 0 and "held" not in site.states(), 20)


def test_a_created_exam_is_stored_as_sent_and_reads_back(either_site):
    site, sent = either_site, json.dumps(field(), indent=3).encode()
    reply = site.http.post("/fhir/Observation", content=sent)
    assert reply.status_code == 201
    assert site.http.get(reply.headers["Location"]).json() == reply.json() == field(id=reply.json()["id"])
    assert site.exams() == [("OD", {"md": -4.1})]
    (message,) = site.messages()
    assert (
        message.sender == "engine" and unpack(messages.bodies(site.db, [message.id])[message.id])[1] == sent
    )


def test_a_resend_is_harmless(site):
    for send in site.post, site.put:
        first, again = (send(field(id="1", eye="OD" if send == site.put else "OS")) for _ in range(2))
        assert (first.status_code, again.status_code) == (201, 200)
        assert first.headers["Location"] == again.headers["Location"]
    assert len(site.messages()) == len(site.exams()) == 2


def test_a_post_ignores_its_id(site):
    site.post(field(-1, id="example"))
    site.post(field(-2, id="example", subject=mrn("2")))
    assert (site.exams(), site.exams("2")) == ([("OD", {"md": -1})], [("OD", {"md": -2})])


@pytest.mark.parametrize("make", [field, lambda md, **more: piece("md", md, **more)])
def test_the_last_write_wins_whatever_its_status(either_site, make):
    site = either_site
    for md, status in (-1, "final"), (-2, "corrected"), (-1, "final"), (-3, "preliminary"):
        site.put(make(md, id="1", status=status))
        assert site.exams() == [("OD", {"md": md})]
    assert [site.http.delete("/fhir/Observation/1").status_code for _ in range(2)] == [200, 200]
    assert (site.exams(), site.http.get("/fhir/Observation/1").status_code) == ([], 410)
    assert site.put(make(-3, id="1", status="preliminary")).status_code == 201
    assert site.exams() == [("OD", {"md": -3})]


def test_a_put_can_change_the_patient_and_the_eye(site):
    site.put(field(id="1", status="corrected"))
    site.put(field(id="1", eye="OS", subject=mrn("2")))
    assert (site.exams(), site.exams("2")) == ([], [("OS", {"md": -4.1})])
    site.put(field(id="1"))
    assert (site.exams(), site.exams("2")) == ([("OD", {"md": -4.1})], [])


@pytest.mark.parametrize("named", [{}, NAMED])
def test_a_created_exam_is_updated_and_deleted_at_its_location(site, named):
    id = site.post(field(-1, **named)).json()["id"]
    site.post(field(-5, eye="OS", **named))
    exam = site.chart().exams[0].exam
    record.decide(site.db, Exclusion(patient=who(), by="a clinician", exam=exam.id))
    for md in -3, -2:
        site.put(field(md, id=id, **named))
        assert list(site.chart().exclusions()) == [site.chart().exams[0].exam.id]
    assert "been updated" in site.post(field(-1, **named)).json()["issue"][0]["diagnostics"]
    assert site.exams() == [("OD", {"md": -2}), ("OS", {"md": -5})]
    site.http.delete(f"/fhir/Observation/{id}")
    assert "been deleted" in site.post(field(-1, **named)).json()["issue"][0]["diagnostics"]
    assert site.exams() == [("OS", {"md": -5})]


@pytest.mark.parametrize("mds", [(-5, -6), (-6, -5)])
def test_of_two_posted_amendments_with_no_time_the_second_stands(site, mds):
    for md in mds:
        site.post(field(md, status="amended", **NAMED))
    assert site.exams() == [("OD", {"md": mds[1]})]


@pytest.mark.parametrize(
    ("study", "right", "left", "name"),
    [
        (coded(LOINC, "86291-2"), "86301-9", "86290-4", "rnfl_mean"),
        ({"text": "Tonometry"}, "79892-6", "79893-4", "iop"),
    ],
)
def test_components_whose_codes_name_both_eyes_are_an_exam_of_each(site, study, right, left, name):
    def panel(*values, eye=None):
        parts = [{"code": coded(LOINC, code), "valueQuantity": {"value": value}} for code, value in values]
        return field(eye=eye, id="1", code=study, component=parts)

    both = (left, 61), (right, 82)
    assert site.put(panel(*both, eye="OD")).status_code == 422
    assert site.put(panel(*both)).is_success
    assert (site.exams(), site.chart().incomplete) == ([("OD", {name: 82}), ("OS", {name: 61})], False)
    site.put(panel((right, 80)))
    assert site.exams() == [("OD", {name: 80})]
    site.http.delete("/fhir/Observation/1")
    site.post(panel(*both))
    assert site.exams() == [("OD", {name: 82}), ("OS", {name: 61})]


def test_a_locally_coded_md_of_an_eye_is_held_and_not_skipped(site):
    local = piece("md", -4) | {"code": coded("urn:example:perimeter", "MD")}
    assert (site.post(local).status_code, site.chart().incomplete) == (422, True)
    del local["bodySite"]
    assert site.post(local).status_code == 200


def test_a_deleted_patient_stays_filed_under_them_for_erasure(site):
    site.put(patient(id="100234"))
    site.http.delete("/fhir/Patient/100234")
    assert resources.get(site.db, "Patient/100234").patient_id == who().id


def test_locations_are_at_the_public_address(site):
    site.configure(public_url="https://eyes.example/isopter")
    assert site.post(field()).headers["Location"].startswith("https://eyes.example/isopter/fhir/Observation/")


def test_both_eyes_survive_conditional_puts_to_one_identifier(site):
    url = "Observation?identifier=urn:x|VF1"
    both = [entry(field(md, eye, **NAMED), "PUT", url) for md, eye in ((-1, "OD"), (-2, "OS"))]
    assert site.post(bundle(*both, type="transaction")).status_code == 200
    assert site.put(field(-3, effectiveDateTime="2021-03-01", **NAMED), url).status_code == 200
    assert site.exams() == [("OD", {"md": -3}), ("OS", {"md": -2})]


def test_both_eyes_survive_conditional_puts_of_reports(site):
    for md, eye in (-1, "OD"), (-2, "OS"), (-3, "OD"):
        site.put(
            report("#a", contained=[piece("md", md, eye, id="a")], **NAMED), "DiagnosticReport?identifier=VF1"
        )
    assert site.exams() == [("OD", {"md": -3}), ("OS", {"md": -2})]


@pytest.mark.parametrize(
    "condition", ["identifier=", "identifier=urn:x%7C", "_format=json", "code=1&patient="]
)
def test_a_condition_with_no_value_cannot_replace_another_patients_exam(site, condition):
    replies = [site.put(field(subject=mrn(number)), f"Observation?{condition}") for number in "12"]
    assert [reply.status_code for reply in replies] == [400, 400]
    assert site.states() == ["held", "held"]


def test_a_correction_is_not_lost_to_a_conditional_create(site):
    for md, status in (-1, "final"), (-1, "final"), (-2, "corrected"):
        site.post(field(md, status=status, **NAMED), **{"If-None-Exist": "identifier=urn:x|VF1"})
    assert site.exams() == [("OD", {"md": -2})]


def test_two_writes_to_one_resource_in_a_transaction_are_refused(site):
    reply = site.post(bundle(*(entry(field(md, id="1"), "PUT") for md in (-1, -2)), type="transaction"))
    assert (reply.status_code, site.exams()) == (409, [])


def test_a_transaction_resolves_its_uuids_and_later_messages_can_use_its_locations(site):
    who, eye, md = urn(), urn(), urn()
    sent = bundle(
        entry(patient(), full_url=who),
        entry(structure("7771000", who), full_url=eye),
        entry(piece("md", -4, subject=ref(who), bodySite=behind(eye)), full_url=md),
        entry(blood_pressure()),
        type="transaction",
    )
    responses = [one["response"] for one in site.post(sent).json()["entry"]]
    assert [one["status"] for one in responses] == ["201 Created"] * 3 + ["200 OK"]
    who, eye, md = (one["location"] for one in responses[:3])
    assert [site.http.get(f"/fhir/{one}").status_code for one in (who, eye, md)] == [200] * 3
    psd = site.post(piece("psd", 3, subject=ref(who), bodySite=behind(eye))).headers["Location"]
    assert site.post(report(md, psd, subject=ref(who), code=coded(SCT, "103752008", text="10-2"))).is_success
    assert site.exams() == [("OS", {"md": -4, "psd": 3})]
    assert (site.chart().exams[0].exam.pattern, site.chart().person.family) == ("10-2", "Sample")


def test_a_refused_transaction_is_held_whole_until_it_is_sent_right(either_site):
    site, good = either_site, entry(field(id="1"), "PUT")
    reply = site.post(bundle(good, entry(field(-2, None, id="2"), "PUT"), type="transaction"))
    assert reply.status_code == 422
    assert reply.json()["issue"][0]["expression"] == ["Bundle.entry[1].resource"]
    assert (site.states(), site.exams(), site.chart().incomplete) == (["held"], [], True)
    assert site.http.get("/fhir/Observation/1").status_code == 404
    assert site.post(bundle(good, entry(field(-2, "OS", id="2"), "PUT"), type="transaction")).is_success
    assert (len(site.exams()), site.chart().incomplete) == (2, False)


def test_a_batch_answers_for_each_entry(site):
    site.put(field(-9, "OS", id="old"))
    entries = (
        entry(field()),
        entry(field(eye=None)),
        entry(None, "DELETE", "Observation/old"),
        entry(None, "GET", "Patient"),
    )
    reply = site.post(bundle(*entries, type="batch")).json()
    assert [one["response"]["status"][:3] for one in reply["entry"]] == ["201", "422", "200", "422"]
    assert site.exams() == [("OD", {"md": -4.1})]


@pytest.mark.parametrize("named", [{}, NAMED])
def test_a_refused_exam_marks_the_patient_until_it_is_sent_right(site, named):
    assert site.post(field(eye=None, **named)).status_code == 422
    assert site.chart().incomplete
    site.post(field(**named))
    assert not site.chart().incomplete


def test_an_unreadable_exam_with_no_name_is_not_cleared_by_another_visit_or_the_other_eye(site):
    site.post(field(effectiveDateTime="2019-01-01"))
    site.post(field(99))
    site.post(field(eye="OS"))
    assert site.chart().incomplete


def test_a_refused_update_leaves_the_last_version(site):
    site.put(field(id="1"))
    assert site.put(field(99, id="1")).status_code == 422
    assert site.http.get("/fhir/Observation/1").json() == field(id="1")
    site.put(field(id="1"))
    assert (site.exams(), site.chart().incomplete) == ([("OD", {"md": -4.1})], False)


def test_an_exam_that_comes_before_its_patient_and_eye_waits_for_them(either_site):
    site = either_site
    early = site.put(field(id="1", subject=ref("Patient/123456"), bodySite=behind("BodyStructure/1")))
    assert (early.status_code, site.states()) == (422, ["held"])
    assert site.put(patient(id="123456")).status_code == 201
    site.put(structure(id="1"))
    caught_up(site)
    assert (site.exams(), site.chart().incomplete) == ([("OD", {"md": -4.1})], False)


@pytest.mark.parametrize("report_first", [True, False])
def test_a_report_and_its_members_may_come_in_either_order(site, report_first):
    members = [piece("md", -4, None, id="a"), piece("psd", 3, None, id="b"), blood_pressure(id="c")]
    group = report(*members, id="r", code=coded(SCT, "103752008", text="10-2, left eye"))
    for one in [group, *members] if report_first else [*members, group]:
        site.put(one)
    caught_up(site)
    assert site.put(piece("md", -5, None, id="a")).status_code == 200
    (found,) = site.chart().exams
    assert (found.exam.eye, found.exam.pattern, found.exam.values) == ("OS", "10-2", {"md": -5, "psd": 3})
    assert not site.chart().incomplete


def test_an_amended_report_drops_what_it_no_longer_lists(site):
    for one in piece("md", -4, id="a"), report("Observation/a", id="r"), piece("md", -5, id="b"):
        site.put(one)
    site.put(report("Observation/b", id="r", status="amended"))
    assert site.exams() == [("OD", {"md": -5})]
    site.http.delete("/fhir/DiagnosticReport/r")
    assert site.exams() == []


def test_surgery_is_corrected_and_withdrawn(site):
    site.put(operation(id="1"))
    site.put(operation(eye="OS", id="1"))
    assert [surgery.eye for surgery in site.chart().surgeries] == ["OS"]
    site.put(operation(eye=None, id="1", status="entered-in-error"))
    assert site.chart().surgeries == []


def test_a_later_patient_wins(site):
    for deceased in True, False, True:
        site.post(patient(deceasedBoolean=deceased))
        assert site.chart().person.deceased is deceased


def test_ndjson_is_a_batch_whose_ids_last(site):
    def send(*lines):
        body = "\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        return site.http.post(
            "/fhir", content=body, headers={"Content-Type": "application/fhir+ndjson"}
        ).json()

    send(patient(id="1"))
    reply = send(field(id="1", subject=ref("Patient/1")), "", "{broken", blood_pressure())
    assert [one["response"]["status"][:3] for one in reply["entry"]] == ["201", "400", "200"]
    assert "line 3" in reply["entry"][1]["response"]["outcome"]["issue"][0]["diagnostics"]
    assert site.exams() == [("OD", {"md": -4.1})]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "stored"),
    [
        ("POST", "/Observation", blood_pressure(), 200, "skipped"),
        ("POST", "/Encounter", {"resourceType": "Encounter"}, 200, "skipped"),
        ("POST", "/Observation", "not FHIR", 400, "held"),
        ("POST", "/Observation", patient(), 400, "held"),
        ("PUT", "/Observation/1", field(id="2"), 400, "held"),
        ("PUT", "/Observation", field(), 400, "held"),
        ("PUT", f"/Observation/p{'0' * 20}-1", field(), 409, "held"),
        ("POST", "", {"resourceType": "Bundle"}, 422, "held"),
        ("DELETE", "/Observation?identifier=1", None, 405, None),
    ],
)
def test_every_answer_without_a_resource_is_an_operation_outcome(site, method, path, body, status, stored):
    reply = site.http.request(method, f"/fhir{path}", json=body)
    assert (reply.status_code, reply.json()["resourceType"]) == (status, "OperationOutcome")
    assert site.states() == ([stored] if stored else [])


def test_a_pdf_of_20_mb_is_taken_and_a_larger_body_is_not(site):
    pdf = [{"contentType": "application/pdf", "data": "A" * 27_000_000}]
    assert site.post(report("#a", contained=[piece("md", -4, id="a")], presentedForm=pdf)).status_code == 201
    assert site.exams() == [("OD", {"md": -4})]
    assert site.http.post("/fhir", content=b" " * (40 * 2**20 + 1)).status_code == 413
    assert site.http.post("/fhir", content=(b" " * 2**20 for _ in range(41))).status_code == 413
    assert site.post(field(), **{"Content-Type": "application/fhir+xml"}).status_code == 415


@pytest.mark.parametrize(("member", "status"), [("#a", 201), ("Observation/missing", 422)])
def test_a_large_body_is_stored_once_and_as_sent_even_if_it_is_held(either_site, member, status):
    pdf = [{"contentType": "application/pdf", "data": "A" * 2_000_000}]
    sent = report(member, contained=[piece("md", -4, id="a")], presentedForm=pdf)
    assert either_site.post(sent).status_code == status
    either_site.post(sent)
    (stored,) = messages.bodies(either_site.db, [one.id for one in either_site.messages()]).values()
    assert unpack(stored)[1] == json.dumps(sent).encode()


def test_writing_needs_the_send_scope(site):
    reader = {"Authorization": f"Bearer {tokens.create(site.db, 'reader', [tokens.Scope.READ])}"}
    assert [site.post(field(), path, **reader).status_code for path in ("/Observation", "", "/hook")] == [
        403
    ] * 3
    assert site.messages() == []


def version(number, md, **more):
    return field(md, id="1", meta={"versionId": str(number), "lastUpdated": "2022-01-01T00:00:00Z"}, **more)


def test_the_hook_answers_with_the_resource_and_believes_the_servers_order(site):
    for path in "hook/Observation/1", "hook/Observation/1", "hook/Observation/1/_history/2":
        reply = site.put(version(2, -2), path)
        assert (reply.status_code, reply.json()["resourceType"]) == (200, "Observation")
    assert site.put(version(1, -1, subject=mrn("2")), "hook/Observation/1").json()["resourceType"]
    assert (site.exams(), site.exams("2"), site.states()) == ([("OD", {"md": -2})], [], ["read"])
    assert site.chart().exams[0].source == "Observation/1"
    site.http.delete("/fhir/hook/Observation/1")
    assert site.exams() == []


def test_the_hook_does_not_make_the_server_retry_what_is_held(site):
    assert site.put(version(1, -1, eye=None), "hook/Observation/1").status_code == 200
    assert site.post(bundle(entry(version(2, -2), "PUT"), type="transaction"), "/hook").status_code == 200
    assert (site.states(), site.exams(), site.chart().incomplete) == (
        ["held", "read"],
        [("OD", {"md": -2})],
        False,
    )


def test_isopters_own_copy_is_known_even_without_its_tag(site):
    site.post(field())
    (shown,) = site.http.get("/fhir/Observation").json()["entry"]
    assert site.put(shown["resource"], f"hook/Observation/{shown['resource']['id']}").status_code == 200
    assert site.states() == ["read"]


def test_every_reply_is_valid_fhir(site, validator):
    replies = [
        site.post(field(eye=None)),
        site.post(blood_pressure()),
        site.post(bundle(entry(field()), entry(field(eye=None)), type="batch")),
        site.post(bundle(entry(field(-1)), type="transaction")),
    ]
    assert [validator.errors(reply.json()) for reply in replies] == [[]] * 4
