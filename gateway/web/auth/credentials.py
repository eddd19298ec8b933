"""Turning a token, a session or the claims of an OIDC or SMART token into a name and scopes."""

import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from gateway.store import sessions, tokens
from gateway.store.database import Database
from gateway.store.tokens import Scope, Token
from gateway.web.auth.issuers import Claims, IssuerSettings

T = TypeVar("T")
_IMPLIED = {Scope.ADMIN: set(Scope), Scope.REVIEW: {Scope.READ}}
# Isopter cannot confine a search, so a scope for one patient, or with a "?" filter, matches nothing here.
_SMART = re.compile(r"(system|user)/(\*|[A-Za-z]+)\.(\*|read|write|c?r?u?d?s?)")
_VERSION_1 = {"read": "rs", "write": "cud", "*": "cruds"}
_STAFF = re.compile(r"(?:.*/)?Practitioner(?:Role)?/[^/]+")
_ONE_TYPE = re.compile(r"/fhir/([A-Z][A-Za-z]+)(/[A-Za-z0-9.-]+(?:/_history(?:/[^/]+)?)?)?/?")
_WRITES = {"POST": "c", "PUT": "u", "DELETE": "d"}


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


def granted(claims: Claims, roles: Mapping[str, Scope], request: Request) -> set[Scope]:
    """What the claims allow. In doubt, nothing."""
    asked = _words(claims.get("scope")) + _words(claims.get("scp"))
    held = _values(claims.get("roles")) + _values(claims.get("groups"))
    scopes = {scope for scope in Scope if f"isopter.{scope}" in asked}
    return scopes | {roles[role] for role in held if role in roles} | _smart(asked, claims, request)


def _smart(asked: list[str], claims: Claims, request: Request) -> set[Scope]:
    """SMART's scopes are by resource type and interaction, so what they grant depends on the request."""
    path = request.scope["path"]
    if path != "/fhir" and not path.startswith("/fhir/"):
        return set()
    one = _ONE_TYPE.fullmatch(path)
    # A bundle, NDJSON, an operation or an include may reach any type.
    wide = "ndjson" in request.headers.get("content-type", "").lower() or any(
        name.startswith(("_include", "_revinclude")) for name in request.query_params
    )
    one = one if one and one[1] != "Bundle" else None
    types = ("*", one[1]) if one and not wide else ("*",)
    # A patient who signs in to a portal is a "user" too.
    staff = _STAFF.fullmatch(str(claims.get("fhirUser")))
    allowed = {
        letter
        for match in map(_SMART.fullmatch, asked)
        if match and match[2] in types and (match[1] == "system" or staff)
        for letter in _VERSION_1.get(match[3], match[3])
    }
    needs = {
        Scope.READ: ("r" if one[2] else "s") if one else "rs",
        Scope.SEND: _WRITES.get(request.method, "cud") if one else "cud",
    }
    return {scope for scope, letters in needs.items() if allowed.issuperset(letters)}


def _values(claim: object) -> list[str]:
    return [value for value in (claim if isinstance(claim, list) else [claim]) if isinstance(value, str)]


def _words(claim: object) -> list[str]:
    return " ".join(_values(claim)).split()
