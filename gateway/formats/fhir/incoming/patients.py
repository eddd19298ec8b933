"""Who a resource is about, and what a Patient says of them."""

from datetime import date, datetime
from typing import NamedTuple
from urllib.parse import parse_qs

from fhir.resources.R4B.identifier import Identifier
from fhir.resources.R4B.patient import Patient
from fhir.resources.R4B.reference import Reference

from gateway.formats.fhir.incoming.parsing import Fault, Resource, cached_element, validated
from gateway.formats.fhir.incoming.references import Deleted, References, Unresolved
from gateway.record.facts import UNDATED, Demographics, Fact, Merge
from gateway.record.identity import Authorities, PatientId, Person
from gateway.settings import Settings
from gateway.terminology import synonyms

_RECORD_NUMBERS = frozenset({"MR", "PI", "PT"})


class Number(NamedTuple):
    authority: str | None
    value: str
    types: frozenset[str] = frozenset()
    use: str | None = None


class Pointer(NamedTuple):
    reference: str | None
    number: Number | None


class _Details(NamedTuple):
    numbers: list[Number]
    person: Person
    links: list[tuple[str, Pointer]]


class Patients:
    def __init__(self, settings: Settings, references: References) -> None:
        self._authorities = Authorities(settings)
        self._preferred = [name.upper() for name in settings.authorities]
        self._references = references
        self.subjects: dict[Resource, tuple[PatientId, Person]] = {}

    def subject(self, resource: Resource) -> tuple[PatientId, Person | None] | None:
        if not (raw := resource.fields().get("subject")):
            return None
        return self._named(resource, _pointer(validated(Reference, raw, "subject"), "subject"), "subject")

    def identify(self, resource: Resource) -> PatientId:
        return self._chosen(_details(resource.core()).numbers)

    def facts(self, resource: Resource, as_update: bool) -> list[Fact]:
        numbers, person, links = _details(resource.core())
        patient, at = self._chosen(numbers), resource.written or UNDATED
        pairs = [
            (old, patient)
            for number in numbers
            if number.use == "old" and number.types <= _RECORD_NUMBERS
            if (old := self._id(number)).authority == patient.authority
        ]
        for index, (kind, pointer) in enumerate(links):
            try:
                if kind == "replaced-by":
                    pairs.append((patient, self._named(resource, pointer, f"link[{index}].other")[0]))
                elif kind == "replaces":
                    pairs.append((self._named(resource, pointer, f"link[{index}].other")[0], patient))
            except Deleted:
                if kind == "replaced-by":
                    raise
        merges = [Merge(patient=old, into=new, at=at) for old, new in dict.fromkeys(pairs) if old != new]
        return [*([Demographics(patient=patient, at=at, person=person)] if as_update else []), *merges]

    def _named(self, origin: Resource, pointer: Pointer, where: str) -> tuple[PatientId, Person | None]:
        stated = pointer.number and self._id(pointer.number)
        try:
            target = pointer.reference and self._references.resolve(origin, pointer.reference, where)
        except (Unresolved, Deleted):
            if stated is None:
                raise
            target = None
        if not target:
            if stated is None:
                raise Fault("required", "name the patient by a reference or an identifier", where)
            return stated, None
        if target.kind != "Patient":
            raise Fault("invalid", f"this is a {target.kind}, not a Patient", where)
        if target not in self.subjects:
            try:
                details = _details(target.core())
                self.subjects[target] = self._chosen(details.numbers), details.person
            except Fault as fault:
                raise Fault(fault.code, f"{target.where}.{fault.where}: {fault}", where) from None
        patient, person = self.subjects[target]
        contradicts = stated and stated != patient and stated.authority == patient.authority
        if contradicts and stated not in set(map(self._id, _details(target.core()).numbers)):
            raise Fault("invalid", "the reference and the identifier name different patients", where)
        return patient, person

    def _id(self, number: Number) -> PatientId:
        return self._authorities.identify(number.authority, number.value)

    def _chosen(self, numbers: list[Number]) -> PatientId:
        """By authority, then by type, then by use: never by position."""
        current = [number for number in numbers if number.use != "old"] or numbers
        choices = [[n for n in current if self._id(n).authority == name] for name in self._preferred]
        choices += [[n for n in current if n.types & _RECORD_NUMBERS], [n for n in current if not n.types]]
        candidates = next(filter(None, choices), None)
        if candidates is None:
            raise Fault("required", "the Patient has no medical record number", "identifier")
        by_use = ([n for n in candidates if n.use == use] for use in ("usual", "official"))
        for narrowed in candidates, *by_use:
            if len(ids := set(map(self._id, narrowed))) == 1:
                return ids.pop()
        cause = "the Patient has several numbers: name the system that counts in ISOPTER_AUTHORITIES"
        raise Fault("multiple-matches", cause, "identifier")


def _number(identifier: Identifier | None) -> Number | None:
    if identifier is None or not (value := (identifier.value or "").strip()):
        return None
    types = frozenset(coding.code or "" for coding in (identifier.type and identifier.type.coding) or ())
    assigner = identifier.assigner.display if identifier.assigner else None
    return Number(identifier.system or assigner, value, types, identifier.use)


def _pointer(reference: Reference | None, where: str) -> Pointer:
    if reference is None:
        return Pointer(None, None)
    target, conditional, query = (reference.reference or "").partition("?")
    if (reference.type or "Patient").rpartition("/")[2] != "Patient" or (conditional and target != "Patient"):
        raise Fault("invalid", "this does not refer to a Patient", where)
    if not conditional:
        return Pointer(reference.reference, _number(reference.identifier))
    tokens = parse_qs(query).get("identifier", [])
    system, _, value = "".join(tokens).rpartition("|")
    if len(tokens) != 1 or not value.strip() or "," in value:
        raise Fault("invalid", "a conditional reference must be Patient?identifier=system|number", where)
    return Pointer(None, Number(system or None, value.strip()))


@cached_element
def _details(text: bytes) -> _Details:
    patient = validated(Patient, text)
    names = [name for name in patient.name or () if name.use not in ("old", "maiden", "nickname")]
    name = next((name for name in names if name.use == "official"), names[0] if names else None)
    born: date | str | None = patient.birthDate
    # A year or a month alone still gives an age.
    estimated = isinstance(born, str)
    if isinstance(born, str):
        born = date(int(born[:4]), int(born[5:7] or 7), 15 if born[5:7] else 1)
    person = Person(
        family=(name.family or (None if name.given else name.text)) if name else None,
        given=(name and " ".join(filter(None, name.given or ()))) or None,
        birth_date=born.date() if isinstance(born, datetime) else born,
        birth_date_estimated=estimated,
        sex=synonyms.sex(patient.gender or ""),
        deceased=True if patient.deceasedDateTime else patient.deceasedBoolean,
    )
    links = [
        (link.type or "", _pointer(link.other, "link"))
        for link in patient.link or ()
        if link.type in ("replaced-by", "replaces")
    ]
    return _Details(list(filter(None, map(_number, patient.identifier or ()))), person, links)
