"""One patient: both eyes, each exam as its printout, and the report."""

from base64 import b64encode
from hashlib import sha256
from typing import Annotated, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse

from gateway.record.chart import Chart
from gateway.record.facts import Baseline, Decision, Exclusion, Review, Unmerge
from gateway.record.results import Version, eye_id
from gateway.store import charts, results, worklist
from gateway.store.database import Database
from gateway.web.console import patient_report, replies, wording
from gateway.web.console.drawing.timeline import timelines
from gateway.web.console.eye import Fault, view, views
from gateway.web.console.replies import Reader
from gateway.web.context import Context
from ml.clinical.exams import Eye
from ml.results import Assessment

router = APIRouter(prefix="/console/patients/{patient_id}")


class Standing(NamedTuple):
    """A chart with its current results, and whether those are behind it."""

    chart: Chart
    versions: dict[Eye, Version]
    lag: worklist.Lag | None

    @property
    def assessments(self) -> dict[Eye, Assessment]:
        return {eye: version.result.assessment for eye, version in self.versions.items()}


class Decided(NamedTuple):
    decision: Decision
    words: str
    in_force: bool


def url(patient_id: str) -> str:
    return f"/console/patients/{patient_id}"


def identifiers(chart: Chart) -> list[str]:
    return [chart.id, *(alias.id for alias in chart.aliases)]


def load(db: Database, patient_id: str) -> Chart:
    chart = charts.load(db, [patient_id]).get(patient_id) if patient_id.isalnum() else None
    if chart is None:
        raise HTTPException(404, "There is no such patient.")
    return chart


def standing(db: Database, chart: Chart) -> Standing:
    # Asked first: if the worker finishes in between, a current result looks behind, never the reverse.
    lag = worklist.lag(db, identifiers(chart))
    stored = results.current(db, [eye_id(chart.id, eye) for eye in Eye]).values()
    versions = {}
    for version in (version for version in stored if not version.result.withdrawn):
        eye = version.result.assessment.eye
        basis = [entry.observation_id for entry in chart.exams if entry.exam.eye is eye]
        if version.result.basis != basis or version.result.assessment.priority is None:
            lag = lag or worklist.Lag.WAITING
        # With no exam left, the result is about to be withdrawn, and may have been someone else's.
        if basis:
            versions[eye] = version
    return Standing(chart, versions, lag)


def decided(chart: Chart) -> list[Decided]:
    """Newest first."""
    in_force: list[object] = [*chart.exclusions().values()]
    in_force += [decision for eye in Eye for decision in (chart.baseline(eye), chart.review(eye))]
    unmerges = {(d.patient, d.into): d for d in chart.decisions if isinstance(d, Unmerge)}
    in_force += [unmerge for unmerge in unmerges.values() if not unmerge.undone]
    return [Decided(d, _words(chart, d), d in in_force) for d in reversed(chart.decisions)]


def _words(chart: Chart, decision: Decision) -> str:
    match decision:
        case Exclusion():
            exam = next((e.exam for e in chart.exams if e.exam.id == decision.exam), None)
            return (
                f"Excluded the {exam.eye.side} eye's test of {wording.day(exam.day)}"
                if exam
                else "Excluded a test"
            )
        case Baseline():
            return f"Set the {decision.eye.side} eye's baseline to {wording.day(decision.day)}"
        case Review():
            return f"{'Agreed' if decision.agrees else 'Disagreed'} with the {decision.eye.side} eye's result"
        case Unmerge():
            return f"Separated {decision.patient.number} from {decision.into.number}"
    raise TypeError(type(decision).__name__)


@router.get("")
def show(
    request: Request, gateway: Context, caller: Reader, patient_id: str, back: Annotated[int, Query(ge=0)] = 0
) -> Response:
    chart = load(gateway.db, patient_id)
    caller.audit("view-patient", identifiers(chart))
    if chart.merged_into:
        return replies.redirect(url(chart.merged_into.id))
    now = standing(gateway.db, chart)
    eyes = views(chart, now.assessments)
    return replies.page(
        request,
        caller,
        "patient.html",
        chart=chart,
        eyes=eyes,
        versions=now.versions,
        lag=now.lag,
        timelines=timelines([seen for seen in eyes.values() if seen]),
        earlier={eye: results.history(gateway.db, eye_id(chart.id, eye)) for eye in Eye},
        decided=decided(chart),
        back=back,
    )


@router.get("/exams/{observation_id}")
def exam(
    request: Request, gateway: Context, caller: Reader, patient_id: str, observation_id: str
) -> Response:
    chart = load(gateway.db, patient_id)
    if chart.merged_into:
        chart = load(gateway.db, chart.merged_into.id)
    entry = chart.exam(observation_id)
    if entry is None:
        raise HTTPException(404, "This patient has no such exam. Its sender may have withdrawn or moved it.")
    caller.audit("view-exam", identifiers(chart))
    seen = view(chart, entry.exam.eye, None)
    alike = [e for e in chart.exams if (e.exam.eye, e.exam.kind) == (entry.exam.eye, entry.exam.kind)]
    place = alike.index(entry)
    exclusion = chart.exclusions().get(entry.exam.id)
    return replies.page(
        request,
        caller,
        "exam.html",
        chart=chart,
        entry=entry,
        test=next((test for test in seen.tests if test.entry is entry), None) if seen else None,
        reasons=[left.reason for left in seen.selection.left_out if left.exam == entry.exam.id]
        if seen
        else [],
        fault=seen if isinstance(seen, Fault) else None,
        exclusion=exclusion,
        previous=alike[place - 1] if place else None,
        following=alike[place + 1] if place + 1 < len(alike) else None,
    )


@router.get("/report")
def printable(gateway: Context, caller: Reader, patient_id: str) -> Response:
    chart = load(gateway.db, patient_id)
    if chart.merged_into:
        return replies.redirect(f"{url(chart.merged_into.id)}/report")
    caller.audit("view-report", identifiers(chart))
    now = standing(gateway.db, chart)
    style = b64encode(sha256(patient_report.style().encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{style}'; img-src data:; frame-ancestors 'none'"
    html = patient_report.report(chart, now.assessments.values(), behind=now.lag is not None)
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})
