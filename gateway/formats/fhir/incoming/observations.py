"""What one Observation or DiagnosticReport says by itself, without its report or its members."""

from contextlib import suppress
from datetime import date, datetime
from zoneinfo import ZoneInfo

from fhir.resources.R4B.codeableconcept import CodeableConcept
from fhir.resources.R4B.device import Device
from fhir.resources.R4B.diagnosticreport import DiagnosticReport
from fhir.resources.R4B.observation import Observation
from fhir.resources.R4B.reference import Reference
from msgspec import Struct

from gateway.formats.fhir.incoming import measurements
from gateway.formats.fhir.incoming.elements import (
    Concept,
    concept,
    eyes_at,
    eyes_named,
    eyes_of,
    moment,
    plain,
)
from gateway.formats.fhir.incoming.measurements import CodeMeaning
from gateway.formats.fhir.incoming.parsing import Fault, Fields, Resource, decode, validated
from gateway.formats.fhir.incoming.references import References
from gateway.record.facts import Status
from gateway.record.findings import Findings, Unreadable, under_title
from gateway.terminology import codes, synonyms
from ml.clinical.exams import Eye, Kind

RESULTS = "Observation", "DiagnosticReport"
_STATUSES = {
    "registered": None,
    **dict.fromkeys(("partial", "preliminary", "unknown"), Status.PRELIMINARY),
    "final": Status.FINAL,
    **dict.fromkeys(("amended", "corrected", "appended"), Status.CORRECTED),
    **dict.fromkeys(("cancelled", "entered-in-error"), Status.WITHDRAWN),
}


class ParsedResult(Struct):
    meaning: CodeMeaning
    status: Status | None  # None while there is no result yet
    findings: Findings
    issued: datetime | None
    both_eyes: bool = False  # a report or panel may cover both, and leave the eye to its members
    per_eye: list[Resource] = []  # one for each eye, where its components' codes name both
    unread: list[tuple[int, Concept, Fields]] = []  # its components with local codes


class _Link(Struct):
    reference: str = ""


def member_references(resource: Resource) -> list[str]:
    """The references to a report's results or a panel's members."""
    name = "result" if resource.kind == "DiagnosticReport" else "hasMember"
    raw = resource.fields().get(name) if resource.kind in RESULTS else None
    return [link.reference for link in decode(raw, list[_Link], name)] if raw else []


def is_about_eyes(resource: Resource) -> bool:
    """Whether its own codes show an eye exam, whatever its members are."""
    if resource.kind not in RESULTS or resource.is_echo:
        return False
    fields = resource.fields()
    meaning = measurements.code_of(fields)
    if meaning.study or meaning.sounds_like_an_exam:
        return True
    if meaning.known:
        return meaning.known not in codes.GENERIC or "bodySite" in fields
    inner = [measurements.code_of(part) for part in measurements.components(fields)]
    if any(one.known not in (None, *codes.GENERIC) or one.sounds_like_an_exam for one in inner):
        return True
    # "MD" could mean anything, until its site is an eye.
    return any(one.may_be_an_index for one in (meaning, *inner)) and bool(_eyes_at_site(fields))


def _eyes_at_site(fields: Fields) -> set[Eye]:
    return eyes_named(concept(validated(CodeableConcept, fields.get("bodySite", b"{}"), "bodySite")))


def laterality(resource: Resource, references: References) -> Eye | None:
    """The eye of a result that may be unreadable in every other way."""
    with suppress(Unreadable):
        site = validated(CodeableConcept, resource.fields().get("bodySite", b"{}"))
        if len(eyes := eyes_at(site, resource, references)) == 1:
            return eyes.pop()
    return None


def read(resource: Resource, references: References, zone: ZoneInfo | None) -> ParsedResult:
    fields = resource.fields()
    model = validated(Observation, resource.core()) if resource.kind == "Observation" else None
    stated = model or validated(DiagnosticReport, resource.core())
    if stated.status not in _STATUSES:
        raise Fault("code-invalid", f"{str(stated.status)[:40]!r} is not a status of a result", "status")
    issued = stated.issued if isinstance(stated.issued, datetime) and 1 < stated.issued.year < 9999 else None
    result = ParsedResult(
        meaning=measurements.meaning_of(fields["code"]),
        status=_STATUSES[stated.status],
        findings=Findings(),
        issued=issued and plain(issued),
    )
    try:
        when: date | None = stated.effectiveDateTime or (model.effectiveInstant if model else None)
        if stated.effectivePeriod:
            when = stated.effectivePeriod.start or stated.effectivePeriod.end
        result.findings.day, result.findings.time = moment(when, zone, "effective")
        if model:
            _read_observation(result, model, resource, fields, references)
        _read_title(result)
        for index, named, part in result.unread:
            try:
                measurements.check_unread(result.findings, named, part)
            except Unreadable as error:
                raise Fault.of(error, f"component[{index}]") from None
    except Unreadable:
        # A result is often withdrawn because it makes no sense.
        if result.status not in (None, Status.WITHDRAWN):
            raise
    return result


def _read_observation(
    result: ParsedResult, model: Observation, resource: Resource, fields: Fields, references: References
) -> None:
    findings = result.findings
    eyes = eyes_at(model.bodySite, resource, references) | measurements.sides(result.meaning)
    for focus in model.focus or ():
        if focus.reference and (focus.reference[0] == "#" or "BodyStructure/" in focus.reference or not eyes):
            eyes |= eyes_of(references.resolve(resource, focus.reference, "focus"))
    if len(eyes) != 1 and not model.hasMember:
        result.per_eye = _split_by_eye(resource, fields)
    result.both_eyes = len(eyes) > 1 or bool(result.per_eye)
    if result.per_eye:
        return
    if result.both_eyes and not model.hasMember:
        raise Fault("invalid", "the Observation names both eyes, and an exam is of one", "bodySite")
    findings.eye = next(iter(eyes)) if len(eyes) == 1 else None
    findings.device = _device(model.device, resource, references) if model.device else None

    value = measurements.value_of(model)
    try:
        place = measurements.place_of(fields.get("extension", b"[]"))
        measurements.add(findings, result.meaning, place, value)
    except Unreadable as error:
        raise Fault.of(error, "value") from None
    result.unread = measurements.add_components(findings, measurements.components(fields))
    if _may_be_a_field(result):
        measurements.describe(findings, concept(model.method), in_words=True)


def _split_by_eye(resource: Resource, fields: Fields) -> list[Resource]:
    """LOINC's panels, such as that for the RNFL, hold both eyes, each under codes of its own."""
    parts = measurements.components(fields)
    meanings = [measurements.code_of(part) for part in parts]
    sides = list(map(measurements.sides, meanings))
    if not all({eye} in sides for eye in Eye):
        return []
    for index, (meaning, named) in enumerate(zip(meanings, sides, strict=True)):
        if meaning.known and not named:
            cause = "both eyes are here, and this does not say which it is of"
            raise Fault("invalid", cause, f"component[{index}]")
    shared = {name: raw for name, raw in fields.items() if name not in ("bodySite", "focus")}
    own = [[part for part, named in zip(parts, sides, strict=True) if named != {eye.fellow}] for eye in Eye]
    return [resource.with_elements(shared | {"component": half}) for half in own]


def _read_title(result: ParsedResult) -> None:
    """A title such as "Humphrey 10-2, left eye" may be all that says which test it was."""
    findings, named = result.findings, result.meaning.named
    if _may_be_a_field(result):
        measurements.describe(findings, named, in_words=False)
        pattern, strategy, size = measurements.named_test(named, in_words=True)
        findings.pattern = findings.pattern or pattern
        findings.strategy = under_title(findings.strategy, strategy)
        if size:
            findings.values.setdefault("stimulus_size", size)
    eyes: set[Eye] = set().union(*map(synonyms.eyes, named.texts))
    if len(eyes) == 1 and not result.both_eyes:
        findings.state_eye(eyes.pop())


def _may_be_a_field(result: ParsedResult) -> bool:
    study = result.meaning.study
    return (result.findings.kind or (study and codes.STUDIES.get(study)) or Kind.FIELD) is Kind.FIELD


def _device(device: Reference, origin: Resource, references: References) -> str | None:
    """The device's name sets the scale of an OCT's signal. An exam is not held if it cannot be found."""
    if device.reference and not device.display:
        with suppress(Fault):
            found = validated(Device, references.resolve(origin, device.reference, "device").core())
            names = [name.name for name in found.deviceName or ()] or [found.modelNumber]
            return " ".join(filter(None, (found.manufacturer, names[0])))[:200] or None
    return device.display and device.display[:200]
