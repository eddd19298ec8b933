"""The whole path, from the socket to a RiskAssessment, on both databases."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import load
from gateway.delivery.mllp_client import Client
from gateway.store.status import totals
from tests.support.gateway import Gateway
from tests.support.orus import fields, new_patient, orus, risk
from tests.support.programs import eventually
from tests.support.servers import Postgres, Redis


@contextlib.contextmanager
def running(workers: int = 0) -> Iterator[Gateway]:
    """SQLite and the gateway's own worker, or PostgreSQL, Redis and this many Celery workers."""
    with contextlib.ExitStack() as stack:
        folder, settings = stack.enter_context(tempfile.TemporaryDirectory()), {}
        if workers:
            postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
            settings = {"database_url": postgres.url(), "broker_url": redis.url}
        gateway = stack.enter_context(Gateway(folder, **settings))
        for number in range(workers):
            stack.enter_context(gateway.worker(f"worker{number}"))
        eventually(lambda: len(gateway.status()["workers"]) == max(workers, 1), 120)
        yield gateway


def settle(gateway: Gateway) -> None:
    eventually(lambda: gateway.status()["pending"] == 0, 7200, 0.1)


def backlog(gateway: Gateway, count: int, name: str) -> int:
    """Messages a second, from the first byte to the last assessment."""
    bodies = load.messages(count, name)
    start = time.perf_counter()
    load.send(gateway.mllp_port, bodies, 16)
    settle(gateway)
    return round(count / (time.perf_counter() - start))


def latency(gateway: Gateway, count: int, tests: int = 1, until: threading.Event | None = None) -> float:
    """p99 in ms, from sending an eye's newest field to reading the RiskAssessment that rests on it."""
    waits = []
    with Client("127.0.0.1", gateway.mllp_port) as client:
        while len(waits) < count and not (until and until.is_set()):
            patient = new_patient()
            *earlier, newest = orus(patient, fields(tests, days_apart=min(183, 7000 // tests)))
            for message in earlier:
                client.send(message)
            if earlier:
                settle(gateway)
            time.sleep(0.05)
            start = time.perf_counter()
            client.send(newest)
            while len((risk(gateway, patient) or {}).get("basis", ())) < tests:
                time.sleep(0.002)
            waits.append(time.perf_counter() - start)
    return load.p99_ms(waits)


def reassessing(gateway: Gateway) -> int:
    """Eyes a second, the command's start included."""
    eyes = totals(gateway.database()).eyes
    start = time.perf_counter()
    gateway.run("replay", "--reassess")
    settle(gateway)
    return round(eyes / (time.perf_counter() - start))


def beside(gateway: Gateway, *command: object) -> tuple[float, float]:
    """The seconds that a command takes, and live results' p99 in ms while it runs and its work is done."""
    done, seconds = threading.Event(), []

    def work() -> None:
        try:
            start = time.perf_counter()
            gateway.run(*command)
            seconds.append(time.perf_counter() - start)
            eventually(lambda: gateway.status()["pending"] <= 1, 7200, 0.5)
        finally:
            done.set()

    threading.Thread(target=work).start()
    p99 = latency(gateway, 10**9, until=done)
    return seconds[0], p99


def megabytes(pid: int) -> int:
    return round(psutil.Process(pid).memory_info().rss / 1e6)


def memory(gateway: Gateway) -> dict[str, int]:
    worker = int(gateway.status()["workers"][0]["name"].rpartition(":")[2])
    processes = {
        "listener": gateway.process.pid,
        "commit process": gateway.child("gateway.ingest.commit_process").pid,
        "worker": worker,
    }
    return {f"{name} MB": megabytes(pid) for name, pid in processes.items()}


def importing(gateway: Gateway, count: int, name: str) -> dict[str, float]:
    path = Path(gateway.folder, "backlog.hl7")
    with path.open("wb") as file:
        file.writelines(load.messages(count, name))
    seconds, p99 = beside(gateway, "import", path)
    path.unlink()
    return {"import, messages/s": round(count / seconds), "live p99 ms beside an import": p99}


def measure() -> dict[str, dict[str, float]]:
    table = {}
    for name, workers in ("SQLite", 0), ("PostgreSQL, 1 worker", 1), ("PostgreSQL, 2 workers", 2):
        with running(workers) as gateway:
            backlog(gateway, 1000, "WARM")
            table[name] = {
                "one message, p99 ms": latency(gateway, 200),
                "an eye's 200th test, ms": latency(gateway, 2, tests=200),
                "backlog, messages/s": backlog(gateway, 24_000, "B"),
                **importing(gateway, 16_000, "I"),
                "reassessing, eyes/s": reassessing(gateway),
                **memory(gateway),
            }
            stored = sum(totals(gateway.database()).messages.values())
            seconds, p99 = beside(gateway, "replay")
            table[name] |= {"replay, messages/s": round(stored / seconds), "live p99 ms beside a replay": p99}
    return table
