"""Work that keeps failing: held messages, eyes that cannot be assessed, and deliveries that are refused."""

from collections.abc import Collection
from datetime import UTC, datetime
from enum import StrEnum

import sqlalchemy as sa
from msgspec import Struct

from gateway.messages import State
from gateway.results import Destination, eye_id
from gateway.store import record, results
from gateway.store.database import Database
from gateway.store.messages import Selection, conditions
from gateway.store.queue import PARKED, PATIENTS, Lease
from gateway.store.schema import eyes, facts, messages, outbox, patients
from gateway.store.status import HELD
from ml.clinical.exams import Eye


class Work(StrEnum):
    MESSAGE = "message"
    EYE = "eye"
    DELIVERY = "delivery"


class Parked(Struct):
    work: Work
    id: str  # a message's id, a patient's id, or "destination:eye id"
    since: datetime
    about: str  # the sender and control id, or the patient's number
    cause: str
    patient_id: str | None = None


_DELIVERY = outbox.c.destination + ":" + outbox.c.eye_id
_PARKED_DELIVERY = (outbox.c.revision > outbox.c.delivered) & (outbox.c.not_before == PARKED)


def listing(db: Database, work: Work, most: int = 200) -> list[Parked]:
    """Oldest first."""
    with db.read() as connection:
        if work is Work.MESSAGE:
            waiting = sa.select(messages.c["id", "received", "sender", "control_id", "cause"]).where(HELD)
            return [
                Parked(work, str(row.id), row.received, f"{row.sender} {row.control_id}".strip(), row.cause)
                for row in connection.execute(waiting.order_by(messages.c.id).limit(most))
            ]
        if work is Work.EYE:
            query = sa.select(*patients.c["id", "changed", "number", "cause"], patients.c.id.label("patient"))
            query = query.where(PATIENTS.parked).order_by(patients.c.changed)
        else:
            query = sa.select(_DELIVERY, outbox.c.changed, patients.c.number, outbox.c.cause, patients.c.id)
            query = query.join_from(outbox, eyes, eyes.c.id == outbox.c.eye_id)
            query = query.join(patients, patients.c.id == eyes.c.patient_id)
            query = query.where(_PARKED_DELIVERY).order_by(outbox.c.changed)
        return [
            Parked(work, key, datetime.fromtimestamp(changed, UTC), number, cause or "", patient_id)
            for key, changed, number, cause, patient_id in connection.execute(query.limit(most))
        ]


def held(ids: Collection[str] | None) -> Selection:
    """The held messages named, or all of them."""
    return Selection(
        state=State.HELD, ids=None if ids is None else tuple(int(i) for i in ids if i.isdecimal())
    )


def retry(db: Database, work: Work, ids: Collection[str] | None = None) -> int:
    """Queue eyes or deliveries again: those named, or all. A held message is retried by replaying it."""
    table, chosen = (patients, _eyes(ids)) if work is Work.EYE else (outbox, _deliveries(ids))
    with db.write() as connection:
        return connection.execute(table.update().where(chosen).values(not_before=0, attempts=0)).rowcount


def dismiss(db: Database, work: Work, ids: Collection[str] | None = None) -> int:
    """Give up on those named, or on all."""
    if work is Work.MESSAGE:
        return _dismiss_messages(db, ids)
    if work is Work.EYE:
        return _dismiss_eyes(db, ids)
    with db.write() as connection:
        given_up = outbox.update().where(_deliveries(ids))
        return connection.execute(
            given_up.values(delivered=outbox.c.revision, not_before=0, attempts=0)
        ).rowcount


def _eyes(ids: Collection[str] | None) -> sa.ColumnElement[bool]:
    return PATIENTS.parked if ids is None else PATIENTS.parked & patients.c.id.in_(ids)


def _deliveries(ids: Collection[str] | None) -> sa.ColumnElement[bool]:
    return _PARKED_DELIVERY if ids is None else _PARKED_DELIVERY & _DELIVERY.in_(ids)


def _dismiss_messages(db: Database, ids: Collection[str] | None) -> int:
    """The body and the exams that were read stay. The patient's results are no longer marked incomplete."""
    chosen = sa.and_(*conditions(held(ids)))
    with db.write() as connection:
        marks = facts.delete().where(facts.c.kind == "unread")
        marks = marks.where(facts.c.message_id.in_(sa.select(messages.c.id).where(chosen)))
        patient_ids = set(connection.scalars(marks.returning(facts.c.patient_id)))
        count = connection.execute(
            messages.update().where(chosen).values(state=State.DISMISSED.value)
        ).rowcount
        record.touch(connection, patient_ids)
    return count


def _dismiss_eyes(db: Database, ids: Collection[str] | None) -> int:
    """The eye's last result is behind its exams, so it is withdrawn until the patient's next change."""
    with db.read() as connection:
        rows = {row.id: row for row in connection.execute(sa.select(patients).where(_eyes(ids)))}
        of_these = sa.select(eyes.c.id).where(eyes.c.patient_id.in_(rows))
        destinations = sa.select(outbox.c.destination).where(outbox.c.eye_id.in_(of_these)).distinct()
        sent_to = [Destination(name) for name in connection.scalars(destinations)]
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
