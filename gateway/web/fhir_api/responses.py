"""FHIR's answers over HTTP. Every error under /fhir is an OperationOutcome."""

from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from gateway.formats.fhir.terms import FHIR_JSON, Json

_ISSUE_TYPES = {
    400: "invalid",
    401: "login",
    403: "forbidden",
    404: "not-found",
    405: "not-supported",
    406: "not-supported",
    408: "timeout",
    409: "conflict",
    410: "deleted",
    413: "too-long",
    415: "not-supported",
    422: "invalid",
    429: "throttled",
    503: "transient",
}


class FhirResponse(Response):
    media_type = f"{FHIR_JSON}; charset=utf-8"

    def render(self, content: Json) -> bytes:
        return msgspec.json.encode(content)


class FhirError(HTTPException):
    def __init__(self, status: int, code: str, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, text, headers)
        self.code = code


def issue(code: str, text: str, severity: str = "error", where: str | None = None) -> Json:
    found: Json = {"severity": severity, "code": code, "diagnostics": text}
    return found | {"expression": [where]} if where else found


def operation_outcome(*issues: Json) -> Json:
    return {"resourceType": "OperationOutcome", "issue": list(issues)}


def is_fhir(path: str) -> bool:
    return path == "/fhir" or path.startswith("/fhir/")


def error_response(error: HTTPException) -> FhirResponse:
    code = error.code if isinstance(error, FhirError) else _ISSUE_TYPES.get(error.status_code, "exception")
    return FhirResponse(operation_outcome(issue(code, str(error.detail))), error.status_code, error.headers)
