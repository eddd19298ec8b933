"""What an import needs to know of the store: earlier rows of tables, and whose patients it holds."""

from collections.abc import Collection

import sqlalchemy as sa

from gateway.record.facts import ExamReport
from gateway.record.messages import Format
from gateway.store.database import Database
from gateway.store.message_rows import decode_fact
from gateway.store.schema import facts, messages, patients
from gateway.store.status import HELD

_REPORTS = sa.select(facts.c.fact).where(facts.c.key.in_(sa.bindparam("wanted", expanding=True)))
_HELD = (
    sa.select(facts.c.patient_id, messages.c.id, messages.c.body)
    .join_from(messages, facts, facts.c.message_id == messages.c.id)
    .where(HELD, messages.c.format == Format.TABLE.value, messages.c.body.is_not(None))
)


def reports(db: Database, keys: Collection[str]) -> list[ExamReport]:
    if not keys:
        return []
    found = map(decode_fact, db.values(_REPORTS, {"wanted": list(keys)}))
    return [fact for fact in found if isinstance(fact, ExamReport)]


def held(db: Database) -> dict[str, dict[int, bytes]]:
    """The bodies of the held rows, by patient id and message id."""
    found: dict[str, dict[int, bytes]] = {}
    for patient_id, message_id, body in db.rows(_HELD):
        found.setdefault(patient_id, {})[message_id] = body
    return found


def authorities(db: Database) -> list[str]:
    return sorted(db.values(sa.select(patients.c.authority).distinct()))
