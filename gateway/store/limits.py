"""The limits that the stored results rest on. They live in the database, so that all workers share them."""

import msgspec

from gateway.store import charts, notes, record
from gateway.store.database import Database
from ml.verdict.limits import Limits

_IN_FORCE = "limits"
# The limits for which every patient has been queued. It lags if a worker dies while it queues them.
_QUEUED = "limits-queued"


def in_force(db: Database) -> Limits | None:
    """None until a worker has started."""
    stored = notes.get(db, _IN_FORCE)
    return None if stored is None else msgspec.convert(stored, Limits)


def adopt(db: Database, limits: Limits) -> int:
    """Put these in force, and if they are new queue every patient as backlog. Returns how many were queued.

    A worker reads the limits after it claims a batch. So a batch under the old ones was claimed before
    its patients were queued here, and they stay waiting when it is stored.
    """
    wanted = msgspec.to_builtins(limits)
    if notes.get(db, _IN_FORCE) != wanted:
        with db.write() as connection:
            notes.write(db, connection, _IN_FORCE, wanted)
            notes.write(db, connection, _QUEUED, {})
    elif notes.get(db, _QUEUED) == wanted:
        return 0
    queued = 0
    for ids in charts.patient_ids(db):
        with db.write() as connection:
            record.touch(connection, ids, backlog=True)
        queued += len(ids)
    notes.put(db, _QUEUED, wanted)
    return queued
