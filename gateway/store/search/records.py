"""Searching patients, and the visits that their exams are filed under."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from gateway.record.identity import PatientId, Person
from gateway.store.database import Database
from gateway.store.schema import facts, messages, patients
from gateway.store.search import criteria as sql
from gateway.store.search.criteria import Clause, Column, Criterion, Key, Order, Span
from gateway.store.worklist import searchable
from ml.clinical.exams import Sex


class Registered(NamedTuple):
    """A patient, as their chart stood when it was last assessed."""

    key: Key
    who: PatientId
    person: Person
    merged_into: str | None
    changed: datetime


def registered(
    db: Database, criteria: list[Criterion], order: list[Order], after: Key | None, most: int
) -> list[Registered]:
    order = [*order, Order("id")]
    columns = [_PATIENT_ORDERS[key.field] for key in order]
    query = (
        sa.select(*(column.label(None) for column in columns), patients)
        .where(*map(_patient_clause, criteria), *sql.onward(columns, order, after))
        .order_by(*sql.in_order(columns, order))
        .limit(most + 1)
    )
    found = [
        Registered(
            key=tuple(row[: len(order)]),
            who=PatientId(row.authority, row.number),
            person=Person(
                family=row.family,
                given=row.given,
                birth_date=row.birth_date,
                sex=row.sex and Sex(row.sex),
                deceased=row.deceased,
            ),
            merged_into=row.merged_into,
            changed=datetime.fromtimestamp(row.changed, UTC),
        )
        for row in db.rows(query)
    ]
    return [patient for patient in found if patient.key != after][:most]


def count_patients(db: Database, criteria: list[Criterion]) -> int:
    query = sa.select(sa.func.count()).select_from(patients).where(*map(_patient_clause, criteria))
    return int(db.value(query))


def visits(
    db: Database, days: Span, since: datetime | None, descending: bool, start: Key | None, batch: int
) -> Iterator[list[tuple[date, str]]]:
    """Each day and patient that some report is filed under, in batches, from `start` on.

    With `since`, only patients who have had a message since then, and those on either side of a merge.
    """
    columns: list[Column] = [facts.c.day, facts.c.patient_id]
    order = [Order("", descending)] * 2
    query = sa.select(*columns).where(facts.c.day.is_not(None), sql.any_of(facts.c.day, [days])).distinct()
    if since:
        recent = sa.select(messages.c.id).where(messages.c.received >= since)
        recent_facts = facts.alias()
        named = sa.select(recent_facts.c.patient_id).where(recent_facts.c.message_id.in_(recent))
        linked = (
            sa.select(*patients.c["id", "merged_into"]).where(patients.c.merged_into.is_not(None)).subquery()
        )
        either = sa.union(named, sa.select(linked.c.id), sa.select(linked.c.merged_into))
        query = query.where(facts.c.patient_id.in_(either))
    seen = None
    while True:
        page = query.where(*sql.onward(columns, order, seen or start)).order_by(*sql.in_order(columns, order))
        rows = [(row.day, row.patient_id) for row in db.rows(page.limit(batch + 1))]
        yield [row for row in rows if row != seen]
        if len(rows) <= batch:
            return
        seen = rows[-1]


def received(db: Database, message_ids: Collection[int]) -> dict[int, datetime]:
    times: dict[int, datetime] = {}
    wanted, query = list(message_ids), sa.select(*messages.c["id", "received"])
    for start in range(0, len(wanted), 10_000):  # SQLite limits a query's parameters
        times.update(db.rows(query.where(messages.c.id.in_(wanted[start : start + 10_000]))))
    return times


_PATIENT_ORDERS: dict[str, Column] = {
    "id": patients.c.id,
    "changed": patients.c.changed,
    "family": sa.func.lower(sa.func.coalesce(patients.c.family, "")),
    "birth_date": sa.func.coalesce(patients.c.birth_date, date.min),
}


def _patient_clause(criterion: Criterion) -> Clause:
    field, values, negated = criterion
    clause: Clause
    if field == "identifier":
        clause = sql.identified(values)
    elif field in ("name", "family", "given"):
        columns = [patients.c.family, patients.c.given] if field == "name" else [patients.c[field]]
        clause = sa.or_(*(_named(columns, start) for start in values))
    elif field == "active":
        clause = sql.any_of(patients.c.merged_into.is_(None), values)
    else:
        clause = sql.any_of(patients.c[field], values)
    return sa.not_(sa.func.coalesce(clause, False)) if negated else clause


def _named(columns: list[sa.Column[str]], start: str) -> Clause:
    """FHIR's rule for text, which neither database has: the same start, whatever the case and accents."""
    letters = (_letter(c) for c in unicodedata.normalize("NFC", start))
    pattern = "^" + "[\u0300-\u036f]*".join(letters)
    # The substring test is only there to spare most rows the regular expression, which is slow.
    return patients.c.search.contains(searchable(start)) & sa.or_(*(c.regexp_match(pattern) for c in columns))


def _letter(character: str) -> str:
    if not character.isalpha():
        return re.escape(character)
    return f"[{character}{_spellings().get(searchable(character), '')}]"


@cache
def _spellings() -> dict[str, str]:
    """Each Latin, Greek or Cyrillic letter, in either case and with any accent."""
    alike: dict[str, str] = defaultdict(str)
    for letter in filter(str.isalpha, map(chr, range(0x2000))):
        alike[searchable(letter)] += letter
    return alike
