"""Adds the console to the gateway's application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError

from gateway.web.console import actions, cds, errors, messages, monitoring, pages, patient, signin, worklist
from gateway.web.console.headers import SecurityHeaders


@asynccontextmanager
async def _preparing(_: FastAPI) -> AsyncIterator[None]:
    # Beside the listeners, which need not wait for it.
    prepared = asyncio.create_task(asyncio.to_thread(pages.prepare))
    yield
    await prepared


_static = APIRouter(lifespan=_preparing)
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@_static.get("/console/static/{name}")
async def static(
    name: Literal["base.css", "pictures.css", "console.css", "console.js", "icon.svg"],
) -> Response:
    """Open to all, since the sign-in page needs them."""
    headers = {"Cache-Control": "public, max-age=31536000, immutable"}
    return Response(pages.asset(name), media_type=_TYPES[name.rpartition(".")[2]], headers=headers)


def install(app: FastAPI) -> None:
    for part in signin, worklist, patient, actions, messages, monitoring, cds:
        app.include_router(part.router)
    app.include_router(_static)
    app.add_middleware(SecurityHeaders)
    app.exception_handler(RequestValidationError)(errors.invalid)
