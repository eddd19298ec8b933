"""What the elements that several resources share say about an eye: codes, sites, dates and identifiers."""

from datetime import date, datetime, time
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fhir.resources.R4B.bodystructure import BodyStructure
from fhir.resources.R4B.codeableconcept import CodeableConcept
from msgspec import Struct

from gateway.formats.fhir.incoming.parsing import Fault, Resource, decode, validated
from gateway.formats.fhir.incoming.references import References
from gateway.terminology import codes, synonyms
from gateway.terminology.codes import Code
from ml.clinical.exams import Eye

_BODY_SITE = "http://hl7.org/fhir/StructureDefinition/bodySite"
_BOTH_EYES = Code(codes.SCT, "40638003"), Code(codes.SCT, "51440002")


class Concept(NamedTuple):
    codes: tuple[Code, ...] = ()
    texts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return next(iter((*self.texts, *(code.code for code in self.codes))), "")[:80]


def concept(element: CodeableConcept | None) -> Concept:
    if element is None:
        return Concept()
    codings = element.coding or ()
    return Concept(
        tuple(Code(codes.SYSTEMS.get(c.system or "", c.system or ""), c.code) for c in codings if c.code),
        tuple(text[:500] for text in (element.text, *(coding.display for coding in codings)) if text),
    )


def eyes_named(named: Concept) -> set[Eye]:
    """By code and in words together, so that a code shown as the other eye is a contradiction."""
    eyes = {codes.EYES[code] for code in named.codes if code in codes.EYES}
    if any(code in _BOTH_EYES for code in named.codes):
        return set(Eye)
    local = [code.code for code in named.codes if code.system != codes.SCT]
    return eyes.union(*map(synonyms.eyes, (*named.texts, *local)))


def eyes_at(site: CodeableConcept | None, origin: Resource, references: References) -> set[Eye]:
    if site is None:
        return set()
    eyes = eyes_named(concept(site))
    for extension in site.extension or ():
        if extension.url == _BODY_SITE and extension.valueReference and extension.valueReference.reference:
            try:
                eyes |= eyes_of(references.resolve(origin, extension.valueReference.reference, "bodySite"))
            except Fault as fault:
                if not eyes or fault.code != "not-found":
                    raise
    return eyes


def eyes_of(structure: Resource) -> set[Eye]:
    if structure.kind != "BodyStructure":
        return set()
    model = validated(BodyStructure, structure.core())
    parts = model.location, *(model.locationQualifier or ())
    return {eye for part in parts for eye in eyes_named(concept(part))}


def moment(
    stated: date | str | None, zone: ZoneInfo | None, where: str
) -> tuple[date | None, datetime | None]:
    """The day on the clinic's calendar, and the time if there is one."""
    if isinstance(stated, str):
        raise Fault("invalid", f"{stated} is not a whole date", where)
    if not isinstance(stated, datetime):
        return stated, None
    if not 1 < stated.year < 9999:
        raise Fault("invalid", f"{stated.date()} is not a possible date", where)
    # Servers turn times into UTC, but midnight there is how they write a date alone.
    if zone and not stated.utcoffset() and stated.time() != time():
        stated = stated.astimezone(zone)
    return stated.date(), plain(stated)


def plain(stated: datetime) -> datetime:
    """With a fixed offset, as it will come back from the store."""
    return datetime.fromisoformat(stated.isoformat())


class _Identifier(Struct):
    use: str = ""
    system: str = ""
    value: str = ""


def business_identifier(resource: Resource) -> str | None:
    """The sender's own name for it, whatever the order of its identifiers."""
    identifiers = decode(resource.fields().get("identifier", b"[]"), list[_Identifier], "identifier")
    named = [(i.use != "official", f"{i.system}|{i.value}") for i in identifiers if i.value]
    return min(named)[1] if named else None
