"""The clinic's lists of eyes."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from datetime import date, datetime
from enum import StrEnum
from typing import NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from gateway.record.facts import Merge
from gateway.record.results import FOLLOWED_FOR, TaskState
from gateway.store.database import Database
from gateway.store.message_rows import decode_fact
from gateway.store.queue import PARKED
from gateway.store.schema import eyes, facts, patients
from ml.results import FlagCode, Priority

_MOST_WORDS = 6


class View(StrEnum):
    REVIEW = "review"
    OVERDUE = "overdue"
    TEN_TWO = "ten-two"
    REVIEWED = "reviewed"
    FOLLOWED = "followed"
    APART = "apart"  # died, or last tested too long ago
    EVERYONE = "everyone"


class Order(StrEnum):
    URGENCY = "urgency"
    RAPID = "rapid"
    PROGRESSION = "progression"
    RATE = "rate"
    MD = "md"
    DUE = "due"
    TESTED = "tested"


class Query(Struct, frozen=True):
    view: View = View.REVIEW
    order: Order = Order.URGENCY
    flag: FlagCode | None = None
    patients: Sequence[str] | None = None  # their ids
    priority: Priority | None = None


class Row(NamedTuple):
    id: str
    patient_id: str
    authority: str
    number: str
    family: str | None
    given: str | None
    birth_date: date | None
    eye: str
    deceased: bool
    last_test: date
    next_test: date | None
    md: float | None
    md_rate: float | None
    progression: float | None
    progression_level: str | None
    rapid_worsening: float | None
    rapid_worsening_level: str | None
    needs_10_2: bool
    flags: str
    task: str | None
    behind: bool
    priority: str | None
    headline: str | None
    md_slope: float | None
    modelled_md: float | None


class Lag(StrEnum):
    """Why a patient's results are behind their exams."""

    WAITING = "waiting"
    PARKED = "parked"


_ORDERS = {
    Order.URGENCY: eyes.c.urgency.desc(),
    Order.RAPID: eyes.c.rapid_worsening.desc().nulls_last(),
    Order.PROGRESSION: eyes.c.progression.desc().nulls_last(),
    Order.RATE: eyes.c.md_rate.asc().nulls_last(),
    Order.MD: eyes.c.md.asc().nulls_last(),
    Order.DUE: eyes.c.next_test.asc().nulls_last(),
    Order.TESTED: eyes.c.last_test.desc(),
}
_BEHIND = patients.c.revision > patients.c.assessed
_UNPRIORITISED = eyes.c.priority.is_(None) & ~eyes.c.withdrawn
_COLUMNS = {**patients.c, **eyes.c, "behind": _BEHIND | _UNPRIORITISED}
_ROWS = sa.select(*(_COLUMNS[name] for name in Row._fields)).join_from(
    eyes, patients, patients.c.id == eyes.c.patient_id
)


def searchable(*parts: str | None) -> str:
    """So that "o'neill" finds ONéill on either database."""
    letters = unicodedata.normalize("NFKD", " ".join(filter(None, parts))).casefold()
    return re.sub(r"[^\w ]|_", "", " ".join(letters.replace(",", " ").split()))


def _views() -> dict[View, sa.ColumnElement[bool]]:
    today = date.today()
    followed = ~eyes.c.deceased & (eyes.c.last_seen >= today - FOLLOWED_FOR)
    return {
        View.REVIEW: eyes.c.task == TaskState.OPEN.value,
        View.OVERDUE: (eyes.c.next_test < today) & followed,
        View.TEN_TWO: eyes.c.needs_10_2 & followed,
        View.REVIEWED: eyes.c.task == TaskState.REVIEWED.value,
        View.FOLLOWED: followed,
        View.APART: ~followed,
        View.EVERYONE: sa.true(),
    }


def named(db: Database, search: str, most: int) -> list[str]:
    """The patients whose name or number holds every word. A retired number finds its survivor."""
    words = searchable(search).split()[:_MOST_WORDS]
    query = sa.select(sa.func.coalesce(patients.c.merged_into, patients.c.id)).limit(most)
    with db.read() as connection:
        return list(connection.scalars(query.where(*map(patients.c.search.contains, words)))) if words else []


def _conditions(query: Query) -> list[sa.ColumnElement[bool]]:
    chosen = [~eyes.c.withdrawn]
    if query.flag:
        chosen.append(eyes.c.flags.contains(f" {query.flag} "))
    if query.priority:
        chosen.append(eyes.c.priority == query.priority.value)
    if query.patients is not None:
        chosen.append(eyes.c.patient_id.in_(query.patients))
    return chosen


def counts(db: Database, query: Query) -> dict[View, int]:
    """How many eyes each view holds, under the query's filters."""
    views = _views()
    counted = [view for view in views if view is not View.APART]
    tally = sa.select(*(sa.func.count().filter(views[view]) for view in counted)).select_from(eyes)
    with db.read() as connection:
        found = dict(zip(counted, connection.execute(tally.where(*_conditions(query))).one(), strict=True))
    return found | {View.APART: found[View.EVERYONE] - found[View.FOLLOWED]}


def find(db: Database, query: Query, most: int | None = None, skip: int = 0) -> list[tuple[str, str]]:
    """The id of each eye and of its patient, in order."""
    chosen = sa.select(*eyes.c["id", "patient_id"]).where(_views()[query.view], *_conditions(query))
    with db.read() as connection:
        ordered = chosen.order_by(_ORDERS[query.order], eyes.c.id).limit(most).offset(skip)
        return [(eye, patient) for eye, patient in connection.execute(ordered)]


def rows(db: Database, eye_ids: Sequence[str]) -> list[Row]:
    with db.read() as connection:
        found = {
            row.id: Row._make(row)
            for row in connection.execute(_ROWS.where(eyes.c.id.in_(eye_ids), ~eyes.c.withdrawn))
        }
    return [found[eye] for eye in eye_ids if eye in found]


def unprioritised(db: Database) -> int:
    """How many eyes still have the result of an earlier release."""
    with db.read() as connection:
        return connection.execute(
            sa.select(sa.func.count()).select_from(eyes).where(_UNPRIORITISED)
        ).scalar_one()


def awaited(db: Database, number: str) -> list[str]:
    """The ids of the patients with this number who have exams, but no result to list yet."""
    listed = sa.exists().where(eyes.c.patient_id == patients.c.id, ~eyes.c.withdrawn)
    query = sa.select(patients.c.id).where(patients.c.number == number, patients.c.eyes > 0, ~listed)
    with db.read() as connection:
        return list(connection.scalars(query.where(patients.c.merged_into.is_(None))))


def numbers(db: Database, patient_ids: Collection[str]) -> dict[str, str]:
    with db.read() as connection:
        query = sa.select(*patients.c["id", "number"]).where(patients.c.id.in_(patient_ids))
        return {row.id: row.number for row in connection.execute(query)}


def lag(db: Database, patient_ids: Collection[str]) -> Lag | None:
    query = sa.select(sa.func.max(patients.c.not_before)).where(patients.c.id.in_(patient_ids), _BEHIND)
    with db.read() as connection:
        not_before = connection.scalar(query)
    return None if not_before is None else Lag.PARKED if not_before == PARKED else Lag.WAITING


def merges(db: Database, patient_id: str) -> list[Merge]:
    """Every merge that retires this identifier."""
    query = sa.select(facts.c.fact).where(facts.c.patient_id == patient_id, facts.c.kind == "merge")
    with db.read() as connection:
        stored = map(decode_fact, connection.scalars(query))
        return [fact for fact in stored if isinstance(fact, Merge) and fact.patient.id == patient_id]


def newest_result(db: Database) -> datetime | None:
    with db.read() as connection:
        newest: datetime | None = connection.scalar(sa.select(sa.func.max(eyes.c.updated)))
    return newest
