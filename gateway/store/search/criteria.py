"""What a search asks for, and the SQL that every search shares."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from gateway.store.schema import patients

Key = tuple[Any, ...]
Row = sa.Row[*tuple[Any, ...]]
Clause = sa.ColumnElement[bool]
Column = sa.ColumnElement[Any]

NO_VALUE = sa.literal(-1.0, sa.Double)  # what a missing probability sorts as: lowest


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


def with_slots(
    criteria: Sequence[Criterion], key: Key | None, spelt_out: Collection[str]
) -> tuple[tuple[Criterion, ...], Key | None, dict[str, Any]]:
    """The search with a parameter in place of each value, and those values.

    Building a statement takes longer than running it, so one is kept for each such shape of search.
    """
    values: dict[str, Any] = {}

    def slot(value: Any) -> Any:
        if isinstance(value, Span | Identifier):
            return type(value)(*map(slot, value))
        if value is None:
            return None
        values[name := f"v{len(values)}"] = value
        return _slot(name)

    shape = tuple(
        Criterion(field, tuple(wanted if field in spelt_out else map(slot, wanted)), negated)
        for field, wanted, negated in criteria
    )
    return shape, key and tuple(map(slot, key)), values


@cache
def _slot(name: str) -> sa.BindParameter[Any]:
    return sa.bindparam(name)


def in_order(columns: list[Column], order: Sequence[Order]) -> list[Column]:
    pairs = zip(columns, order, strict=True)
    return [column.desc() if key.descending else column for column, key in pairs if column is not NO_VALUE]


def onward(columns: list[Column], order: Sequence[Order], key: Key | None) -> list[Clause]:
    """Rows at or after `key`. Each step's outer bound is what lets an index start there."""
    clause = None
    for column, direction, value in reversed(list(zip(columns, order, key, strict=True))) if key else ():
        reached = column <= value if direction.descending else column >= value
        past = column < value if direction.descending else column > value
        clause = reached if clause is None else reached & (past | clause)
    return [] if clause is None else [clause]


def any_of(column: Column, values: Sequence[Any]) -> Clause:
    if not values:
        return sa.false()
    if not isinstance(values[0], Span):
        return column == values[0] if len(values) == 1 else column.in_(values)
    return sa.or_(*(_within(column, span) for span in values))


def _within(column: Column, span: Span) -> Clause:
    from_low = sa.true() if span.low is None else column >= span.low
    return from_low if span.high is None else from_low & (column < span.high)


def identified(values: Sequence[Identifier]) -> Clause:
    return sa.or_(
        sa.false(),
        *(
            sa.and_(*(patients.c[name] == part for name, part in value._asdict().items() if part is not None))
            for value in values
        ),
    )
