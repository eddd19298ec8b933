"""Exams put together from partial results, as in FHIR's Eye Care guide, where each number comes alone.

- Partial results of one eye, day and kind add up to a sitting if one report or panel lists them, or if they
  lie within ten minutes of each other. Those that contradict a sitting start another.
- A contradiction within one panel and time cannot be split. Then no exam is made, and the chart is
  marked incomplete.
- A sitting is an exam once it holds a result, and not only details such as a duration.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta

from gateway.record.facts import UNDATED, ExamReport, Status
from gateway.record.findings import Findings, NamedTest, Unreadable
from ml.clinical.exams import MAIN_MEASURES, MEASURES, Exam, Kind, Role

# Some senders stamp each number as they export it. A second test is told apart by its differing values.
_ONE_SITTING = timedelta(minutes=10)


def assemble(partials: Iterable[ExamReport]) -> tuple[list[tuple[Exam, list[ExamReport]]], bool]:
    """Each exam with its partial results, and whether all of them could be placed."""
    visits: dict[object, dict[object, list[ExamReport]]] = defaultdict(lambda: defaultdict(list))
    for partial in sorted(partials, key=lambda partial: (_said(partial).time or UNDATED, partial.key)):
        said = _said(partial)
        # Pressure and acuity are exams in their own right, and are often measured twice.
        together = partial.key if said.kind is Kind.CLINICAL else (partial.part_of, said.time)
        visits[said.eye, said.day, said.kind][together].append(partial)

    exams, clear = [], True
    for visit in visits.values():
        for sitting in _sittings(map(_corrected, visit.values())):
            try:
                findings = _sum(sitting)
                if makes_an_exam(findings):
                    exams.append((findings.exam(), sorted(sitting, key=_leading)))
            except Unreadable:
                clear = False
    return exams, clear


def _said(partial: ExamReport) -> Findings:
    return partial.patch or Findings()


def _corrected(group: list[ExamReport]) -> list[ExamReport]:
    """Without the partial results that a final or corrected one replaces."""
    order = list(Status)
    best: dict[object, int] = {}
    for partial in group:
        best[_subject(partial)] = max(best.get(_subject(partial), 0), order.index(partial.status))
    return [partial for partial in group if order.index(partial.status) == best[_subject(partial)]]


def _subject(partial: ExamReport) -> object:
    said = _said(partial)
    places = frozenset((layer, places) for layer, (places, _) in said.points.items())
    return frozenset(said.values), places, frozenset(said.printouts), said.pattern is None


def _sittings(groups: Iterable[list[ExamReport]]) -> list[list[ExamReport]]:
    sittings: list[list[ExamReport]] = []
    for group in groups:
        earlier = next((sitting for sitting in reversed(sittings) if _continues(sitting, group)), None)
        if earlier is None:
            sittings.append(group)
        else:
            earlier += group
    return sittings


def _continues(sitting: list[ExamReport], group: list[ExamReport]) -> bool:
    last, first = _said(sitting[-1]).time, _said(group[0]).time
    grouped = group[0].part_of and any(partial.part_of == group[0].part_of for partial in sitting)
    if not grouped and last and first and abs(first - last) > _ONE_SITTING:
        return False
    try:
        whole, before, after = _sum(sitting + group), _sum(sitting), _sum(group)
        if makes_an_exam(whole):
            whole.exam()
    except Unreadable:
        return False
    # A field that names no pattern is a 24-2, so it must not take the pattern of the test beside it.
    complete = whole.kind is Kind.FIELD and makes_an_exam(before) and makes_an_exam(after) and not grouped
    return not complete or last == first or before.pattern == after.pattern


def _sum(partials: list[ExamReport]) -> Findings:
    first = _said(partials[0])
    whole = Findings(first.eye, first.day)
    for said in map(_said, partials):
        if whole.strategy and said.strategy not in (None, whole.strategy):
            raise Unreadable("the parts of the exam differ in their strategy")
        whole.state_test(NamedTest(said.pattern, said.strategy))
        whole.time, whole.device = whole.time or said.time, whole.device or said.device
        for name, value in said.values.items():
            whole.combine(name, value)
        for layer, (places, values) in said.points.items():
            whole.add_points(layer, places, values)
        for layer, values in said.printouts.items():
            whole.add_printout(layer, values)
    return whole


def makes_an_exam(findings: Findings) -> bool:
    """A field's duration or reliability is no exam until its MD, VFI or points have come."""
    kinds = {MEASURES[name].kind for name in findings.values if MEASURES[name].role is not Role.SUPPORTING}
    if findings.kind is Kind.FIELD:
        return bool(findings.points or findings.printouts) or Kind.FIELD in kinds
    return bool(kinds)


def _leading(partial: ExamReport) -> tuple[bool, bool, str]:
    """The exam takes its id and its source from the partial result that holds its main measure."""
    said = _said(partial)
    return said.values.keys().isdisjoint(MAIN_MEASURES.values()), not makes_an_exam(said), partial.key
