"""A table as a queue: short committed leases, retries, and parking for what keeps failing.

A row waits while its revision is ahead of the one last done. No lock is held while the work runs.
A lease's expiry time is also its token, so a worker that has lost its lease cannot write.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from gateway.store.database import Database
from gateway.store.schema import patients

PARKED = 1e18
LEASE_SECONDS = 20.0
MAX_ATTEMPTS = 5
# A row that was in two batches that never finished may be what kills the worker, so it goes alone.
_SUSPECT = 2


class Lease(Struct):
    until: float
    rows: dict[str, sa.Row[Any]]  # by key, as they stood when claimed


class Queue:
    def __init__(self, key: sa.Column[str], done: sa.Column[int], *scope: sa.ColumnElement[bool]) -> None:
        self.key, self.done, self.table, self.scope = key, done, key.table, scope
        self.waiting = sa.and_(self.table.c.revision > done, *scope)
        self.parked = sa.and_(self.waiting, self.table.c.not_before == PARKED)
        c = self.table.c
        self._due = (
            sa.select(self.table)
            .where(self.waiting, c.not_before <= sa.bindparam("now"))
            .order_by(c.backlog, c.changed)
            .limit(sa.bindparam("most"))
        )
        self._taken = self._due.with_for_update(skip_locked=True)
        self._update_one = self.table.update().where(key == sa.bindparam("_key"), *scope)

    def claim(self, db: Database, most: int, seconds: float = LEASE_SECONDS) -> Lease:
        """Up to `most` rows, live work before backlog, and the longest waiting first."""
        c = self.table.c
        # An idle poll takes no write lock.
        if not db.rows(self._due, {"now": time.time(), "most": 1}):
            return Lease(0, {})
        with db.write() as connection:
            now = time.time()
            rows = connection.execute(self._taken, {"now": now, "most": most}).all()
            if rows and rows[0].attempts >= _SUSPECT:
                rows = rows[:1]
            else:
                # Live work does not share a batch with backlog, which would slow it.
                rows = [row for row in rows if row.attempts < _SUSPECT and row.backlog == rows[0].backlog]
            lease = Lease(now + seconds, {row._mapping[self.key]: row for row in rows})
            chosen = self.update(lease.rows)
            if rows and rows[0].attempts >= MAX_ATTEMPTS:
                cause = sa.func.coalesce(c.cause, "The worker stopped each time it took this up.")
                connection.execute(chosen.values(not_before=PARKED, cause=cause))
                return Lease(0, {})
            connection.execute(chosen.values(not_before=lease.until, attempts=c.attempts + 1))
            return lease

    def held(self, connection: sa.Connection, lease: Lease, also: Collection[str] = ()) -> set[str]:
        """Lock the lease's rows and `also`, in the order that all writers use. Returns those still leased."""
        chosen = self.key.in_([*lease.rows, *also])
        query = sa.select(self.key, self.table.c.not_before).where(chosen, *self.scope)
        rows = connection.execute(query.order_by(self.key).with_for_update())
        return {key for key, until in rows if until == lease.until and key in lease.rows}

    def finish(self, connection: sa.Connection, lease: Lease, done: Mapping[str, Mapping[str, Any]]) -> None:
        """Mark rows done at their claimed revision, and set the further columns given for each."""
        fresh = {"not_before": 0, "attempts": 0, "cause": None, "changed": time.time()}
        alike = defaultdict(list)
        for key, columns in done.items():
            row = {"_key": key, self.done.name: lease.rows[key].revision}
            alike[tuple(columns)].append({**row, **fresh, **columns})
        for rows in alike.values():
            connection.execute(self._update_one, rows)

    def fail(
        self, connection: sa.Connection, lease: Lease, causes: Mapping[str, str], park: bool = False
    ) -> None:
        """Retry after a growing pause, and park in the end. `park` is for what no retry can mend."""
        for key, cause in causes.items():
            attempts = lease.rows[key].attempts + 1
            not_before = PARKED if park or attempts >= MAX_ATTEMPTS else time.time() + 2.0 ** (attempts - 1)
            connection.execute(self.update([key]).values(not_before=not_before, cause=cause))

    def release(self, connection: sa.Connection, keys: Collection[str], not_before: float = 0) -> None:
        """Hand rows back with no attempt counted: after an outage, or to retry parked work."""
        connection.execute(self.update(keys).values(not_before=not_before, attempts=0))

    def update(self, keys: Collection[str]) -> sa.Update:
        return self.table.update().where(self.key.in_(list(keys)), *self.scope)


def raised(
    table: sa.Table,
    done: sa.Column[int],
    changed: sa.ColumnElement[float] | float,
    backlog: sa.ColumnElement[int] | int,
) -> dict[str, Any]:
    """The columns to set when a row has new work. It keeps its place, and parked work gets another chance."""
    c = table.c
    waiting, parked = c.revision > done, c.not_before == sa.literal_column(repr(PARKED))
    one, zero = sa.literal_column("1", sa.Integer), sa.literal_column("0", sa.Integer)
    return {
        "revision": c.revision + one,
        "changed": sa.case((waiting, c.changed), else_=changed),
        "backlog": sa.case((waiting & (c.backlog == zero), zero), else_=backlog),
        "not_before": sa.case((parked, zero), else_=c.not_before),
        "attempts": sa.case((parked, zero), else_=c.attempts),
    }


PATIENTS = Queue(patients.c.id, patients.c.assessed)
