"""The FHIR resources that were sent, the messages that wait for one, and the state of polling."""

import time
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from gateway.record.identity import PatientId
from gateway.record.messages import State, StoredResource
from gateway.store.database import Database
from gateway.store.schema import fhir_awaited, fhir_resources, messages, notes, patients

# A held message is always tried once more, since what it missed may have been on its way in.
FIRST_RETRY_SECONDS = 2.0
_KEPT = sa.select(fhir_resources).where(fhir_resources.c.reference == sa.bindparam("address"))
_WAKE = (
    fhir_awaited.update()
    .where(fhir_awaited.c.reference.in_(sa.bindparam("wanted", expanding=True)))
    .values(not_before=0)
)
_ANY_AWAITED = sa.select(fhir_awaited.c.message_id).limit(1)
_UNFILLED = sa.text("backfilled = 0 AND eyes > 0")  # as the partial index has it


class Waiting(Struct):
    message_id: int
    received: datetime
    body: bytes


def get(db: Database, address: str) -> StoredResource | None:
    row = db.row(_KEPT, {"address": address})
    return StoredResource(**row._asdict()) if row else None


def last_written(db: Database, addresses: Collection[str]) -> dict[str, datetime]:
    """When each of these resources was last written, if it is kept and not deleted."""
    c = fhir_resources.c
    kept = c.reference.in_(addresses), c.content.is_distinct_from(b"")
    return dict(db.rows(sa.select(c.reference, c.written).where(*kept)))


def keep(
    db: Database,
    rows: Collection[StoredResource],
    awaits: Mapping[int, Collection[str]],
    again_in: float = FIRST_RETRY_SECONDS,
) -> None:
    if rows or awaits:
        with db.write() as connection:
            write(db, connection, rows, awaits, again_in)


def write(
    db: Database,
    connection: sa.Connection,
    rows: Collection[StoredResource],
    awaits: Mapping[int, Collection[str]],
    again_in: float = FIRST_RETRY_SECONDS,
) -> None:
    """Store these versions unless later ones are there, and note what each held message still waits for."""
    latest = {row.reference: row for row in sorted(rows, key=lambda row: (row.reference, row.written))}
    waits = [
        {"message_id": message_id, "reference": address, "not_before": time.time() + again_in}
        for message_id, addresses in sorted(awaits.items())
        for address in sorted(addresses)
    ]
    if latest:
        connection.execute(_upsert(db), [msgspec.structs.asdict(row) for row in latest.values()])
        if connection.execute(_ANY_AWAITED).first():
            connection.execute(_WAKE, {"wanted": list(latest)})
    if awaits:
        connection.execute(fhir_awaited.delete().where(fhir_awaited.c.message_id.in_(awaits)))
    if waits:
        connection.execute(db.insert(fhir_awaited).on_conflict_do_nothing(), waits)


def next_waiting(db: Database, lease_seconds: float) -> Waiting | None:
    """A held message that is due to be read again."""
    c = fhir_awaited.c
    due = sa.select(c.message_id).where(c.not_before <= time.time()).order_by(c.not_before).limit(1)
    while (message_id := db.value(due)) is not None:
        held = sa.select(*messages.c["id", "received", "body"]).where(
            messages.c.id == message_id, messages.c.state == State.HELD.value, messages.c.body.is_not(None)
        )
        with db.write() as connection:
            if row := connection.execute(held).first():
                leased = fhir_awaited.update().values(not_before=time.time() + lease_seconds)
                connection.execute(leased.where(c.message_id == message_id))
                return Waiting(message_id=row.id, received=row.received, body=row.body)
            connection.execute(fhir_awaited.delete().where(c.message_id == message_id))
    return None


def repack(db: Database, message_id: int, body: bytes) -> bool:
    """The same original, with more of its references resolved. False if it has been erased meanwhile."""
    stored = messages.update().where(messages.c.id == message_id, messages.c.body.is_not(None))
    return bool(db.execute(stored.values(body=body)))


def known_patients(db: Database, ids: Collection[str]) -> list[PatientId]:
    query = sa.select(*patients.c["authority", "number"]).where(patients.c.id.in_(ids))
    return [PatientId(*row) for row in db.rows(query)]


def next_to_backfill(db: Database) -> tuple[str, PatientId] | None:
    query = sa.select(*patients.c["id", "authority", "number"]).where(_UNFILLED).limit(1)
    row = db.row(query)
    return (row.id, PatientId(row.authority, row.number)) if row else None


def backfilled(db: Database, patient_id: str) -> None:
    db.execute(patients.update().where(patients.c.id == patient_id).values(backfilled=1))


def lease(db: Database, name: str, holder: str, seconds: float) -> bool:
    """Take or renew a lease that only one worker may hold."""
    note = sa.select(notes.c.value).where(notes.c.name == name)
    mine = {"holder": holder, "until": time.time() + seconds}

    def held_by_another(value: Mapping[str, object] | None) -> bool:
        return value is not None and value["holder"] != holder and float(str(value["until"])) > time.time()

    if held_by_another(db.value(note)):
        return False
    with db.write() as connection:
        connection.execute(db.insert(notes).values(name=name, value=mine).on_conflict_do_nothing())
        if held_by_another(connection.scalar(note.with_for_update())):
            return False
        connection.execute(notes.update().where(notes.c.name == name).values(value=mine))
    return True


@cache
def _upsert(db: Database) -> sa.Executable:
    insert = db.insert(fhir_resources)
    new = insert.excluded
    return insert.on_conflict_do_update(
        index_elements=["reference"],
        set_={name: new[name] for name in StoredResource.__struct_fields__[1:]},
        where=fhir_resources.c.written <= new.written,
    )
