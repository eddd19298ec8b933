"""An exam that came by two routes, such as HL7 and DICOM, counts once.

- Duplicates have the same eye, day and pattern, and numbers that agree (`exam_matching`). Pressures must
  also have the same time. Exams with no number in common are joined only if no third exam fits either.
- A corrected duplicate is kept, or else the fullest. It gains what only the others hold, and their ids.
- A correction by one route also replaces the uncorrected duplicate from another. A withdrawal does not.
"""

from collections import defaultdict
from datetime import date, timedelta

import msgspec

from gateway.record.corrections import ChartExam
from gateway.record.exam_matching import agreement
from gateway.record.facts import Status
from ml.clinical.exams import Exam, Eye, Kind

_DAY = timedelta(1)
Visits = dict[tuple[date, Eye], list[ChartExam]]


def deduplicate(exams: list[ChartExam]) -> list[ChartExam]:
    """Oldest first, each exam once."""
    visits: Visits = defaultdict(list)
    for entry in exams:
        visits[entry.exam.day, entry.exam.eye].append(entry)
    for day, eye in sorted(key for key in visits if (key[0] + _DAY, key[1]) in visits):
        _redate(visits[day, eye], visits[day + _DAY, eye])
        _redate(visits[day + _DAY, eye], visits[day, eye])
    for entry in sorted((entry for entry in exams if entry.earlier), key=_fullest_first):
        _supersede(entry, visits)
    distinct: list[ChartExam] = []
    for _, visit in sorted(visits.items()):
        distinct += _distinct(visit) if len(visit) > 1 else visit
    return distinct


def _redate(visit: list[ChartExam], beside: list[ChartExam]) -> None:
    """Move a duplicate that was dated in UTC to the clinic's own day, which is `beside`."""
    local = [entry.exam for entry in beside if not _in_utc(entry.exam)]
    for entry in [entry for entry in visit if _in_utc(entry.exam)]:
        for exam in local:
            shared = agreement(exam, entry.exam)
            if shared is not None and (exam.time == entry.exam.time or shared > 1):
                entry.exam = msgspec.structs.replace(entry.exam, day=exam.day, time=exam.time)
                visit.remove(entry)
                beside.append(entry)
                break


def _in_utc(exam: Exam) -> bool:
    return exam.time is not None and not exam.time.utcoffset()


def _supersede(entry: ChartExam, visits: Visits) -> None:
    """Drop other senders' duplicates of the versions that this exam's corrections replaced."""
    if not any(other is entry for other in visits[entry.exam.day, entry.exam.eye]):
        return
    for earlier in entry.earlier:
        visit = visits[earlier.day, earlier.eye]
        for other in list(visit):
            stale = not other.earlier and _sender(other) != _sender(entry) and _shared(earlier, other.exam)
            if stale and (other.exam.day != entry.exam.day or _shared(entry.exam, other.exam) is None):
                entry.other_ids = sorted([*entry.other_ids, other.observation_id, *other.other_ids])
                visit.remove(other)


def _sender(entry: ChartExam) -> str:
    namespace, bar, _ = entry.reports[0].key.partition("|")
    return namespace if bar else ""


def _distinct(visit: list[ChartExam]) -> list[ChartExam]:
    kept: list[ChartExam] = []
    for entry in sorted(visit, key=_fullest_first):
        if twin := next((other for other in kept if _shared(other.exam, entry.exam)), None):
            _absorb(twin, entry)
        else:
            kept.append(entry)
    # Parts with no number in common, such as an MD and the points, are one exam only if neither could
    # belong to another.
    fits = [
        [n for n, other in enumerate(kept) if other is not one and _are_parts(one, other)] for one in kept
    ]
    whole = []
    for number, (entry, others) in enumerate(zip(kept, fits, strict=True)):
        together = {number, *others}
        if min(together) < number and all({other, *fits[other]} == together for other in others):
            _absorb(kept[min(together)], entry)
        else:
            whole.append(entry)
    return sorted(whole, key=lambda e: (e.exam.time.timestamp() if e.exam.time else 0, _fullest_first(e)))


def _fullest_first(entry: ChartExam) -> tuple[object, ...]:
    exam = entry.exam
    # Content before id, so that a day's exams come in one order by every route.
    content = msgspec.msgpack.encode((exam.sensitivity, exam.total_deviation, exam.values), order="sorted")
    sparse = exam.sensitivity is None, exam.total_deviation is None, -len(exam.values)
    return entry.status is not Status.CORRECTED, sparse, content, exam.id


def _shared(a: Exam, b: Exam) -> int | None:
    # Routes time a test by its start or its end, so only the time of a pressure, often read twice, counts.
    return agreement(a, b) if a.kind is not Kind.CLINICAL or _at_once(a, b) else None


def _are_parts(one: ChartExam, other: ChartExam) -> bool:
    a, b = one.exam, other.exam
    return a.kind is not Kind.CLINICAL and _at_once(a, b) and agreement(a, b) is not None


def _at_once(a: Exam, b: Exam) -> bool:
    return a.time is None or b.time is None or a.time == b.time


def _absorb(entry: ChartExam, twin: ChartExam) -> None:
    exam, copy = entry.exam, twin.exam
    entry.exam = msgspec.structs.replace(
        exam,
        time=exam.time or copy.time,
        values=copy.values | exam.values,
        sensitivity=exam.sensitivity or copy.sensitivity,
        total_deviation=exam.total_deviation or copy.total_deviation,
        strategy=exam.strategy or copy.strategy,
        device=exam.device or copy.device,
    )
    entry.reports = entry.reports + twin.reports
    entry.other_ids = [*entry.other_ids, twin.observation_id, *twin.other_ids]
