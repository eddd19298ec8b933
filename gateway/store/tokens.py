"""Access tokens. Only their hashes are stored."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from enum import StrEnum

import sqlalchemy as sa
from msgspec import Struct

from gateway.settings import Settings
from gateway.store.database import Database
from gateway.store.schema import tokens
from ml.errors import IsopterError

ADMIN = "admin"
ADMIN_FILE = "admin-token"
# How long a gateway trusts its last look at a token, and so how long a revocation takes.
TRUST_SECONDS = 1.0
# A shorter token was chosen by a person, and might be guessed.
STRONG_LENGTH = 32
_NAME = re.compile(r"\w[\w .@'-]{0,63}")


class Scope(StrEnum):
    SEND = "send"
    READ = "read"
    REVIEW = "review"
    ADMIN = "admin"
    MONITOR = "monitor"  # counts and ages, and nothing about any patient


class Token(Struct, frozen=True):
    digest: str
    name: str
    scopes: frozenset[Scope]
    created: datetime
    revoked: datetime | None


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def new_secret() -> str:
    return "isopter_" + secrets.token_urlsafe(32)


def create(db: Database, name: str, scopes: Iterable[Scope]) -> str:
    """Returns the token, which cannot be shown again. A name is never reused: the audit log cites it."""
    if not _NAME.fullmatch(name):
        raise IsopterError("A token's name is up to 64 letters, digits, spaces and the marks . @ ' - _")
    secret = new_secret()
    insert = db.insert(tokens).values(_row(secret, name, scopes)).on_conflict_do_nothing()
    with db.write() as connection:
        made = name != ADMIN and connection.scalar(insert.returning(tokens.c.name))
    if not made:
        raise IsopterError(f"The name {name!r} is taken, and stays so after a revocation. Choose another.")
    return secret


def listed(db: Database) -> list[Token]:
    return [_token(row) for row in db.rows(sa.select(tokens).order_by(tokens.c.created))]


def find(db: Database, hashed: str) -> Token | None:
    """The token with this digest, unless it was revoked."""
    query = sa.select(tokens).where(tokens.c.digest == hashed, tokens.c.revoked.is_(None))
    row = db.row(query)
    return _token(row) if row else None


def revoke(db: Database, name: str) -> None:
    revoked = sa.func.coalesce(tokens.c.revoked, sa.literal(datetime.now(UTC), tokens.c.revoked.type))
    if not db.execute(tokens.update().where(tokens.c.name == name).values(revoked=revoked)):
        raise IsopterError(f"No token is named {name!r}. `isopter tokens list` shows them.")


def ensure_admin(db: Database, settings: Settings) -> str:
    """ISOPTER_ADMIN_TOKEN, or else the token in the data folder, made if need be. It retires the last one."""
    if settings.admin_token:
        secret = settings.admin_token.get_secret_value().strip()
        (settings.data_dir / ADMIN_FILE).unlink(missing_ok=True)
        if not _install_admin(db, secret):
            raise IsopterError("ISOPTER_ADMIN_TOKEN was revoked, or is another token. Set a new one.")
        return secret
    path = settings.private_dir() / ADMIN_FILE
    path.touch(mode=0o600)
    secret = path.read_text().strip()
    while not secret or not _install_admin(db, secret):
        secret = new_secret()
        path.write_text(secret + "\n")
    return secret


def _install_admin(db: Database, secret: str) -> bool:
    row = _row(secret, ADMIN, [Scope.ADMIN])
    with db.write() as connection:
        if known := connection.execute(sa.select(tokens).where(tokens.c.digest == row["digest"])).first():
            return bool(known.name == ADMIN and not known.revoked)
        # A revoked token keeps its row, under another name, so that it can never come back.
        retired = tokens.update().where(tokens.c.name == ADMIN, tokens.c.revoked.is_not(None))
        connection.execute(retired.values(name=f"{ADMIN} (until {datetime.now(UTC).isoformat()})"))
        connection.execute(tokens.delete().where(tokens.c.name == ADMIN, tokens.c.digest != row["digest"]))
        connection.execute(db.insert(tokens).values(row).on_conflict_do_nothing())
    return True


def _row(secret: str, name: str, scopes: Iterable[Scope]) -> dict[str, object]:
    listing = " ".join(sorted(set(scopes)))
    return {"digest": digest(secret), "name": name, "scopes": listing, "created": datetime.now(UTC)}


def _token(row: sa.Row[tuple[object, ...]]) -> Token:
    scopes = frozenset(map(Scope, row.scopes.split()))
    return Token(digest=row.digest, name=row.name, scopes=scopes, created=row.created, revoked=row.revoked)
