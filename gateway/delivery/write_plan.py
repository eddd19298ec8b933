"""What is written to the hospital's server for one eye, given what is known to be there already."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gateway.formats.fhir import resources
from gateway.formats.fhir.observation import observation
from gateway.formats.fhir.risk_assessment import View, risk_assessment
from gateway.formats.fhir.terms import OWN_TAG, Json, identifier, path_of
from gateway.record.chart import Chart
from gateway.record.results import TaskState, Version
from ml.results import Model


class Remote(Struct, omit_defaults=True):
    """One eye's copies on the server. It is stored with the eye's row in the outbox."""

    server: str
    result: int = 0  # the version of the result that they show
    patient: str = ""
    # By "Type/id". An empty version is unknown: the copy was deleted, or the server keeps none.
    versions: dict[str, str] = {}
    digests: dict[str, str] = {}


class WritePlan(NamedTuple):
    writes: dict[str, Json]  # by "Type/id"
    unchanged: list[str]
    digests: dict[str, str]
    strays: list[str]  # copies of exams that the result no longer rests on


def tagged(resource: Json) -> Json:
    return resource | {"meta": resource.get("meta", {}) | {"tag": [OWN_TAG]}}


def provenance_of(eye_id: str) -> str:
    return f"Provenance/{eye_id}-{resources.PROVENANCE}"


def own_references(eye_id: str) -> list[str]:
    risks = [f"RiskAssessment/{eye_id}-{model}" for model in Model]
    return [*risks, f"Task/{eye_id}-{resources.TASK}", provenance_of(eye_id)]


def plan_writes(
    version: Version, subject: Json, known: Remote, models: frozenset[Model], copy: bool, chart: Chart | None
) -> WritePlan:
    result = version.result
    exams: Mapping[str, Json] = {
        entry.observation_id: observation(entry.observation_id, entry.exam, entry.status, subject)
        for entry in (chart.exams if chart and not result.withdrawn else ())
        if entry.observation_id in result.basis
        and entry.observation_id not in result.sources
        # A copy that was once made is kept true, even after copying is switched off.
        and ((copy and models) or f"Observation/{entry.observation_id}" in known.versions)
    }

    def exam(id: str) -> Json:
        if id in exams or id in result.sources:
            return {"reference": result.sources.get(id, f"Observation/{id}")}
        return {"type": "Observation", "identifier": identifier(id)}

    view = View(subject, exam, models)
    # A result that was sent before its model fell silent is cancelled, not left to go stale.
    silenced = [
        m for m in Model if m not in models and f"RiskAssessment/{version.eye_id}-{m}" in known.versions
    ]
    written = [model for model in Model if model in models] + silenced
    if not written:
        return WritePlan({}, [], {}, [])
    # These go only when they change, so a Task that someone has taken up is left alone.
    optional = list(exams.values())
    state = result.task_for(models)
    if (
        state not in (None, TaskState.CANCELLED)
        or f"Task/{version.eye_id}-{resources.TASK}" in known.versions
    ):
        optional.append(resources.task(version, view, written[0]))
    digests = {path_of(r): blake2b(msgspec.json.encode(r), digest_size=8).hexdigest() for r in optional}
    unchanged = [reference for reference, digest in digests.items() if known.digests.get(reference) == digest]
    every = [
        *(resource for resource in optional if path_of(resource) not in unchanged),
        *(risk_assessment(version, model, view) for model in written),
        # It differs for every result, so its version guards the whole transaction against a late one.
        resources.provenance(version, view, written),
    ]
    strays = [r for r in known.versions if r.startswith("Observation/") and r not in digests]
    writes = {path_of(resource): tagged(resource) for resource in every}
    return WritePlan(writes=writes, unchanged=unchanged, digests=digests, strays=strays)
