"""What the OCT says: each region against ageing, the norms and the field, and the flags that follow.

Two devices read one eye several micrometres apart, so each has its own series. What an older device showed
stands until a newer one has enough scans to speak for itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from statistics import fmean

import numpy as np

from ml.clinical.anatomy import sectors
from ml.clinical.exams import DAYS_PER_YEAR, SECTORS, Exam
from ml.clinical.oct_norms import norm
from ml.clinical.regression import FEWEST_TESTS
from ml.clinical.thickness import PLACES, THICKNESSES, Z_90, Thinning, changes, thicknesses
from ml.clinical.trends import scanner
from ml.models.encode import deviations
from ml.results import Agreement, FlagCode, Interval, NormalRange, Priority, Region
from ml.selection import Reason, has_points
from ml.verdict.rules import Evidence, Raised, rule

# Older scans would keep a loss that has stopped alive, and dilute one that has begun.
MEMORY_DAYS, FEWEST_REMEMBERED = 8 * DAYS_PER_YEAR, 5
TAKES_OVER_DAYS = 2 * DAYS_PER_YEAR  # of scans on a newer device
SLOW_LOSS_SHARE = 0.15  # a loss this large since the first scan is suspect while it goes on, however slowly
SWELLING_UM = 30  # in the mean RNFL: many times its retest range
STALE_DAYS = 3 * DAYS_PER_YEAR  # before the eye's newest exam
FIELD_WITHIN_DAYS = 2 * DAYS_PER_YEAR  # of the scan that it is compared with
SECTOR_DAMAGED_DB = -4.0  # its mean total deviation
SECTOR_WORSENING_DB = -0.3  # a year, and its interval must exclude no change

_Series = dict[str, dict[date, list[float]]]  # each measure's values on each day, oldest first
_GANGLION = ("gcipl_mean", "gcipl_min")


def _by_device(scans: Sequence[Exam]) -> list[tuple[str | None, _Series]]:
    """The device of the newest scan comes first."""
    devices: dict[str, tuple[str | None, _Series]] = {}
    # A scan that names no device is from the eye's only one, if there is only one.
    named = {scanner(scan) for scan in scans} - {""}
    unnamed = named.pop() if len(named) == 1 else ""
    for scan in scans:
        device, series = devices.pop(key := scanner(scan) or unnamed, (None, defaultdict(dict)))
        devices[key] = scan.device or device, series
        for measure, um in thicknesses(scan.values).items():
            series[measure].setdefault(scan.day, []).append(um)
    return list(devices.values())[::-1]


def _taken_over(measure: str, last: date, devices: list[tuple[str | None, _Series]]) -> bool:
    """Whether another device has since followed the same layer for long enough."""
    for _, series in devices:
        layer = [days for name, days in series.items() if (name in _GANGLION) == (measure in _GANGLION)]
        later = {day for days in layer for day in days if day > last}
        if len(later) >= FEWEST_TESTS and (max(later) - min(later)).days >= TAKES_OVER_DAYS - 30:
            return True
    return False


def _remembered(scans: dict[date, list[float]]) -> tuple[list[float], list[float]]:
    """Years before the newest scan, and um. Scans of one day count as one, so they confirm nothing."""
    days = list(scans)
    recent = sum((days[-1] - day).days <= MEMORY_DAYS for day in days)
    days = days[-max(recent, FEWEST_REMEMBERED) :]
    return (
        [(day - days[-1]).days / DAYS_PER_YEAR for day in days],
        [sum(scans[day]) / len(scans[day]) for day in days],
    )


class _Field:
    """The sectors in which the newest field with points is damaged, and those that are worsening."""

    def __init__(self, eye: Evidence, exam: Exam) -> None:
        assert exam.pattern
        td = deviations(exam.pattern, [exam], np.array([eye.chosen.history.age(exam.day)], float))[0]
        sector = sectors(exam.pattern)
        known = ~np.isnan(td) & (sector >= 0)
        count, total = (np.bincount(sector[known], by, len(SECTORS)) for by in (None, td[known]))
        self.day = exam.day
        self.tested = {SECTORS[index] for index in np.flatnonzero(count)}
        self.damaged = {SECTORS[index] for index in np.flatnonzero(total < SECTOR_DAMAGED_DB * count)}
        rates = eye.found.sector_rates if len(eye.chosen.fields) >= FEWEST_TESTS else None
        self.worsening = {
            name
            for name, rate in (rates or {}).items()
            if rate.estimate <= SECTOR_WORSENING_DB and rate.high < 0
        }

    def agreement(self, measure: str, day: date, verdict: Thinning, normal: bool | None) -> Agreement | None:
        serves = PLACES[measure].serves
        if abs((day - self.day).days) > FIELD_WITHIN_DAYS or self.tested.isdisjoint(serves):
            return None
        thinning, worsening = verdict is Thinning.CONFIRMED, not self.worsening.isdisjoint(serves)
        if thinning and worsening:
            return Agreement.BOTH_WORSENING
        in_field = worsening or not self.damaged.isdisjoint(serves)
        if thinning or normal is False:
            return Agreement.BOTH_DAMAGED if in_field else Agreement.STRUCTURE_ONLY
        if normal is None:
            return None
        return Agreement.FIELD_ONLY if in_field else Agreement.NEITHER


def _normal_range(measure: str, device: str | None, age: float | None) -> NormalRange | None:
    if not (healthy := norm(measure, device, age)):
        return None
    mean, margin = healthy.mean_um, Z_90 * healthy.sd_um
    return NormalRange(mean, round(mean - margin, 1), round(mean + margin, 1), healthy.source)


def _regions(eye: Evidence, exams: Iterable[Exam]) -> list[Region]:
    if not (scans := [exam for exam in exams if not THICKNESSES.isdisjoint(exam.values)]):
        return []
    pointed = next(filter(has_points, reversed(eye.chosen.fields)), None)
    field, devices, found = _Field(eye, pointed) if pointed else None, _by_device(scans), []
    for device, series in devices:
        kept = {
            measure: _remembered(series[measure])
            for measure in PLACES
            if measure in series and not (devices[1:] and _taken_over(measure, max(series[measure]), devices))
        }
        for measure, (verdict, rate) in changes(kept).items():
            day, um = max(series[measure]), kept[measure][1]
            first = fmean(next(iter(series[measure].values())))
            lost = first - max(um[-2:]) >= SLOW_LOSS_SHARE * max(first, 100)
            if verdict is Thinning.NONE and lost and rate and rate[0] < PLACES[measure].course.ageing:
                verdict = Thinning.SUSPECT
            normal = _normal_range(measure, device, eye.chosen.history.age(day))
            within = um[-1] >= normal.low if normal else None
            earlier = um[:-1] if verdict is Thinning.SEEN_ONCE else um[:-1][:1]
            found.append(
                Region(
                    measure=measure,
                    name=PLACES[measure].name,
                    device=device,
                    scans=len(um),
                    thickness_um=round(um[-1], 1),
                    earlier_um=round(fmean(earlier), 1) if earlier else None,
                    date=day,
                    normal=normal,
                    within_normal=within,
                    rate=Interval(*(round(value, 2) + 0.0 for value in rate)) if rate else None,
                    verdict=verdict,
                    field=field.agreement(measure, day, verdict, within) if field else None,
                )
            )
    return found


def regions(eye: Evidence) -> list[Region]:
    """From the usable scans since the baseline."""
    return _regions(eye, eye.chosen.others) if eye.chosen.others else []


def _name(region: Region) -> str:
    return region.name[0].lower() + region.name[1:]


def _fall(region: Region) -> str:
    return f"the {_name(region)} from {region.earlier_um:.0f} to {region.thickness_um:.0f} um"


def _course(region: Region) -> str:
    if not (rate := region.rate):
        return f"{_fall(region)} over {region.scans} scans"
    interval = f"90% interval {rate.low:+.1f} to {rate.high:+.1f}"
    return f"{_fall(region)} over {region.scans} scans ({rate.estimate:+.1f} um a year, {interval})"


def _courses(found: Sequence[Region]) -> str:
    """The two fastest are spelt out. The page lists them all."""
    ordered = sorted(found, key=lambda region: region.rate.estimate if region.rate else 0)
    others = ", ".join(f"the {_name(region)}" for region in ordered[2:])
    return "; ".join(map(_course, ordered[:2])) + f"; and also {others}" * bool(others)


def _against_field(found: Sequence[Region]) -> str:
    for agreement, words in (
        (Agreement.BOTH_WORSENING, "is worsening too"),
        (Agreement.BOTH_DAMAGED, "is damaged too"),
    ):
        if agreed := [region for region in found if region.field is agreement]:
            # A part says more than the mean, which serves the whole field.
            named = min(agreed, key=lambda region: region.measure == "rnfl_mean")
            return f" Structure and field agree: the field that the {_name(named)} serves {words}."
    if any(region.field is Agreement.STRUCTURE_ONLY for region in found):
        return " The field does not show it yet."
    return ""


def _is_stale(eye: Evidence, found: Sequence[Region]) -> bool:
    return (eye.chosen.history.exams[-1].day - max(region.date for region in found)).days > STALE_DAYS


def _confirmed(eye: Evidence, ganglion: bool, subject: str) -> str | Raised | None:
    found = [
        r for r in eye.structure if r.verdict is Thinning.CONFIRMED and (r.measure in _GANGLION) == ganglion
    ]
    if not found:
        return None
    seen, last = _courses(found), max(region.date for region in found)
    if _is_stale(eye, found):
        text = f"{subject} was thinning up to {last}: {seen}. Scan it again on the same device."
        return Raised(text, Priority.WATCH, "Earlier thinning has not been followed up", months=6)
    older = "" if last == max(region.date for region in eye.structure) else f", on scans up to {last}"
    return (
        f"{subject} is thinning faster than ageing{older}: {seen}.{_against_field(found)} "
        "Check the scans' segmentation, and review the treatment."
    )


@rule(FlagCode.RNFL_THINNING)
def _rnfl_thinning(eye: Evidence) -> str | Raised | None:
    return _confirmed(eye, False, "The RNFL") if eye.structure else None


@rule(FlagCode.GANGLION_CELL_THINNING)
def _ganglion_cell_thinning(eye: Evidence) -> str | Raised | None:
    return _confirmed(eye, True, "The ganglion cell layer") if eye.structure else None


def _thinner_on_weak_scans(eye: Evidence) -> list[Region]:
    """A weak signal reads thin, so it proves no loss. Nor does it rule one out."""
    chosen, last = eye.chosen, max(region.date for region in eye.structure)
    weak = {(t.exam, t.day) for t in chosen.left_out if t.reason == Reason.WEAK_SIGNAL and t.day > last}
    if not weak:
        return []
    exams = [*chosen.others, *(exam for exam in chosen.history.exams if (exam.id, exam.day) in weak)]
    return [
        region
        for region in _regions(eye, sorted(exams, key=lambda exam: exam.day))
        if region.date > last and region.verdict in (Thinning.CONFIRMED, Thinning.SEEN_ONCE)
    ]


@rule(FlagCode.POSSIBLE_THINNING)
def _possible_thinning(eye: Evidence) -> str | Raised | None:
    if not eye.structure:
        return None
    # A layer whose thinning is confirmed has its own flag.
    settled = {r.measure in _GANGLION for r in eye.structure if r.verdict is Thinning.CONFIRMED}
    open_regions = [region for region in eye.structure if (region.measure in _GANGLION) not in settled]
    if once := [region for region in open_regions if region.verdict is Thinning.SEEN_ONCE]:
        text = (
            f"The scan of {max(region.date for region in once)} is thinner than ageing and retest noise "
            f"explain: {'; '.join(map(_fall, once))}.{_against_field(once)} "
            "Check its segmentation, and repeat it on the same device."
        )
        return Raised(text, Priority.WATCH, months=6) if _is_stale(eye, once) else text
    suspect = [region for region in open_regions if region.verdict is Thinning.SUSPECT]
    if suspect and not _is_stale(eye, suspect):
        text = (
            f"There may be thinning beyond ageing: {_courses(suspect)}."
            f"{_against_field(suspect)} Retest noise could explain it. Scan again at the next visit."
        )
        return Raised(text, Priority.WATCH, "Possibly thinning on OCT", months=6)
    if not settled and (weak := _thinner_on_weak_scans(eye)):
        text = (
            f"The scan of {weak[0].date} reads thinner, but its signal was weak, which also does that. "
            "It was not counted. Scan again with a better signal."
        )
        return Raised(text, Priority.WATCH, "A weak scan cannot rule out thinning", months=6)
    return None


@rule(FlagCode.RNFL_SWELLING)
def _rnfl_swelling(eye: Evidence) -> str | None:
    if len(eye.chosen.scans) < 2:
        return None
    *earlier, (newest, um) = eye.chosen.scans
    if um - (before := max(um for _, um in earlier[-3:])) < SWELLING_UM:
        return None
    return (
        f"The mean RNFL rose from {before:.0f} to {um:.0f} um on {newest.day}. "
        "Look at the disc for swelling, and check the scan's segmentation."
    )
