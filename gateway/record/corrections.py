"""From every version of every report to the exams as they now stand.

Reports with one `key` are versions of each other. An exact key (a FHIR id, a DICOM UID) names one exam,
unless a device has plainly used it again. Any other is an order number, under which the eye, day, time and
test tell exams apart.

- Versions are applied in order of `_precedence`, not of arrival: preliminary, final, then corrected or
  withdrawn. For a FHIR resource the last write wins instead.
- A report with an `exam` replaces the earlier version. One with a `patch` changes only what it states.
- An exam keeps the id of its first version, so that a clinician's decisions outlast its corrections.
- Nothing is changed on a guess. A correction or withdrawal that could mean several exams changes none, and
  a correction that cannot be applied withdraws its exam. Either marks the chart incomplete.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime

import msgspec
from msgspec import Struct

from gateway.record.exam_matching import agreement, is_retest
from gateway.record.facts import UNDATED, ExamReport, Status
from gateway.record.findings import Findings, Unreadable
from gateway.record.identity import stable_id
from gateway.record.partial_exams import assemble
from ml.clinical.exams import MEASURES, Exam, Eye, Kind, Role

_RANK = {Status.PRELIMINARY: 0, Status.FINAL: 1, Status.CORRECTED: 2, Status.WITHDRAWN: 2}
_SAME_MD_DB = 1.0  # when the eye is corrected, a device computes the MD anew from that eye's norms


class ChartExam(Struct):
    exam: Exam
    observation_id: str
    status: Status
    reports: list[ExamReport]  # those that it rests on, oldest first
    # The observation ids of its duplicates from other routes, and of its other partial results.
    other_ids: list[str] = []
    earlier: list[Exam] = []  # the versions that it replaced

    @property
    def messages(self) -> list[int]:
        return list(dict.fromkeys(report.message for report in self.reports if report.message is not None))

    @property
    def source(self) -> str | None:
        return next((report.source for report in self.reports if report.source), None)


def about(report: ExamReport) -> Exam | Findings:
    """What a report says of its exam's eye, date and kind."""
    return report.exam or report.patch or Findings()


def issued(report: ExamReport) -> tuple[datetime, datetime]:
    return report.reported or report.at, report.at


def moves(correction: ExamReport, report: ExamReport) -> bool:
    """Whether a correction filed under another patient takes this report's exam with it."""
    if report.written and report.written > (correction.written or UNDATED):
        return False
    if report.status is Status.CORRECTED and issued(report) >= issued(correction):
        return False
    if correction.exact_key:
        return True
    # Some senders reuse order numbers, so there the very moment of the exam must match too or, where the
    # time of day is not known, its day and its numbers.
    new, old = about(correction), about(report)
    if new.time and old.time:
        return _same_time(new.time, old.time)
    try:
        a, b = (said if isinstance(said, Exam) else said.exam() for said in (new, old))
    except Unreadable:
        return False
    return a.day == b.day and bool(agreement(a, b))


def observation_id(report: ExamReport) -> str:
    """The id that a report's exam keeps through its later corrections."""
    return f"{report.patient.id}-{_exam_id(report)}"


def current_exams(reports: Sequence[ExamReport]) -> tuple[list[ChartExam], bool]:
    """The exams, and whether every correction could be applied."""
    by_key = defaultdict(list)
    for report in reports:
        by_key[report.key].append(report)
    orders, partials = [], []
    for versions in by_key.values():
        if all(version.part_of is None for version in versions):
            orders.append(_Order(versions))
        elif (last := max(versions, key=_precedence)).status is not Status.WITHDRAWN:
            if last.part_of is None:
                orders.append(_Order([last]))
            else:
                partials.append(last)
    exams = [exam for order in orders for exam in order.standing()]
    assembled, paired = assemble(partials)
    exams += [_assembled(exam, parts) for exam, parts in assembled]
    for exam in exams:
        exam.other_ids += sorted({v.formerly for r in exam.reports for v in by_key[r.key] if v.formerly})
    return exams, paired and all(order.complete for order in orders)


def _first_version(report: ExamReport, exam: Exam) -> ChartExam:
    exam = msgspec.structs.replace(exam, id=_exam_id(report))
    return ChartExam(exam, observation_id=observation_id(report), status=report.status, reports=[report])


def _assembled(exam: Exam, partials: list[ExamReport]) -> ChartExam:
    statuses = {partial.status for partial in partials}
    status = next(s for s in (Status.PRELIMINARY, Status.CORRECTED, Status.FINAL) if s in statuses)
    # Every partial result's id leads to the exam, so a decision about it outlasts the arrival of more.
    first, *others = map(observation_id, partials)
    exam = msgspec.structs.replace(exam, id=_exam_id(partials[0]))
    return ChartExam(exam, observation_id=first, status=status, reports=partials, other_ids=others)


def _exam_id(report: ExamReport) -> str:
    if report.exact_key:
        return stable_id(report.key)
    said = about(report)
    test = said.pattern or min(said.values, default="")
    return stable_id(report.key, said.eye, said.day, _clock(report), test)


def _clock(report: ExamReport) -> str:
    """The exam's time of day as written, so that its id survives a replay under another time zone."""
    if report.clock:
        return report.clock
    time = about(report).time
    return f"{time:%H%M%S}" if time else ""


def _precedence(report: ExamReport) -> tuple[object, ...]:
    # Status comes first: an engine that resends an original stamps it with a new time.
    content = msgspec.json.encode((report.exam, report.patch, report.patient), order="deterministic")
    sent = _RANK[report.status], issued(report), report.status is Status.WITHDRAWN
    # A FHIR create says nothing of when it was sent. Between two of those, only their arrival can decide.
    arrived = (report.message or 0) if report.at == UNDATED else 0
    return report.written or UNDATED, sent, arrived, report.part_of or "", content


class _Order:
    """The exams that share one key. There are several where an order covers both eyes or many visits."""

    def __init__(self, versions: list[ExamReport]) -> None:
        self.versions = sorted(versions, key=_precedence) if len(versions) > 1 else versions
        self.exams: list[ChartExam] = []
        self.complete = True  # every correction could be applied
        for report in self.versions:
            if report.status is Status.WITHDRAWN:
                self._withdraw(report)
            else:
                self._apply(report)
        if len(self.exams) > 1 and self.versions[0].exact_key:
            self._tell_apart()

    def _tell_apart(self) -> None:
        """The exam that came first keeps the key's own id, which decisions may already use."""
        for entry in sorted(self.exams, key=lambda entry: entry.reports[0].message or 0)[1:]:
            exam, report = entry.exam, entry.reports[0]
            entry.exam = msgspec.structs.replace(exam, id=stable_id(report.key, *_visit(exam), exam.pattern))
            entry.observation_id = f"{report.patient.id}-{entry.exam.id}"

    def standing(self) -> list[ChartExam]:
        return [exam for exam in self.exams if exam.status is not Status.WITHDRAWN]

    def _withdraw(self, report: ExamReport) -> None:
        targets = self._targets(report)
        said = about(report)
        if not report.exact_key:
            targets = [target for target in targets if said.pattern in (None, target.exam.pattern)]
            # The withdrawal may mean another visit under the same order, so nothing is removed on a guess.
            if len({said.day, *(target.exam.day for target in targets)} - {None}) > 1:
                self.complete = False
                return
        for target in targets:
            # Only a report time shows that a result was issued again after its withdrawal.
            latest = target.reports[-1]
            if report.written or not (
                target.status is Status.FINAL and latest.reported and latest.reported > issued(report)[0]
            ):
                target.status = Status.WITHDRAWN

    def _apply(self, report: ExamReport) -> None:
        amends = report.status is Status.CORRECTED or report.exam is None
        if amends:
            targets = self._targets(report) or self._other_eye(report)
        else:
            targets = self._targets(report) if report.written else self._repeated(report)
        if len(targets) > 1 and about(report).kind is not None:
            self.complete = False
            return
        try:
            for target in targets:
                if _erases(report.patch, target.exam):
                    target.status = Status.WITHDRAWN
                    continue
                exam = report.exam or (report.patch or Findings()).exam(target.exam)
                if exam.eye is not target.exam.eye and not report.exact_key and _md_moved(exam, target.exam):
                    self.complete = False
                exam = msgspec.structs.replace(exam, id=target.exam.id)
                if exam != target.exam:
                    target.earlier.append(target.exam)
                target.exam = exam
                target.status = report.status
                target.reports = [*target.reports, report] if report.exam is None else [report]
            if not targets:
                self.exams.append(_first_version(report, report.exam or (report.patch or Findings()).exam()))
        except Unreadable:
            self.complete = False
            # The sender has said that the earlier version is wrong, so it must not be used meanwhile.
            for target in targets:
                target.status = Status.WITHDRAWN

    def _repeated(self, report: ExamReport) -> list[ChartExam]:
        """The exam that an uncorrected report repeats, or makes final."""
        if report.exact_key:
            return [e for e in self.exams if not (report.exam and _another_test(report.exam, e.exam))][:1]
        said = about(report)
        visit = [e for e in self.exams if _visit(e.exam) == _visit(said) and _same_test(said, e.exam)]
        at_once = [e for e in visit if _at_once(e, report)]
        awaited = [e for e in visit if e.status is Status.PRELIMINARY and report.status is Status.FINAL]
        return (at_once or awaited)[:1]

    def _targets(self, report: ExamReport) -> list[ChartExam]:
        """The exams that a correction or withdrawal may mean."""
        if report.exact_key:
            return self.exams
        said = about(report)
        named = [e for e in self.exams if said.eye in (None, e.exam.eye) and _fits(said.kind, e.exam)]
        same_day = [e for e in named if e.exam.day == said.day]
        # A date that matches nothing is itself the correction, unless the order covers other visits.
        if not same_day and len(named) > 1 and said.day and len({e.exam.day for e in named}) > 1:
            return []
        named = [e for e in same_day if _at_once(e, report)] or same_day or named
        return [e for e in named if _same_test(said, e.exam)] or named

    def _other_eye(self, report: ExamReport) -> list[ChartExam]:
        """The other eye's exam at the same moment, unless that eye has a correction of its own."""
        said = about(report)
        if any(
            other.status is Status.CORRECTED and other.at >= report.at and about(other).eye != said.eye
            for other in self.versions
        ):
            return []
        at_once = [e for e in self.exams if e.exam.day == said.day and _same_time(e.exam.time, said.time)]
        return [e for e in at_once if _fits(said.kind, e.exam)]


def _at_once(entry: ChartExam, report: ExamReport) -> bool:
    time = about(report).time
    return bool(time and time == entry.exam.time) or _clock(report) in map(_clock, entry.reports)


def _same_time(a: datetime | None, b: datetime | None) -> bool:
    """Equal clock times count too, since a time with no offset takes its message's, summer or winter."""
    return a == b or bool(a and b and a.replace(tzinfo=None) == b.replace(tzinfo=None))


def _visit(said: Exam | Findings) -> tuple[Eye | None, date | None, Kind | None]:
    return said.eye, said.day, said.kind


def _same_test(said: Exam | Findings, exam: Exam) -> bool:
    """One order may hold a 24-2 and a 10-2, or a pressure and an acuity, all given the order's time."""
    if exam.pattern:
        return said.pattern is exam.pattern
    return any(name in exam.values and MEASURES[name].role is not Role.SUPPORTING for name in said.values)


def _another_test(new: Exam, old: Exam) -> bool:
    """Whether a key that should name one exam was used again. A corrected date or eye keeps the numbers."""
    if new.pattern is not old.pattern:
        return bool(new.pattern and old.pattern)
    return (new.day, new.eye) != (old.day, old.eye) and is_retest(new, old)


def _md_moved(moved: Exam, exam: Exam) -> bool:
    """Whether the MD changed with the eye, which suggests that the order covered both eyes."""
    new, old = moved.values.get("md"), exam.values.get("md")
    return new is not None and old is not None and abs(new - old) > _SAME_MD_DB


def _erases(patch: Findings | None, exam: Exam) -> bool:
    """Whether a correction deletes the exam's every measurement."""
    if patch is None or patch.measured or exam.sensitivity or exam.total_deviation:
        return False
    return exam.values.keys() <= set(patch.erased)


def _fits(kind: Kind | None, exam: Exam) -> bool:
    return kind is None or exam.has(kind)
