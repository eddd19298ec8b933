"""Work that keeps failing: held messages, eyes that cannot be assessed, and deliveries that are refused."""

import re
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from gateway.record.messages import State
from gateway.record.results import Destination, eye_id
from gateway.record.states import Work as Work
from gateway.store import record, results
from gateway.store.audit import PATIENT_ID
from gateway.store.database import Database
from gateway.store.messages import Selection, conditions, extent, find
from gateway.store.queue import PARKED, PATIENTS, Lease
from gateway.store.schema import eyes, facts, messages, outbox, patients
from ml.clinical.exams import Eye


class Parked(Struct):
    work: Work
    id: str  # a message's id, a patient's id, or "destination:eye id"
    since: datetime
    about: str  # the sender and control id, or the patient's number
    cause: str
    patient_id: str | None = None


_BATCH = 500  # rows in one transaction, which ACKs may have to wait for
_DELIVERY = outbox.c.destination + ":" + outbox.c.eye_id
_PARKED_DELIVERY = (outbox.c.revision > outbox.c.delivered) & (outbox.c.not_before == PARKED)


def listing(db: Database, work: Work, most: int = 200) -> list[Parked]:
    """Oldest first."""
    if work is Work.MESSAGE:
        return [
            Parked(work, str(m.id), m.received, about=f"{m.sender} {m.control_id}".strip(), cause=m.cause)
            for m in find(db, held(None), most)
        ]
    query: sa.Select[*tuple[Any, ...]]
    if work is Work.EYE:
        query = sa.select(*patients.c["id", "changed", "number", "cause"], patients.c.id.label("patient"))
        query = query.where(PATIENTS.parked).order_by(patients.c.changed)
    else:
        query = sa.select(_DELIVERY, outbox.c.changed, patients.c.number, outbox.c.cause, patients.c.id)
        query = query.join_from(outbox, eyes, eyes.c.id == outbox.c.eye_id)
        query = query.join(patients, patients.c.id == eyes.c.patient_id)
        query = query.where(_PARKED_DELIVERY).order_by(outbox.c.changed)
    return [
        Parked(work, key, datetime.fromtimestamp(at, UTC), about=number, cause=cause or "", patient_id=whose)
        for key, at, number, cause, whose in db.rows(query.limit(most))
    ]


def held(ids: Collection[str] | None) -> Selection:
    """The held messages named, or all of them."""
    numbers = None if ids is None else tuple(int(i) for i in ids if re.fullmatch("[0-9]{1,18}", i))
    return Selection(state=State.HELD, ids=numbers)


def for_audit(work: Work, ids: Collection[str] | None, count: int) -> tuple[list[str], str]:
    """An entry's patients and detail. Nothing else that was typed is kept: it may be a patient's number."""
    detail = f"{count} of {'all' if ids is None else len(ids)}"
    if work is Work.MESSAGE:
        return [], " ".join([detail, *(f"message {number}" for number in held(ids).ids or ())])
    return PATIENT_ID.findall(" ".join(ids or ())), detail


def retry(db: Database, work: Work, ids: Collection[str] | None = None) -> int:
    """Queue eyes or deliveries again: those named, or all. A held message is retried by replaying it."""
    if work is Work.EYE:
        return _unpark(db, patients.c.id, _eyes(ids))
    return sum(_unpark(db, outbox.c.eye_id, chosen) for chosen in _deliveries(ids))


def dismiss(db: Database, work: Work, ids: Collection[str] | None = None) -> int:
    """Give up on those named, or on all."""
    if work is Work.MESSAGE:
        return _dismiss_messages(db, ids)
    if work is Work.EYE:
        return sum(iter(lambda: _dismiss_eyes(db, ids), 0))
    return sum(_unpark(db, outbox.c.eye_id, one, delivered=outbox.c.revision) for one in _deliveries(ids))


def _unpark(db: Database, key: sa.Column[str], chosen: sa.ColumnElement[bool], **columns: object) -> int:
    with db.write() as connection:
        # The rows are locked in the order of their keys, as every writer does.
        connection.execute(sa.select(key).where(chosen).order_by(key).with_for_update())
        update = key.table.update().where(chosen).values(not_before=0, attempts=0, **columns)
        return connection.execute(update).rowcount


def _eyes(ids: Collection[str] | None) -> sa.ColumnElement[bool]:
    return PATIENTS.parked if ids is None else PATIENTS.parked & patients.c.id.in_(ids)


def _deliveries(ids: Collection[str] | None) -> list[sa.ColumnElement[bool]]:
    """A destination at a time, since no two writers agree on an order across them."""
    chosen = _PARKED_DELIVERY if ids is None else _PARKED_DELIVERY & _DELIVERY.in_(ids)
    return [chosen & (outbox.c.destination == destination.value) for destination in Destination]


def _dismiss_messages(db: Database, ids: Collection[str] | None) -> int:
    """The body and the exams that were read stay. The patient's results are no longer marked incomplete."""
    selection, count = held(ids), 0
    # A message that is held after this moment is left alone: whoever dismisses these has not seen it.
    chosen = sa.select(messages.c.id).where(*conditions(selection), messages.c.id <= extent(db, selection)[1])
    while True:
        with db.write() as connection:
            # Messages, then facts, then patients, as a replay locks them.
            batch = list(connection.scalars(chosen.order_by(messages.c.id).limit(_BATCH).with_for_update()))
            if not batch:
                return count
            dismissed = messages.update().where(messages.c.id.in_(batch))
            count += connection.execute(dismissed.values(state=State.DISMISSED.value)).rowcount
            marks = facts.delete().where(facts.c.kind == "unread", facts.c.message_id.in_(batch))
            record.touch(connection, set(connection.scalars(marks.returning(facts.c.patient_id))))


def _dismiss_eyes(db: Database, ids: Collection[str] | None) -> int:
    """One batch. An eye's result is behind its exams, so it is withdrawn until the patient's next change."""
    rows = {row.id: row for row in db.rows(sa.select(patients).where(_eyes(ids)).limit(_BATCH))}
    of_these = sa.select(eyes.c.id).where(eyes.c.patient_id.in_(rows))
    destinations = sa.select(outbox.c.destination).where(outbox.c.eye_id.in_(of_these)).distinct()
    sent_to = [Destination(name) for name in db.values(destinations)]
    # A fellow eye that was assessed keeps its result. A cause that names no eye is a worker's crash.
    sound = [
        eye_id(patient_id, eye)
        for patient_id, row in rows.items()
        for eye in Eye
        if row.cause.startswith(f"{eye.fellow}: ") and f"\n{eye}: " not in row.cause
    ]
    kept = {name: version.result for name, version in results.current(db, sound).items()}
    results.save(db, Lease(PARKED, rows), {}, kept, {}, sent_to)
    return len(rows)
