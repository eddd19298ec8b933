"""A Procedure that is glaucoma or cataract surgery."""

from zoneinfo import ZoneInfo

from fhir.resources.R4B.procedure import Procedure as FhirProcedure
from msgspec import Raw

from gateway.formats.fhir.incoming import measurements
from gateway.formats.fhir.incoming.elements import business_identifier, eyes_at, eyes_named, moment
from gateway.formats.fhir.incoming.parsing import Fault, Resource, decode, validated
from gateway.formats.fhir.incoming.patients import Patients
from gateway.formats.fhir.incoming.references import References
from gateway.record.facts import UNDATED, Procedure
from gateway.record.findings import in_future
from gateway.record.identity import stable_id
from gateway.terminology import synonyms
from ml.clinical.exams import Eye, Operation, Surgery

_UNDONE = "not-done", "entered-in-error"


def operation(resource: Resource) -> Operation | None:
    named = measurements.meaning_of(resource.fields().get("code", b"{}")).named
    found = set(map(synonyms.operation_coded, named.codes))
    found.update(map(synonyms.operation, named.texts))
    # Some names, such as SLT, are of an operation only if its site is an eye.
    if not any(found) and any(synonyms.operation(f"{text} eye") for text in named.texts):
        sites = decode(resource.fields().get("bodySite", b"[]"), list[Raw], "bodySite")
        if any(eyes_named(measurements.meaning_of(site).named) for site in sites):
            found.update(synonyms.operation(f"{text} eye") for text in named.texts)
    return next((kind for kind in Operation if kind in found), None)


def procedures(
    resource: Resource, kind: Operation, references: References, patients: Patients, zone: ZoneInfo | None
) -> list[Procedure]:
    """One for each eye, and none for an operation that is yet to be done."""
    model = validated(FhirProcedure, resource.core())
    withdrawn = model.status in _UNDONE
    # An update withdraws what its earlier version filed, whatever else it says.
    if model.status != "completed" and (resource.name or not withdrawn):
        return []
    named = measurements.meaning_of(resource.fields()["code"]).named
    eyes: set[Eye] = set().union(*(eyes_at(site, resource, references) for site in model.bodySite or ()))
    in_title: set[Eye] = set().union(*map(synonyms.eyes, named.texts))
    if eyes and in_title and not eyes & in_title:
        raise Fault("invalid", "the operation's name and its site give different eyes", "bodySite")
    if not eyes | in_title:
        raise Fault("required", "the operation does not say which eye it was on", "bodySite")
    period = model.performedPeriod
    day, _ = moment((period.start or period.end) if period else model.performedDateTime, zone, "performed")
    if day is None:
        raise Fault("required", "the operation has no date", "performed")
    if in_future(day):
        cause = f"the operation is completed, but its date, {day}, is in the future"
        raise Fault("invalid", cause, "performed")
    subject = patients.subject(resource)
    if subject is None:
        raise Fault("required", "the operation does not say who the patient is", "subject")
    return [
        Procedure(
            patient=subject[0],
            person=subject[1],
            at=resource.written or UNDATED,
            key=resource.name or business_identifier(resource) or resource.condition or stable_id(day),
            surgery=Surgery(eye, day, kind, str(named)),
            withdrawn=withdrawn,
        )
        for eye in sorted(eyes or in_title)
    ]
