"""What people decide on a patient's page. Each is a fact of the chart, so it outlives any replay."""

from datetime import UTC, date, datetime
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Response
from msgspec.structs import replace
from pydantic import AwareDatetime, Field

from gateway.record.chart import Chart
from gateway.record.facts import Baseline, Decision, Exclusion, Unmerge
from gateway.record.results import eye_id
from gateway.record.reviews import review_of
from gateway.store import record, results, worklist
from gateway.web.auth.access import Caller, Scope
from gateway.web.console import patient, replies
from gateway.web.console.replies import Admin, Filled, Reviewer
from gateway.web.context import Context, Gateway
from ml.clinical.exams import Eye

router = APIRouter(prefix="/console/patients/{patient_id}")

LONGEST_NOTE = 2000


class Noted(Filled):
    note: str = Field("", max_length=LONGEST_NOTE)


class Excluding(Filled):
    exam: str
    note: str = Field(max_length=LONGEST_NOTE)


class Rebasing(Noted):
    eye: Eye
    day: date


class Reviewing(Noted):
    eye: Eye
    version: int
    agrees: bool


class Separating(Noted):
    alias: str


class Undoing(Filled):
    at: AwareDatetime


def _chart(gateway: Gateway, patient_id: str) -> Chart:
    chart = patient.load(gateway.db, patient_id)
    if chart.merged_into:
        raise HTTPException(409, "This patient has just been merged with another. Open their page again.")
    return chart


def _decide(
    gateway: Gateway, caller: Caller, chart: Chart, decision: Decision, section: str = ""
) -> Response:
    record.decide(gateway.db, replace(decision, at=datetime.now(UTC)))
    kind = type(decision).__name__.lower()
    concerned = [*patient.identifiers(chart), *([decision.into.id] if isinstance(decision, Unmerge) else [])]
    caller.audit(f"undo-{kind}" if decision.undone else kind, concerned)
    replies.reassess(gateway, concerned)
    return replies.redirect(patient.url(chart.id) + section)


@router.post("/exclude")
def exclude(
    gateway: Context, caller: Reviewer, patient_id: str, form: Annotated[Excluding, Form()]
) -> Response:
    chart = _chart(gateway, patient_id)
    entry = chart.exam(form.exam)
    if entry is None:
        raise HTTPException(409, "That exam is no longer on this chart. Open the patient's page again.")
    # Filed under the number that the exam came with, so that it follows the exam if a merge is undone.
    owner = entry.reports[0].patient
    owner = owner if owner in chart.aliases else chart.patient
    return _decide(
        gateway, caller, chart, Exclusion(patient=owner, by=caller.name, note=form.note, exam=entry.exam.id)
    )


@router.post("/baseline")
def baseline(
    gateway: Context, caller: Reviewer, patient_id: str, form: Annotated[Rebasing, Form()]
) -> Response:
    chart = _chart(gateway, patient_id)
    history = chart.history(form.eye)
    if history is None or not history.exams[0].day < form.day <= date.today():
        raise HTTPException(400, "A baseline must be after the eye's first test, and not in the future.")
    decision = Baseline(patient=chart.patient, by=caller.name, note=form.note, eye=form.eye, day=form.day)
    return _decide(gateway, caller, chart, decision, "#trend")


@router.post("/review")
def review(
    gateway: Context, caller: Reviewer, patient_id: str, form: Annotated[Reviewing, Form()]
) -> Response:
    chart = _chart(gateway, patient_id)
    # The version that was on the screen: a flag that came while the page stood open has not been reviewed.
    versions = results.history(gateway.db, eye_id(chart.id, form.eye))
    seen = next((version.result for version in versions if version.number == form.version), None)
    if seen is None:
        raise HTTPException(409, "There is no such result. Open the patient's page again.")
    days = [entry.exam.day for entry in chart.exams if entry.observation_id in seen.basis]
    decision = review_of(seen.assessment, chart.patient, caller.name, form.agrees, form.note, days)
    return _decide(gateway, caller, chart, decision)


@router.post("/unmerge")
def unmerge(
    gateway: Context, caller: Admin, patient_id: str, form: Annotated[Separating, Form()]
) -> Response:
    chart = _chart(gateway, patient_id)
    merged = patient.identifiers(chart)
    merges = [m for m in worklist.merges(gateway.db, form.alias) if m.into.id in merged]
    if form.alias not in merged[1:] or not merges:
        raise HTTPException(409, "That number is not merged into this patient.")
    *earlier, last = (
        Unmerge(patient=retired, into=into, by=caller.name, note=form.note, at=datetime.now(UTC))
        for retired, into in sorted({(merge.patient, merge.into) for merge in merges})
    )
    for decision in earlier:
        record.decide(gateway.db, decision)
    return _decide(gateway, caller, chart, last)


@router.post("/undo")
def undo(gateway: Context, caller: Reviewer, patient_id: str, form: Annotated[Undoing, Form()]) -> Response:
    chart = _chart(gateway, patient_id)
    made = next((d.decision for d in patient.decided(chart) if d.in_force and d.decision.at == form.at), None)
    if made is None:
        raise HTTPException(409, "That decision no longer stands. Open the patient's page again.")
    if isinstance(made, Unmerge) and Scope.ADMIN not in caller.scopes:
        raise HTTPException(403, "Only an admin may merge two patients again.")
    return _decide(gateway, caller, chart, replace(made, by=caller.name, note="", undone=True))
