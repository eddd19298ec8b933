"""Turning a token or a session into a name and scopes."""

import time
from collections.abc import Callable

from msgspec import Struct
from starlette.concurrency import run_in_threadpool

from gateway.store import sessions, tokens
from gateway.store.database import Database
from gateway.store.tokens import Scope, Token

_IMPLIED = {Scope.ADMIN: set(Scope), Scope.REVIEW: {Scope.READ}}


class Identity(Struct, frozen=True):
    name: str
    scopes: frozenset[Scope]


def identity(token: Token) -> Identity:
    return Identity(token.name, token.scopes.union(*(_IMPLIED.get(scope, ()) for scope in token.scopes)))


class Credentials:
    """Remembers each good credential for a moment, so that a busy client does not cost a query a request."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._trusted: dict[tuple[str, str], tuple[float, Identity]] = {}

    async def token(self, secret: str) -> Identity | None:
        return await self._check("token", secret, lambda: tokens.find(self._db, tokens.digest(secret)))

    async def session(self, secret: str) -> Identity | None:
        return await self._check("session", secret, lambda: sessions.find(self._db, secret))

    def forget_session(self, secret: str) -> None:
        self._trusted.pop(("session", secret), None)

    async def _check(self, kind: str, secret: str, find: Callable[[], Token | None]) -> Identity | None:
        now = time.monotonic()
        if (trusted := self._trusted.get((kind, secret))) and now < trusted[0]:
            return trusted[1]
        if not (token := await run_in_threadpool(find)):
            return None
        self._trusted = {key: kept for key, kept in self._trusted.items() if now < kept[0]}
        self._trusted[kind, secret] = now + tokens.TRUST_SECONDS, identity(token)
        return identity(token)


class Guesses:
    """Counts the different wrong tokens from each address, a minute at a time."""

    LIMIT = 10
    SECONDS = 60

    def __init__(self) -> None:
        self._wrong: dict[str, set[str]] = {}
        self._reset = 0.0

    def too_many(self, address: str) -> bool:
        if (now := time.monotonic()) > self._reset:
            self._wrong, self._reset = {}, now + self.SECONDS
        return len(self._wrong.get(address, ())) >= self.LIMIT

    def add(self, address: str, secret: str) -> bool:
        """Whether this guess is a new one."""
        wrong, hashed = self._wrong.setdefault(address, set()), tokens.digest(secret)
        new = hashed not in wrong
        wrong.add(hashed)
        return new
