"""Reading one FHIR message: each entry's facts or its problem, and all that was looked up to get them.

- Every entry goes through one step before any goes through the next, so their order in a Bundle does not
  stop a reference from resolving.
- Whatever `Sources` answers goes into the envelope's header, so a replay reads the same with no lookup.
- A fault stays with its entry, except in a transaction, where it refuses them all. A refused exam still
  marks its patient's chart.
- An update or delete withdraws whatever the resource's last version filed and the new one does not.
"""

import re
import time
from collections.abc import Callable
from datetime import datetime

import msgspec

from gateway.formats.fhir.incoming import observations, surgery
from gateway.formats.fhir.incoming.entries import TAKEN, Entry, entries_of
from gateway.formats.fhir.incoming.envelope import Header, Request, Route, Sources, Write, first_line, unpack
from gateway.formats.fhir.incoming.exams import ExamReader
from gateway.formats.fhir.incoming.parsing import Fault, Resource
from gateway.formats.fhir.incoming.patients import Patients
from gateway.formats.fhir.incoming.references import References
from gateway.record.corrections import about, observation_id
from gateway.record.facts import UNDATED, ExamReport, Procedure, Status
from gateway.record.findings import Findings, Unreadable
from gateway.record.identity import stable_id
from gateway.record.messages import Problem, Reading
from gateway.settings import Settings

# The ids under which Isopter shows patients and exams, however they came.
OWN_ID = r"p[0-9a-f]{20}(?:-[A-Za-z0-9.-]+)?"
ECHO = "it is Isopter's own copy"
_DELETED = b"deleted"


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def read(self, body: bytes) -> Reading:
        """`body` is a stored message, or a resource or Bundle that refers to nothing outside itself."""
        try:
            header, original = unpack(body)
        except Fault as fault:
            return Reading(problems=[Problem("", str(fault), fault.code)])
        return IncomingMessage(self._settings, header.request, original, header).reading()


class IncomingMessage:
    def __init__(self, settings: Settings, request: Request, original: bytes, sources: Sources) -> None:
        self.request, self._sources, self._zone = request, sources, settings.timezone
        self.references = References(sources)
        self._patients = Patients(settings, self.references)
        self._exams = ExamReader(self.references, self._patients, self._zone)
        self.writes: dict[str, Write] = {}
        self.digests: dict[str, bytes] = {}
        try:
            if len(original) > settings.max_message_bytes:
                raise Fault("too-long", f"the message is over {settings.max_message_bytes:,} bytes")
            self.bundle, self.entries = entries_of(request, original)
        except Fault as fault:
            self.bundle, self.entries = "", [Entry("")]
            self.entries[0].refuse(fault)
        for step in self._index, self._version, self._link, self._read, self._read_patient, self._replace:
            self._each(step)
        self.refused = self.bundle == "transaction" and any(entry.problem for entry in self.entries)
        for entry in self.entries:
            if entry.problem or self.refused:
                self._mark_unread(entry)

    def first_line(self) -> bytes:
        return first_line(Header(1, self.request, found=self.references.found, writes=self.writes))

    def reading(self) -> Reading:
        entries = self.entries
        # A result that is an entry and also a member of another gives the same fact twice.
        facts = {id(fact): fact for entry in entries for fact in entry.facts}
        skipped = "; ".join(list(dict.fromkeys(entry.skipped for entry in entries if entry.skipped))[:5])
        return Reading(
            sender=self.request.sender,
            control_id="" if self.bundle else entries[0].id or "",
            type="NDJSON" if self.request.ndjson else "Bundle" if self.bundle else entries[0].kind,
            facts=list(facts.values()),
            problems=[entry.problem for entry in entries if entry.problem][:100],
            skipped="" if facts else skipped or "it holds no result",
        )

    def _each(self, step: Callable[[Entry], None]) -> None:
        for entry in self.entries:
            if entry.problem or (entry.skipped and step != self._replace):
                continue
            try:
                step(entry)
            except Unreadable as error:
                entry.refuse(Fault.of(error))
            except (AttributeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
                # A fault of ours must neither lose the message nor stop a poll at it for ever.
                entry.refuse(Fault("exception", f"Isopter failed on this ({type(error).__name__})"))
            if self.bundle:
                # The listeners share this process, and would otherwise wait 5 ms for each turn at the GIL.
                time.sleep(0)

    def _index(self, entry: Entry) -> None:
        if resource := entry.resource:
            path = resource.id and f"{resource.kind}/{resource.id}"
            self.references.add(resource, entry.full_url, resource.address, path)
        own = entry.kind == "Observation" and re.fullmatch(OWN_ID, entry.id or "")
        if entry.kind not in TAKEN:
            entry.skipped = f"Isopter does not read {entry.kind}"
        elif resource and resource.is_echo:
            entry.skipped = ECHO
        elif own and self.request.route is Route.DIRECT:
            raise Fault("conflict", "this is Isopter's view of an exam: correct the exam where it came from")

    def _version(self, entry: Entry) -> None:
        """Place an update or a delete among the versions of its resource."""
        resource = entry.resource
        if resource is None:
            entry.address = f"{self.request.base}{entry.kind}/{entry.id}"
            self._write(entry, entry.address, _DELETED, None)
        elif resource.name:
            entry.address = resource.name
            direct = self.request.route is Route.DIRECT and not self.request.ndjson
            self._write(entry, resource.name, resource.digest, None if direct else resource.last_updated)
        elif resource.condition and entry.kind != "Patient":
            # One identifier often serves both eyes, and neither may replace the other.
            site = bytes(resource.fields().get("bodySite", b""))
            entry.address = _new_address(resource, resource.condition, self._exams.eyes(resource) or site)
            self._write(entry, entry.address, resource.digest, None)

    def _write(self, entry: Entry, address: str, digest: bytes, stated: datetime | None) -> None:
        if self.digests.setdefault(address, digest) != digest:
            entry.address = None
            raise Fault("conflict", "an earlier entry writes something else to the same resource")
        if address not in self.writes:
            self.writes[address] = self._sources.write(address, digest, stated)
        if self.writes[address].stale:
            entry.address, entry.skipped = None, "a later version has already come"
        if entry.resource:
            entry.resource.written = self.writes[address].written

    def _link(self, entry: Entry) -> None:
        result = entry.resource if entry.kind in observations.RESULTS else None
        if result and not self._exams.groups.about_eyes(result):
            entry.skipped = "it is not an eye exam"

    def _read(self, entry: Entry) -> None:
        resource = entry.resource
        if resource is None or entry.kind == "Patient":
            return
        filed: list[ExamReport] | list[Procedure] = []
        if entry.kind in observations.RESULTS:
            filed = self._exams.reports(resource)
        elif entry.kind == "Procedure" and (operation := surgery.operation(resource)):
            filed = surgery.procedures(resource, operation, self.references, self._patients, self._zone)
        elif entry.kind == "Procedure":
            entry.skipped = "it is not glaucoma or cataract surgery"
            return
        entry.facts, entry.filed = [*filed], [_withdrawal(fact) for fact in filed]
        entry.patient = filed[0].patient if filed else None
        entry.address = entry.address or _new_address(
            resource, *(map(repr, entry.filed) if filed else [resource.digest])
        )

    def _read_patient(self, entry: Entry) -> None:
        """This follows the results, since a Patient that is only a result's subject is no update."""
        if (resource := entry.resource) is None or entry.kind != "Patient":
            return
        entry.patient = self._patients.identify(resource)
        if re.fullmatch(OWN_ID, entry.id or "") and entry.id != entry.patient.id:
            raise Fault("conflict", "this id belongs to another patient number", "identifier")
        as_update = bool(resource.name or entry.method == "PUT" or resource not in self._patients.subjects)
        if entry.address is None:
            entry.address = f"Patient/{entry.patient.id}"
            if as_update and entry.address not in self.writes:
                self._write(entry, entry.address, resource.digest, None)
        entry.facts = self._patients.facts(resource, as_update)

    def _replace(self, entry: Entry) -> None:
        """Withdraw what the last version stood for and this one does not: its patient may have changed."""
        write = self.writes.get(entry.address or "")
        if write is None:
            return
        standing = set(map(_identity, entry.filed))
        write.replaces = [fact for fact in write.replaces if _identity(fact) not in standing]
        match entry.facts, write.replaces:
            case [ExamReport() as new], [ExamReport() as old] if (
                new.patient == old.patient and new.key == entry.address
            ):
                # An exam that was created is now updated at its Location, which becomes its key.
                entry.facts = [msgspec.structs.replace(new, formerly=old.formerly)]
        for fact in write.replaces:
            times = {"written": write.written, "formerly": None} if isinstance(fact, ExamReport) else {}
            entry.facts.append(msgspec.structs.replace(fact, at=write.written or UNDATED, **times))
        if entry.resource is None:
            entry.filed = write.replaces
            entry.patient = write.replaces[0].patient if write.replaces else None

    def _mark_unread(self, entry: Entry) -> None:
        result = entry.resource if entry.kind in observations.RESULTS and not entry.skipped else None
        entry.facts = [*self._exams.unread(result)] if result else []
        entry.patient = entry.facts[0].patient if entry.facts else entry.patient


def _new_address(resource: Resource, *identity: object) -> str:
    """The address of a resource that was sent without one. A resend gets the same."""
    return f"{resource.kind}/r{stable_id(*identity)}"


def _withdrawal(fact: ExamReport | Procedure) -> ExamReport | Procedure:
    if isinstance(fact, Procedure):
        return Procedure(patient=fact.patient, key=fact.key, surgery=fact.surgery, withdrawn=True)
    said = about(fact)
    return ExamReport(
        patient=fact.patient,
        key=fact.key,
        exact_key=fact.exact_key,
        status=Status.WITHDRAWN,
        patch=None if fact.exact_key else Findings(said.eye, said.day, said.time),
        part_of=None if fact.part_of is None else "",
        formerly=observation_id(fact),
    )


def _identity(fact: ExamReport | Procedure) -> tuple[object, ...]:
    if isinstance(fact, Procedure):
        return fact.patient, fact.key, fact.surgery.eye, fact.surgery.operation
    return fact.patient, fact.key
