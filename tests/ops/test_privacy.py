"""One patient goes through every route, rightly and wrongly, and then is sought wherever they must not be."""

import base64
import json
import re
import socket
import subprocess
from datetime import date
from pathlib import Path

import httpx
import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families
from pynetdicom import AE

from gateway.formats.dicom.settings import OPV
from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from gateway.store import messages, tokens
from tests.support import fhir_input
from tests.support.gateway import Gateway
from tests.support.opv import encoded, opv
from tests.support.orus import fields, new_patient
from tests.support.programs import eventually, free_port, program
from tests.support.servers import Redis

PATIENT = PatientId("HOSPITAL", new_patient().number + "Q")
PERSON = Person("Unmistakable", "Xanthippe", date(1931, 7, 23))
EXAMS = fields(4)
SECRETS = [PATIENT.number, PATIENT.id, PERSON.family, PERSON.given, "1931-07-23", "19310723", "-13.579"]
SECRETS += [f"{exam.day:{layout}}" for exam in EXAMS for layout in ("%Y%m%d", "%Y-%m-%d")]
DOCKER = Path(__file__).parents[2] / "docker"


def leaks(text):
    return [secret for secret in SECRETS if secret.lower() in text.lower()]


@pytest.fixture(scope="module")
def run(tmp_path_factory, postgres, hapi_url):
    settings = {
        "fhir_url": hapi_url,
        "fhir_create_patients": True,
        "dicom_port": free_port(),
        "log_level": "debug",
    }
    with (
        Redis() as broker,
        Gateway(
            tmp_path_factory.mktemp("privacy"),
            database_url=postgres.new_database(),
            broker_url=broker.url,
            **settings,
        ) as gateway,
    ):
        good = [oru(exam, PATIENT, PERSON) for exam in EXAMS]
        good = [text.decode() if isinstance(text, bytes) else text for text in good]
        gateway.send(
            *good,
            good[0],
            good[0].replace("|dB|", "|Unmistakable|"),
            f"PID|1||{PATIENT.number}||Unmistakable",
        )
        subject = {"identifier": {"system": "HOSPITAL", "value": PATIENT.number}}
        for exam in (
            fhir_input.field(-13.579, subject=subject),
            fhir_input.field(PERSON.family, subject=subject),
        ):
            gateway.http.post("/fhir/Observation", json=exam)
        gateway.http.post("/fhir", content=f'{{"{PATIENT.number}": Unmistakable')
        store_dicom(gateway)
        with socket.create_connection(("127.0.0.1", gateway.settings["http_port"])) as wrong_port:
            wrong_port.sendall(good[0].encode())
            wrong_port.recv(1000)
        # With no worker yet, the jobs wait where they can be read.
        gateway.jobs = eventually(lambda: redis.from_url(broker.url).lrange("isopter", 0, -1))
        with gateway.worker() as worker:
            eventually(lambda: worker.events("delivered"), 120)
            gateway.settle()
            gateway.worker_process = worker
            yield gateway


def store_dicom(gateway):
    perimeter = AE()
    perimeter.add_requested_context(OPV, "1.2.840.10008.1.2.1")
    link = perimeter.associate("127.0.0.1", gateway.settings["dicom_port"])
    for changes in {}, {"MeasurementLaterality": "B", "SOPInstanceUID": "1.2.3"}:
        encoded(
            data := opv(
                EXAMS[0], PATIENT.number, born="19310723", PatientName="Unmistakable^Xanthippe", **changes
            )
        )
        link.send_c_store(data)
    link.release()


def metrics(gateway):
    families = text_string_to_metric_families(gateway.http.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_search_for_leaks_finds_the_patient_where_they_belong(run):
    assert {PATIENT.number, PATIENT.id, PERSON.family} <= set(
        leaks(run.http.get(f"/fhir/Patient/{PATIENT.id}").text)
    )


def test_one_id_follows_a_message_to_its_delivery(run):
    def ids(process, event):
        return {number for line in process.events(event) for number in line["message_ids"]}

    followed = ids(run, "stored") & ids(run.worker_process, "assessed") & ids(run.worker_process, "delivered")
    assert followed and followed <= {
        m.id for m in messages.find(run.database(), messages.Selection(patient=PATIENT.number), 99)
    }


def test_jobs_hold_no_patient_data(run):
    for job in run.jobs:
        arguments, keywords, _ = json.loads(base64.b64decode(json.loads(job)["body"]))
        assert (arguments, keywords, leaks(job.decode())) == ([], {}, [])


def test_metrics_count_what_came_and_hold_no_patient_data(run):
    found = metrics(run)
    counts = [found["isopter_messages_total", "hl7", state] for state in ("read", "duplicate", "held")]
    assert counts == [4, 1, 2]
    assert (found["isopter_parked", "message"], found["isopter_workers",]) == (run.status()["held"], 1)
    assert leaks(run.http.get("/metrics").text) == []


def test_a_scrape_needs_a_token_that_can_read_no_patient(run):
    monitor = {
        "Authorization": f"Bearer {tokens.create(run.database(), 'prometheus', [tokens.Scope.MONITOR])}"
    }
    assert httpx.get(f"{run.url}/metrics").status_code == 401
    assert [run.http.get(path, headers=monitor).status_code for path in ("/metrics", "/fhir/Patient")] == [
        200,
        403,
    ]


def test_prometheus_accepts_the_metrics_and_the_example_rules(run):
    promtool, rules = program("promtool"), DOCKER / "alerts.yaml"
    subprocess.run([promtool, "check", "metrics"], input=run.http.get("/metrics").content, check=True)
    subprocess.run([promtool, "check", "rules", rules], check=True)
    # The others appear only with a certificate, or once predictions have been scored.
    used = set(re.findall(r"isopter_(?!model|certificate)\w+", rules.read_text()))
    assert used <= {name for name, *_ in metrics(run)}


def test_error_pages_and_logs_hold_no_patient_data(run):
    db = run.database()
    pages = [f"/fhir/RiskAssessment?patient.identifier={PATIENT.number}", f"/console/patients/{PATIENT.id}"]
    replies = [httpx.get(run.url + page) for page in pages] + [run.http.get(f"/nowhere/{PATIENT.number}")]
    # A damaged result makes a decoder raise an exception that quotes it.
    with db.write() as connection:
        damaged = json.dumps({"patient": ["A", "1"], "assessment": {"eye": PERSON.family}}).encode()
        connection.exec_driver_sql("UPDATE results SET result = %s", (damaged,))
    replies += [httpx.get(run.url + page, headers=run.http.headers) for page in pages]
    assert [reply.status_code for reply in replies] == [401, 303, 404, 500, 500]
    assert leaks("".join(reply.text for reply in replies)) == []
    eventually(lambda: "ValidationError" in run.log)
    assert leaks(run.log + run.worker_process.log) == []
