"""What reaches the hospital's server, when nothing goes wrong with the server itself."""

import json
from datetime import date

import msgspec
import pytest

from gateway.record.facts import Merge, Status, Unmerge
from gateway.record.identity import PatientId
from gateway.record.results import eye_id
from gateway.record.reviews import findings
from gateway.store import outbox, parked, record
from ml.clinical.exams import Eye
from ml.simulate.patients import Story
from tests.fhir.clinic import Clinic, reports, someone
from tests.support.facts import at, report, review, withdrawal

sqlite_alone = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def test_results_go_to_the_servers_own_patient_who_is_left_untouched(hospital):
    who = hospital.register()
    hospital.tell(*reports(who, Story.HOMONYMOUS))
    hospital.deliver()
    own, patient = hospital.http(), hospital.ids[who]
    risks = hospital.search(f"RiskAssessment?patient={patient}")
    assert len(risks) == 6 and not hospital.waiting
    for risk in risks:
        ours = own.get(f"/fhir/RiskAssessment/{risk['id']}").json()
        assert [risk[key] for key in ("prediction", "note", "status")] == [
            ours[key] for key in ("prediction", "note", "status")
        ]
        assert [f"Observation/{b['identifier']['value']}" for b in risk["basis"]] == [
            b["reference"] for b in ours["basis"]
        ]
    assert len(hospital.search(f"Provenance?target=RiskAssessment/{risks[0]['id']}")) == 1
    assert [task["status"] for task in hospital.search(f"Task?patient={patient}")] == ["requested"] * 2
    assert hospital.get(f"Patient/{patient}")["meta"]["versionId"] == "1"
    assert not hospital.search(f"Observation?patient={patient}")


@sqlite_alone
def test_hapi_finds_no_error_in_any_bundle_that_is_sent(hospital, validator):
    who = someone()
    hospital.start(fhir_create_patients=True)
    hospital.tell(*reports(who, Story.HOMONYMOUS)[:6], report("more", patient=who))
    hospital.deliver()
    hospital.start(fhir_copy_observations=True, silent_models="central-field")
    hospital.deliver()
    hospital.tell(withdrawal("more", who), Merge(patient=who, into=hospital.register()))
    hospital.deliver()
    bundles = {call.body for call in hospital.relay.calls if call.body}
    sent = b"".join(bundles)
    assert all(
        word in sent for word in (b'"Patient"', b'"cancelled"', b"entered-in-error", b'"GET"', b"SENS")
    )
    assert not [error for bundle in bundles for error in validator.errors(json.loads(bundle))]


def test_no_patient_or_several_parks_the_delivery_until_it_is_mended(hospital):
    absent, twice, fine = someone(), hospital.register(hospital.register()), hospital.register()
    hospital.register(PatientId("ELSEWHERE", absent.number))
    hospital.tell(*(report(patient=who) for who in (absent, twice, fine)))
    hospital.deliver()
    assert hospital.risk(fine) and not hospital.risk(absent) and not hospital.risk(twice)
    assert "No Patient" in hospital.parked[absent.id] and "2 Patients" in hospital.parked[twice.id]
    # HAPI would answer the same search from its cache for a minute.
    hospital.register(absent)
    parked.retry(hospital.db, parked.Work.DELIVERY)
    hospital.deliver()
    assert hospital.risk(absent) and list(hospital.parked) == [twice.id]


@sqlite_alone
def test_a_patient_who_was_merged_away_on_the_server_gets_nothing(hospital):
    hospital.start(fhir_create_patients=True)
    moved, gone = hospital.register(), someone()
    survivor = hospital.ids[moved]
    link = [{"type": "replaced-by", "other": {"reference": f"Patient/{survivor}"}}]
    for who in moved, gone:
        hospital.register(who, link=link)
        hospital.tell(report(patient=who))
    hospital.deliver()
    assert hospital.risk(moved)["subject"]["reference"] == f"Patient/{survivor}"
    assert "merged into another" in hospital.parked[gone.id]


@sqlite_alone
def test_a_number_with_search_syntax_in_it_names_one_patient(hospital):
    other = hospital.register()
    odd = hospital.register(PatientId("HOSPITAL", f"{someone().number}&a=$|b\\c é,{other.number}"))
    hospital.tell(report(patient=odd))
    hospital.deliver()
    assert hospital.risk(odd)["subject"]["reference"] == f"Patient/{hospital.ids[odd]}"


@sqlite_alone
def test_a_patient_is_created_once_and_only_if_that_is_asked_for(hospital):
    who = someone()
    hospital.tell(*reports(who, Story.SINGLE_TEST))
    hospital.deliver()
    assert not hospital.search(f"Patient?identifier={who.number}")
    hospital.start(fhir_create_patients=True)
    hospital.deliver()
    (patient,) = hospital.search(f"Patient?identifier={who.number}")
    assert (
        patient["name"][0]["family"],
        len(hospital.search(f"RiskAssessment?patient={patient['id']}")),
    ) == ("Sample", 6)


@sqlite_alone
def test_copied_exams_follow_corrections_withdrawals_and_merges(hospital):
    hospital.start(fhir_copy_observations=True)
    who, survivor = hospital.register(), hospital.register()

    def copies(patient):
        exams = hospital.search(f"Observation?patient={hospital.ids[patient]}&_sort=date")
        return [(exam["status"], exam["component"][1]["valueQuantity"]["value"]) for exam in exams]

    hospital.tell(*(report(f"K{n}", -n, who, day=date(2020 + n, 1, 1)) for n in (1, 2, 3)))
    hospital.deliver()
    hospital.relay.calls.clear()
    hospital.tell(report("K2", -2.5, who, 1, Status.CORRECTED, day=date(2022, 1, 1)), withdrawal("K3", who))
    hospital.deliver()
    assert copies(who) == [("final", -1), ("corrected", -2.5), ("entered-in-error", -3)]
    assert sum(url.startswith("Observation") for call in hospital.relay.calls for url in call.writes) == 2
    hospital.tell(Merge(patient=who, into=survivor))
    hospital.deliver()
    assert (copies(who), copies(survivor)) == (
        [("entered-in-error", -3)],
        [("final", -1), ("corrected", -2.5)],
    )
    assert all(hospital.get(basis["reference"]) for basis in hospital.risk(survivor)["basis"])


@sqlite_alone
def test_an_exam_from_the_server_is_linked_to_and_never_copied_or_withdrawn(hospital):
    hospital.start(fhir_copy_observations=True)
    who = hospital.register()
    theirs = {"resourceType": "Observation", "status": "final", "code": {"text": "MD"}}
    source = f"Observation/{hospital.server.post('Observation', json=theirs).json()['id']}"
    hospital.tell(msgspec.structs.replace(report(patient=who), source=source))
    hospital.deliver()
    assert hospital.risk(who)["basis"] == [{"reference": source}]
    hospital.server.delete(f"Provenance/{who.id}-od-provenance")
    hospital.tell(withdrawal(patient=who))
    hospital.deliver()
    assert hospital.risk(who)["status"] == "entered-in-error"
    assert hospital.get(source)["meta"]["versionId"] == "1"
    assert not hospital.search(f"Observation?patient={hospital.ids[who]}")


@sqlite_alone
def test_a_merge_withdraws_results_even_once_the_server_has_forgotten_the_number(hospital):
    who, survivor, unknown = hospital.register(), hospital.register(), someone()
    hospital.tell(*reports(who, Story.HOMONYMOUS), report(patient=unknown))
    hospital.deliver()
    old = hospital.get(f"Patient/{hospital.ids[who]}")
    hospital.server.put(f"Patient/{old['id']}", json=old | {"identifier": [{"value": "retired"}]})
    hospital.tell(Merge(patient=who, into=survivor), Merge(patient=unknown, into=survivor))
    hospital.deliver()
    assert hospital.risk(who)["status"] == "entered-in-error" and "prediction" not in hospital.risk(who)
    assert hospital.get(f"Task/{who.id}-od-review")["status"] == "cancelled"
    assert hospital.risk(survivor)["status"] == "final" and not hospital.waiting

    hospital.server.put(f"Patient/{old['id']}", json=old)
    record.decide(hospital.db, Unmerge(patient=who, into=survivor, at=at(9), by="admin"))
    hospital.assess()
    hospital.deliver()
    assert hospital.risk(who)["status"] == "final"


@sqlite_alone
def test_a_review_completes_the_task_on_the_server(hospital):
    who = hospital.register()
    hospital.tell(*reports(who, Story.HOMONYMOUS))
    hospital.deliver()
    record.decide(hospital.db, review(hospital.result(eye_id(who.id, Eye.OD)).result))
    hospital.assess()
    hospital.deliver()
    assert [hospital.get(f"Task/{who.id}-{eye}-review")["status"] for eye in ("od", "os")] == [
        "completed",
        "requested",
    ]


@sqlite_alone
def test_nothing_of_a_silent_model_is_sent_and_what_was_sent_is_cancelled(hospital):
    who = hospital.register()
    today = date.today()
    hospital.tell(
        *(
            report(f"K{n}", -2.0 - 1.5 * n, who, day=today.replace(today.year - 7 + n, day=1))
            for n in range(8)
        )
    )
    assert "rapid-worsening" in findings(hospital.result(eye_id(who.id, Eye.OD)).result.assessment)
    hospital.start(silent_models="all")
    hospital.deliver()
    assert not hospital.relay.calls and not hospital.waiting

    hospital.start(silent_models="Rapid-Worsening, central-field")
    hospital.deliver()
    assert hospital.risk(who) and not hospital.risk(who, "rapid-worsening")
    sent = b"".join(call.body for call in hospital.relay.calls if call.has_results).lower()
    assert b"rapid" not in sent and b"faster than" not in sent

    hospital.start(silent_models="all")
    hospital.deliver()
    assert hospital.risk(who)["status"] == hospital.get(f"Task/{who.id}-od-review")["status"] == "cancelled"
    assert "prediction" not in hospital.risk(who)


def test_results_stored_while_no_server_was_set_are_delivered_once_one_is(hospital):
    who, unaware = hospital.register(), Clinic(hospital.db, hospital.settings)
    for number in 1, 2:
        unaware.tell(report(f"K{number}", patient=who, day=date(2020 + number, 1, 1)))
        assert not hospital.waiting
        hospital.start()
        hospital.deliver()
        assert hospital.result_number(who) == number
    hospital.relay.calls.clear()
    hospital.start()
    hospital.deliver()
    assert not hospital.relay.calls


def test_a_resend_restores_what_the_server_lost(hospital):
    who, other = hospital.register(), hospital.register()
    hospital.tell(*reports(who, Story.HOMONYMOUS), report(patient=other))
    hospital.deliver()
    lost = [
        f"Provenance/{who.id}-od-provenance",
        f"Task/{who.id}-od-review",
        f"RiskAssessment/{who.id}-od-progression",
    ]
    for reference in lost:
        hospital.server.delete(reference).raise_for_status()
    assert (outbox.resend(hospital.db, dry_run=True), hospital.waiting) == (3, [])
    assert outbox.resend(hospital.db, [who.id]) == 2
    hospital.deliver()
    assert all(map(hospital.get, lost))
    assert hospital.risk(who, eye="os")["meta"]["versionId"] == "1"
