"""From every version of every report to the exams as they now stand, whatever the order of arrival."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime

import msgspec
from msgspec import Struct

from gateway.record.exam_matching import agreement
from gateway.record.facts import UNDATED, ExamReport, Status
from gateway.record.findings import Findings, Unreadable
from gateway.record.identity import stable_id
from gateway.record.partial_exams import assemble
from ml.clinical.exams import MEASURES, Exam, Eye, Kind, Role

_RANK = {Status.PRELIMINARY: 0, Status.FINAL: 1, Status.CORRECTED: 2, Status.WITHDRAWN: 2}
_SAME_MD_DB = 1.0  # a device computes it anew for the other eye's normal values


class ChartExam(Struct):
    exam: Exam
    observation_id: str
    status: Status
    reports: list[ExamReport]  # those that it rests on, oldest first
    # The observation ids of its other_ids, where the same exam came by more than one route.
    other_ids: list[str] = []
    earlier: list[Exam] = []  # the versions that it replaced

    @property
    def messages(self) -> list[int]:
        return list(dict.fromkeys(report.message for report in self.reports if report.message is not None))

    @property
    def source(self) -> str | None:
        for report in self.reports:
            if report.source:
                return report.source
        return None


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
    exams, orders, partials = [], [], []
    for versions in by_key.values():
        if len(versions) == 1 and (only := versions[0]).exam and only.status is not Status.WITHDRAWN:
            exams.append(_first_version(only, only.exam))
        elif all(version.part_of is None for version in versions):
            orders.append(_Order(versions))
        elif (last := max(versions, key=_precedence)).status is not Status.WITHDRAWN:
            if last.part_of is None:
                orders.append(_Order([last]))
            else:
                partials.append(last)
    exams += [exam for order in orders for exam in order.standing()]
    assembled, paired = assemble(partials)
    exams += [_assembled(exam, parts) for exam, parts in assembled]
    if any(report.formerly for report in reports):
        for exam in exams:
            exam.other_ids += sorted({v.formerly for r in exam.reports for v in by_key[r.key] if v.formerly})
    return exams, paired and all(order.whole for order in orders)


def _first_version(report: ExamReport, exam: Exam) -> ChartExam:
    name = _exam_id(report)
    exam = msgspec.structs.replace(exam, id=name)
    return ChartExam(exam, f"{report.patient.id}-{name}", report.status, [report])


def _assembled(exam: Exam, partials: list[ExamReport]) -> ChartExam:
    statuses = {partial.status for partial in partials}
    status = next(s for s in (Status.PRELIMINARY, Status.CORRECTED, Status.FINAL) if s in statuses)
    # Every partial's id leads to the exam, so a decision about it outlasts the arrival of more partials.
    first, *others = map(observation_id, partials)
    return ChartExam(msgspec.structs.replace(exam, id=_exam_id(partials[0])), first, status, partials, others)


def _exam_id(report: ExamReport) -> str:
    if report.exact_key:
        return stable_id(report.key)
    said = about(report)
    test = said.pattern or min(said.values, default="")
    return stable_id(report.key, said.eye, said.day, _clock(report), test)


def _clock(report: ExamReport) -> str:
    """The same whatever zone the gateway is given later, so that decisions outlast a replay."""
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
        self.whole = True
        for report in self.versions:
            if report.status is Status.WITHDRAWN:
                self._withdraw(report)
            else:
                self._apply(report)

    def standing(self) -> list[ChartExam]:
        return [exam for exam in self.exams if exam.status is not Status.WITHDRAWN]

    def _withdraw(self, report: ExamReport) -> None:
        targets = self._named(report)
        said = about(report)
        if not report.exact_key:
            targets = [target for target in targets if said.pattern in (None, target.exam.pattern)]
            # It may mean another visit under the same order, so nothing is removed on a guess.
            if len({said.day, *(target.exam.day for target in targets)} - {None}) > 1:
                self.whole = False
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
            targets = self._named(report) or self._other_eye(report)
        else:
            targets = self._named(report) if report.written else self._repeated(report)
        if len(targets) > 1 and about(report).kind is not None:
            self.whole = False
            return
        try:
            for target in targets:
                if _erases(report.patch, target.exam):
                    target.status = Status.WITHDRAWN
                    continue
                exam = report.exam or (report.patch or Findings()).exam(target.exam)
                if exam.eye is not target.exam.eye and not report.exact_key and _differs(exam, target.exam):
                    self.whole = False
                exam = msgspec.structs.replace(exam, id=target.exam.id)
                if exam != target.exam:
                    target.earlier.append(target.exam)
                target.exam = exam
                target.status = report.status
                target.reports = [*target.reports, report] if report.exam is None else [report]
            if not targets:
                self.exams.append(_first_version(report, report.exam or (report.patch or Findings()).exam()))
        except Unreadable:
            self.whole = False
            # The sender has said that the earlier version is wrong, so it must not be used meanwhile.
            for target in targets:
                target.status = Status.WITHDRAWN

    def _repeated(self, report: ExamReport) -> list[ChartExam]:
        """The exam that an uncorrected report repeats, or makes final."""
        if report.exact_key:
            return self.exams
        said = about(report)
        visit = [e for e in self.exams if _visit(e.exam) == _visit(said) and _same_test(said, e.exam)]
        at_once = [e for e in visit if _at_once(e, report)]
        awaited = [e for e in visit if e.status is Status.PRELIMINARY and report.status is Status.FINAL]
        return (at_once or awaited)[:1]

    def _named(self, report: ExamReport) -> list[ChartExam]:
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
        """The exam that a correction moves from the other eye: the same moment, and not corrected too."""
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
    """By the clock too: a time with no offset borrows its message's, which summer time changes."""
    return a == b or bool(a and b and a.replace(tzinfo=None) == b.replace(tzinfo=None))


def _visit(said: Exam | Findings) -> tuple[Eye | None, date | None, Kind | None]:
    return said.eye, said.day, said.kind


def _same_test(said: Exam | Findings, exam: Exam) -> bool:
    """One order may hold a 24-2 and a 10-2, or a pressure and an acuity, all given the order's time."""
    if exam.pattern:
        return said.pattern is exam.pattern
    return any(name in exam.values and MEASURES[name].role is not Role.SUPPORTING for name in said.values)


def _differs(moved: Exam, exam: Exam) -> bool:
    """An exam keeps its MD when its eye is put right. Otherwise the order may have covered both eyes."""
    new, old = moved.values.get("md"), exam.values.get("md")
    return new is not None and old is not None and abs(new - old) > _SAME_MD_DB


def _erases(patch: Findings | None, exam: Exam) -> bool:
    """Whether a correction deletes the exam's every measurement."""
    if patch is None or patch.measured or exam.sensitivity or exam.total_deviation:
        return False
    return exam.values.keys() <= set(patch.erased)


def _fits(kind: Kind | None, exam: Exam) -> bool:
    return kind is None or exam.has(kind)
