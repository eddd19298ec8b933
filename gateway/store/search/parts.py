"""Searching the parts of eyes' results, and their earlier versions.

A part is the piece of a result that becomes one FHIR resource, such as one model's RiskAssessment.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sa

from gateway.record.results import Version
from gateway.store.database import Database
from gateway.store.results import version_of
from gateway.store.schema import eyes, patients, results
from gateway.store.search.criteria import (
    NO_VALUE,
    Clause,
    Column,
    Criterion,
    Key,
    Order,
    Row,
    any_of,
    identified,
    in_order,
    onward,
    with_slots,
)
from ml.results import Level, Model, Priority

_NAMES_EYES = {"id", "eye_id", "patient_id", "identifier"}


class Hit(NamedTuple):
    key: Key  # the sorted values, the eye's id and the part
    version: Version

    @property
    def part(self) -> str:
        return str(self.key[-1])


def eye_parts(
    db: Database,
    parts: Sequence[str],
    criteria: list[Criterion],
    order: list[Order],
    after: Key | None,
    most: int,
) -> list[Hit]:
    """A result is served in parts, such as one for each model. A part's id is the eye's, then its name."""
    order = [*order, Order("eye_id", bool(order) and order[-1].descending)]
    shape, start, values = with_slots(
        criteria, after and after[:-1], spelt_out=("id", "flag", "task_priority")
    )
    found: list[tuple[Key, Row]] = []
    for group, query in _queries(tuple(parts), shape, tuple(order), start):
        for row in db.rows(query, values | {"most": most // len(group) + 2}):
            found += [((*row[: len(order)], part), row) for part in group]
    found.sort(key=lambda pair: pair[0][-1])
    for place in reversed(range(len(order))):
        found.sort(key=lambda pair: pair[0][place], reverse=order[place].descending)
    return _hits(found, after, most)


@lru_cache(maxsize=256)
def _queries(
    parts: Sequence[str], criteria: Sequence[Criterion], order: Sequence[Order], start: Key | None
) -> list[tuple[Sequence[str], sa.Executable]]:
    queries: list[tuple[Sequence[str], sa.Executable]] = []
    for group, columns, which in _runs(parts, criteria, order):
        page = (
            sa.select(eyes.c.version, *(column.label(f"key{n}") for n, column in enumerate(columns)))
            .where(which, *(_eye_clause(criterion, group[0]) for criterion in criteria))
            .where(*onward(columns, order, start))
            .order_by(*in_order(columns, order))
            .limit(sa.bindparam("most", type_=sa.Integer))
            .subquery()
        )
        keys = list(page.c)[1:]
        joined = (results.c.eye_id == keys[-1]) & (results.c.version == page.c.version)
        queries.append((group, sa.select(*keys, results).join_from(page, results, joined)))
    return queries


def count_eye_parts(db: Database, parts: Sequence[str], criteria: list[Criterion]) -> int:
    total = 0
    for group in _query_groups(parts, criteria, []):
        clauses = [_eye_clause(criterion, group[0]) for criterion in criteria]
        query = sa.select(sa.func.count()).select_from(eyes).where(*clauses)
        total += len(group) * db.value(query)
    return total


def history(
    db: Database,
    parts: Sequence[str],
    eye_id: str | None,
    since: datetime | None,
    after: Key | None,
    most: int,
) -> list[Hit]:
    """The versions of one eye's parts, or of every eye's, newest first."""
    columns: list[Column] = [results.c.version] if eye_id else [*results.c["created", "eye_id", "version"]]
    order = [Order("", descending=True)] * len(columns)
    query = sa.select(*(column.label(None) for column in columns), results)
    query = query.where(*onward(columns, order, after and after[:-1]))
    if eye_id:
        query = query.where(results.c.eye_id == eye_id)
    if since:
        query = query.where(results.c.created >= since)
    rows = db.rows(query.order_by(*in_order(columns, order)).limit(most // len(parts) + 2))
    return _hits([((*row[: len(order)], part), row) for row in rows for part in sorted(parts)], after, most)


def version(db: Database, eye_id: str, number: int) -> Version | None:
    query = sa.select(results).where(results.c.eye_id == eye_id, results.c.version == number)
    row = db.row(query)
    return None if row is None else version_of(row)


def bundles_used(db: Database) -> list[str]:
    """Each version of the models that has made a result. One step down the index finds each."""
    used = [""]
    while name := db.value(sa.select(sa.func.min(results.c.bundle)).where(results.c.bundle > used[-1])):
        used.append(name)
    return used[1:]


def _query_groups(
    parts: Sequence[str], criteria: Sequence[Criterion], order: Sequence[Order]
) -> list[Sequence[str]]:
    """The parts that one query can find together."""
    fields = {criterion.field for criterion in criteria} | {key.field for key in order}
    return (
        [[part] for part in parts]
        if fields & {"id", "probability", "level", "status"} or not parts
        else [parts]
    )


def _runs(
    parts: Sequence[str], criteria: Sequence[Criterion], order: Sequence[Order]
) -> Iterator[tuple[Sequence[str], list[Column], Clause]]:
    """Runs of rows that an index holds in order: their parts, their sorted columns, and which rows."""
    fields = {criterion.field for criterion in criteria if not criterion.negated}
    for group in _query_groups(parts, criteria, order):
        first = _eye_column(order[0].field, group[0])
        columns = [
            sa.func.coalesce(column, NO_VALUE) if key.field == "probability" else column
            for key in order
            for column in (_eye_column(key.field, group[0]),)
        ]
        # For a few eyes, SQLite would be tempted to walk the index of probabilities instead of theirs.
        if order[0].field != "probability" or fields & _NAMES_EYES:
            yield group, columns, sa.true()
            continue
        yield group, [first, *columns[1:]], first.is_not(None)
        if "probability" not in fields:
            yield group, [NO_VALUE, *columns[1:]], first.is_(None)


def _hits(found: list[tuple[Key, Row]], after: Key | None, most: int) -> list[Hit]:
    # The query started at the last page's last eye, some of whose parts were served then.
    fresh = [
        (key, row) for key, row in found if not (after and key[:-1] == after[:-1] and key[-1] <= after[-1])
    ]
    rows = {(row.eye_id, row.version): row for _, row in fresh[:most]}
    decoded = {name: version_of(row) for name, row in rows.items()}
    return [Hit(key, decoded[row.eye_id, row.version]) for key, row in fresh[:most]]


def _flagged(code: str) -> Clause:
    return eyes.c.flags.contains(f" {code} ", autoescape=True)


def _eye_column(field: str, part: str) -> Column:
    risk = part.replace("-", "_")
    match field:
        case "eye_id":
            return eyes.c.id
        case "probability":
            return eyes.c[risk]
        case "level":
            unknown = sa.case((eyes.c.withdrawn, ""), else_=Level.INDETERMINATE.value)
            return sa.func.coalesce(eyes.c[f"{risk}_level"], unknown)
        case "status":
            preliminary = eyes.c.preliminary if part == Model.CENTRAL_FIELD else sa.false()
            return sa.case(
                (eyes.c.withdrawn, "entered-in-error"), (preliminary, "preliminary"), else_="final"
            )
        case "bundle":
            current = (results.c.eye_id == eyes.c.id) & (results.c.version == eyes.c.version)
            return sa.select(results.c.bundle).where(current).scalar_subquery()
        case "focus":
            return eyes.c.id + "-" + eyes.c.focus
        case "priority":
            return sa.func.coalesce(eyes.c.priority, "")
    return eyes.c[field]


def _eye_clause(criterion: Criterion, part: str) -> Clause:
    field, values, negated = criterion
    clause: Clause
    if field == "id":
        clause = eyes.c.id.in_([id.removesuffix(f"-{part}") for id in values if id.endswith(f"-{part}")])
    elif field == "identifier":
        clause = eyes.c.patient_id.in_(sa.select(patients.c.id).where(identified(values)))
    elif field == "flag":
        clause = sa.or_(sa.false(), *map(_flagged, values))
    elif field == "task_priority":
        # The urgency's whole part is the priority's rank, even in a result that has no priority of its own.
        urgent = (eyes.c.urgency >= Priority.URGENT.rank) & ~eyes.c.withdrawn
        by_word = {"urgent": urgent, "routine": ~urgent}
        clause = sa.or_(sa.false(), *(by_word.get(v, _eye_column("priority", part) == v) for v in values))
    else:
        clause = any_of(_eye_column(field, part), values)
    return ~clause if negated else clause
