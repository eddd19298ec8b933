"""The HTTP application: health, status, FHIR and the console."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Response

from gateway.store.database import StoreUnavailable
from gateway.store.status import status
from gateway.web.access import Caller, require
from gateway.web.context import Context, Gateway

router = APIRouter()


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "alive"}


@router.get("/readyz")
def ready(gateway: Context, response: Response) -> dict[str, str]:
    """HTTP opens last and closes first, so an answer means that the other ports are open."""
    try:
        gateway.db.ping()
    except StoreUnavailable:
        response.status_code = 503
        return {"status": "the database is unavailable"}
    return {"status": "ready"}


@router.get("/api/status")
def current_status(gateway: Context, _: Annotated[Caller, Depends(require(None))]) -> Response:
    return Response(msgspec.json.encode(status(gateway.db)), media_type="application/json")


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.gateway = gateway
    app.include_router(router)
    return app
