"""What the console's routes share: who may call them, and the ways they answer."""

import time
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, RedirectResponse, StreamingResponse
from pydantic import BaseModel, model_validator

from gateway.store import worklist
from gateway.web.auth.access import Caller, Scope, require
from gateway.web.console import pages
from gateway.web.context import Gateway

Reader = Annotated[Caller, Depends(require(Scope.READ))]
Reviewer = Annotated[Caller, Depends(require(Scope.REVIEW))]
Admin = Annotated[Caller, Depends(require(Scope.ADMIN))]

_PATIENCE_SECONDS = 2.0


class Filled(BaseModel):
    """A form's values. A box that was left empty was not given."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        typed = {name: v.replace("\0", "").strip() if isinstance(v, str) else v for name, v in given.items()}
        return {name: value for name, value in typed.items() if value != ""}


def page(
    request: Request, caller: Caller | None, template: str, status: int = 200, /, **values: Any
) -> HTMLResponse:
    def link(path: str = "", **changes: object) -> str:
        """This page's address with other query values; None takes one out."""
        url = request.url.remove_query_params(list(changes))
        url = url.include_query_params(**{name: v for name, v in changes.items() if v is not None})
        return f"{path or url.path}?{url.query}".rstrip("?")

    return HTMLResponse(
        pages.render(template, caller=caller, path=request.url.path, link=link, **values), status
    )


def redirect(url: str) -> RedirectResponse:
    return RedirectResponse(url, 303)


def download(name: str, batches: Iterable[Iterable[Sequence[object]]]) -> StreamingResponse:
    headers = {"Content-Disposition": f'attachment; filename="isopter-{name}-{date.today()}.csv"'}
    return StreamingResponse(pages.csv_text(batches), media_type="text/csv", headers=headers)


def reassess(gateway: Gateway, patient_ids: Collection[str]) -> None:
    """Wake the workers, and give them a moment, so that the next page already shows the new result."""
    gateway.wake()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while worklist.lag(gateway.db, patient_ids) is worklist.Lag.WAITING and time.monotonic() < deadline:
        time.sleep(0.025)
