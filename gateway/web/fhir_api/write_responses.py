"""The replies to FHIR writes."""

from http import HTTPStatus

from msgspec import Raw
from starlette.responses import Response

from gateway.formats.fhir.terms import Json
from gateway.ingest.fhir_receiver import EntryResult, Received
from gateway.web.fhir_api.responses import FhirResponse, issue, operation_outcome

_STATUSES = {"structure": 400, "conflict": 409, "too-long": 413, "transient": 503}


def answer(received: Received, site: str, prefer: str) -> Response:
    refused = [one for one in received.entries if one.problem]
    if received.bundle and not (refused and received.bundle == "transaction"):
        kind = "transaction" if received.bundle == "transaction" else "batch"
        entries = [_entry(one, prefer) for one in received.entries]
        return _bundle(kind, entries)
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


def answer_hook(received: Received, echo: bytes | None) -> Response:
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
        return issue(
            "duplicate",
            f"This has been {one.since} since it was first sent. PUT it to restore it.",
            "warning",
        )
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
