"""Which of an eye's exams the models read, and why each of the others is left out."""

from collections.abc import Callable
from enum import StrEnum
from statistics import fmean, median
from typing import NamedTuple

from ml.clinical.exams import DAYS_PER_YEAR, MEASURES, QUADRANTS, SECTORS, Exam, History, Kind, Strategy
from ml.clinical.grids import Pattern
from ml.clinical.oct_norms import is_spectralis
from ml.clinical.series import Source, series_of, trend_pattern
from ml.clinical.trends import scanner
from ml.results import LeftOut

MAX_FALSE_POSITIVES_PCT = 15  # as the Humphrey's own progression analysis
MIN_CIRRUS_SIGNAL, MAX_CIRRUS_SIGNAL = 6, 10
MIN_SPECTRALIS_QUALITY = 15
ARTEFACT_RNFL_UM = 30  # thinner than a blind eye's, so the segmentation failed
MIN_POINTS = 10  # fewer say too little to stand for a field
FIELDS_TO_FOLLOW_10_2 = 3
RECENT_FIELD_DAYS = 731
WORSE_DB = 2.0  # about twice the retest scatter of MD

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
    OTHER_STIMULUS = "the stimulus was not a steady white spot"
    STIMULUS_SIZE = "the stimulus was not size III"
    EMPTY = "it has no MD and too few points"
    FALSE_POSITIVES = f"false positives of {MAX_FALSE_POSITIVES_PCT}% or more"
    OTHER_PERIMETER = "its pattern is on another scale than the fields in the trend"
    WEAK_SIGNAL = "the OCT signal was too weak"
    ARTEFACT = f"an RNFL of {ARTEFACT_RNFL_UM} um or less is a segmentation fault"
    OTHER_SCANNER = "from another OCT device than the newest scan"


# These leave out an exam's OCT values. If it holds a field too, that may still be used.
SCAN_REASONS = (Reason.WEAK_SIGNAL, Reason.ARTEFACT, Reason.OTHER_SCANNER)
OTHER_SCALES = (Reason.SWAP, Reason.OTHER_STIMULUS, Reason.STIMULUS_SIZE, Reason.OTHER_PERIMETER)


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
    former: list[Exam]  # the wide fields that the trend followed before it moved to another scale

    @property
    def years(self) -> float:
        return (self.fields[-1].day - self.fields[0].day).days / DAYS_PER_YEAR if self.fields else 0.0

    @property
    def has_recent_ten_two(self) -> bool:
        return bool(self.ten_twos) and (self.fields[-1].day - self.ten_twos[-1].day).days <= DAYS_PER_YEAR + 1

    def alone(self, fields: list[Exam]) -> "Selection":
        """These fields of one scale, as if the eye had no others."""
        scale, device_md = _scale(fields[-1]), _follows_device(fields)
        return self._replace(
            fields=fields, scale=scale, device_md=device_md, ten_twos=[], scans=[], former=[]
        )


def _scale(exam: Exam) -> Pattern:
    return _SCALE[exam.pattern or Pattern.P24_2]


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
    if exam.strategy is Strategy.OTHER_STIMULUS:
        return Reason.OTHER_STIMULUS
    if exam.values.get("stimulus_size", 3) != 3:
        return Reason.STIMULUS_SIZE
    return None if "md" in exam.values or has_points(exam) else Reason.EMPTY


def _scan_fault(exam: Exam, rnfl: float | None) -> Reason | None:
    signal = exam.values.get("oct_signal")
    if signal is not None:
        spectralis = is_spectralis(exam.device) or signal > MAX_CIRRUS_SIGNAL
        if signal < (MIN_SPECTRALIS_QUALITY if spectralis else MIN_CIRRUS_SIGNAL):
            return Reason.WEAK_SIGNAL
    return Reason.ARTEFACT if rnfl is not None and rnfl <= ARTEFACT_RNFL_UM else None


def is_reliable(exam: Exam) -> bool:
    # False negatives and fixation losses rise with damage, so they only flag.
    return exam.values.get("false_positive_pct", 0) < MAX_FALSE_POSITIVES_PCT


def own_md(history: History, exam: Exam) -> float | None:
    """One field's MD: the device's, or else one computed from its points."""
    if "md" in exam.values or not (exam.pattern and has_points(exam)):
        return exam.values.get("md")
    source = Source.RECOMPUTED if exam.sensitivity else Source.DEVICE_POINTS
    return float(series_of(history, [exam], trend_pattern(exam.pattern), source).indices.md[0])


def _worse_than_before(history: History, exam: Exam, fields: list[Exam]) -> bool:
    """False positives flatter a field, so one that is worse in spite of them is evidence of loss."""
    alike = [e for e in fields if e.day < exam.day and _scale(e) is _scale(exam)]
    *before, md = (own_md(history, one) or 0.0 for one in [*[e for e in alike if is_reliable(e)][-3:], exam])
    return bool(before) and md <= min(median(before) - WORSE_DB, before[-1])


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


def _follows_device(fields: list[Exam]) -> bool:
    """Points give every field an MD on one scale. Where a field has none, the device's MD has to serve."""
    if not all(map(has_points, fields)):
        return True
    # A 30-2's own MD covers a wider field than a 24-2's.
    one_width = len({exam.pattern is Pattern.P30_2 for exam in fields}) == 1
    return one_width and all("md" in exam.values for exam in fields)


def _since_baseline(history: History, exams: list[Exam], left_out: list[LeftOut]) -> list[Exam]:
    if history.baseline is None or not exams:
        return exams
    # Until a reliable test follows the baseline, the last one before it is all that is known of the eye.
    trusted = [exam for exam in exams if is_reliable(exam)] or exams
    start = min(history.baseline, trusted[-1].day)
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
        device = scanner(scans[-1][0])
        _keep(
            [exam for exam, _ in scans], lambda exam: scanner(exam) == device, Reason.OTHER_SCANNER, left_out
        )
        scans = [scan for scan in scans if scanner(scan[0]) == device]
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
    reliable = sum(map(is_reliable, fields))
    only_unreliable = bool(fields) and not reliable
    if 0 < reliable < len(fields):
        usable = fields
        fields = _keep(
            usable,
            lambda exam: is_reliable(exam) or _worse_than_before(history, exam, usable),
            Reason.FALSE_POSITIVES,
            left_out,
        )
    ten_twos = [exam for exam in fields if exam.pattern is Pattern.P10_2]
    wide = [exam for exam in fields if exam.pattern is not Pattern.P10_2]
    scale = _scale_to_follow(fields) if fields else None
    fields = _keep(wide, lambda exam: _scale(exam) is scale, Reason.OTHER_PERIMETER, left_out)
    fields = ten_twos if scale is Pattern.P10_2 else fields
    former = [exam for exam in wide if _scale(exam) is not scale]
    if left_out:
        left_out = sorted(dict.fromkeys(left_out), key=lambda test: test.day)
    return Selection(
        history=history,
        fields=fields,
        scale=scale,
        device_md=_follows_device(fields),
        ten_twos=ten_twos,
        scans=scans,
        others=others,
        left_out=left_out,
        only_unreliable=only_unreliable,
        former=[exam for exam in former if _scale(exam) is _scale(former[-1])],
    )
