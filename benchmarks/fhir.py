"""The FHIR API and write-back, beside HAPI FHIR's JPA server on in-memory H2.

    uv run python -m benchmarks.fhir

Write-back is set against a bare client, which posts the same transactions ready-made, on as many
connections. Both servers are then asked the same questions about the same results, and are sent
the same Observations. Isopter's worker assesses those meanwhile, on the same cores.
"""

import asyncio
import itertools
import json
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import httptools
import httpx
import msgspec
import structlog
import uvloop

from benchmarks import load, pipeline
from gateway.delivery import destinations, write_plan
from gateway.formats.fhir import resources
from gateway.formats.fhir.observation import observation
from gateway.formats.fhir.terms import FHIR_JSON
from gateway.record.facts import Status
from gateway.record.identity import Authorities, PatientId, Person
from gateway.settings import Settings
from gateway.store import outbox, search
from ml.results import Model
from ml.simulate import clinic
from tests.support.gateway import TOKEN
from tests.support.hapi import Hapi
from workers.deliver import LARGEST_BATCH, Route

FIELDS_A_ROUND = 2000  # about 400 eyes
# HAPI's rate climbs for about eight rounds, and then still varies by a quarter from one to the next.
ROUNDS, WARMING_ROUNDS = 20, 8
WRITERS, CLIENTS = 4, 16
SECONDS = 3
BEARER = f"Authorization: Bearer {TOKEN}\r\n"
_COPIES = itertools.count()
REQUESTS = {
    "read": "RiskAssessment/{eye}-rapid-worsening",
    "one patient, one model": "RiskAssessment?patient.identifier={number}&method=rapid-worsening",
    "one patient, every model": "RiskAssessment?patient={patient}",
    "the 100 at highest risk": "RiskAssessment?method=rapid-worsening&_sort=-probability&_count=100",
}
# HAPI would answer a repeated search from a cache up to a minute old. It gets the better of two ways not to.
FRESH = ("no-cache", "no-cache, no-store, max-results=100")


def _transaction(every):
    entries = [
        {"resource": one, "request": {"method": "PUT", "url": f"{one['resourceType']}/{one['id']}"}}
        for one in every
    ]
    return msgspec.json.encode({"resourceType": "Bundle", "type": "transaction", "entry": entries})


def _twin(body):
    """The same, about other patients."""
    return re.sub(rb"\bp(?=[0-9a-f]{20})", b"q", body).replace(b'"value":"R', b'"value":"Q')


def _post(url, bodies):
    headers = {"Content-Type": FHIR_JSON, "Prefer": "return=minimal"}
    with httpx.Client(headers=headers, timeout=600) as http, ThreadPoolExecutor(WRITERS) as threads:
        start = time.perf_counter()
        list(threads.map(lambda body: http.post(url, content=body).raise_for_status().status_code, bodies))
        return time.perf_counter() - start


def _in_batches(items):
    return [items[start : start + LARGEST_BATCH] for start in range(0, len(items), LARGEST_BATCH)]


def write_back(gateway, url):
    """Eyes a second over the warmed rounds, and the results that were written."""
    db, authorities = gateway.database(), Authorities(Settings())
    route = Route(db, *destinations.configured(db, Settings(fhir_url=url, fhir_connections=WRITERS)))
    rates, written = {"Isopter": [], "HAPI": []}, {}
    for number in range(ROUNDS):
        began = datetime.now(UTC)
        load.send(gateway.mllp_port, load.messages(FIELDS_A_ROUND, f"R{number}N"), 16)
        pipeline.settle(gateway)
        stored = [hit.version for hit in search.eye_parts(db, ["all"], [], [], None, 10**6)]
        fresh = [version for version in stored if version.eye_id not in written]
        written |= {version.eye_id: version for version in fresh}
        patients = [
            resources.patient(who, Person(), authorities) for who in {v.result.patient for v in fresh}
        ]
        registrations = [_transaction(batch) for batch in _in_batches(patients)]
        device = _transaction([resources.device(fresh[0].result.assessment.bundle)])
        _post(url, [device, *registrations, *map(_twin, registrations)])

        def packed(version):
            subject = resources.subject(version.result.patient, authorities)
            return write_plan.plan_writes(
                version, subject, write_plan.Remote(url), frozenset(Model), False, None
            ).writes.values()

        bodies = [_twin(_transaction(itertools.chain(*map(packed, batch)))) for batch in _in_batches(fresh)]
        outbox.queue_missed(db, route.destination, began)
        # They take turns to go first, since the server slows as it fills.
        for client in sorted(rates, reverse=number % 2 == 0):
            seconds = _post(url, bodies) if client == "HAPI" else _deliver(route, len(fresh))
            rates[client].append(len(fresh) / seconds)
    means = {who: round(statistics.harmonic_mean(each[WARMING_ROUNDS:]), 1) for who, each in rates.items()}
    return means, list(written.values())


def _deliver(route, eyes):
    start = time.perf_counter()
    while eyes > 0:
        eyes -= route.run() or time.sleep(0.05) or 0
    return time.perf_counter() - start


class _Answer:
    def __init__(self):
        self.body, self.whole, self.parser = [], False, httptools.HttpResponseParser(self)

    def on_body(self, body):
        self.body.append(body)

    def on_message_complete(self):
        self.whole = True


def gets(paths, headers):
    return itertools.cycle(
        f"GET /fhir/{path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode() for path in paths
    )


def posts(path, templates, headers):
    """Each pass over the templates is about new patients, so nothing is a resend."""
    head = f"POST /fhir{path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Type: {FHIR_JSON}\r\n".encode()
    for copy in _COPIES:
        for template in templates:
            body = template.replace(b"@COPY@", b"C%d" % copy)
            yield b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body)


def observations():
    """By what is measured: where to post, and the bodies."""
    fields, indices, charts = [], [], []
    for number, eyes in enumerate(clinic(40, 7, date.today())):
        who = PatientId("HOSPITAL", f"@COPY@-{number}")
        named = {"identifier": resources.patient_identifier(who, Authorities(Settings()))}
        person = Person("Simulated", "Patient", eyes[0].birth_date, sex=eyes[0].sex)
        patient = resources.patient(who, person, Authorities(Settings())) | {"id": f"@COPY@-{number}"}
        exams = [exam for eye in eyes for exam in eye.exams if exam.sensitivity][: 2 * load.FIELDS_AN_EYE]
        if len(exams) < 2 * load.FIELDS_AN_EYE:
            continue
        chart = [patient]
        for exam in exams:
            name = f"@COPY@-{len(fields)}"
            bare = msgspec.structs.replace(exam, sensitivity=None, total_deviation=None)
            fields.append(msgspec.json.encode(_as_sent(name, exam, named)))
            indices.append(msgspec.json.encode(_as_sent(name, bare, named)))
            chart.append(_as_sent(name, exam, {"reference": f"Patient/{patient['id']}"}))
        charts.append(_transaction(chart))
    return {
        "POST a field": ("/Observation", fields),
        "POST its indices alone": ("/Observation", indices),
        "a transaction of a Patient and ten fields": ("", charts),
    }


def _as_sent(name, exam, subject):
    own = {"identifier": [{"system": "urn:example:perimeter", "value": name}]}
    return observation(name, exam, Status.FINAL, subject) | own


def per_second(port, requests, expected, seconds=SECONDS):
    """Each answer is checked. The client is bare, since it shares the cores."""

    async def connection(until):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        count = 0
        while time.perf_counter() < until:
            writer.write(next(requests))
            answer = _Answer()
            while not answer.whole:
                answer.parser.feed_data(await reader.read(2**20) or b"closed")
            if answer.parser.get_status_code() >= 300 or expected not in b"".join(answer.body):
                raise RuntimeError(f"not as expected: {answer.body[:1]}")
            count += 1
        writer.close()
        return count

    async def everyone():
        start = time.perf_counter()
        counts = await asyncio.gather(*(connection(start + seconds) for _ in range(CLIENTS)))
        return round(sum(counts) / (time.perf_counter() - start), 1)

    return uvloop.run(everyone())


def warmed(port, requests, expected):
    """The best rate, once three spells in a row have gained little. A JVM on two cores warms slowly."""
    rates = [0.0]
    while len(rates) < 5 or max(rates[-3:]) > 1.05 * max(rates[:-3]):
        rates.append(per_second(port, requests, expected))
    return max(rates)


def measure() -> dict[str, dict[str, float]]:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    table = {"Isopter": {}, "HAPI": {}}
    with (
        tempfile.TemporaryDirectory() as folder,
        Hapi(folder, options=[]) as hapi,
        pipeline.running() as gateway,
    ):
        ours, theirs = gateway.settings["http_port"], httpx.URL(hapi.url).port
        rates, versions = write_back(gateway, hapi.url)
        for client, rate in rates.items():
            table[client]["write-back, eyes/s (HAPI: from a bare client)"] = rate
        names = [
            {"eye": v.eye_id, "patient": v.result.patient.id, "number": v.result.patient.number}
            for v in versions
        ]
        for name, request in REQUESTS.items():
            paths, row = [request.format(**one) for one in names], f"{name}, requests/s"
            table["Isopter"][row] = warmed(ours, gets(paths, BEARER), b"qualitativeRisk")
            ways = [gets(paths, f"Cache-Control: {fresh}\r\n") for fresh in FRESH]
            better = max(ways, key=lambda way: per_second(theirs, way, b"qualitativeRisk"))
            table["HAPI"][row] = warmed(theirs, better, b"qualitativeRisk")
        for name, (path, bodies) in observations().items():
            row, expected = f"{name}, requests/s", b"bodySite" if path else b"201 Created"
            table["Isopter"][row] = warmed(ours, posts(path, bodies, BEARER), expected)
            pipeline.settle(gateway)
            table["HAPI"][row] = warmed(theirs, posts(path, bodies, ""), expected)
    return table


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
