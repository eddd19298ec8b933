"""What stands around a result: its Patient, the Device that made it, its Provenance and its review Task."""

from collections.abc import Sequence

from gateway.formats.fhir.risk_assessment import View, device_id
from gateway.formats.fhir.terms import (
    AI_ASSERTED,
    DEFINITIONS,
    HL7,
    SYSTEMS,
    Json,
    concept,
    extension,
    identified,
    instant,
    narrative,
)
from gateway.record import sentences
from gateway.record.identity import Authorities, PatientId, Person
from gateway.record.results import TaskState, Version
from ml.clinical.exams import Sex
from ml.results import Model, Priority

GENDERS = {Sex.FEMALE: "female", Sex.MALE: "male", Sex.OTHER: "other"}
TASK_STATUSES = {
    TaskState.OPEN: "requested",
    TaskState.REVIEWED: "completed",
    TaskState.CANCELLED: "cancelled",
}
# An eye's Task and Provenance have its id, and then one of these.
TASK, PROVENANCE = "review", "provenance"


def patient_identifier(who: PatientId, authorities: Authorities) -> Json:
    return {"system": authorities.system(who.authority), "value": who.number}


def subject(who: PatientId, authorities: Authorities, server_id: str | None = None) -> Json:
    return {"reference": f"Patient/{server_id or who.id}", "identifier": patient_identifier(who, authorities)}


def patient(who: PatientId, person: Person, authorities: Authorities, merged_into: str | None = None) -> Json:
    name = ", ".join(filter(None, (person.family, person.given)))
    resource: Json = {
        "resourceType": "Patient",
        "id": who.id,
        "text": narrative(f"{name} ({who.number})" if name else who.number),
        "identifier": [{"type": concept(f"{HL7}/v2-0203", "MR")} | patient_identifier(who, authorities)],
        "active": merged_into is None,
    }
    if name:
        parts = {"family": person.family, "given": person.given and [person.given]}
        resource["name"] = [{part: value for part, value in parts.items() if value}]
    if person.sex:
        resource["gender"] = GENDERS[person.sex]
    if person.birth_date and not person.birth_date_estimated:
        resource["birthDate"] = person.birth_date
    if person.deceased is not None:
        resource["deceasedBoolean"] = person.deceased
    if merged_into:
        resource["link"] = [{"other": {"reference": f"Patient/{merged_into}"}, "type": "replaced-by"}]
    return resource


def device(bundle: str) -> Json:
    return identified("Device", device_id(bundle), "model-bundle") | {
        "text": narrative(
            f"Isopter's models, version {bundle}. Decision support, not a cleared medical device."
        ),
        "deviceName": [{"name": "Isopter", "type": "model-name"}],
        "type": concept(f"{SYSTEMS}/device-type", "model-bundle", "Machine-learning models"),
        "version": [{"value": bundle}],
    }


def provenance(version: Version, view: View, models: Sequence[Model], versioned: bool = False) -> Json:
    """`versioned` names the very version of each target, which only Isopter's own API can know."""
    result, found = version.result, version.result.assessment
    history = f"/_history/{version.number}" if versioned else ""
    author = {"reference": f"Device/{device_id(found.bundle)}"}
    activity = "NULLIFY" if result.withdrawn else "UPDATE" if version.number > 1 else "CREATE"
    resource: Json = {
        "resourceType": "Provenance",
        "id": f"{version.eye_id}-{PROVENANCE}",
        "meta": {"profile": [f"{DEFINITIONS}/result-provenance"]},
        "text": narrative(f"Result {version.number} for the {found.eye.side} eye, by models {found.bundle}."),
        "extension": [extension("result-number", valuePositiveInt=version.number)],
        "target": [{"reference": f"RiskAssessment/{version.eye_id}-{model}{history}"} for model in models],
        "recorded": instant(version.created),
        "reason": [{"coding": [AI_ASSERTED]}],
        "activity": concept(f"{HL7}/v3-DataOperation", activity),
        "agent": [{"type": concept(f"{HL7}/provenance-participant-type", "author"), "who": author}],
    }
    if not result.withdrawn:
        resource["entity"] = [{"role": "source", "what": view.exam(exam)} for exam in result.basis]
        if result.review and result.was_reviewed and result.review.agrees:
            verifier = concept(f"{HL7}/provenance-participant-type", "verifier")
            resource["agent"].append({"type": verifier, "who": {"display": result.review.by}})
    return resource


def task(version: Version, view: View, general: Model = Model.PROGRESSION) -> Json:
    """Its focus is the result of the model that raised the most pressing flag, or else of `general`."""
    result, found = version.result, version.result.assessment
    state = result.task_for(view.models) or TaskState.CANCELLED
    flags, focus = result.reasons(view.models), result.focus(view.models, general)
    called_for = flags[0].priority if flags else None
    priority = None if result.withdrawn else found.priority_of(view.models)
    repeat, side = called_for is Priority.REPEAT, found.eye.side
    title = (
        f"Book a repeat test of the {side} eye."
        if repeat
        else f"Review the glaucoma assessment of the {side} eye."
    )
    texts = [flag.text for flag in flags]
    if flags and priority:
        texts.insert(0, sentences.advice(priority))
        if Model.PROGRESSION in view.models and (figures := sentences.figures(found)):
            texts.append(figures)
    resource: Json = identified("Task", f"{version.eye_id}-{TASK}", "review-task") | {
        "text": narrative(title, f"Status: {state}.", items=texts),
        "extension": [extension("eye", valueCode=found.eye)],
        "status": TASK_STATUSES[state],
        "intent": "order",
        "priority": "urgent" if called_for is Priority.URGENT else "routine",
        "code": concept(
            f"{SYSTEMS}/task", "review", "Book a repeat test" if repeat else "Review a flagged result"
        ),
        "description": " ".join([title, *texts]),
        "focus": {"reference": f"RiskAssessment/{version.eye_id}-{focus}"},
        "for": view.subject,
        "requester": {"reference": f"Device/{device_id(found.bundle)}"},
    }
    if priority:
        resource["extension"].append(extension("priority", valueCode=priority))
    if flags:
        resource["reasonCode"] = concept(f"{SYSTEMS}/flag", flags[0].code)
    if state is TaskState.REVIEWED and (review := result.review):
        resource["businessStatus"] = concept(f"{SYSTEMS}/task", "agreed" if review.agrees else "disagreed")
        resource["owner"] = {"display": review.by}
        resource["executionPeriod"] = {"end": instant(review.at)}
        if note := review.note.strip():
            resource["note"] = [{"authorString": review.by, "time": instant(review.at), "text": note}]
    return resource
