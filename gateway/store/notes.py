"""Small named values, as JSON."""

from typing import Any

import sqlalchemy as sa

from gateway.store.database import Database
from gateway.store.schema import notes


def get(db: Database, name: str) -> Any:
    return db.value(sa.select(notes.c.value).where(notes.c.name == name))


def starting_with(db: Database, prefix: str) -> dict[str, Any]:
    rows = db.rows(sa.select(notes).where(notes.c.name.startswith(prefix, autoescape=True)))
    return {row.name.removeprefix(prefix): row.value for row in rows}


def put(db: Database, name: str, value: Any) -> None:
    with db.write() as connection:
        write(db, connection, name, value)


def write(db: Database, connection: sa.Connection, name: str, value: Any) -> None:
    """As `put`, within the caller's transaction."""
    insert = db.insert(notes).values(name=name, value=value)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_={"value": value}))


def remove(db: Database, name: str) -> None:
    db.execute(notes.delete().where(notes.c.name == name))
