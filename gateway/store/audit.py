"""The audit log: who saw which patients, and who changed what. Entries are only ever added."""

import getpass
import os
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import sqlalchemy as sa
from msgspec import Struct

from gateway.record.identity import PatientId
from gateway.store import bulk, charts, messages
from gateway.store.database import Database
from gateway.store.schema import audit

_PAGE = 2000
PATIENT_ID = re.compile("p[0-9a-f]{20}")
_INSERT = audit.insert()
Row = dict[str, object]


class Entry(Struct, frozen=True):
    id: int
    at: datetime
    actor: str
    action: str
    patients: list[str]
    detail: str

    def __str__(self) -> str:
        who = f"{len(self.patients):,} patients" if len(self.patients) > 1 else "".join(self.patients)
        parts = f"{self.at.astimezone():%Y-%m-%d %H:%M:%S}", self.actor or "-", self.action, who, self.detail
        return "  ".join(filter(None, parts))


class Filter(Struct, frozen=True, kw_only=True):
    actor: str | None = None
    action: str | None = None
    patients: tuple[str, ...] | None = None  # ids; an entry matches if it names any of them
    since: datetime | None = None
    until: datetime | None = None


def record(db: Database, actor: str, action: str, patient_ids: Iterable[str] = (), detail: str = "") -> None:
    commit(db, [row(actor, action, patient_ids, detail)])


def command(db: Database, action: str, patient_ids: Iterable[str] = (), detail: str = "") -> None:
    """An action at the command line, under the name of the system's user."""
    record(db, shell_user(), action, patient_ids, detail)


def shell_user() -> str:
    try:
        return f"shell:{getpass.getuser()}"
    except (KeyError, OSError):  # a container may run under a number that has no name
        return f"shell:{os.getuid()}"


def patient_ids(db: Database, number_or_id: str) -> tuple[str, ...]:
    """What to search for. Entries outlive an erasure, so the number need not be a stored patient's."""
    if PATIENT_ID.fullmatch(number_or_id):
        return (number_or_id,)
    possible = {PatientId(authority, number_or_id).id for authority in charts.authorities(db)}
    return tuple(possible.union(messages.patient_ids(db, number_or_id)))


def search(db: Database, wanted: Filter, limit: int = 100, before: int | None = None) -> list[Entry]:
    """Newest first. For the next page, pass the last entry's id as `before`."""
    query = sa.select(audit).order_by(audit.c.id.desc()).limit(limit)
    if before is not None:
        query = query.where(audit.c.id < before)
    if wanted.actor:
        query = query.where(audit.c.actor == wanted.actor)
    if wanted.action:
        query = query.where(audit.c.action == wanted.action)
    if wanted.patients is not None:
        named = (audit.c.patients.contains(patient, autoescape=True) for patient in wanted.patients)
        query = query.where(sa.or_(sa.false(), *named))
    if wanted.since:
        query = query.where(audit.c.at >= wanted.since)
    if wanted.until:
        query = query.where(audit.c.at < wanted.until)
    return [Entry(**found._asdict() | {"patients": found.patients.split()}) for found in db.rows(query)]


def export(db: Database, wanted: Filter) -> Iterator[Entry]:
    """Every match, newest first, without holding them all in memory or a transaction open."""
    before = None
    while page := search(db, wanted, _PAGE, before):
        yield from page
        before = page[-1].id


def table(entries: Iterable[Entry]) -> Iterator[tuple[object, ...]]:
    """A heading, and then a row for each entry."""
    yield Entry.__struct_fields__
    for e in entries:
        yield e.id, e.at.isoformat(), e.actor, e.action, " ".join(e.patients), e.detail


def row(actor: str, action: str, patient_ids: Iterable[str], detail: str) -> Row:
    named = " ".join(sorted(set(patient_ids)))
    texts = {"actor": actor, "action": action, "patients": named, "detail": detail}
    # Text that a database refuses would fail the whole group, and with it other people's requests.
    safe = {name: text.encode(errors="replace").decode().replace("\0", " ") for name, text in texts.items()}
    return {"at": datetime.now(UTC), **safe}


def commit(db: Database, rows: list[Row]) -> list[None]:
    """In the form that a GroupCommit calls."""
    with db.write() as connection:
        bulk.insert(connection, _INSERT, rows)
    return [None] * len(rows)
