"""Finding stored messages, and the facts that were read from them."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from gateway.record.facts import ExamReport, Fact
from gateway.record.messages import Format, State
from gateway.store.database import Database
from gateway.store.message_rows import decode_fact
from gateway.store.schema import facts, messages, patients
from gateway.store.status import HELD


class Selection(Struct, frozen=True, omit_defaults=True):
    """Messages that meet every condition given."""

    since: datetime | None = None  # received at or after
    until: datetime | None = None  # received before
    sender: str | None = None
    patient: str | None = None  # a number, under any authority, with those merged into it
    state: State | None = None
    control_id: str | None = None
    ids: tuple[int, ...] | None = None


class Message(Struct):
    id: int
    received: datetime
    format: Format
    origin: str
    sender: str
    control_id: str
    type: str
    state: State
    cause: str
    reply: bytes | None
    size: int | None  # None once the body has expired or been erased


_SUMMARY = sa.select(
    *messages.c[Message.__struct_fields__[:-1]], sa.func.length(messages.c.body).label("size")
)


def numbered(number: str) -> sa.Select[str]:
    """The ids of the patients with this number, and of those merged into them."""
    named = sa.select(patients.c.id).where(patients.c.number == number)
    merged = sa.select(patients.c.id).where(patients.c.merged_into.in_(named))
    return sa.select(sa.union(named, merged).subquery().c.id)


def find(db: Database, selection: Selection, most: int, after: int = 0) -> list[Message]:
    """Oldest first."""
    query = _SUMMARY.where(*conditions(selection), messages.c.id > after).order_by(messages.c.id).limit(most)
    return msgspec.convert(db.rows(query), list[Message], from_attributes=True)


def extent(db: Database, selection: Selection, after: int = 0) -> tuple[int, int]:
    """How many messages are chosen, and the last one's id."""
    query = sa.select(sa.func.count(), sa.func.max(messages.c.id))
    count, last = db.rows(query.where(*conditions(selection), messages.c.id > after))[0]
    return count, last or 0


def bodies(db: Database, ids: Collection[int]) -> dict[int, bytes]:
    query = sa.select(*messages.c["id", "body"]).where(messages.c.id.in_(ids), messages.c.body.is_not(None))
    return {row.id: row.body for row in db.rows(query)}


def stored_facts(db: Database, ids: Collection[int]) -> dict[int, set[bytes]]:
    """Each message's facts, still encoded."""
    found = defaultdict(set)
    for row in db.rows(sa.select(*facts.c["message_id", "fact"]).where(facts.c.message_id.in_(ids))):
        found[row.message_id].add(row.fact)
    return found


def facts_of(db: Database, message_id: int) -> list[Fact]:
    return [decode_fact(fact) for fact in sorted(stored_facts(db, [message_id])[message_id])]


def patient_ids(db: Database, number: str) -> list[str]:
    return db.values(numbered(number))


def is_sender(sender: sa.ColumnElement[str], name: str) -> sa.ColumnElement[bool]:
    """HL7 senders are "APPLICATION|FACILITY", and the application alone names all its facilities."""
    return (sender + "|").istartswith(f"{name}|", autoescape=True)


def conditions(selection: Selection) -> list[sa.ColumnElement[bool]]:
    c = messages.c
    chosen: list[sa.ColumnElement[bool]] = []
    if selection.since:
        chosen.append(c.received >= selection.since)
    if selection.until:
        chosen.append(c.received < selection.until)
    if selection.sender:
        chosen.append(is_sender(c.sender, selection.sender))
    if selection.state:
        chosen.append(HELD if selection.state is State.HELD else c.state == selection.state.value)
    if selection.control_id:
        chosen.append(c.control_id == selection.control_id)
    if selection.ids is not None:
        chosen.append(c.id.in_(selection.ids))
    if selection.patient:
        about = sa.select(facts.c.message_id).where(facts.c.patient_id.in_(numbered(selection.patient)))
        chosen.append(c.id.in_(about))
    return chosen


_REPORTS = sa.select(facts.c.fact).where(facts.c.key.in_(sa.bindparam("wanted", expanding=True)))
_HELD_ROWS = (
    sa.select(facts.c.patient_id, messages.c.id, messages.c.body)
    .join_from(messages, facts, facts.c.message_id == messages.c.id)
    .where(HELD, messages.c.format == Format.TABLE.value, messages.c.body.is_not(None))
)


def reports(db: Database, keys: Collection[str]) -> list[ExamReport]:
    """Every stored version of these reports."""
    found = map(decode_fact, db.values(_REPORTS, {"wanted": list(keys)}))
    return [fact for fact in found if isinstance(fact, ExamReport)]


def held_rows(db: Database) -> dict[str, dict[int, bytes]]:
    """The bodies of tables' held rows, by patient id and message id."""
    found: dict[str, dict[int, bytes]] = {}
    for patient_id, message_id, body in db.rows(_HELD_ROWS):
        found.setdefault(patient_id, {})[message_id] = body
    return found
