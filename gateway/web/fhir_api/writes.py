"""Writes at /fhir and their replies, the rest-hook at /fhir/hook, and reading back what was written."""

import asyncio
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from http import HTTPStatus
from typing import cast

from msgspec import Raw
from starlette.concurrency import run_in_threadpool
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.fhir_client.hospital import POLL_REQUEST, Hospital, from_server
from gateway.formats.fhir.incoming import envelope
from gateway.formats.fhir.incoming.entries import TAKEN
from gateway.formats.fhir.reader import OWN_ID
from gateway.formats.fhir.terms import ID, Json
from gateway.ingest.fhir_receiver import PASSED_OVER, EntryResult, Received, Receiver
from gateway.store import notes, resources
from gateway.web.auth.access import Caller, Scope, guarded
from gateway.web.context import Gateway, fhir_base, gateway_of
from gateway.web.fhir_api.responses import FhirError, FhirResponse, issue, operation_outcome

# Larger bodies are read one at a time, so that memory is bounded however many connections there are.
_SMALL_BYTES = 2**18
_UPLOAD_SECONDS = 120
_STATUSES = {"structure": 400, "conflict": 409, "too-long": 413, "transient": 503}


def _convertor(name: str, pattern: str) -> None:
    register_url_convertor(name, type(name, (StringConvertor,), {"regex": pattern})())


_convertor("fhir_type", "[A-Z][A-Za-z]{1,40}")
_convertor("fhir_id", ID)
# Isopter's own patients, exams and models are served by the read API.
_convertor("fhir_sent", rf"(?:{'|'.join(TAKEN)})/(?!{OWN_ID}$|(?<=Device/)models-){ID}")


async def _hook(request: Request, _: Caller) -> Response:
    writes = gateway_of(request).once(_Writes)
    chunked = "transfer-encoding" in request.headers
    if request.method == "POST" and request.headers.get("content-length", None if chunked else "0") == "0":
        # A notification with no payload only says that something has changed.
        await run_in_threadpool(notes.put, writes.gateway.db, POLL_REQUEST, time.time())
        return FhirResponse(operation_outcome(issue("informational", "Isopter will poll.", "information")))
    sent = from_server(writes.receiver.hospital, request.method, _path(request))
    received = await writes.receive(request, sent)
    return _answer_hook(received, None if received.bundle else received.entries[0].content)


async def _write(request: Request, caller: Caller) -> Response:
    params, query = request.path_params, request.scope["query_string"].decode("latin-1")
    if request.method == "DELETE" and (params["kind"] not in TAKEN or "id" not in params):
        raise FhirError(405, "not-supported", f"Delete by id, and only {', '.join(TAKEN)}.")
    ndjson = "ndjson" in request.headers.get("content-type", "").lower()
    if ndjson and request.method != "POST":
        raise FhirError(415, "not-supported", "NDJSON is sent by POST.")
    conditional = request.method == "PUT" and "id" not in params and query
    url = _path(request) + (f"?{query}" if conditional else "")
    writes, site = gateway_of(request).once(_Writes), f"{fhir_base(request)}/"
    sent = envelope.Request(
        envelope.Route.DIRECT,
        base="",
        sender=caller.name,
        method=request.method,
        url=url,
        ndjson=ndjson,
        site=site,
    )
    return _answer(await writes.receive(request, sent), site, request.headers.get("prefer", ""))


async def _read_back(request: Request, caller: Caller) -> Response:
    kept = await run_in_threadpool(resources.get, gateway_of(request).db, request.path_params["address"])
    if kept is None or kept.content in (None, PASSED_OVER):
        raise FhirError(404, "not-found", "Nothing is kept under this id.")
    if not kept.content:
        raise FhirError(410, "deleted", "This has been deleted.")
    caller.audit("fhir-read", [kept.patient_id] if kept.patient_id else [], kept.reference.partition("/")[0])
    return Response(kept.content, media_type=FhirResponse.media_type)


class _Writes:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.receiver = Receiver(gateway.db, gateway.settings, Hospital.configured(gateway.settings))
        # More threads only contend for the GIL, unless some are waiting for the hospital's server.
        self._threads = ThreadPoolExecutor(8 if self.receiver.hospital else 2, "fhir-input")
        self._large = asyncio.Lock()

    async def receive(self, request: Request, sent: envelope.Request) -> Received:
        origin = request.client.host if request.client else ""
        async with AsyncExitStack() as held:
            received = await asyncio.get_running_loop().run_in_executor(
                self._threads, self.receiver.take, sent, await self._body(request, held), origin
            )
            if received.arrival:
                await self.gateway.intake.submit(received.arrival)
            else:
                await run_in_threadpool(self.receiver.store, [received])
        return received

    async def _body(self, request: Request, held: AsyncExitStack) -> bytes:
        headers, limit = request.headers, self.gateway.settings.max_message_bytes
        compressed = headers.get("content-encoding", "identity") != "identity"
        if compressed or re.search("xml|turtle", headers.get("content-type", "")):
            raise FhirError(415, "not-supported", "Send uncompressed JSON, as application/fhir+json.")
        too_long = FhirError(413, "too-long", f"A message may have {limit:,} bytes.", {"Connection": "close"})
        if int(headers.get("content-length", 0)) > limit:
            raise too_long
        body, waited = bytearray(), False
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limit:
                        raise too_long
                    body += chunk
                    if len(body) > _SMALL_BYTES and not waited:
                        waited = True
                        await held.enter_async_context(self._large)
        except (TimeoutError, ClientDisconnect):
            raise FhirError(
                408, "timeout", f"The body must arrive within {_UPLOAD_SECONDS} seconds."
            ) from None
        return cast(bytes, body) if waited else bytes(body)


def _path(request: Request) -> str:
    params = request.path_params
    path = "/".join(params[name] for name in ("kind", "id") if name in params)
    return "" if path == "Bundle" else path


def _answer(received: Received, site: str, prefer: str) -> Response:
    refused = [one for one in received.entries if one.problem]
    if received.bundle and not (refused and received.bundle == "transaction"):
        kind = "transaction" if received.bundle == "transaction" else "batch"
        return _bundle(kind, [_entry(one, prefer) for one in received.entries])
    if refused:
        status = min(map(_status, refused))
        held = issue(
            "informational", "Nothing was filed. The message is held for an admin to see.", "information"
        )
        wait = {"Retry-After": "15"} if status == 503 else None
        return FhirResponse(operation_outcome(*map(_issue, refused[:100]), held), status, wait)
    (one,) = received.entries
    headers = {"Location": site + one.address} if one.address else None
    if "return=minimal" in prefer:
        return Response(status_code=_status(one), headers=headers)
    if one.content and "return=OperationOutcome" not in prefer:
        return Response(one.content, _status(one), headers, FhirResponse.media_type)
    return FhirResponse(operation_outcome(_issue(one)), _status(one), headers)


def _answer_hook(received: Received, echo: bytes | None) -> Response:
    """Always a success, since no retry can mend a held message, and always FHIR, since HAPI parses it."""
    if echo:
        return Response(echo, media_type=FhirResponse.media_type)
    if received.bundle:
        return _bundle("transaction", [{"response": {"status": "200 OK"}} for _ in received.entries])
    return FhirResponse(operation_outcome(_issue(received.entries[0]) | {"severity": "information"}))


def _bundle(kind: str, entries: list[Json]) -> Response:
    bundle: Json = {"resourceType": "Bundle", "type": f"{kind}-response"}
    return FhirResponse(bundle | {"entry": entries} if entries else bundle)


def _status(one: EntryResult) -> int:
    if one.problem:
        return _STATUSES.get(one.problem.code, 422)
    return 201 if one.created else 200


def _issue(one: EntryResult) -> Json:
    if one.problem:
        where = one.problem.where
        return issue(one.problem.code, str(one.problem), where=None if " " in where else where)
    if one.since:
        text = f"This has been {one.since} since it was first sent. PUT it to restore it."
        return issue("duplicate", text, "warning")
    return issue("informational", f"Skipped: {one.skipped}." if one.skipped else "Done.", "information")


def _entry(one: EntryResult, prefer: str) -> Json:
    status = HTTPStatus(_status(one))
    response: Json = {"status": f"{status.value} {status.phrase}"}
    if one.address:
        response["location"] = one.address
    if not one.content or "return=OperationOutcome" in prefer:
        response["outcome"] = operation_outcome(_issue(one))
    if one.content and "return=representation" in prefer:
        return {"resource": Raw(one.content), "response": response}
    return {"response": response}


READ_BACK = Route("/fhir/{address:fhir_sent}", guarded(Scope.READ, _read_back))
# These routes check the caller before they read a body, and apply the size limit themselves.
WRITES = [
    Route(f"/fhir{path}", guarded(Scope.SEND, take), methods=methods.split(), max_body_size=sys.maxsize)
    for take, methods, path in (
        (_hook, "POST", "/hook"),
        (_hook, "POST", "/hook/{kind:fhir_type}"),
        (_hook, "PUT DELETE", "/hook/{kind:fhir_type}/{id:fhir_id}"),
        (_hook, "PUT DELETE", "/hook/{kind:fhir_type}/{id:fhir_id}/_history/{version:fhir_id}"),
        (_write, "POST", ""),
        (_write, "POST", "/"),
        (_write, "POST PUT DELETE", "/{kind:fhir_type}"),
        (_write, "PUT DELETE", "/{kind:fhir_type}/{id:fhir_id}"),
    )
]
