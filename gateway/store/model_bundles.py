"""A hospital's own model bundles. They live in the database, so that every worker can reach them."""

from collections.abc import Mapping

import sqlalchemy as sa

from gateway.store import notes
from gateway.store.database import Database
from gateway.store.schema import bundles
from ml.errors import IsopterError

# The versions activated so far, oldest first. None stands for the bundle that ships with Isopter.
_ACTIVATED = "bundles"


def add(db: Database, version: str, files: Mapping[str, bytes]) -> None:
    stored = content(db, version)
    if stored and stored != files:
        raise IsopterError(f"A different bundle is already stored as {version}.")
    if not stored:
        with db.write() as connection:
            rows = [{"version": version, "file": name, "content": data} for name, data in files.items()]
            connection.execute(bundles.insert(), rows)


def content(db: Database, version: str) -> dict[str, bytes]:
    query = sa.select(*bundles.c["file", "content"]).where(bundles.c.version == version)
    return {row.file: row.content for row in db.rows(query)}


def listing(db: Database) -> list[str]:
    return db.values(sa.select(bundles.c.version).distinct().order_by(bundles.c.version))


def active(db: Database) -> str | None:
    """None means the shipped bundle."""
    return _activated(db)[-1]


def activate(db: Database, version: str | None) -> None:
    if version is not None and version not in listing(db):
        raise IsopterError(f"No bundle {version} is stored. `isopter models list` shows those that are.")
    if version != active(db):
        notes.put(db, _ACTIVATED, [*_activated(db), version])


def roll_back(db: Database) -> str | None:
    """Return to the bundle that was active before this one, and name it."""
    earlier = _activated(db)[:-1]
    if not earlier:
        raise IsopterError("The shipped bundle is active, and none was before it.")
    notes.put(db, _ACTIVATED, earlier)
    return earlier[-1]


def _activated(db: Database) -> list[str | None]:
    return notes.get(db, _ACTIVATED) or [None]
