"""Observations and DiagnosticReports as reports of exams.

- An Observation that is coded as a study, stands alone and holds a result is a whole exam. Every other
  measurement is a partial result, which the chart joins with the rest of its exam.
- A member takes the patient, eye and date that it lacks from its panel or report, and may not contradict
  their patient or eye. Withdrawing the panel or report withdraws its members.
- A result's key is its lasting address if it has one. Otherwise it is made of its identifier or its
  content, so that a resend is the same report, and another exam never is.
"""

from contextlib import suppress
from copy import copy
from zoneinfo import ZoneInfo

import msgspec

from gateway.formats.fhir.incoming import measurements, observations
from gateway.formats.fhir.incoming.elements import business_identifier
from gateway.formats.fhir.incoming.envelope import FILES
from gateway.formats.fhir.incoming.groups import Groups
from gateway.formats.fhir.incoming.observations import ParsedResult
from gateway.formats.fhir.incoming.parsing import Fault, Resource
from gateway.formats.fhir.incoming.patients import Patients
from gateway.formats.fhir.incoming.references import References
from gateway.record.facts import UNDATED, ExamReport, Status, Unread
from gateway.record.findings import Findings, Unreadable, under_title
from gateway.record.identity import PatientId, Person, stable_id
from gateway.record.partial_exams import assemble, makes_an_exam
from gateway.terminology import codes
from ml.clinical.exams import Exam, Eye, Kind


class ExamReader:
    def __init__(self, references: References, patients: Patients, zone: ZoneInfo | None) -> None:
        self._references, self._patients, self._zone = references, patients, zone
        self.groups = Groups(references)
        self._results: dict[Resource, ParsedResult] = {}
        self._reports: dict[Resource, list[ExamReport]] = {}

    def reports(self, resource: Resource) -> list[ExamReport]:
        """The reports that a resource and its members make."""
        reports = []
        withdrawn = self.result(resource).status is Status.WITHDRAWN
        for one in self.groups.family(resource):
            try:
                if one in self.groups.missing and not withdrawn:
                    raise self.groups.missing[one]
                if one not in self._reports:
                    parts = self.result(one).per_eye or [one]
                    self._reports[one] = [found for part in parts if (found := self._report(part, one))]
            except Unreadable as error:
                fault = Fault.of(error)
                if one is resource:
                    raise fault from None
                if not withdrawn:
                    raise Fault(fault.code, f"{one.where}.{fault.where}".rstrip(".") + f": {fault}") from None
            reports += self._reports.get(one, [])
        if not reports or withdrawn:
            return reports
        if observations.member_references(resource) or self.result(resource).meaning.study:
            self._check_members(resource, [one for one in reports if one.status is not Status.WITHDRAWN])
        return reports

    def unread(self, resource: Resource) -> list[Unread]:
        """The mark on the patient's chart, if it is known who the patient is."""
        with suppress(Unreadable):
            patient, _ = self._subject(resource, self.groups.ancestors(resource, outside=False))
            name = self._name(resource)
            # A resource with a lasting address is cleared by its next version, even if that changes the eye.
            eye = None if name else observations.laterality(resource, self._references)
            key = name or self._derived_key(resource)
            return [Unread(patient=patient, at=resource.written or UNDATED, key=key, eye=eye)]
        return []

    def eyes(self, resource: Resource) -> list[Eye]:
        """The eyes that a resource and its members name."""
        family = self.groups.family(resource) if self.groups.about_eyes(resource) else []
        return sorted({eye for one in family if (eye := self.result(one).findings.eye)})

    def result(self, resource: Resource) -> ParsedResult:
        if resource not in self._results:
            self._results[resource] = observations.read(resource, self._references, self._zone)
        return self._results[resource]

    def _report(self, resource: Resource, sent: Resource) -> ExamReport | None:
        """`resource` is the one that was sent, or one eye's half of it."""
        result, is_group = self.result(resource), bool(observations.member_references(resource))
        own, status = result.findings, result.status
        if status is None:
            return None
        study = result.meaning.study
        single = bool(study) and not is_group
        alone = bool(single and own.eye and own.day and "subject" in resource.fields())
        ancestors = self.groups.ancestors(sent, outside=not alone)
        patient, person = self._subject(resource, ancestors)
        statuses = [self.result(group).status for group in ancestors]
        if Status.WITHDRAWN in statuses:
            status = Status.WITHDRAWN
        elif Status.CORRECTED in statuses and status is Status.FINAL and not resource.name:
            status = Status.CORRECTED

        findings = self._in_context(resource, ancestors, status is Status.WITHDRAWN)
        measured = bool(own.values or own.points or own.printouts)
        whole = single and not ancestors and (makes_an_exam(own) or status is Status.WITHDRAWN)
        exam = None
        if status is Status.WITHDRAWN:
            findings = Findings(findings.eye, findings.day, findings.time)
        elif whole:
            exam = findings.exam()
        elif measured or result.meaning.known in (codes.PATTERN, codes.STRATEGY):
            _check_partial(findings)
        elif is_group:
            # A panel adds no value to the exam, but its report clears an unread version of the panel.
            findings = Findings(findings.eye, findings.day)
        elif result.meaning.known or (ancestors and not study):
            return None
        else:
            cause = f"{str(result.meaning.named)!r} holds no measurement under a code that Isopter knows"
            raise Fault("not-supported", cause, "code")

        key, exact = self._key(resource, patient, findings, whole)
        if exact and resource is not sent:
            key = f"{key}#{findings.eye}"
        written = max(filter(None, [one.written for one in (resource, *ancestors)]), default=None)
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
            part_of=None if whole else self._group_name(ancestors[0]) if ancestors else "",
            source=f"Observation/{resource.id}" if on_server and resource.kind == "Observation" else None,
        )

    def _check_members(self, study: Resource, reports: list[ExamReport]) -> None:
        """A lone partial result can wait for the others, but a study's members must add up to an exam."""
        partials = [report for report in reports if report.part_of is not None]
        if not partials or len(partials) < len(reports):
            return
        exams, clear = assemble(partials)
        if not clear:
            raise Fault("invalid", "the exam has two values for one measure or point")
        self._check_unread(study, [exam for exam, _ in exams if exam.pattern])
        result = self.result(study)
        final = result.status is not Status.PRELIMINARY
        if not exams and final and result.meaning.study and not self.groups.ancestors(study, outside=True):
            cause = "the exam holds no MD, VFI, points or thickness under a code that Isopter knows"
            raise Fault("required", cause)

    def _check_unread(self, study: Resource, fields: list[Exam]) -> None:
        """A member with a local code may be of any of the study's fields, so it must fit at least one."""
        family = self.groups.family(study)
        for member in [*family[1:], *(other for one in family for other in self.groups.others.get(one, ()))]:
            meaning = measurements.code_of(member.fields())
            withdrawn = bytes(member.fields().get("status", b"")) in (b'"cancelled"', b'"entered-in-error"')
            if meaning.known or meaning.study or withdrawn:
                continue
            faults = []
            for field in fields:
                try:
                    measurements.check_unread(field, meaning.named, member.fields())
                except Fault as fault:
                    faults.append(fault)
            if fields and len(faults) == len(fields):
                raise Fault(faults[0].code, f"{member.where}: {faults[0]}")

    def _subject(self, resource: Resource, ancestors: list[Resource]) -> tuple[PatientId, Person | None]:
        named = list(filter(None, map(self._patients.subject, (resource, *ancestors))))
        if not named:
            raise Fault("required", "the result does not say who the patient is", "subject")
        if len({patient for patient, _ in named}) > 1:
            raise Fault("invalid", "the result and its report name different patients", "subject")
        return next((pair for pair in named if pair[1]), named[0])

    def _in_context(self, resource: Resource, ancestors: list[Resource], lenient: bool) -> Findings:
        """A result's findings, with what only its panel or report states."""
        findings = copy(self.result(resource).findings)
        for group in ancestors:
            above = self.result(group).findings
            if above.eye and findings.eye not in (None, above.eye) and not lenient:
                raise Fault("invalid", "the result and its report name different eyes", "bodySite")
            findings.eye = findings.eye or above.eye or self._eye_among(group)
            if findings.day is None:
                findings.day, findings.time = above.day, above.time
            findings.device = findings.device or above.device
            if findings.kind is Kind.FIELD:
                findings.pattern = findings.pattern or above.pattern
                findings.strategy = under_title(findings.strategy, above.strategy)
                if size := above.values.get("stimulus_size"):
                    findings.values = {"stimulus_size": size} | findings.values
        return findings

    def _eye_among(self, group: Resource) -> Eye | None:
        """The eye that a member of the group states as its value."""
        members = [
            m for m in self.groups.members(group) if measurements.code_of(m.fields()).known == codes.EYE
        ]
        eyes = {self.result(member).findings.eye for member in members}
        return eyes.pop() if len(eyes) == 1 else None

    def _key(self, resource: Resource, patient: PatientId, said: Findings, whole: bool) -> tuple[str, bool]:
        """What the versions of a result have in common, and whether that can only be one exam."""
        if name := self._name(resource):
            return name, True
        own, what = self.result(resource).findings, self._derived_key(resource)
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
            if identifier := business_identifier(one) or one.condition or in_file:
                return identifier
        return None

    def _derived_key(self, resource: Resource) -> str:
        meaning = measurements.code_of(resource.fields())
        code = codes.STUDIES.get(meaning.study, Kind.FIELD) if meaning.study else meaning.known
        # With no identifier, the local time is all that ties an unread result to the one sent in its place.
        when = bytes(resource.fields().get("effectiveDateTime", b""))[: len('"2024-03-12T09:42')]
        return stable_id(resource.kind, self._identifier(resource) or when, code or meaning.named)

    def _group_name(self, group: Resource) -> str:
        return self._name(group) or (
            self._derived_key(group) if self._identifier(group) else group.digest.hex()
        )


def _check_partial(findings: Findings) -> None:
    """Check it as a whole exam, though a partial result may hold no more than the test's pattern."""
    msgspec.structs.replace(findings, values={"duration_s": 0.0} | findings.values).exam()
