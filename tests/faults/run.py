"""The fault run: `python -m tests.faults.run`. It prints one JSON object, or fails with what went wrong."""

import argparse
import contextlib
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgspec
import sqlalchemy as sa

from gateway.delivery.mllp_client import Client, NoAnswer
from gateway.store import results, schema
from gateway.store.database import StoreUnavailable
from gateway.store.status import status
from isopter.demo import clinic_messages
from tests.faults.site import Site
from tests.support.gateway import Gateway
from tests.support.programs import eventually

RESUME_SECONDS = 30
CONNECTIONS = 8
EXAMS_A_PATIENT = 35


class Engine:
    """Sends as an interface engine does: a message is never sent again once it has been accepted."""

    def __init__(self, ports):
        self.ports, self.answers = ports, Counter()
        self.give_up = threading.Event()

    def send(self, messages, seconds=0.0):
        """Spread over at least `seconds`, so that a fault meets work in flight."""
        shares = [messages[n::CONNECTIONS] for n in range(CONNECTIONS)]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            for answers in pool.map(self._connection, range(CONNECTIONS), shares, [seconds] * CONNECTIONS):
                self.answers += answers

    def _connection(self, number, messages, seconds):
        answers, start = Counter(), time.monotonic()
        with Client("127.0.0.1", self.ports[number % len(self.ports)]) as client:
            for index, message in enumerate(messages):
                time.sleep(max(0, start + seconds * index / len(messages) - time.monotonic()))
                while not self.give_up.is_set():
                    try:
                        code = client.send(message).code
                    except NoAnswer:
                        code = "none"
                    answers[code] += 1
                    if code == "AA":
                        break
                    assert code != "AE"
                    time.sleep(0.2)
        return answers


def run(folder, *, postgresql, hapi, messages, faults, outage_seconds, seed=1, **size):
    chance = random.Random(seed)
    everything = clinic_messages(-(-messages // EXAMS_A_PATIENT), seed)
    probes, everything = everything[-faults:], everything[:-faults]
    with contextlib.ExitStack() as stack:
        megabytes = 300 + len(everything) // 25
        site = Site(stack, folder, chance, postgresql=postgresql, hapi=hapi, disk_megabytes=megabytes, **size)
        db = site.gateways[0].database()
        stack.callback(db.close)
        engine = Engine([gateway.mllp_port for gateway in site.gateways])
        kinds = site.faults(outage_seconds)
        plan = [fault for _ in range(faults) for fault in chance.sample(kinds, len(kinds))][:faults]
        slowest = Counter()
        background = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(engine.give_up.set)
        for turn, fault in enumerate(plan):
            share = everything[len(everything) * turn // faults : len(everything) * (turn + 1) // faults]
            sending = background.submit(engine.send, share, 3)
            time.sleep(chance.uniform(0.3, 1.5))
            fault()
            seconds = _time_to_resume(db, engine, probes[turn], hapi)
            slowest[fault.__name__] = max(slowest[fault.__name__], round(seconds, 1))
            sending.result(600)
        eventually(lambda: (now := status(db)).pending + now.undelivered == 0, 1800, 0.5)
        eyes = _check_against_a_clean_run(db, folder, everything + probes)
        if hapi:
            _check_the_server(site)
    return {
        "messages": len(everything) + len(probes),
        "eyes": eyes,
        "faults": Counter(fault.__name__ for fault in plan),
        "answers": engine.answers,
        "slowest_to_resume_s": slowest,
    }


def _time_to_resume(db, engine, probe, delivering):
    """Until a new message is accepted, all that was waiting is assessed, and deliveries move."""
    start = time.time()
    engine.send([probe])
    accepted = time.time()
    delivered = sa.select(sa.func.sum(schema.outbox.c.delivered))
    seen = []

    def resumed():
        with contextlib.suppress(StoreUnavailable), db.read() as connection:
            now = status(db)
            seen.append(connection.scalar(delivered))
            moving = not delivering or not now.undelivered or seen[-1] != seen[0]
            return moving and not now.parked_eyes and now.oldest_pending_seconds < time.time() - accepted

    eventually(resumed, 10 * RESUME_SECONDS, 0.2)
    return time.time() - start


def _current(db):
    with db.read() as connection:
        ids = list(connection.scalars(sa.select(schema.eyes.c.id)))
    return {name: results.current(db, [name])[name].result for name in ids}


def _check_against_a_clean_run(db, folder, messages):
    with Gateway(folder / "clean") as clean:
        Engine([clean.mllp_port]).send(messages)
        clean.settle(1800)
        expected = _current(clean.database())
    with db.read() as connection:
        stored = Counter(
            connection.scalars(sa.select(schema.messages.c.body).where(schema.messages.c.state == "read"))
        )
    assert stored == Counter(messages), "an accepted message is lost, or stored twice"
    found = _current(db)
    assert found.keys() == expected.keys()
    for name, result in found.items():
        # Whether a Task was ever open depends on which passing states a worker happened to see.
        same = msgspec.structs.replace(result, task=None if result.task == "cancelled" else result.task)
        clean_task = None if expected[name].task == "cancelled" else expected[name].task
        assert same == msgspec.structs.replace(expected[name], task=clean_task), f"{name} differs"
        grown = [len(version.result.basis) for version in reversed(results.history(db, name))]
        assert grown == sorted(grown), f"{name} went back to an older history"
    return len(found)


def _check_the_server(site):
    ours = {r["id"]: r for r in site.gateways[0].search("RiskAssessment?_count=500")}
    theirs, url = [], f"{site.hapi.url}/RiskAssessment?_count=500"
    with httpx.Client(timeout=300, headers={"Cache-Control": "no-cache"}) as http:
        while url:
            page = http.get(url).raise_for_status().json()
            theirs += [entry["resource"] for entry in page.get("entry", [])]
            url = next((link["url"] for link in page["link"] if link["relation"] == "next"), None)
        assert sorted(r["id"] for r in theirs) == sorted(ours), "a result is missing or doubled on the server"
        for copy in theirs:
            original = ours[copy["id"]]
            assert (len(copy["basis"]), copy.get("prediction")) == (
                len(original["basis"]),
                original.get("prediction"),
            )
        for copy in theirs[:300]:
            versions = http.get(f"{site.hapi.url}/RiskAssessment/{copy['id']}/_history?_count=100").json()[
                "entry"
            ]
            grown = [len(entry["resource"]["basis"]) for entry in reversed(versions)]
            assert grown == sorted(grown), "an older result overtook a newer on the server"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--outage-seconds", type=int, default=120, help="HAPI's first outage")
    parser.add_argument("--sqlite", action="store_true", help="one gateway and its own worker, with no HAPI")
    parser.add_argument("--seed", type=int, default=1)
    options = vars(parser.parse_args())
    scaled_out = not options.pop("sqlite")
    folder = Path(tempfile.mkdtemp(prefix="isopter-faults-"))
    print(f"Logs are in {folder}", flush=True)
    report = run(folder, postgresql=scaled_out, hapi=scaled_out, **options)
    print(json.dumps(report))
    assert max(report["slowest_to_resume_s"].values()) < RESUME_SECONDS


if __name__ == "__main__":
    main()
