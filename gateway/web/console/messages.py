"""The message browser: search, each message beside what was read from it, and replay."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Query, Request, Response
from markupsafe import Markup
from msgspec.structs import replace

from gateway.formats.registry import FORMATS
from gateway.ingest.replay import Change, Replay
from gateway.record.corrections import about
from gateway.record.facts import ExamReport, Fact, Merge, Unread
from gateway.record.messages import Format, State
from gateway.settings import Settings
from gateway.store import charts, messages, traffic
from gateway.store.database import Database, StoreUnavailable
from gateway.store.messages import Message, Selection
from gateway.web.auth.access import Caller, Scope
from gateway.web.console import patient, replies
from gateway.web.console.monitoring import Id, Period
from gateway.web.console.replies import Admin, Reader
from gateway.web.context import Context
from ml.errors import IsopterError

router = APIRouter(prefix="/console/messages")

# Reading messages shares a process with the listener. `isopter replay` has its own, and no limit.
MOST_REPLAYED = 2000
_PAGE = 50
_MOST_BYTES = 400_000
_MOST_LINES, _LONGEST_LINE = 1000, 2000
# Unicode has a visible sign for each control character.
_CONTROLS = {code: 0x2400 + code for code in range(32)}


class Wanted(Period):
    sender: str | None = None
    patient: str | None = None
    state: State | None = None
    control_id: str | None = None

    def selection(self) -> Selection:
        return Selection(*self.moments(), self.sender, self.patient, self.state, self.control_id)


class Replaying(Wanted):
    id: Id | None = None
    dry_run: bool = False


@router.get("")
def search(request: Request, gateway: Context, caller: Admin, wanted: Annotated[Wanted, Query()]) -> Response:
    found = traffic.newest(gateway.db, wanted.selection(), _PAGE + 1, wanted.before)
    about = traffic.patients_of(gateway.db, [message.id for message in found[:_PAGE]])
    caller.audit("search-messages", [one for named in about.values() for one in named])
    paging = {"about": about, "found": found[:_PAGE], "more": len(found) > _PAGE}
    return replies.page(request, caller, "messages.html", 200, wanted=wanted, states=list(State), **paging)


@router.post("/replay")
def replay(request: Request, gateway: Context, caller: Admin, form: Annotated[Replaying, Form()]) -> Response:
    selection = replace(form.selection(), ids=None if form.id is None else (form.id,))
    try:
        run = Replay(gateway.db, gateway.settings, selection, form.dry_run, restart=True)
    except StoreUnavailable:
        raise
    except IsopterError as fault:  # a mapping or a setting, which this admin can put right
        raise HTTPException(409, str(fault)) from None
    if run.total > MOST_REPLAYED:
        text = f"{run.total:,} messages match. Choose at most {MOST_REPLAYED:,}, or use `isopter replay`."
        raise HTTPException(400, text)
    which = f"{run.total} messages" if form.id is None else f"message {form.id}"
    caller.audit("replay-preview" if form.dry_run else "replay", detail=which)
    changes: list[Change] = []
    expired = 0
    for step in run:
        changes += step.changes
        expired += step.expired
    gateway.wake()
    outcomes = Counter(change.transition for change in changes)
    done = {"total": run.total, "expired": expired, "outcomes": outcomes, "changes": changes, "most": _PAGE}
    return replies.page(request, caller, "replayed.html", 200, form=form, **done)


def _open(db: Database, caller: Caller, number: int) -> tuple[Message, list[Fact]]:
    found = messages.find(db, Selection(ids=(number,)), 1)
    if not found:
        raise HTTPException(404, "There is no such message.")
    facts = messages.facts_of(db, number)
    # Anything else may be about people and illnesses that are none of the eye clinic's business.
    if Scope.ADMIN not in caller.scopes and not any(isinstance(fact, ExamReport | Unread) for fact in facts):
        raise HTTPException(403, "Only an admin may open a message that holds no eye exam.")
    patients = {p.id for f in facts for p in ((f.patient, f.into) if isinstance(f, Merge) else (f.patient,))}
    caller.audit("view-message", patients, f"message {number}")
    return found[0], facts


@router.get("/{number}")
def show(request: Request, gateway: Context, caller: Reader, number: Id, explain: bool = False) -> Response:
    db = gateway.db
    message, facts = _open(db, caller, number)
    shown = facts[:_PAGE]
    loaded = charts.load(db, {fact.patient.id for fact in shown})
    exams = [(chart, entry) for chart in loaded.values() for entry in chart.exams if number in entry.messages]
    tested = {(chart.id, entry.exam.eye) for chart, entry in exams}
    standings = [patient.standing(db, loaded[name]) for name in sorted({name for name, _ in tested})]
    body = messages.bodies(db, [number]).get(number)
    return replies.page(
        request,
        caller,
        "message.html",
        message=message,
        body=None if body is None else _readable(message.format, body, message.cause),
        reply=message.reply and _readable(message.format, message.reply),
        explains=FORMATS[message.format].explains,
        explained=_explained(message.format, gateway.settings, body) if explain and body else None,
        facts=shown,
        unshown=len(facts) - len(shown),
        about=about,
        exams=exams,
        results=[
            (now, version)
            for now in standings
            for eye, version in now.versions.items()
            if (now.chart.id, eye) in tested
        ],
    )


@router.get("/{number}/body")
def body(gateway: Context, caller: Reader, number: Id) -> Response:
    message, _ = _open(gateway.db, caller, number)
    stored = messages.bodies(gateway.db, [number]).get(number)
    if stored is None:
        raise HTTPException(410, "This message's body has expired, or was erased.")
    adapter = FORMATS[message.format]
    headers = {"Content-Disposition": f'attachment; filename="message-{number}.{adapter.download_suffix}"'}
    return Response(adapter.as_sent(stored), media_type="application/octet-stream", headers=headers)


def _readable(format: Format, body: bytes, cause: str = "") -> list[Markup]:
    """A long message, or a long line such as an embedded PDF, is cut short, and says so."""
    adapter = FORMATS[format]
    lines = re.split(r"\r\n?|\n", adapter.text(adapter.as_sent(body), _MOST_BYTES).rstrip("\r\n"))
    shown = [
        (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}… [cut short]").translate(_CONTROLS)
        for line in lines[:_MOST_LINES]
    ]
    marked = list(adapter.marked(shown, cause))
    cut = len(lines) > _MOST_LINES or len(body) > _MOST_BYTES
    return [*marked, Markup("… [cut short: download the message for the rest]")] if cut else marked


def _explained(format: Format, settings: Settings, body: bytes) -> tuple[str, Sequence[object]] | None:
    """What `isopter inspect` shows of a message, under today's mappings."""
    found = FORMATS[format].explain(settings, body)
    return found and (found[0], found[1][:_MOST_LINES])
