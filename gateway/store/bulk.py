"""Inserting many rows in one statement that was compiled before, for the paths that every message takes.

SQLAlchemy's own way costs more for each row than the database does, and its `executemany` hands the
interpreter's lock back and forth between rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from gateway.store.schema import Moment

# Each count of rows up to this is compiled once.
_MOST_ROWS = 32


def insert(connection: sa.Connection, statement: sa.Insert, rows: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Returns what the statement returns. It must outlive the call, and hold no parameters of its own."""
    returned: list[Any] = []
    database: Any = type(connection.dialect)
    driver: Any = connection.connection.dbapi_connection
    # psycopg's usual cursor parses a statement with this many parameters anew each time.
    cursor = (
        driver.cursor() if database.name == "sqlite" else connection.dialect.loaded_dbapi.RawCursor(driver)
    )
    for start in range(0, len(rows), _MOST_ROWS):
        chunk = rows[start : start + _MOST_ROWS]
        sql, pick, converters = _compiled(database, statement, tuple(chunk[0]), len(chunk))
        values = [value for row in chunk for value in pick(row)]
        for index, convert in converters:
            values[index] = convert(values[index])
        cursor.execute(sql, values)
        if cursor.description:
            returned += cursor.fetchall()
    return returned


@lru_cache(maxsize=512)
def _compiled(
    database: Any, statement: sa.Insert, names: tuple[str, ...], count: int
) -> tuple[str, Callable[[Any], Any], Sequence[tuple[int, Callable[..., Any]]]]:
    dialect = database(paramstyle="qmark" if database.name == "sqlite" else "numeric_dollar")
    columns = [column for column in statement.table.c if column.name in names]
    rows = [{c.name: sa.bindparam(f"{c.name}_{row}", type_=c.type) for c in columns} for row in range(count)]
    converters = [
        (row * len(columns) + place, convert)
        for place, column in enumerate(columns)
        # Both drivers take everything else as it is.
        if isinstance(column.type, sa.Date | Moment)
        if (process := column.type.dialect_impl(dialect).bind_processor(dialect))
        # A group's rows share their time.
        for convert in (lru_cache(maxsize=1)(process),)
        for row in range(count)
    ]
    sql = str(statement.values(rows).compile(dialect=dialect))
    return sql, itemgetter(*(column.name for column in columns)), converters
