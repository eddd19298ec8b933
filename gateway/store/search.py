"""Searches for the FHIR API. Each page starts after the key of the last, so its cost never grows."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from gateway.fhir.terms import FLAG_MODELS
from gateway.identity import PatientId, Person
from gateway.results import Version
from gateway.store.database import Database
from gateway.store.results import version_of
from gateway.store.schema import eyes, facts, messages, patients, results
from ml.clinical.exams import Sex
from ml.results import NEEDS_REVIEW, FlagCode, Level, Model

Key = tuple[Any, ...]
Row = sa.Row[*tuple[Any, ...]]
Clause = sa.ColumnElement[bool]
Column = sa.ColumnElement[Any]

_NO_PROBABILITY = sa.literal(-1.0, sa.Double)  # sorts lowest


class Span(NamedTuple):
    """From `low` up to but not including `high`. None is unbounded."""

    low: Any = None
    high: Any = None

    def holds(self, value: Any) -> bool:
        return (self.low is None or self.low <= value) and (self.high is None or value < self.high)


class Identifier(NamedTuple):
    authority: str | None
    number: str | None


class Criterion(NamedTuple):
    field: str
    values: Sequence[Any]  # any one of them may match: plain values, Spans or Identifiers
    negated: bool = False


class Order(NamedTuple):
    field: str
    descending: bool = False


class Hit(NamedTuple):
    key: Key  # the sorted values, the eye's id and the part
    version: Version

    @property
    def part(self) -> str:
        return str(self.key[-1])


class Registered(NamedTuple):
    """A patient, as their chart stood when it was last assessed."""

    key: Key
    who: PatientId
    person: Person
    merged_into: str | None
    changed: datetime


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
    found: list[tuple[Key, Row]] = []
    with db.read() as connection:
        for group, columns, which in _runs(parts, criteria, order):
            page = (
                sa.select(eyes.c.version, *(column.label(f"key{n}") for n, column in enumerate(columns)))
                .where(which, *(_eye_clause(criterion, group[0]) for criterion in criteria))
                .where(*_from(columns, order, after and after[:-1]))
                .order_by(*_sorted(columns, order))
                .limit(most // len(group) + 2)
                .subquery()
            )
            keys = list(page.c)[1:]
            joined = (results.c.eye_id == keys[-1]) & (results.c.version == page.c.version)
            for row in connection.execute(sa.select(*keys, results).join_from(page, results, joined)):
                found += [((*row[: len(order)], part), row) for part in group]
    found.sort(key=lambda pair: pair[0][-1])
    for place in reversed(range(len(order))):
        found.sort(key=lambda pair: pair[0][place], reverse=order[place].descending)
    return _hits(found, after, most)


def count_eye_parts(db: Database, parts: Sequence[str], criteria: list[Criterion]) -> int:
    total = 0
    with db.read() as connection:
        for group in _alike(parts, criteria, []):
            clauses = [_eye_clause(criterion, group[0]) for criterion in criteria]
            query = sa.select(sa.func.count()).select_from(eyes).where(*clauses)
            total += len(group) * connection.execute(query).scalar_one()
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
    query = query.where(*_from(columns, order, after and after[:-1]))
    if eye_id:
        query = query.where(results.c.eye_id == eye_id)
    if since:
        query = query.where(results.c.created >= since)
    with db.read() as connection:
        rows = connection.execute(query.order_by(*_sorted(columns, order)).limit(most // len(parts) + 2))
        return _hits(
            [((*row[: len(order)], part), row) for row in rows for part in sorted(parts)], after, most
        )


_VERSION = sa.select(results).where(results.c.eye_id == sa.bindparam("eye_id"))
_NUMBERED = _VERSION.where(results.c.version == sa.bindparam("number"))
_NEWEST = _VERSION.order_by(results.c.version.desc()).limit(1)


def version(db: Database, eye_id: str, number: int | None = None) -> Version | None:
    with db.read() as connection:
        query = _NEWEST if number is None else _NUMBERED
        row = connection.execute(query, {"eye_id": eye_id, "number": number}).first()
    return None if row is None else version_of(row)


def bundles_used(db: Database) -> list[str]:
    """Each version of the models that has made a result. One step down the index finds each."""
    used = [""]
    with db.read() as connection:
        while name := connection.scalar(
            sa.select(sa.func.min(results.c.bundle)).where(results.c.bundle > used[-1])
        ):
            used.append(name)
    return used[1:]


def registered(
    db: Database, criteria: list[Criterion], order: list[Order], after: Key | None, most: int
) -> list[Registered]:
    order = [*order, Order("id")]
    columns = [_PATIENT_ORDERS[key.field] for key in order]
    query = (
        sa.select(*(column.label(None) for column in columns), patients)
        .where(*map(_patient_clause, criteria), *_from(columns, order, after))
        .order_by(*_sorted(columns, order))
        .limit(most + 1)
    )
    with db.read() as connection:
        found = [
            Registered(
                tuple(row[: len(order)]),
                PatientId(row.authority, row.number),
                Person(row.family, row.given, row.birth_date, False, row.sex and Sex(row.sex), row.deceased),
                row.merged_into,
                datetime.fromtimestamp(row.changed, UTC),
            )
            for row in connection.execute(query)
        ]
    return [patient for patient in found if patient.key != after][:most]


def count_patients(db: Database, criteria: list[Criterion]) -> int:
    query = sa.select(sa.func.count()).select_from(patients).where(*map(_patient_clause, criteria))
    with db.read() as connection:
        return connection.execute(query).scalar_one()


def visits(
    db: Database, days: Span, since: datetime | None, descending: bool, start: Key | None, batch: int
) -> Iterator[list[tuple[date, str]]]:
    """Each day and patient that some report is filed under, in batches, from `start` on.

    With `since`, only patients who have had a message since then, and those on either side of a merge.
    """
    columns: list[Column] = [facts.c.day, facts.c.patient_id]
    order = [Order("", descending)] * 2
    query = sa.select(*columns).where(facts.c.day.is_not(None), _any_of(facts.c.day, [days])).distinct()
    if since:
        recent = sa.select(messages.c.id).where(messages.c.received >= since)
        told = facts.alias()
        named = sa.select(told.c.patient_id).where(told.c.message_id.in_(recent))
        linked = (
            sa.select(*patients.c["id", "merged_into"]).where(patients.c.merged_into.is_not(None)).subquery()
        )
        either = sa.union(named, sa.select(linked.c.id), sa.select(linked.c.merged_into))
        query = query.where(facts.c.patient_id.in_(either))
    seen = None
    while True:
        with db.read() as connection:
            page = query.where(*_from(columns, order, seen or start)).order_by(*_sorted(columns, order))
            rows = [(row.day, row.patient_id) for row in connection.execute(page.limit(batch + 1))]
        yield [row for row in rows if row != seen]
        if len(rows) <= batch:
            return
        seen = rows[-1]


def received(db: Database, message_ids: Collection[int]) -> dict[int, datetime]:
    times: dict[int, datetime] = {}
    wanted = list(message_ids)
    with db.read() as connection:
        for start in range(0, len(wanted), 10_000):  # SQLite limits a query's parameters
            rows = connection.execute(_RECEIVED, {"ids": wanted[start : start + 10_000]})
            times |= {row.id: row.received for row in rows}
    return times


_RECEIVED = sa.select(*messages.c["id", "received"]).where(
    messages.c.id.in_(sa.bindparam("ids", expanding=True))
)


def _alike(parts: Sequence[str], criteria: list[Criterion], order: list[Order]) -> list[Sequence[str]]:
    """The parts that one query can find together."""
    fields = {criterion.field for criterion in criteria} | {key.field for key in order}
    return (
        [[part] for part in parts]
        if fields & {"id", "probability", "level", "status"} or not parts
        else [parts]
    )


def _runs(
    parts: Sequence[str], criteria: list[Criterion], order: list[Order]
) -> Iterator[tuple[Sequence[str], list[Column], Clause]]:
    """Runs of rows that an index holds in order: their parts, their sorted columns, and which rows."""
    for group in _alike(parts, criteria, order):
        columns = [_eye_column(key.field, group[0]) for key in order]
        rest = [
            sa.func.coalesce(column, _NO_PROBABILITY) if key.field == "probability" else column
            for column, key in zip(columns[1:], order[1:], strict=True)
        ]
        if order[0].field == "probability":
            yield group, [columns[0], *rest], columns[0].is_not(None)
            yield group, [_NO_PROBABILITY, *rest], columns[0].is_(None)
        else:
            yield group, [columns[0], *rest], sa.true()


def _hits(found: list[tuple[Key, Row]], after: Key | None, most: int) -> list[Hit]:
    # The query started at the last page's last eye, some of whose parts were served then.
    fresh = [
        (key, row) for key, row in found if not (after and key[:-1] == after[:-1] and key[-1] <= after[-1])
    ]
    rows = {(row.eye_id, row.version): row for _, row in fresh[:most]}
    decoded = {name: version_of(row) for name, row in rows.items()}
    return [Hit(key, decoded[row.eye_id, row.version]) for key, row in fresh[:most]]


def _sorted(columns: list[Column], order: list[Order]) -> list[Column]:
    pairs = zip(columns, order, strict=True)
    return [
        column.desc() if key.descending else column for column, key in pairs if column is not _NO_PROBABILITY
    ]


def _from(columns: list[Column], order: list[Order], key: Key | None) -> list[Clause]:
    """Rows at or after `key`. Each step's outer bound is what lets an index start there."""
    clause = None
    for column, direction, value in reversed(list(zip(columns, order, key, strict=True))) if key else ():
        reached, past = (
            (column <= value, column < value) if direction.descending else (column >= value, column > value)
        )
        clause = reached if clause is None else reached & (past | clause)
    return [] if clause is None else [clause]


def _any_of(column: Column, values: Sequence[Any]) -> Clause:
    if not (values and isinstance(values[0], Span)):
        return column.in_(values) if len(values) != 1 else column == values[0]
    return sa.or_(
        *(
            sa.and_(
                sa.true(),
                *([] if low is None else [column >= low]),
                *([] if high is None else [column < high]),
            )
            for low, high in values
        )
    )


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
            reasons = [code for code in FlagCode if code in NEEDS_REVIEW]
            models = [(_flagged(code), FLAG_MODELS.get(code, Model.PROGRESSION).value) for code in reasons]
            return eyes.c.id + "-" + sa.case(*models, else_=Model.PROGRESSION.value)
    return eyes.c[field]


def _eye_clause(criterion: Criterion, part: str) -> Clause:
    field, values, negated = criterion
    clause: Clause
    if field == "id":
        clause = eyes.c.id.in_([id.removesuffix(f"-{part}") for id in values if id.endswith(f"-{part}")])
    elif field == "identifier":
        clause = eyes.c.patient_id.in_(sa.select(patients.c.id).where(_identified(values)))
    elif field == "flag":
        clause = sa.or_(sa.false(), *map(_flagged, values))
    else:
        clause = _any_of(_eye_column(field, part), values)
    return ~clause if negated else clause


def _identified(values: Sequence[Identifier]) -> Clause:
    return sa.or_(
        sa.false(),
        *(
            sa.and_(*(patients.c[name] == part for name, part in value._asdict().items() if part is not None))
            for value in values
        ),
    )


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
        clause = _identified(values)
    elif field in ("name", "family", "given"):
        columns = [patients.c.family, patients.c.given] if field == "name" else [patients.c[field]]
        # SQLite folds the case of ASCII alone, so the usual spellings of other letters are tried too.
        starts = {spelling for text in values for spelling in (text, text.title(), text.upper())}
        clause = sa.or_(*(c.istartswith(start, autoescape=True) for c in columns for start in sorted(starts)))
    elif field == "active":
        clause = _any_of(patients.c.merged_into.is_(None), values)
    else:
        clause = _any_of(patients.c[field], values)
    return sa.not_(sa.func.coalesce(clause, False)) if negated else clause
