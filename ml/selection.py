"""Which of an eye's exams the models read, and why each of the others is left out."""

from collections.abc import Callable
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from ml.clinical.exams import DAYS_PER_YEAR, MEASURES, QUADRANTS, SECTORS, Exam, History, Kind, Strategy
from ml.clinical.grids import Pattern
from ml.clinical.series import trend_pattern
from ml.results import LeftOut

MAX_FALSE_POSITIVES_PCT = 15  # as the Humphrey's own progression analysis
MIN_CIRRUS_SIGNAL = 6
MIN_SPECTRALIS_QUALITY = 15
ARTEFACT_RNFL_UM = 30  # thinner than a blind eye's, so the segmentation failed
MIN_POINTS = 10  # fewer say too little to stand for a field
FIELDS_TO_FOLLOW_10_2 = 3

_NOT_FIELD = frozenset(name for name, measure in MEASURES.items() if measure.kind is not Kind.FIELD)
_RNFL_PARTS = (
    [f"rnfl_{quadrant}" for quadrant in QUADRANTS],
    [f"rnfl6_{sector}" for sector in SECTORS],
    [f"rnfl_clock{hour}" for hour in range(1, 13)],
)
# Patterns whose MDs lie on one scale.
_SCALE = {pattern: trend_pattern(pattern) for pattern in Pattern}


class Reason(StrEnum):
    EXCLUDED = "excluded by a clinician"
    BEFORE_BASELINE = "before the baseline that a clinician set"
    SWAP = "a SWAP test, which is on another scale"
    SCREENING = "a screening test, which measures no thresholds"
    STIMULUS_SIZE = "the stimulus was not size III"
    EMPTY = "it has no MD and too few points"
    FALSE_POSITIVES = f"false positives of {MAX_FALSE_POSITIVES_PCT}% or more"
    OTHER_PERIMETER = "its pattern is on another scale than the fields in the trend"
    OTHER_MD = "the device's MD and an MD computed from points cannot share a trend"
    WEAK_SIGNAL = "the OCT signal was too weak"
    ARTEFACT = f"an RNFL of {ARTEFACT_RNFL_UM} um or less is a segmentation fault"
    OTHER_SCANNER = "from another OCT device than the newest scan"


# These leave out an exam's OCT values. If it holds a field too, that may still be used.
SCAN_REASONS = (Reason.WEAK_SIGNAL, Reason.ARTEFACT, Reason.OTHER_SCANNER)


class Selection(NamedTuple):
    """Every list is oldest first."""

    history: History
    fields: list[Exam]  # the series that the trend is fitted to, all on one scale
    scale: Pattern | None  # 24-2 (which stands for 24-2C and 30-2 too), 10-2 or G1
    device_md: bool  # the trend follows the device's MD, not one computed from points
    ten_twos: list[Exam]
    scans: list[tuple[Exam, float]]  # with the mean RNFL, all from one device
    others: list[Exam]  # exams whose OCT or clinical values count
    left_out: list[LeftOut]
    only_unreliable: bool  # no reliable field remained, so the unreliable ones are used

    @property
    def years(self) -> float:
        return (self.fields[-1].day - self.fields[0].day).days / DAYS_PER_YEAR if self.fields else 0.0

    @property
    def has_recent_ten_two(self) -> bool:
        return bool(self.ten_twos) and (self.fields[-1].day - self.ten_twos[-1].day).days <= DAYS_PER_YEAR + 1


def has_points(exam: Exam) -> bool:
    points = exam.sensitivity or exam.total_deviation
    # The slice spares most fields a full count, which is slow.
    return points is not None and (None not in points[:MIN_POINTS] or _measured(points) >= MIN_POINTS)


def _measured(points: tuple[float | None, ...]) -> int:
    return len(points) - points.count(None)


def _mean_rnfl(exam: Exam) -> float | None:
    if "rnfl_mean" in exam.values:
        return exam.values["rnfl_mean"]
    for names in _RNFL_PARTS:
        if all(name in exam.values for name in names):
            return fmean(exam.values[name] for name in names)
    return None


def _field_fault(exam: Exam) -> Reason | None:
    if exam.strategy is Strategy.SWAP:
        return Reason.SWAP
    if exam.strategy is Strategy.SCREENING:
        return Reason.SCREENING
    if exam.values.get("stimulus_size", 3) != 3:
        return Reason.STIMULUS_SIZE
    return None if "md" in exam.values or has_points(exam) else Reason.EMPTY


def _scan_fault(exam: Exam, rnfl: float | None) -> Reason | None:
    signal = exam.values.get("oct_signal")
    if signal is not None:
        device = (exam.device or "").lower()
        spectralis = "spectralis" in device or "heidelberg" in device
        if signal < (MIN_SPECTRALIS_QUALITY if spectralis else MIN_CIRRUS_SIGNAL):
            return Reason.WEAK_SIGNAL
    return Reason.ARTEFACT if rnfl is not None and rnfl <= ARTEFACT_RNFL_UM else None


def _reliable(exam: Exam) -> bool:
    # False negatives and fixation losses rise with damage, so they only flag.
    return exam.values.get("false_positive_pct", 0) < MAX_FALSE_POSITIVES_PCT


def _keep(
    exams: list[Exam], wanted: Callable[[Exam], bool], reason: Reason, left_out: list[LeftOut]
) -> list[Exam]:
    kept = []
    for exam in exams:
        if wanted(exam):
            kept.append(exam)
        else:
            left_out.append(LeftOut(exam.id, exam.day, reason.value))
    return kept


def _scale_to_follow(fields: list[Exam]) -> Pattern:
    """The scale of the newest wide field, unless the clinic has moved on to 10-2s."""
    for newer, exam in enumerate(reversed(fields)):
        if exam.pattern and exam.pattern is not Pattern.P10_2:
            return Pattern.P10_2 if newer >= FIELDS_TO_FOLLOW_10_2 else _SCALE[exam.pattern]
    return Pattern.P10_2


def one_kind_of_md(fields: list[Exam], left_out: list[LeftOut]) -> tuple[list[Exam], bool]:
    """The fields that can share a trend, and whether it follows the device's MD."""
    with_md = [exam for exam in fields if "md" in exam.values]
    if not with_md:
        return fields, False
    with_points = [exam for exam in fields if has_points(exam)]
    if len(with_points) == len(fields):
        # A 30-2's own MD covers a wider field than a 24-2's.
        one_width = len({exam.pattern is Pattern.P30_2 for exam in fields}) == 1
        return fields, one_width and len(with_md) == len(fields)

    def merit(series: list[Exam]) -> tuple[bool, int]:
        """An old archive must not shut out today's tests for good."""
        return len(series) >= 3 and series[-1].day == fields[-1].day, len(series)

    if merit(with_md) > merit(with_points):
        return _keep(fields, lambda exam: "md" in exam.values, Reason.OTHER_MD, left_out), True
    return _keep(fields, has_points, Reason.OTHER_MD, left_out), False


def _since_baseline(history: History, exams: list[Exam], left_out: list[LeftOut]) -> list[Exam]:
    if history.baseline is None or not exams:
        return exams
    # Until a test follows the baseline, the last one before it is all that is known of the eye.
    start = min(history.baseline, exams[-1].day)
    return _keep(exams, lambda exam: exam.day >= start, Reason.BEFORE_BASELINE, left_out)


def _scans(
    history: History, exams: list[Exam], left_out: list[LeftOut]
) -> tuple[list[tuple[Exam, float]], list[Exam]]:
    scans, others = [], []
    for exam in _since_baseline(history, exams, left_out):
        rnfl = _mean_rnfl(exam)
        if fault := _scan_fault(exam, rnfl):
            left_out.append(LeftOut(exam.id, exam.day, fault.value))
            continue
        others.append(exam)
        if rnfl is not None:
            scans.append((exam, rnfl))
    if scans:
        device = scans[-1][0].device
        _keep([exam for exam, _ in scans], lambda exam: exam.device == device, Reason.OTHER_SCANNER, left_out)
        scans = [scan for scan in scans if scan[0].device == device]
    return scans, others


def select(history: History) -> Selection:
    left_out: list[LeftOut] = []
    fields, others = [], []
    for exam in history.exams:
        if exam.id in history.excluded:
            left_out.append(LeftOut(exam.id, exam.day, Reason.EXCLUDED.value))
            continue
        if not _NOT_FIELD.isdisjoint(exam.values):
            others.append(exam)
        if exam.pattern is None:
            continue
        if fault := _field_fault(exam):
            left_out.append(LeftOut(exam.id, exam.day, fault.value))
        else:
            fields.append(exam)

    scans, others = _scans(history, others, left_out)
    fields = _since_baseline(history, fields, left_out)
    only_unreliable = bool(fields) and not any(map(_reliable, fields))
    if not only_unreliable:
        fields = _keep(fields, _reliable, Reason.FALSE_POSITIVES, left_out)

    ten_twos = [exam for exam in fields if exam.pattern is Pattern.P10_2]
    scale = _scale_to_follow(fields) if fields else None
    if scale is not Pattern.P10_2:
        fields = [exam for exam in fields if exam.pattern is not Pattern.P10_2]
    fields = _keep(
        fields, lambda exam: _SCALE[exam.pattern or Pattern.P24_2] is scale, Reason.OTHER_PERIMETER, left_out
    )
    fields, device_md = one_kind_of_md(fields, left_out)
    if left_out:
        left_out = sorted(dict.fromkeys(left_out), key=lambda test: test.day)
    return Selection(history, fields, scale, device_md, ten_twos, scans, others, left_out, only_unreliable)
