"""How the gateway stands: what waits, for how long, and who is working on it."""

import time
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from gateway.store import model_bundles, notes
from gateway.store.database import Database
from gateway.store.queue import PARKED
from gateway.store.schema import eyes, messages, outbox, patients

HEARTBEAT_SECONDS = 5
# Spelt out, since a bound parameter would hide the partial index from the planner.
HELD = messages.c.state == sa.literal_column("'held'")
_WORKER = "worker:"
_MISSED_BEATS = 4


class Worker(Struct):
    name: str
    device: str
    bundle: str
    seen: float


class Status(Struct):
    pending: int  # eyes whose assessment is behind their stored exams, parked ones included
    oldest_pending_seconds: float
    parked_eyes: int
    undelivered: int
    oldest_undelivered_seconds: float
    parked_deliveries: int
    held: int
    oldest_held_seconds: float
    workers: list[Worker]
    bundle: str  # the active one


class Totals(Struct):
    messages: dict[str, int]  # by state
    patients: int
    eyes: int


def status(db: Database) -> Status:
    """Cheap enough to poll: it reads only what is unfinished."""
    now = time.time()
    # A change that names no eye, such as a merge, still counts as one.
    tested_eyes = sa.case((patients.c.eyes == 3, 2), else_=1)
    pending, pending_seconds, parked_eyes = _waiting(db, patients.c.assessed, tested_eyes)
    # Read second: a result leaves the first queue and enters this one in a single commit.
    undelivered, undelivered_seconds, parked_deliveries = _waiting(db, outbox.c.delivered, sa.literal(1))
    held, first = db.rows(sa.select(sa.func.count(), sa.func.min(messages.c.id)).where(HELD))[0]
    since = db.value(sa.select(messages.c.received).where(messages.c.id == first)) if held else None
    held_seconds = round((datetime.now(UTC) - since).total_seconds(), 1) if since else 0.0
    workers = [worker for worker in _workers(db) if now - worker.seen < HEARTBEAT_SECONDS * _MISSED_BEATS]
    return Status(
        pending=pending,
        oldest_pending_seconds=pending_seconds,
        parked_eyes=parked_eyes,
        undelivered=undelivered,
        oldest_undelivered_seconds=undelivered_seconds,
        parked_deliveries=parked_deliveries,
        held=held,
        oldest_held_seconds=held_seconds,
        workers=workers,
        bundle=model_bundles.active(db) or "shipped",
    )


def totals(db: Database) -> Totals:
    by_state = sa.select(messages.c.state, sa.func.count()).group_by(messages.c.state)
    seen = sa.select(sa.func.count(eyes.c.patient_id.distinct()), sa.func.count()).where(~eyes.c.withdrawn)
    return Totals(dict(db.rows(by_state)), *db.rows(seen)[0])


def beat(db: Database, name: str, device: str, bundle: str) -> None:
    notes.put(db, _WORKER + name, msgspec.to_builtins(Worker(name, device, bundle, time.time())))
    for worker in _workers(db):
        if time.time() - worker.seen > 3600:
            sign_off(db, worker.name)


def sign_off(db: Database, name: str) -> None:
    notes.remove(db, _WORKER + name)


def _workers(db: Database) -> list[Worker]:
    return [msgspec.convert(note, Worker) for note in notes.starting_with(db, _WORKER).values()]


def _waiting(db: Database, done: sa.Column[int], weight: sa.ColumnElement[int]) -> tuple[int, float, int]:
    """How many wait, the age of the oldest that is not parked, and how many are parked."""
    table, now = done.table, time.time()
    parked = table.c.not_before == PARKED
    query = sa.select(
        sa.func.sum(weight),
        sa.func.min(sa.case((~parked, table.c.changed))),
        sa.func.sum(sa.case((parked, weight))),
    )
    count, oldest, stuck = db.rows(query.where(table.c.revision > done))[0]
    return count or 0, round(max(now - oldest, 0), 1) if oldest else 0.0, stuck or 0
