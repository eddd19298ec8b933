"""Turning a token or a session into a name and scopes."""

import time
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from gateway.store import sessions, tokens
from gateway.store.database import Database
from gateway.store.tokens import Scope, Token
from gateway.web.auth.grants import granted
from gateway.web.auth.issuers import Claims, IssuerSettings

T = TypeVar("T")
_IMPLIED = {Scope.ADMIN: set(Scope), Scope.REVIEW: {Scope.READ}}


class Identity(Struct, frozen=True):
    name: str
    scopes: frozenset[Scope]


class Credentials:
    def __init__(self, db: Database, settings: IssuerSettings) -> None:
        self._db = db
        self._issuers = None
        if settings.oidc_issuer or settings.cds_clients:
            from gateway.web.auth.signatures import Issuers

            self._issuers = Issuers(settings)
        self._tokens = _Recent[Token]()
        self._sessions = _Recent[Token]()
        self._signed = _Recent[Claims]()

    async def token(self, secret: str) -> Identity | None:
        token = await self._tokens.get(secret, lambda: tokens.find(self._db, tokens.digest(secret)))
        return _identity(token.name, token.scopes) if token else None

    async def session(self, secret: str) -> Identity | None:
        token = await self._sessions.get(secret, lambda: sessions.find(self._db, secret))
        return _identity(token.name, token.scopes) if token else None

    def forget_session(self, secret: str) -> None:
        self._sessions.forget(secret)

    async def signed(self, secret: str, request: Request) -> Identity | None:
        """None unless it is a JWT that names a trusted issuer. If it then fails its checks, this raises."""
        issuers, path = self._issuers, request.scope["path"]
        if issuers is None or secret.count(".") != 2 or not (issuer := issuers.issuer_of(secret)):
            return None
        if issuer in issuers.clients and f"{path}/".startswith("/cds-services/"):
            await run_in_threadpool(issuers.cds_call, secret, issuer, path)
            return _identity(f"cds:{issuer}", {Scope.READ})
        claims = await self._signed.get(secret, lambda: issuers.access_token(secret)) or {}
        name = claims.get("sub") or claims.get("client_id") or claims.get("azp") or ""
        return _identity(f"oidc:{name}", granted(claims, issuers.settings.oidc_roles, request))


def _identity(name: str, scopes: Collection[Scope]) -> Identity:
    return Identity(name, frozenset(scopes).union(*(_IMPLIED.get(scope, ()) for scope in scopes)))


class _Recent(Generic[T]):
    """Remembers each good credential for a moment, so that a busy client does not cost a check a request."""

    def __init__(self) -> None:
        self._trusted: dict[str, tuple[float, T]] = {}

    async def get(self, secret: str, check: Callable[[], T | None]) -> T | None:
        now = time.monotonic()
        if (trusted := self._trusted.get(secret)) and now < trusted[0]:
            return trusted[1]
        if found := await run_in_threadpool(check):
            self._trusted = {key: kept for key, kept in self._trusted.items() if now < kept[0]}
            self._trusted[secret] = now + tokens.TRUST_SECONDS, found
        return found

    def forget(self, secret: str) -> None:
        self._trusted.pop(secret, None)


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
