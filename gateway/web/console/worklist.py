"""The worklist: who needs attention first, and why."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import Field

from gateway.record.identity import Person
from gateway.store import charts, results, worklist
from gateway.store.database import Database
from gateway.store.worklist import Order, Row, View
from gateway.web.console import replies
from gateway.web.console.eye import view as eye_view
from gateway.web.console.replies import Filled, Reader
from gateway.web.context import Context
from ml.clinical.exams import Eye
from ml.results import FlagCode, Priority

router = APIRouter()

PAGE = 20
MOST_FOUND = 2000
_BATCH = 500
# A title, and what the list holds.
_VIEWS = {
    View.REVIEW: (
        "To review",
        "Eyes that need a clinician or a repeat test, and that nobody has reviewed since they changed.",
    ),
    View.OVERDUE: ("Overdue", "Eyes whose next field is past its suggested date."),
    View.TEN_TWO: ("Need a 10-2", "Eyes that may have central loss, and no recent 10-2."),
    View.REVIEWED: (
        "Reviewed",
        "An eye returns if a finding is new, more pressing or back again, or it loses another 2 dB.",
    ),
    View.FOLLOWED: ("Followed", "Every eye tested in the last two years."),
    View.APART: ("Not followed", "Patients who have died, and eyes last tested over two years ago."),
    View.EVERYONE: ("All", "Every eye that has a result."),
}
_ORDERS = {
    Order.URGENCY: "Priority",
    Order.RAPID: "Risk of rapid worsening",
    Order.PROGRESSION: "Chance of progression",
    Order.RATE: "Fastest loss",
    Order.MD: "Worst MD",
    Order.DUE: "Next field due",
    Order.TESTED: "Last tested",
}
_STORED = Row._fields[2 : Row._fields.index("priority")]
_COLUMNS = [*_STORED, "priority", "headline", "action", "measured_md", "measured_md_slope", "modelled_md"]


class Wanted(Filled):
    view: View | None = None
    order: Order | None = None
    flag: FlagCode | None = None
    priority: Priority | None = None
    q: str = Field("", max_length=200)
    page: int = Field(1, ge=1, le=1_000_000)

    def query(self, db: Database) -> worklist.Query:
        view = self.view or (View.EVERYONE if self.q else View.REVIEW)
        order = self.order or (Order.DUE if view is View.OVERDUE else Order.URGENCY)
        patients = worklist.named(db, self.q, MOST_FOUND + 1) if self.q else None
        if patients and len(patients) > MOST_FOUND:
            raise HTTPException(
                400, f"Over {MOST_FOUND:,} patients match. Go back, and type more of the name."
            )
        return worklist.Query(view, order, self.flag, patients, self.priority)


@router.get("/")
def show(request: Request, gateway: Context, caller: Reader, wanted: Annotated[Wanted, Query()]) -> Response:
    db, query = gateway.db, wanted.query(gateway.db)
    counts = worklist.counts(db, query)
    pages = max(-(-counts[query.view] // PAGE), 1)
    number = min(wanted.page, pages)
    chosen = dict(worklist.find(db, query, PAGE, (number - 1) * PAGE))
    rows, versions = worklist.rows(db, list(chosen)), results.current(db, chosen.keys())
    # Only charts that a worker has got through are drawn, so that no poison exam can take the list down.
    loaded = charts.load(db, {row.patient_id for row in rows if not row.behind})
    listed = []
    for row in rows:
        # An erasure or a withdrawal may have come between these reads.
        if (version := versions.get(row.id)) and not version.result.withdrawn:
            chart, found = loaded.get(row.patient_id), version.result.assessment
            person = Person(row.family, row.given, row.birth_date, deceased=row.deceased)
            listed.append((row, person, found, chart and eye_view(chart, Eye(row.eye), found)))
    awaited = worklist.awaited(db, wanted.q) if wanted.q else []
    caller.audit("worklist", [*chosen.values(), *awaited], query.view)
    choices = {"views": _VIEWS, "orders": _ORDERS, "flags": list(FlagCode), "wanted": wanted, "query": query}
    choices |= {"priorities": list(Priority), "unprioritised": worklist.unprioritised(db)}
    paging = {"counts": counts, "number": number, "pages": pages}
    return replies.page(
        request, caller, "worklist.html", 200, listed=listed, awaited=awaited, **choices, **paging
    )


@router.get("/console/worklist.csv")
def export(gateway: Context, caller: Reader, wanted: Annotated[Wanted, Query()]) -> Response:
    query = wanted.query(gateway.db)
    chosen = worklist.find(gateway.db, query)
    batches = [chosen[start : start + _BATCH] for start in range(0, len(chosen), _BATCH)]
    for batch in batches:
        caller.audit("export-worklist", [patient for _, patient in batch], query.view)

    def table() -> Iterator[list[Sequence[object]]]:
        yield [_COLUMNS]
        for batch in batches:
            rows = worklist.rows(gateway.db, [eye for eye, _ in batch])
            yield [_cells(row) for row in rows]

    return replies.download("worklist", table())


def _cells(row: Row) -> list[object]:
    stored = row._replace(flags=row.flags.strip())[2 : 2 + len(_STORED)]
    action = row.priority and Priority(row.priority).action
    cells = [*stored, row.priority, row.headline, action, row.md, row.md_slope, row.modelled_md]
    return [("no", "yes")[cell] if isinstance(cell, bool) else cell for cell in cells]
