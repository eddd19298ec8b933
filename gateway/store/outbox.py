"""The outbox: a queue with one row for each eye and destination.

- A row waits while its revision is ahead of the one delivered. It holds no result: the newest is sent.
- A result and its row are written in one commit, so no result can be stored and never queued.
- Only a worker that still holds the lease can record an attempt.
- An outage counts as no attempt, so it parks nothing however long it lasts.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from gateway.record.results import Destination
from gateway.store import message_rows, queue
from gateway.store.database import Database
from gateway.store.queue import PARKED, Lease, Queue
from gateway.store.schema import eyes, outbox

# Few enough that ACKs, which share SQLite's one writer, are not kept waiting.
_BATCH = 1000


class Delivered(NamedTuple):
    remote: Any = None
    sent: bool = True  # False if there was nothing to send


class Remedy(Enum):
    PARK = auto()  # only a person can mend it
    RETRY = auto()  # it was refused: try a few more times, and then park it
    WAIT = auto()  # it may be this eye, or an outage, so no attempt is counted


class Failed(NamedTuple):
    cause: str  # may quote the far side, so it is never logged
    remedy: Remedy


Attempt = Delivered | Failed


@cache
def queue_for(destination: Destination) -> Queue:
    return Queue(outbox.c.eye_id, outbox.c.delivered, outbox.c.destination == destination.value)


def settle(
    db: Database, destination: Destination, lease: Lease, attempted: Mapping[str, Attempt], not_before: float
) -> None:
    """End a lease. What was put off, or never tried because of an outage, waits until `not_before`."""
    waiting = queue_for(destination)
    with db.write() as connection:
        held = waiting.held(connection, lease)
        leased = {eye_id: attempt for eye_id, attempt in attempted.items() if eye_id in held}
        done = {eye_id: {"remote": o.remote} for eye_id, o in leased.items() if isinstance(o, Delivered)}
        waiting.finish(connection, lease, done)
        for eye_id, attempt in leased.items():
            if isinstance(attempt, Failed):
                cause = message_rows.text(attempt.cause, 1000)
                if attempt.remedy is Remedy.WAIT:
                    put_off = waiting.update([eye_id]).values(not_before=not_before, cause=cause)
                    connection.execute(put_off.values(attempts=lease.rows[eye_id].attempts))
                else:
                    waiting.fail(connection, lease, {eye_id: cause}, park=attempt.remedy is Remedy.PARK)
        if untried := lease.rows.keys() - attempted.keys():
            waiting.release(connection, untried & held, not_before)
            # A server that hangs outlasts leases, and each new claim counts an attempt. Undo those counts.
            lost = waiting.update(untried - held).where(outbox.c.not_before != PARKED)
            connection.execute(lost.values(attempts=0))


def resend(db: Database, patient_ids: Collection[str] | None = None, dry_run: bool = False) -> int:
    """Queue again all that was ever queued, or these patients' results. Returns how many deliveries."""
    theirs = outbox.c.eye_id.in_(sa.select(eyes.c.id).where(eyes.c.patient_id.in_(patient_ids or ())))
    chosen, count = sa.true() if patient_ids is None else theirs, 0
    for destination in Destination:
        for eye_ids in db.pages(outbox.c.eye_id, _BATCH, chosen, outbox.c.destination == destination.value):
            count += len(eye_ids)
            if not dry_run:
                _queue(db, destination, eye_ids)
    return count


def queue_all(db: Database, destination: Destination) -> None:
    """Queue every stored result, for a destination that is new or has changed."""
    for eye_ids in db.pages(eyes.c.id, _BATCH):
        _queue(db, destination, eye_ids)


def queue_missed(db: Database, destination: Destination, since: datetime) -> None:
    """Queue the results that were stored by a process that did not know of this destination."""
    its_row = (outbox.c.eye_id == eyes.c.id) & (outbox.c.destination == destination.value)
    query = sa.select(*eyes.c["id", "updated"], outbox.c.changed).outerjoin(outbox, its_row)
    query = query.where(
        eyes.c.updated >= since, outbox.c.eye_id.is_(None) | (outbox.c.revision == outbox.c.delivered)
    )
    missed = sorted(row.id for row in db.rows(query) if (row.changed or 0) < row.updated.timestamp())
    for start in range(0, len(missed), _BATCH):
        _queue(db, destination, missed[start : start + _BATCH])


def _queue(db: Database, destination: Destination, eye_ids: Sequence[str]) -> None:
    """They are queued as backlog, so that today's results go first."""
    insert = db.insert(outbox)
    raised = queue.raised(outbox, outbox.c.delivered, insert.excluded.changed, insert.excluded.backlog)
    row = {"destination": destination.value, "revision": 1, "backlog": 1, "changed": time.time()}
    with db.write() as connection:
        upsert = insert.on_conflict_do_update(index_elements=["eye_id", "destination"], set_=raised)
        connection.execute(upsert, [row | {"eye_id": eye_id} for eye_id in eye_ids])
