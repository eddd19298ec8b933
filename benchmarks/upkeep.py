"""What the access check, a backup, a move, an erasure and a sweep cost, on simulated messages.

python -m benchmarks.upkeep [MESSAGES]. It runs on both databases, so it needs PostgreSQL's programs.
"""

import asyncio
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI
from msgspec.structs import replace

from gateway.formats.registry import Readers
from gateway.record.identity import Authorities, PatientId
from gateway.record.messages import Arrival, Format
from gateway.settings import Settings
from gateway.store import backup, erasure, record, retention, tokens
from gateway.store.database import Database
from gateway.store.schema import messages, patients
from gateway.web.auth.access import Caller, Scope, require
from gateway.web.context import Gateway
from tests.support.orus import fields, orus
from tests.support.servers import Postgres

REQUESTS = 2000


@contextmanager
def timed(name, count=1):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = (
        (now - then) / count * 1000 for now, then in ((time.perf_counter(), wall), (time.process_time(), cpu))
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name:<42}{wall:>10,.2f} ms {cpu:>10,.2f} ms CPU, peak so far {peak:,.0f} MB")


def fill(db, settings, count):
    bodies = orus(PatientId("HOSPITAL", "########"), fields(10))
    readings = [Readers(settings).read(Format.HL7, body) for body in bodies]
    for start in range(0, count // 10, 100):
        group = [
            Arrival(
                Format.HL7,
                body.replace(b"########", patient.number.encode()),
                replace(reading, facts=[replace(fact, patient=patient) for fact in reading.facts]),
            )
            for patient in (PatientId("HOSPITAL", f"7{n:07}") for n in range(start, start + 100))
            for body, reading in zip(bodies, readings, strict=True)
        ]
        record.commit(db, group)
    with db.write() as connection:
        connection.execute(patients.update().values(assessed=patients.c.revision))
        # In slices, since SQLite keeps a statement's undo log in memory, which would count as the peak.
        for start in range(0, count + 1, 1000):
            aged = messages.update().values(received=datetime(2020, 1, 1, tzinfo=UTC))
            connection.execute(aged.where(messages.c.id.between(start, start + 999)))


async def access(db, settings, kind):
    app, token = FastAPI(), tokens.create(db, f"reader on {kind}", [Scope.READ])
    app.state.gateway = Gateway(settings, db, None, lambda: None)

    @app.get("/open")
    async def unguarded():
        pass

    @app.get("/guarded")
    async def guarded(caller: Annotated[Caller, Depends(require(Scope.READ))]):
        caller.audit("read", ["p1"])

    async def sent(message):
        assert message.get("status", 200) == 200

    async def client(path, requests):
        headers = [(b"authorization", f"Bearer {token}".encode())]
        for _ in range(requests):
            await app(
                {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": headers},
                None,
                sent,
            )

    for path, clients in ("/open", 1), ("/guarded", 1), ("/guarded", 16):
        await client(path, 10)
        with timed(f"{path} on {kind}, {clients} at a time", REQUESTS):
            await asyncio.gather(*(client(path, REQUESTS // clients) for _ in range(clients)))


def main(count):
    with tempfile.TemporaryDirectory() as name, Postgres() as postgres:
        folder = Path(name)
        db = Database.open(settings := Settings(data_dir=folder / "data", retention_days=30))
        asyncio.run(access(db, settings, "SQLite"))
        fill(db, settings, count)
        with timed("back up SQLite"):
            backup.back_up(db, file := folder / "backup")
        print(f"{count:,} messages, {file.stat().st_size / 1e6:,.0f} MB")
        with timed("restore to SQLite"):
            backup.restore(file, Database.open(Settings(data_dir=folder / "restored")), folder)
        restored = Database.open(Settings(database_url=postgres.new_database()))
        with timed("restore to PostgreSQL"):
            backup.restore(file, restored, folder)
        asyncio.run(access(restored, settings, "PostgreSQL"))
        moved = Database.open(Settings(database_url=postgres.new_database()))
        with timed("move to PostgreSQL"):
            backup.move(db, moved)
        with timed("back up PostgreSQL"):
            backup.back_up(moved, folder / "second")
        for kind, database in ("SQLite", db), ("PostgreSQL", moved):
            with timed(f"erase a patient on {kind}"):
                plan = erasure.plan(database, Authorities(settings), PatientId("HOSPITAL", "70000001"))
                erasure.erase(database, plan, "benchmark")
            with timed(f"expire every body on {kind}"):
                assert sum(iter(partial(retention.expire, database, settings), 0)) == count - 10


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
