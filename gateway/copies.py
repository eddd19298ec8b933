"""The same exam, come by two routes or in parts, counts once."""

from collections import defaultdict

import msgspec

from gateway.facts import Status
from gateway.versions import ChartExam
from ml.clinical.exams import MEASURES, Exam, Kind, Points

# Routes round differently: DICOM holds 32-bit floats, and a printout two decimals or none.
_POINT_TOLERANCE_DB = 0.51
_TOLERANCES = {"md": 0.051, "psd": 0.051, "vfi": 0.51, "acuity_logmar": 0.02, "iop": 0.051}
_TELLING = ("md", "psd", "vfi", "rnfl", "gcipl", "iop", "cct", "acuity")


def without_copies(exams: list[ChartExam]) -> list[ChartExam]:
    """Oldest first, each exam once."""
    by_day = defaultdict(list)
    for entry in exams:
        by_day[entry.exam.day, entry.exam.eye].append(entry)
    distinct: list[ChartExam] = []
    for _, visit in sorted(by_day.items()):
        distinct += _distinct(visit) if len(visit) > 1 else visit
    return distinct


def _distinct(visit: list[ChartExam]) -> list[ChartExam]:
    kept: list[ChartExam] = []
    for entry in sorted(visit, key=_fullest_first):
        twin = next((other for other in kept if _same(other.exam, entry.exam)), None)
        if twin is None:
            kept.append(entry)
        else:
            twin.exam = _filled(twin.exam, entry.exam)
            twin.reports = twin.reports + entry.reports
            twin.copies = [*twin.copies, entry.observation_id, *entry.copies]
    return sorted(kept, key=lambda e: (e.exam.time.timestamp() if e.exam.time else 0, _fullest_first(e)))


def _fullest_first(entry: ChartExam) -> tuple[object, ...]:
    exam = entry.exam
    # Content before id, so that a day's exams come in one order by every route.
    content = msgspec.msgpack.encode((exam.sensitivity, exam.total_deviation, exam.values), order="sorted")
    sparse = exam.sensitivity is None, exam.total_deviation is None, -len(exam.values)
    return entry.status is not Status.CORRECTED, sparse, content, exam.id


def _same(a: Exam, b: Exam) -> bool:
    if (a.kind, a.pattern) != (b.kind, b.pattern):
        return False
    at_once = a.time is None or b.time is None or a.time == b.time
    agreements = [
        _points_agree(mine, theirs)
        for mine, theirs in ((a.sensitivity, b.sensitivity), (a.total_deviation, b.total_deviation))
        if mine and theirs
    ]
    agreements += [
        abs(a.values[name] - b.values[name]) <= _TOLERANCES.get(name, 0.51)
        for name in a.values.keys() & b.values.keys()
        if name.startswith(_TELLING) and MEASURES[name].kind is a.kind
    ]
    if a.kind is Kind.CLINICAL:
        # One pressure is often read twice in a day.
        return at_once and bool(agreements) and all(agreements)
    return all(agreements) and (at_once or bool(agreements))


def _points_agree(mine: Points, theirs: Points) -> bool:
    return all(
        abs(a - b) <= _POINT_TOLERANCE_DB or {a, b} == {-1.0, 0.0}
        for a, b in zip(mine, theirs, strict=True)
        if a is not None and b is not None
    )


def _filled(exam: Exam, copy: Exam) -> Exam:
    return msgspec.structs.replace(
        exam,
        time=exam.time or copy.time,
        values=copy.values | exam.values,
        sensitivity=exam.sensitivity or copy.sensitivity,
        total_deviation=exam.total_deviation or copy.total_deviation,
        strategy=exam.strategy or copy.strategy,
        device=exam.device or copy.device,
    )
