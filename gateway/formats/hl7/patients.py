"""PID, MRG and PR1: who a message is about, and what it says of them besides exams."""

from datetime import tzinfo

from msgspec import Struct

from gateway.formats.hl7.errors import Error, Fault
from gateway.formats.hl7.mapping import PatientRule
from gateway.formats.hl7.message import Segment
from gateway.formats.hl7.text import unescape
from gateway.formats.hl7.times import moment_at
from gateway.record.findings import in_future
from gateway.record.identity import EARLIEST_BIRTH, Authorities, PatientId, Person
from gateway.settings import Settings
from gateway.terminology import synonyms
from gateway.terminology.codes import Code
from ml.clinical.exams import Eye, Surgery

_LONGEST_NUMBER = 200
# Table 0203: these name an account, a visit or a document, and are often shared or filled with a dummy.
_NOT_PATIENT_NUMBERS = ("AN", "VN", "SS", "DL", "PPN")
_ERASABLE = ("birth_date", 7), ("sex", 8)
_DEATH = {"Y": True, "N": False}


class _Identifier(Struct, frozen=True):
    number: str
    authority: str  # empty where none is named
    type: str


class Patients:
    """The rule by which one sender's identifiers become patients."""

    def __init__(self, rule: PatientRule, settings: Settings, facility: str) -> None:
        self._rule = rule
        self._authorities = Authorities(settings)
        self._known = {self._authorities.name(name) for name in settings.authorities}
        self._issuer = rule.authority and self._authorities.name(rule.authority)
        # Two sites that name no authority may well issue the same numbers, so by default each is its own.
        shared = "default_authority" in settings.model_fields_set
        self._unnamed = self._authorities.name(
            rule.authority or (not shared and facility) or settings.default_authority
        )

    def identify(self, pid: Segment) -> PatientId:
        field = self._rule.field
        return self._only(pid, field, self._candidates(pid, field))

    def merged(self, pid: Segment, mrg: Segment) -> list[tuple[PatientId, PatientId]]:
        """Each retired identifier with the one that survives it."""
        field = {2: 4, 3: 1, 4: 2}[self._rule.field]
        survivors, retired = self._identifiers(pid, self._rule.field), self._identifiers(mrg, field)
        if not retired:
            self._only(mrg, field, retired)
        # Records are merged within each authority, whichever of them exams are filed under.
        pairs = [
            (old, new)
            for old in retired
            for new in survivors
            if old.authority == new.authority and (old.type == new.type or not (old.type and new.type))
        ]
        if len({old for old, _ in pairs}) < len(pairs):
            raise Fault(pid.where(self._rule.field), "several numbers of one authority could be the survivor")
        if self._issuer:
            pairs = [(old, new) for old, new in pairs if (old.authority or self._issuer) == self._issuer]
        elif not pairs:
            into, old_ones = self.identify(pid), self._candidates(mrg, field)
            named = [_Identifier(old.number, old.authority or into.authority, old.type) for old in old_ones]
            old = self._only(mrg, field, named)
            return [(old, into)] if old != into else []
        return [(self._patient(old), self._patient(new)) for old, new in pairs if old.number != new.number]

    def _identifiers(self, segment: Segment, field: int) -> list[_Identifier]:
        found = []
        for repetition in segment.raw(field).split("~"):
            number, _, _, authority, kind, _ = (repetition + "^^^^^").split("^", 5)
            number, kind = unescape(number.strip(), segment.codec), kind.strip().upper()
            if number in ("", '""') or (kind in _NOT_PATIENT_NUMBERS and kind != self._rule.type):
                continue
            if len(number) > _LONGEST_NUMBER or len(authority) > _LONGEST_NUMBER or not number.isprintable():
                raise Fault(segment.where(field), "the identifier is too long, or holds control characters")
            identifier = _Identifier(number, self._authority(authority, segment.codec), kind)
            if identifier not in found:
                found.append(identifier)
        return found

    def _authority(self, raw: str, codec: str) -> str:
        """By its name, or by its universal id where that is the one in the settings or the only one."""
        namespace, universal, scheme, *_ = (unescape(part.strip(), codec) for part in (raw + "&&").split("&"))
        prefix = {"ISO": "urn:oid:", "UUID": "urn:uuid:"}.get(scheme.upper(), "")
        by_id = self._authorities.name(prefix + universal) if universal else ""
        if by_id and (not namespace or by_id in self._known or by_id == self._issuer):
            return by_id
        return self._authorities.name(namespace)

    def _candidates(self, segment: Segment, field: int) -> list[_Identifier]:
        found = self._identifiers(segment, field)
        if self._rule.type:
            found = [each for each in found if each.type == self._rule.type.upper()]
        if self._issuer:
            named = [each for each in found if each.authority == self._issuer]
            found = named or [each for each in found if not each.authority]
        if len(found) > 1:
            found = [each for each in found if each.authority in self._known] or found
            found = [each for each in found if each.type == "MR"] or found
        return found

    def _only(self, segment: Segment, field: int, candidates: list[_Identifier]) -> PatientId:
        if len(candidates) == 1:
            return self._patient(candidates[0])
        if candidates:
            names = ", ".join(each.authority or "no authority" for each in candidates[:5])
            cause = (
                f"several identifiers could be the patient's ({names}); set patient.authority in a mapping"
            )
            raise Fault(segment.where(field), cause)
        cause = "there is no patient number" + (f" from {self._issuer}" if self._issuer else "")
        raise Fault(segment.where(field), cause, Error.REQUIRED_FIELD_MISSING)

    def _patient(self, identifier: _Identifier) -> PatientId:
        if self._rule.known_as:
            return self._authorities.identify(self._rule.known_as, identifier.number)
        return PatientId(identifier.authority or self._unnamed, identifier.number)


def deceased(pid: Segment) -> bool | None:
    return _DEATH.get(pid.text(30).upper(), True if pid.text(29)[:4].isdecimal() else None)


def person_of(pid: Segment) -> Person:
    born = pid.text(7)
    if estimated := len(born) in (4, 6) and born.isdecimal():
        # Only the year or the month is given, so its middle is taken.
        pid = Segment(
            [*pid.fields[:7], born + ("0701" if len(born) == 4 else "15"), *pid.fields[8:]], pid.occurrence
        )
    birth_date, _ = moment_at(pid, 7, None)
    if birth_date and (birth_date < EARLIEST_BIRTH or in_future(birth_date)):
        raise Fault(pid.where(7), f"{birth_date} is not a possible date of birth")
    return Person(
        family=pid.text(5)[:200] or None,
        given=pid.text(5, 2)[:200] or None,
        birth_date=birth_date,
        birth_date_estimated=estimated,
        sex=synonyms.sex(pid.text(8)),
        deceased=deceased(pid),
        erased=tuple(name for name, n in _ERASABLE if pid.raw(n) == '""') if '""' in pid.fields else (),
    )


def surgeries(pr1: Segment, zone: tzinfo | None) -> list[Surgery]:
    """The glaucoma or cataract operation that a PR1 records, once for each eye. Most record neither."""
    name = pr1.text(3, 2) or pr1.text(4)
    # Older senders name the coding system in PR1-2.
    coded = Code(pr1.text(3, 3) or pr1.text(2), pr1.text(3)), Code(pr1.text(3, 6), pr1.text(3, 4))
    words = f"{name} {pr1.text(4)} {pr1.text(16)}"
    operation = next(filter(None, map(synonyms.operation_coded, coded)), None) or synonyms.operation(words)
    if operation is None:
        return []
    day, _ = moment_at(pr1, 5, zone)
    if day is None:
        raise Fault(pr1.where(5), "the eye operation has no date", Error.REQUIRED_FIELD_MISSING)
    if in_future(day):
        return []  # only planned
    modifiers = [modifier.partition("^")[0] for modifier in pr1.raw(16).split("~")]
    modified = {eye for code in modifiers for eye in (tuple(Eye) if code == "50" else synonyms.eyes(code))}
    worded = {eye for text in (name, pr1.text(4)) for eye in synonyms.eyes(text)}
    if modified and worded and not modified <= worded:
        raise Fault(pr1.where(16), "the operation's modifier and its name disagree about the eye")
    if not (modified or worded):
        cause = "the operation does not say which eye; send RT, LT or 50 as its modifier"
        raise Fault(pr1.where(16), cause, Error.REQUIRED_FIELD_MISSING)
    return [Surgery(eye, day, operation, name[:200]) for eye in sorted(modified or worded)]
