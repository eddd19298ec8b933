"""The FHIR API and write-back, beside HAPI FHIR's JPA server on in-memory H2.

    uv run python -m benchmarks.fhir

Write-back is set against a bare client, which posts the same transactions ready-made, on as many
connections. Both servers are then asked the same questions about the same results.
"""

import asyncio
import itertools
import json
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httptools
import httpx
import msgspec
import structlog
import uvloop

from benchmarks import load, pipeline
from gateway.fhir import parcel, resources
from gateway.identity import Authorities, Person
from gateway.settings import Settings
from gateway.store import search
from ml.results import Model
from tests.support.gateway import TOKEN
from tests.support.hapi import Hapi
from workers.deliver import LARGEST_BATCH, Deliverer

FIELDS_A_ROUND = 1000
ROUNDS = 3  # the first only warms the JVM
WRITERS, READERS = 4, 16
SECONDS = 3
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
    headers = {"Content-Type": "application/fhir+json", "Prefer": "return=minimal"}
    with httpx.Client(headers=headers, timeout=600) as http, ThreadPoolExecutor(WRITERS) as threads:
        start = time.perf_counter()
        list(threads.map(lambda body: http.post(url, content=body).raise_for_status().status_code, bodies))
        return time.perf_counter() - start


def _in_batches(items):
    return [items[start : start + LARGEST_BATCH] for start in range(0, len(items), LARGEST_BATCH)]


def write_back(gateway, url):
    """Eyes a second, and the results that were written."""
    db, authorities = gateway.database(), Authorities(Settings())
    seconds, written, eyes = {"Isopter": 0.0, "HAPI": 0.0}, {}, 0
    for number in range(ROUNDS):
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
            return parcel.pack(
                version, subject, parcel.Remote(url), frozenset(Model), False, None
            ).writes.values()

        bodies = [_twin(_transaction(itertools.chain(*map(packed, batch)))) for batch in _in_batches(fresh)]
        # They take turns to go first, since the server slows as it fills.
        for client in sorted(seconds, reverse=number % 2 == 0):
            taken = _post(url, bodies) if client == "HAPI" else _deliver(db, url, len(fresh))
            seconds[client] += taken if number else 0
        eyes += len(fresh) if number else 0
    return {client: round(eyes / taken, 1) for client, taken in seconds.items()}, list(written.values())


def _deliver(db, url, eyes):
    with mock.patch.dict(os.environ, ISOPTER_FHIR_URL=url, ISOPTER_FHIR_CONNECTIONS=str(WRITERS)):
        (route,) = Deliverer(db, Settings()).routes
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


def per_second(port, paths, headers=""):
    """Requests a second, each checked for a RiskAssessment. The client is bare, since it shares the cores."""
    requests = itertools.cycle(
        f"GET /fhir/{path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode() for path in paths
    )

    async def connection(until):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        count = 0
        while time.perf_counter() < until:
            writer.write(next(requests))
            answer = _Answer()
            while not answer.whole:
                answer.parser.feed_data(await reader.read(2**20) or b"closed")
            if b"qualitativeRisk" not in b"".join(answer.body):
                raise RuntimeError(f"no result: {answer.body[:1]}")
            count += 1
        writer.close()
        return count

    async def everyone():
        start = time.perf_counter()
        counts = await asyncio.gather(*(connection(start + SECONDS) for _ in range(READERS)))
        return round(sum(counts) / (time.perf_counter() - start))

    uvloop.run(everyone())  # to warm up
    return uvloop.run(everyone())


def measure() -> dict[str, dict[str, float]]:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with (
        tempfile.TemporaryDirectory() as folder,
        Hapi(folder, options=[]) as hapi,
        pipeline.running() as gateway,
    ):
        rates, versions = write_back(gateway, hapi.url)
        table = {"write-back, eyes/s (HAPI: from a bare client)": rates}
        names = [
            {"eye": v.eye_id, "patient": v.result.patient.id, "number": v.result.patient.number}
            for v in versions
        ]
        for name, request in REQUESTS.items():
            paths, theirs = [request.format(**one) for one in names], httpx.URL(hapi.url).port
            table[f"{name}, requests/s"] = {
                "Isopter": per_second(
                    gateway.settings["http_port"], paths, f"Authorization: Bearer {TOKEN}\r\n"
                ),
                "HAPI": max(per_second(theirs, paths, f"Cache-Control: {fresh}\r\n") for fresh in FRESH),
            }
    return table


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
