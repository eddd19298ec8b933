"""The same rates with 100,000 and with 1,000,000 exams stored, on both databases."""

import time

from benchmarks import load, pipeline
from tests.support.gateway import Gateway

SAMPLE = 24_000


def _searches_per_second(gateway: Gateway) -> int:
    start = time.perf_counter()
    for number in range(1000):
        query = f"patient.identifier=FILL0N{number % 50}-{number % 97}&method=progression"
        gateway.http.get(f"/fhir/RiskAssessment?{query}").raise_for_status()
    return round(1000 / (time.perf_counter() - start))


def _megabytes_stored(gateway: Gateway) -> int:
    db = gateway.database()
    if db.is_sqlite:
        return round((gateway.folder / "data/isopter.db").stat().st_size / 1e6)
    with db.read() as connection:
        return round(connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar() / 1e6)


def grow(name: str, workers: int) -> dict[str, dict[str, float]]:
    table, stored = {}, 0
    with pipeline.running(workers) as gateway:
        for step, size in enumerate((100_000, 1_000_000)):
            load.send(gateway.mllp_port, load.messages(size - stored, f"FILL{step}N"), 64)
            pipeline.settle(gateway)
            table[f"{name}, {size:,} exams"] = {
                "backlog, messages/s": pipeline.backlog(gateway, SAMPLE, f"B{step}N"),
                "one message, p99 ms": pipeline.latency(gateway, 100),
                "searches/s": _searches_per_second(gateway),
                **pipeline.importing(gateway, SAMPLE, f"I{step}N"),
                "reassessing, eyes/s": pipeline.reassessing(gateway),
                **pipeline.memory(gateway),
                "database MB": _megabytes_stored(gateway),
            }
            stored = size + 2 * SAMPLE
    return table


def measure() -> dict[str, dict[str, float]]:
    return grow("SQLite", 0) | grow("PostgreSQL", 1)
