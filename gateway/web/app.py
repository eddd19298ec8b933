"""The HTTP application: health, status, metrics, FHIR and the console."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from gateway.monitoring import metrics
from gateway.store.database import StoreUnavailable
from gateway.store.status import status
from gateway.web.auth.access import Caller, require
from gateway.web.console import app as console
from gateway.web.console import errors
from gateway.web.context import Context, Gateway
from gateway.web.fhir_api import reads, responses, writes

router = APIRouter()

# Forms and CDS Hooks calls are read before their caller is known.
LARGEST_BODY = 2**20
# FastAPI would otherwise hand URLs and exceptions, which hold patients' data, to any OpenTelemetry agent.
_NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False, auto_configure=False)


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "alive"}


@router.get("/readyz")
def ready(gateway: Context, response: Response) -> dict[str, str]:
    """HTTP opens last and closes first, so an answer means that the other ports are open."""
    if not gateway.db.is_up():
        response.status_code = 503
        return {"status": "the database is unavailable"}
    return {"status": "ready"}


@router.get("/api/status")
def current_status(gateway: Context, _: Annotated[Caller, Depends(require(None))]) -> Response:
    return Response(msgspec.json.encode(status(gateway.db)), media_type="application/json")


@router.get("/metrics", dependencies=[Depends(require(None))])
def scrape(gateway: Context) -> Response:
    return Response(metrics.exposition(gateway.db, gateway.settings), media_type=CONTENT_TYPE_LATEST)


async def _failed(request: Request, error: Exception) -> Response:
    """An unforeseen error's text may quote a patient's data, so it is never shown."""
    if isinstance(error, StoreUnavailable):
        error = HTTPException(503, "The database is unavailable. Try again shortly.", {"Retry-After": "5"})
    elif not isinstance(error, HTTPException):
        error = HTTPException(500, "Isopter could not answer. Its log says where it failed.")
    if responses.is_fhir(request.url.path):
        return responses.error_response(error)
    if errors.is_page(request):
        return errors.page(request, error)
    return await http_exception_handler(request, error)


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(openapi_url=None, max_body_size=LARGEST_BODY, telemetry=_NO_TELEMETRY)
    app.state.gateway = gateway
    for kind in HTTPException, StoreUnavailable, Exception:
        app.add_exception_handler(kind, _failed)
    app.router.routes += [writes.READ_BACK, *reads.ROUTES, *writes.WRITES]
    app.include_router(router)
    console.install(app)
    return app
