"""Browser sessions and sign-in links. Each stands for a token until it expires; only its hash is stored."""

import time
from enum import StrEnum

import sqlalchemy as sa

from gateway.store import notes, schema, tokens
from gateway.store.database import Database

_notes = schema.notes


class Kind(StrEnum):
    SESSION = "session/"
    LINK = "link/"


def begin(db: Database, kind: Kind, token_digest: str, seconds: float) -> str:
    secret, now = tokens.new_secret(), time.time()
    expired = _notes.c.name.startswith(kind), _notes.c.value["expires"].as_float() < now
    with db.write() as connection:
        connection.execute(_notes.delete().where(*expired))
        value = {"token": token_digest, "expires": now + seconds}
        notes.write(db, connection, kind + tokens.digest(secret), value)
    return secret


def find(db: Database, secret: str) -> tokens.Token | None:
    return _token(db, notes.get(db, Kind.SESSION + tokens.digest(secret)))


def end(db: Database, kind: Kind, secret: str) -> tokens.Token | None:
    """Returns the token that it stood for, to one caller only."""
    delete = sa.delete(_notes).where(_notes.c.name == kind + tokens.digest(secret))
    with db.write() as connection:
        value = connection.scalar(delete.returning(_notes.c.value))
    return _token(db, value)


def _token(db: Database, value: dict[str, str | float] | None) -> tokens.Token | None:
    return tokens.find(db, str(value["token"])) if value and float(value["expires"]) > time.time() else None
