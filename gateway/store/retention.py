"""Letting raw messages expire. What was read from them stays, so every eye keeps its history."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from pydantic import Field

from gateway.record.messages import State
from gateway.settings import Section, Settings
from gateway.store import audit, notes
from gateway.store.database import Database
from gateway.store.schema import eyes, facts, messages, outbox, patients

_BATCH = 200
_PROGRESS = "retention"  # this sweep's last message, and how many it has removed
_m = messages.c
_of_message = facts.c.message_id == _m.id
_unassessed = facts.join(patients, patients.c.id == facts.c.patient_id)
_undelivered = facts.join(eyes, eyes.c.patient_id == facts.c.patient_id).join(
    outbox, outbox.c.eye_id == eyes.c.id
)
_FINISHED = (
    ~sa.exists().select_from(_unassessed).where(_of_message, patients.c.revision > patients.c.assessed),
    ~sa.exists().select_from(_undelivered).where(_of_message, outbox.c.revision > outbox.c.delivered),
)


class Retention(Section):
    retention_days: int | None = Field(default=None, ge=1, le=100_000)  # for ever, if unset


def expire(db: Database, settings: Settings) -> int:
    """Remove one batch of old bodies, and say how many. Call it until it returns 0."""
    if (days := settings.section(Retention).retention_days) is None:
        return 0
    old = (
        _m.received < datetime.now(UTC) - timedelta(days),
        _m.body.is_not(None),
        _m.state != State.HELD.value,
    )
    # A message that was never read in full may be sent again after a fix, and must not pass for a duplicate.
    spent = sa.cast(sa.cast(_m.id, sa.Text), sa.LargeBinary)
    digest = sa.case((_m.state == State.READ.value, _m.digest), else_=spent)
    after, total = notes.get(db, _PROGRESS) or (0, 0)
    oldest = sa.select(_m.id).where(*old).order_by(_m.id).limit(_BATCH)
    while ids := db.values(oldest.where(_m.id > after)):
        with db.write() as connection:
            # _FINISHED is checked only here: in the search for ids, PostgreSQL would join whole tables.
            update = messages.update().where(_m.id.in_(ids), *old, *_FINISHED)
            removed = connection.execute(update.values(body=None, reply=None, digest=digest)).rowcount
            if removed:
                notes.write(db, connection, _PROGRESS, [ids[-1], total + removed])
                return removed
        after = ids[-1]
    if total:
        audit.record(db, "retention", "expire", detail=f"{total} bodies over {days} days old")
        notes.remove(db, _PROGRESS)
    return 0
