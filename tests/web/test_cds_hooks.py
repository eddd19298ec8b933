import uuid

import httpx

from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId
from ml.clinical.exams import Eye
from tests.support.console import falling
from tests.support.gateway import Gateway

SERVICE = "/cds-services/glaucoma-progression"


def call(clinic, number, system="https://hospital.example/mrn", **changes):
    patient = {"resourceType": "Patient", "id": "77", "identifier": [{"system": system, "value": number}]}
    body = {
        "hook": "patient-view",
        "hookInstance": "0b7a1c9e-52f4-4c0e-9d57-3f1f6f0f2a11",
        "context": {"userId": "Practitioner/1", "patientId": "77"},
        "prefetch": {"patient": patient},
    }
    return clinic.gateway.http.post(SERVICE, json=body | changes)


def test_discovery_asks_for_the_patient_and_needs_a_token(clinic):
    (service,) = clinic.gateway.http.get("/cds-services").json()["services"]
    assert (service["hook"], f"/cds-services/{service['id']}") == ("patient-view", SERVICE)
    assert service["prefetch"] == {"patient": "Patient/{{context.patientId}}"}
    assert httpx.get(f"{clinic.gateway.url}/cds-services").status_code == 401
    assert httpx.post(clinic.gateway.url + SERVICE, json={}).status_code == 401


def test_each_eye_gets_a_card_the_more_pressing_first(clinic):
    patient = clinic.admit([*falling(0), *falling(eye=Eye.OS)])
    worse, stable = call(clinic, patient.number).json()["cards"]
    assert worse["summary"].startswith("Left eye, review: Likely worsening") and len(worse["summary"]) < 140
    assert (worse["indicator"], stable["indicator"]) == ("warning", "info")
    assert "**Rapid worsening.**" in worse["detail"]
    assert worse["links"] == [
        {"label": "Open the fields", "url": clinic.gateway.url + patient.url, "type": "absolute"}
    ]


def test_the_same_number_from_another_authority_gets_no_card(clinic):
    patient = clinic.admit(falling())
    for system in "https://elsewhere.example/mrn", None:
        assert call(clinic, patient.number, system).json() == {"cards": []}


def test_a_call_that_does_not_settle_who_the_patient_is_is_refused(clinic):
    assert call(clinic, "1", prefetch=None).status_code == 412
    assert call(clinic, "1", prefetch={"patient": None}, fhirServer=clinic.gateway.url).status_code == 412
    assert call(clinic, "1", context={"patientId": "78"}).status_code == 400
    assert call(clinic, "1", context={"patientId": "../metadata"}).status_code == 400
    assert call(clinic, "1", hook="order-sign").status_code == 400


def test_without_a_prefetch_the_patient_is_read_from_the_configured_server(tmp_path, hapi_url):
    from workers.assess import Assessor

    who = PatientId("urn:oid:2.999.1", uuid.uuid4().hex)
    resource = {"resourceType": "Patient", "identifier": [{"system": who.authority, "value": who.number}]}
    created = httpx.post(f"{hapi_url}/Patient", json=resource, timeout=60).raise_for_status().json()
    body = {"hook": "patient-view", "hookInstance": str(uuid.uuid4()), "fhirServer": hapi_url}
    with Gateway(tmp_path, "--no-worker", fhir_url=hapi_url) as gateway:
        gateway.send(*(oru(exam, who) for exam in falling()))
        Assessor(gateway.database()).run()
        known, unknown = (
            gateway.http.post(SERVICE, json=body | {"context": {"patientId": name}})
            for name in (created["id"], "nobody")
        )
    assert [card["indicator"] for card in known.json()["cards"]] == ["warning"]
    assert unknown.status_code == 412
