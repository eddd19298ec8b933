"""Observations and DiagnosticReports as reports of exams, whole or in pieces."""

from contextlib import suppress
from copy import copy
from zoneinfo import ZoneInfo

import msgspec

from gateway.formats.fhir.incoming import measurements, results
from gateway.formats.fhir.incoming.elements import business_name
from gateway.formats.fhir.incoming.envelope import FILES
from gateway.formats.fhir.incoming.groups import Groups
from gateway.formats.fhir.incoming.parsing import Fault, Resource
from gateway.formats.fhir.incoming.patients import Patients
from gateway.formats.fhir.incoming.references import References
from gateway.formats.fhir.incoming.results import Result
from gateway.record.facts import UNDATED, ExamReport, Status, Unread
from gateway.record.findings import Findings, Unreadable
from gateway.record.identity import PatientId, Person, stable_id
from gateway.record.partial_exams import assemble, is_enough
from gateway.terminology import codes
from ml.clinical.exams import Eye, Kind


class Exams:
    def __init__(self, references: References, patients: Patients, zone: ZoneInfo | None) -> None:
        self._references, self._patients, self._zone = references, patients, zone
        self.groups = Groups(references)
        self._results: dict[Resource, Result] = {}
        self._reports: dict[Resource, list[ExamReport]] = {}

    def reports(self, resource: Resource) -> list[ExamReport]:
        """Its own, and those of its members."""
        reports = []
        withdrawn = self.result(resource).status is Status.WITHDRAWN
        for one in self.groups.family(resource):
            try:
                if one in self.groups.missing and not withdrawn:
                    raise self.groups.missing[one]
                if one not in self._reports:
                    parts = self.result(one).halves or [one]
                    self._reports[one] = [found for part in parts if (found := self._report(part, one))]
            except Unreadable as error:
                fault = Fault.of(error)
                if one is resource:
                    raise fault from None
                if not withdrawn:
                    raise Fault(fault.code, f"{one.where}.{fault.where}".rstrip(".") + f": {fault}") from None
            reports += self._reports.get(one, [])
        if reports and not withdrawn and (results.listed(resource) or self.result(resource).label.study):
            self._check_sum(resource, [report for report in reports if report.status is not Status.WITHDRAWN])
        return reports

    def unread(self, resource: Resource) -> list[Unread]:
        """The mark on the patient's chart, if it is known who the patient is."""
        with suppress(Unreadable):
            patient, _ = self._subject(resource, self.groups.ancestors(resource, outside=False))
            name = self._name(resource)
            # Under a name of its own, any later version puts it right, whichever eye that has.
            eye = None if name else results.side(resource, self._references)
            key = name or self._what(resource)
            return [Unread(patient=patient, at=resource.written or UNDATED, key=key, eye=eye)]
        return []

    def eyes(self, resource: Resource) -> list[Eye]:
        """Those that it and its members name."""
        family = self.groups.family(resource) if self.groups.about_eyes(resource) else []
        return sorted({eye for one in family if (eye := self.result(one).findings.eye)})

    def result(self, resource: Resource) -> Result:
        if resource not in self._results:
            self._results[resource] = results.read(resource, self._references, self._zone)
        return self._results[resource]

    def _report(self, resource: Resource, sent: Resource) -> ExamReport | None:
        """`resource` is the one that was sent, or one eye's half of it."""
        result, is_group = self.result(resource), bool(results.listed(resource))
        own, status = result.findings, result.status
        if status is None:
            return None
        study = result.label.study
        alone = bool(study and not is_group and own.eye and own.day and "subject" in resource.fields())
        line = self.groups.ancestors(sent, outside=not alone)
        patient, person = self._subject(resource, line)
        statuses = [self.result(group).status for group in line]
        if Status.WITHDRAWN in statuses:
            status = Status.WITHDRAWN
        elif Status.CORRECTED in statuses and status is Status.FINAL and not resource.name:
            status = Status.CORRECTED

        findings = self._in_context(resource, line, status is Status.WITHDRAWN)
        measured = bool(own.values or own.points or own.printouts)
        whole = bool(study and not is_group and not line and (is_enough(own) or status is Status.WITHDRAWN))
        exam = None
        if status is Status.WITHDRAWN:
            findings = Findings(findings.eye, findings.day, findings.time)
        elif whole:
            exam = findings.exam()
        elif measured or result.label.known in (codes.PATTERN, codes.STRATEGY):
            _check_piece(findings)
        elif is_group:
            # It adds nothing to the exam, but shows that an unread version of it has been put right.
            findings = Findings(findings.eye, findings.day)
        elif result.label.known or (line and not study):
            return None
        else:
            cause = f"{str(result.label.named)!r} holds no measurement under a code that Isopter knows"
            raise Fault("not-supported", cause, "code")

        key, exact = self._key(resource, patient, findings, whole)
        if exact and resource is not sent:
            key = f"{key}#{findings.eye}"
        written = max(filter(None, [one.written for one in (resource, *line)]), default=None)
        on_server = resource.name and resource.base.startswith("http")
        return ExamReport(
            patient=patient,
            person=person,
            at=written or UNDATED,
            key=key,
            exact_key=exact,
            status=status,
            exam=exam,
            patch=None if exam else findings,
            reported=result.issued or resource.last_updated,
            written=written,
            part_of=None if whole else self._group_name(line[0]) if line else "",
            source=f"Observation/{resource.id}" if on_server and resource.kind == "Observation" else None,
        )

    def _check_sum(self, study: Resource, reports: list[ExamReport]) -> None:
        """A lone piece can wait for the others, but what claims to be an exam must come to one."""
        pieces = [report for report in reports if report.part_of is not None]
        if not pieces or len(pieces) < len(reports):
            return
        exams, clear = assemble(pieces)
        if not clear:
            raise Fault("invalid", "the exam has two values for one measure or point")
        final = self.result(study).status is not Status.PRELIMINARY
        if (
            not exams
            and final
            and self.result(study).label.study
            and not self.groups.ancestors(study, outside=True)
        ):
            raise Fault(
                "required", "the exam holds no MD, VFI, points or thickness under a code that Isopter knows"
            )

    def _subject(self, resource: Resource, line: list[Resource]) -> tuple[PatientId, Person | None]:
        named = list(filter(None, map(self._patients.subject, (resource, *line))))
        if not named:
            raise Fault("required", "the result does not say who the patient is", "subject")
        if len({patient for patient, _ in named}) > 1:
            raise Fault("invalid", "the result and its report name different patients", "subject")
        return next((pair for pair in named if pair[1]), named[0])

    def _in_context(self, resource: Resource, line: list[Resource], lenient: bool) -> Findings:
        """Its findings, with what only its panel or report states."""
        findings = copy(self.result(resource).findings)
        for group in line:
            above = self.result(group).findings
            if above.eye and findings.eye not in (None, above.eye) and not lenient:
                raise Fault("invalid", "the result and its report name different eyes", "bodySite")
            findings.eye = findings.eye or above.eye or self._eye_among(group)
            if findings.day is None:
                findings.day, findings.time = above.day, above.time
            findings.device = findings.device or above.device
            if findings.kind is Kind.FIELD:
                findings.pattern = findings.pattern or above.pattern
                findings.strategy = findings.strategy or above.strategy
        return findings

    def _eye_among(self, group: Resource) -> Eye | None:
        """The eye that a member of the group states as its value."""
        members = [m for m in self.groups.members(group) if _label(m).known == codes.EYE]
        eyes = {self.result(member).findings.eye for member in members}
        return eyes.pop() if len(eyes) == 1 else None

    def _key(self, resource: Resource, patient: PatientId, said: Findings, whole: bool) -> tuple[str, bool]:
        """What the versions of a result have in common, and whether that can only be one exam."""
        if name := self._name(resource):
            return name, True
        own, what = self.result(resource).findings, self._what(resource)
        if not self._identifier(resource):
            detail = msgspec.msgpack.encode(own, order="sorted")
        elif whole:
            return what, False
        else:
            detail = msgspec.msgpack.encode([places for places, _ in own.points.values()])
        return f"{what}#{stable_id(patient.id, said.eye, said.day, said.time, detail)}", True

    def _name(self, resource: Resource) -> str | None:
        if resource.container and resource.container.name:
            return f"{resource.container.name}#{resource.id}"
        return resource.name

    def _identifier(self, resource: Resource) -> str | None:
        for one in filter(None, (resource, resource.container)):
            # In a file an id may be a template's, so it is believed no more than an order number is.
            in_file = (
                f"{FILES}{one.kind}/{one.id}" if one.base == FILES and one.id and not one.container else None
            )
            if identifier := business_name(one) or one.condition or in_file:
                return identifier
        return None

    def _what(self, resource: Resource) -> str:
        label = _label(resource)
        code = codes.STUDIES.get(label.study, Kind.FIELD) if label.study else label.known
        # With no identifier, the local time is all that ties an unread result to the one sent in its place.
        when = bytes(resource.fields().get("effectiveDateTime", b""))[: len('"2024-03-12T09:42')]
        return stable_id(resource.kind, self._identifier(resource) or when, code or label.named)

    def _group_name(self, group: Resource) -> str:
        return self._name(group) or (self._what(group) if self._identifier(group) else group.digest.hex())


def _label(resource: Resource) -> measurements.Label:
    return measurements.label(resource.fields().get("code", b"null"))


def _check_piece(findings: Findings) -> None:
    """By the rules for a whole exam, though a piece may hold no more than the test's pattern."""
    msgspec.structs.replace(findings, values=findings.values or {"md": 0.0}).exam()
