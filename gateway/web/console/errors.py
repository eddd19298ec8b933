"""Error pages. They never quote the request, which may hold a patient's name."""

from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from gateway.web.console import replies
from gateway.web.console.headers import DEFAULTS


def is_page(request: Request) -> bool:
    return request.url.path.removeprefix("/").partition("/")[0] in ("", "console", "sign-in", "sign-out")


def page(request: Request, error: HTTPException) -> Response:
    status = error.status_code
    if status == 401 and "authorization" not in request.headers:
        target = f"{request.url.path}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        return replies.redirect("/sign-in" + (f"?{urlencode({'next': target})}" if target != "/" else ""))
    response = replies.page(
        request, None, "error.html", status, title=HTTPStatus(status).phrase, text=error.detail
    )
    # An unforeseen error is answered from outside the middleware.
    response.headers.update({**DEFAULTS, **(error.headers or {})})
    return response


async def invalid(request: Request, error: RequestValidationError) -> Response:
    names = {".".join(map(str, fault["loc"][1:])) or "the body" for fault in error.errors()}
    text = f"Missing or not valid: {', '.join(sorted(names))}."
    return (
        page(request, HTTPException(400, text)) if is_page(request) else JSONResponse({"detail": text}, 400)
    )
