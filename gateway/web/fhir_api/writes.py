"""Writes at /fhir, the rest-hook at /fhir/hook, and reading back what was written."""

import asyncio
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import cast

from starlette.concurrency import run_in_threadpool
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.fhir_client.hospital import POLL_REQUEST, Hospital, from_server
from gateway.formats.fhir.incoming import envelope
from gateway.formats.fhir.incoming.entries import TAKEN
from gateway.formats.fhir.reader import OWN_ID
from gateway.formats.fhir.terms import ID
from gateway.ingest.fhir_receiver import PASSED_OVER, Received, Receiver
from gateway.store import notes, resources
from gateway.web.auth.access import Caller, Scope, guarded
from gateway.web.context import Gateway, fhir_base, gateway_of
from gateway.web.fhir_api.responses import FhirError, FhirResponse, issue, operation_outcome
from gateway.web.fhir_api.write_responses import answer, answer_hook

# Larger bodies are read one at a time, so that memory is bounded however many connections there are.
_SMALL_BYTES = 2**18
_UPLOAD_SECONDS = 120


def _convertor(name: str, pattern: str) -> None:
    register_url_convertor(name, type(name, (StringConvertor,), {"regex": pattern})())


_convertor("fhir_type", "[A-Z][A-Za-z]{1,40}")
_convertor("fhir_id", ID)
# Isopter's own patients, exams and models are served by the read API.
_convertor("fhir_sent", rf"(?:{'|'.join(TAKEN)})/(?!{OWN_ID}$|(?<=Device/)models-){ID}")


async def _hook(request: Request, _: Caller) -> Response:
    writes = gateway_of(request).once(_Writes)
    if request.method == "POST" and request.headers.get("content-length", _chunked(request)) == "0":
        # A notification with no payload only says that something has changed.
        await run_in_threadpool(notes.put, writes.gateway.db, POLL_REQUEST, time.time())
        return FhirResponse(operation_outcome(issue("informational", "Isopter will poll.", "information")))
    received = await writes.receive(
        request, from_server(writes.receiver.hospital, request.method, _path(request))
    )
    return answer_hook(received, None if received.bundle else received.entries[0].content)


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
    return answer(await writes.receive(request, sent), site, request.headers.get("prefer", ""))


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
        if re.search("xml|turtle", headers.get("content-type", "")) or (
            headers.get("content-encoding", "identity") != "identity"
        ):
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


def _chunked(request: Request) -> str:
    """The length of a body that states none."""
    return "unknown" if "transfer-encoding" in request.headers else "0"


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
