"""How things stand: senders, parked work, the audit log, and the models."""

from datetime import date, datetime, time, timedelta
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Form, Query, Request, Response
from pydantic import Field

from gateway.monitoring import quality
from gateway.store import audit, parked, status, traffic, worklist
from gateway.store.database import Database
from gateway.store.parked import Work
from gateway.web.console import replies
from gateway.web.console.replies import Admin, Filled, Reader
from gateway.web.context import Context

router = APIRouter(prefix="/console")

_PAGE = 50
_NAMED = 3  # of the patients in one audit entry
Id = Annotated[int, Field(ge=0, lt=2**63)]
Day = Annotated[date, Field(gt=date(1970, 1, 1), lt=date(3000, 1, 1))]


class Period(Filled):
    """Whole days on the gateway's clock, both included."""

    since: Day | None = None
    until: Day | None = None
    before: Id | None = None  # for the next page

    def moments(self) -> tuple[datetime | None, datetime | None]:
        days = self.since, self.until and self.until + timedelta(days=1)
        since, until = (datetime.combine(day, time()).astimezone() if day else None for day in days)
        return since, until


class Audited(Period):
    actor: str | None = None
    action: str | None = None
    patient: str | None = None

    def filter(self, db: Database) -> audit.Filter:
        patients = audit.patient_ids(db, self.patient) if self.patient else None
        since, until = self.moments()
        return audit.Filter(actor=self.actor, action=self.action, patients=patients, since=since, until=until)


class Chosen(Filled):
    work: Work
    id: str | None = None  # None is all of that kind

    @property
    def ids(self) -> list[str] | None:
        return None if self.id is None else [self.id]


@router.get("/senders")
def senders(request: Request, gateway: Context, caller: Admin) -> Response:
    found = {"status": status.status(gateway.db), "senders": traffic.senders(gateway.db)}
    return replies.page(request, caller, "senders.html", 200, **found)


@router.get("/model")
def model(request: Request, gateway: Context, caller: Reader) -> Response:
    return replies.page(
        request, caller, "model.html", found=quality.latest(gateway.db), enough=quality.ENOUGH
    )


@router.get("/parked")
def parked_work(request: Request, gateway: Context, caller: Admin) -> Response:
    found = {work: parked.listing(gateway.db, work, _PAGE + 1) for work in Work}
    items = [item for some in found.values() for item in some]
    caller.audit("view-parked", [item.patient_id for item in items if item.patient_id])
    return replies.page(request, caller, "parked.html", found=found, most=_PAGE)


@router.post("/parked/retry")
def retry(gateway: Context, caller: Admin, form: Annotated[Chosen, Form()]) -> Response:
    count = 0 if form.work is Work.MESSAGE else parked.retry(gateway.db, form.work, form.ids)
    caller.audit(f"retry-{form.work}", *parked.for_audit(form.work, form.ids, count))
    gateway.wake()
    return replies.redirect("/console/parked")


@router.post("/parked/dismiss")
def dismiss(gateway: Context, caller: Admin, form: Annotated[Chosen, Form()]) -> Response:
    count = parked.dismiss(gateway.db, form.work, form.ids or [])
    caller.audit(f"dismiss-{form.work}", *parked.for_audit(form.work, form.ids or [], count))
    gateway.wake()
    return replies.redirect("/console/parked")


@router.get("/audit")
def audit_log(
    request: Request, gateway: Context, caller: Admin, wanted: Annotated[Audited, Query()]
) -> Response:
    entries = audit.search(gateway.db, wanted.filter(gateway.db), _PAGE + 1, wanted.before)
    few = {patient for entry in entries if len(entry.patients) <= _NAMED for patient in entry.patients}
    numbers = worklist.numbers(gateway.db, few)
    caller.audit("view-audit")
    paging = {"entries": entries[:_PAGE], "more": len(entries) > _PAGE}
    return replies.page(
        request, caller, "audit.html", 200, wanted=wanted, numbers=numbers, named=_NAMED, **paging
    )


@router.get("/audit.csv")
def export_audit(gateway: Context, caller: Admin, wanted: Annotated[Audited, Query()]) -> Response:
    caller.audit("export-audit")
    rows = audit.table(audit.export(gateway.db, wanted.filter(gateway.db)))
    return replies.download("audit", iter(lambda: list(islice(rows, 1000)), []))
