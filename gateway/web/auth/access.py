"""Who is calling, what they may do, and the record of what they saw.

Every route that is not public runs inside `authorized`, which checks the caller before the route runs, and
holds back the answer until the entries made with `caller.audit` are on disk.
"""

import asyncio
import hmac
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from fastapi import Depends, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from gateway.monitoring import metrics
from gateway.runtime.security import Security
from gateway.store import audit, sessions, tokens
from gateway.store.audit import Row as AuditRow
from gateway.store.database import Database, StoreUnavailable
from gateway.store.group_commit import GroupCommit
from gateway.store.tokens import Scope
from gateway.web.auth.credentials import Credentials, Guesses, Identity
from gateway.web.auth.issuers import IssuerSettings, KeysUnavailable, TokenRefused
from gateway.web.context import Gateway, gateway_of

__all__ = ["Caller", "Scope", "guarded", "one_time_code", "require", "sign_in", "sign_in_once", "sign_out"]

COOKIE = "isopter_session"
CSRF_FIELD = "csrf"
CSRF_HEADER = "X-CSRF-Token"
SESSION_SECONDS = 12 * 3600
LINK_SECONDS = 3600
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Caller:
    def __init__(self, identity: Identity, log: GroupCommit[AuditRow, None], csrf: str = "") -> None:
        self.name = identity.name
        self.scopes = identity.scopes
        self.csrf = csrf  # for a browser's forms; empty for a bearer token
        self._log, self._loop, self._loop_thread = log, asyncio.get_running_loop(), threading.get_ident()
        self._writes: list[asyncio.Future[None]] = []

    def audit(self, action: str, patient_ids: Iterable[str] = (), detail: str = "") -> None:
        """Safe from any thread, and never blocks. `detail` outlives an erasure: keep patient data out."""
        row = audit.row(self.name, action, patient_ids, detail)
        if threading.get_ident() == self._loop_thread:
            self._submit(row)
        else:  # the loop runs this before it learns that the route's thread has finished
            self._loop.call_soon_threadsafe(self._submit, row)

    def _submit(self, row: AuditRow) -> None:
        self._writes.append(self._log.submit(row))

    async def audited(self) -> None:
        for write in self._writes:
            await write


@asynccontextmanager
async def authorized(request: Request, scope: Scope | None) -> AsyncIterator[Caller]:
    """Gives the caller, or raises 401, 403 or 429. With None, any scope will do."""
    caller = await _identify(request)
    try:
        _check_scope(request, caller, scope)
        yield caller
    finally:
        await caller.audited()


def require(scope: Scope | None) -> Callable[..., Awaitable[Caller]]:
    """`authorized` for a FastAPI route, which declares `Annotated[Caller, Depends(require(scope))]`."""

    async def dependency(request: Request) -> AsyncIterator[Caller]:
        async with authorized(request, scope) as caller:
            yield caller

    # FastAPI would otherwise leave the dependency's block only after it has sent the answer.
    async def before_answering(caller: Annotated[Caller, Depends(dependency, scope="function")]) -> Caller:
        return caller

    return before_answering


def guarded(
    scope: Scope, answer: Callable[[Request, Caller], Awaitable[Response]]
) -> Callable[[Request], Awaitable[Response]]:
    """`authorized` for a plain Starlette route. FastAPI's dependencies slow a FHIR read by a quarter."""

    async def endpoint(request: Request) -> Response:
        async with authorized(request, scope) as caller:
            return await answer(request, caller)

    return endpoint


async def sign_in(request: Request, response: Response, token: str) -> None:
    """Sets the session's cookie on `response`, or raises 401, 403 or 429."""
    _refuse_other_sites(request)
    gate = _gate(request)
    identity = await gate.check_token(request, token.strip())
    await gate.open_session(request, response, identity.name, tokens.digest(token.strip()))


def one_time_code(db: Database, token: str) -> str:
    """A code for `sign_in_once`, which can go in a link where the token itself must not."""
    return sessions.begin(db, sessions.Kind.LINK, tokens.digest(token), LINK_SECONDS)


async def sign_in_once(request: Request, response: Response, code: str) -> None:
    gate = _gate(request)
    if not (token := await run_in_threadpool(sessions.end, gate.db, sessions.Kind.LINK, code)):
        raise _unknown("This link was used already, or has expired. Sign in with a token.")
    await gate.open_session(request, response, token.name, token.digest)


async def sign_out(request: Request, response: Response) -> None:
    if secret := request.cookies.get(COOKIE):
        gate = _gate(request)
        await run_in_threadpool(sessions.end, gate.db, sessions.Kind.SESSION, secret)
        gate.credentials.forget_session(secret)
    response.delete_cookie(COOKIE)


class _Gate:
    """What one application remembers between requests."""

    def __init__(self, gateway: Gateway) -> None:
        self.db = db = gateway.db
        self.log = GroupCommit(db, audit.commit)
        settings = gateway.settings.section(IssuerSettings)
        self.credentials = Credentials(db, settings)
        self.behind_tls = settings.public_url is not None and settings.public_url.scheme == "https"
        self.guesses = Guesses()
        self.security = gateway.settings.section(Security)

    async def check_bearer(self, request: Request, secret: str) -> Identity:
        try:
            return await self.credentials.signed(secret, request) or await self.check_token(request, secret)
        except TokenRefused as fault:
            await self._failed(request, secret)
            raise _unknown(f"The token is refused. {fault}.") from None
        except KeysUnavailable as outage:
            raise HTTPException(503, str(outage), {"Retry-After": "10"}) from None

    async def check_token(self, request: Request, secret: str) -> Identity:
        limited = self.guesses.too_many(_address(request))
        # A long token cannot be guessed, so a neighbour's mistakes need not lock its holder out.
        may_try = not limited or len(secret) >= tokens.STRONG_LENGTH
        if may_try and (identity := await self.credentials.token(secret)):
            return identity
        if limited:
            wait = {"Retry-After": str(Guesses.SECONDS)}
            raise _refusal(429, "Too many wrong tokens. Try again in a minute.", wait)
        await self._failed(request, secret)
        raise _unknown("The token is not known, or was revoked.")

    async def _failed(self, request: Request, secret: str) -> None:
        address = _address(request)
        if not self.guesses.too_many(address) and self.guesses.add(address, secret):
            with suppress(StoreUnavailable):  # the caller is refused in any case
                await self.log.submit(audit.row("", "sign-in-failed", (), f"from {address}"))

    async def open_session(self, request: Request, response: Response, name: str, token_digest: str) -> None:
        kind = sessions.Kind.SESSION
        secret = await run_in_threadpool(sessions.begin, self.db, kind, token_digest, SESSION_SECONDS)
        await self.log.submit(audit.row(name, "sign-in", (), ""))
        secure = self.behind_tls or request.url.scheme == "https"
        # Lax, not strict: a link from the patient's record must open the console signed in.
        response.set_cookie(COOKIE, secret, secure=secure, httponly=True, samesite="lax")


def _gate(request: Request) -> _Gate:
    return gateway_of(request).once(_Gate)


async def _identify(request: Request) -> Caller:
    gate = _gate(request)
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        caller = Caller(await gate.check_bearer(request, bearer.strip()), gate.log)
        # A single-sign-on proxy turns a browser's cookie into a bearer token, whichever site asks.
        if request.method not in _SAFE_METHODS and "cookie" in request.headers:
            _refuse_other_sites(request)
    elif (secret := request.cookies.get(COOKIE)) and (identity := await gate.credentials.session(secret)):
        caller = Caller(identity, gate.log, csrf=tokens.digest(CSRF_FIELD + secret))
        if request.method not in _SAFE_METHODS:
            await _refuse_forgery(request, caller.csrf)
    else:
        raise _unknown("Send 'Authorization: Bearer TOKEN', or sign in.")
    return caller


def _check_scope(request: Request, caller: Caller, scope: Scope | None) -> None:
    if not caller.scopes or (scope and scope not in caller.scopes):
        needed = scope or Scope.MONITOR
        caller.audit("refused", detail=f"lacks the scope {needed}")
        challenge = {"WWW-Authenticate": 'Bearer error="insufficient_scope"'}
        raise _refusal(403, f"This needs the scope '{needed}'.", challenge)
    if scope is Scope.SEND and not _gate(request).security.admits(address := _address(request)):
        caller.audit("refused", detail=f"{address} is not an allowed sender")
        raise _refusal(403, f"{address} is not in ISOPTER_ALLOWED_SENDERS.")


async def _refuse_forgery(request: Request, expected: str) -> None:
    _refuse_other_sites(request)
    sent = request.headers.get(CSRF_HEADER) or (await request.form()).get(CSRF_FIELD)
    if not isinstance(sent, str) or not hmac.compare_digest(sent.encode(), expected.encode()):
        raise _refusal(403, "The form is out of date. Load the page again, and repeat the change.")


def _refuse_other_sites(request: Request) -> None:
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise _refusal(403, "The request came from another site.")


def _unknown(text: str) -> HTTPException:
    return _refusal(401, text, {"WWW-Authenticate": "Bearer"})


def _refusal(status: int, text: str, headers: dict[str, str] | None = None) -> HTTPException:
    metrics.REFUSALS.labels(status).inc()
    return HTTPException(status, text, headers)


def _address(request: Request) -> str:
    return request.client.host if request.client else ""
