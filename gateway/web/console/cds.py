"""A CDS Hooks service: when a chart is opened, a card for each eye gives the conclusion and links here."""

import re
from contextlib import closing
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from gateway.fhir_client.client import Client, Refused, ServerSettings
from gateway.record import sentences
from gateway.record.identity import Authorities
from gateway.record.results import TaskState, Version, urgency
from gateway.runtime.outbound import Unavailable
from gateway.store import charts
from gateway.web.console import patient, wording
from gateway.web.console.replies import Reader
from gateway.web.context import Context, Gateway, public_base
from ml.results import Priority

router = APIRouter(prefix="/cds-services")

SERVICE = {
    "hook": "patient-view",
    "id": "glaucoma-progression",
    "title": "Glaucoma progression",
    "description": "For each eye: its priority and the reasons, and how fast it is changing.",
    "prefetch": {"patient": "Patient/{{context.patientId}}"},
}
_LONGEST_SUMMARY = 139


class Identifier(BaseModel):
    system: str | None = None
    value: str | None = None


class Patient(BaseModel):
    resourceType: str
    id: str | None = None
    identifier: list[Identifier] = Field([], max_length=100)


class Prefetch(BaseModel):
    patient: Patient | None = None


class Viewing(BaseModel):
    patientId: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]{0,63}$")


class Call(BaseModel):
    hook: Literal["patient-view"]
    hookInstance: str
    context: Viewing
    fhirServer: str | None = None
    prefetch: Prefetch | None = None


@router.get("")
def discover(_: Reader) -> dict[str, Any]:
    return {"services": [SERVICE]}


@router.post(f"/{SERVICE['id']}")
def patient_view(request: Request, gateway: Context, caller: Reader, call: Call) -> dict[str, Any]:
    ids = _patient_ids(gateway, call)
    loaded = charts.load(gateway.db, ids)
    survivors = {(chart.merged_into or chart.patient).id for name, chart in loaded.items() if name in ids}
    caller.audit("cds-patient-view", survivors)
    base = public_base(request)
    found = [patient.standing(gateway.db, loaded[name]) for name in sorted(survivors)]
    eyes = [(now, version) for now in found for version in now.versions.values()]
    eyes.sort(key=lambda eye: -urgency(eye[1].result.assessment))
    return {"cards": [_card(now, version, base) for now, version in eyes]}


def _patient_ids(gateway: Gateway, call: Call) -> set[str]:
    """By identifier, system and all: a number alone, or the caller's own id, could be anyone's."""
    wanted, sent = call.context.patientId, call.prefetch and call.prefetch.patient
    if not sent or sent.resourceType != "Patient":
        sent = _fetch(gateway.settings.section(ServerSettings), call)
    if sent.id != wanted:
        raise HTTPException(400, "The prefetched Patient is not the one in the context.")
    authorities = Authorities(gateway.settings)
    return {authorities.identify(i.system, i.value).id for i in sent.identifier if i.system and i.value}


def _fetch(settings: ServerSettings, call: Call) -> Patient:
    """Only ever from the configured server, whatever address the call names."""
    if not settings.fhir_url or (call.fhirServer or "").rstrip("/") != str(settings.fhir_url).rstrip("/"):
        raise HTTPException(412, "Prefetch the Patient, or call from the FHIR server in ISOPTER_FHIR_URL.")
    try:
        with closing(Client(settings)) as client:
            return Patient.model_validate(client.read(f"Patient/{call.context.patientId}"))
    except (Refused, Unavailable, ValueError):
        raise HTTPException(412, "The Patient could not be read from the FHIR server.") from None


def _plain(text: str) -> str:
    """As Markdown that shows exactly this."""
    return re.sub(r"([\\`*_\[\]<>&#!|~:])", r"\\\1", " ".join(text.split()))


def _card(now: patient.Standing, version: Version, base: str) -> dict[str, Any]:
    found, is_open = version.result.assessment, version.result.task is TaskState.OPEN
    eye = f"{found.eye.side.capitalize()} eye" + " (out of date)" * bool(now.lag)
    summary = f"{eye}: waiting to be assessed again"
    if found.priority:
        summary = f"{eye}, {found.priority}: {found.headline}"
        md = f". MD {wording.signed(found.measured.md)} dB" if found.measured else ""
        if found.measured and (rate := found.shown_rate):
            if slope := found.measured.md_slope:
                md += f", slope {wording.signed(slope.estimate, 2)}"
            lately = "lately " if found.overall_md_rate else ""
            md += f", modelled rate {lately}{wording.signed(rate.estimate, 2)} dB a year"
        # A number is never cut short.
        summary += md * (len(summary + md) <= _LONGEST_SUMMARY)
    urgent = any(flag.priority is Priority.URGENT for flag in found.flags)
    reviewed = "reviewed" if version.result.was_reviewed else "not reviewed"
    tested = f"Patient {now.chart.patient.number}, last tested {wording.day(found.last_test)}."
    paragraphs = [
        "**A newer exam or decision is not yet in this result.**" * bool(now.lag and found.priority),
        f"**{sentences.advice(found.priority) if found.priority else sentences.UNPRIORITISED}**",
        _plain(found.summary),
        "\n".join(f"- **{wording.flag(flag.code)}.** {_plain(flag.text)}" for flag in found.flags),
        _plain(sentences.figures(found)),
        _plain(f"{tested} Computed by a model, and {reviewed} by a clinician."),
    ]
    return {
        "summary": summary if len(summary) <= _LONGEST_SUMMARY else summary[: _LONGEST_SUMMARY - 1] + "…",
        "indicator": "info" if not is_open else "critical" if urgent else "warning",
        "detail": "\n\n".join(filter(None, paragraphs)),
        "source": {"label": "Isopter", "url": base},
        "links": [{"label": "Open the fields", "url": base + patient.url(now.chart.id), "type": "absolute"}],
    }
