"""The rules for pressure, acuity and the fovea.

They read every exam that a clinician has not excluded, so a poor scan or field in the same row hides nothing.
The newest reading of each stands until another is made.
"""

from collections.abc import Sequence
from datetime import date
from itertools import combinations, pairwise
from statistics import fmean, median, stdev
from typing import NamedTuple

from ml.clinical.exams import DAYS_PER_YEAR
from ml.clinical.series import is_standard
from ml.clinical.staging import MODERATE_MD, SEVERE_MD
from ml.clinical.thickness import Thinning
from ml.results import FlagCode, Priority
from ml.verdict.rules import Evidence, Raised, rule

JUMP_MMHG = 6  # 95% of changes between visits in GRAPE are smaller rises
DAMAGED_MD_DB = -2.0
# The rest are rules of thumb, checked on simulated eyes alone.
LARGE_ACUITY_FALL, URGENT_ACUITY_FALL = 0.5, 0.7  # logMAR: five lines, and 6/6 to 6/30
LARGE_FOVEA_FALL_DB = 15
# Beyond these, readings scatter more, and a fall must be half as large again.
POOR_ACUITY, POOR_FOVEA_DB, POOR_MARGIN = 1.0, 20, 1.5
RECENT_DAYS = 2 * DAYS_PER_YEAR + 30  # a level that has held for longer is the eye's own
_LEVEL_READINGS, _SCATTER_READINGS = 3, 8
_ONCE_SDS, _CONFIRMED_SDS = 4.0, 3.0  # of the eye's own scatter
_DRIFT_READINGS, _FEWEST_DRIFTING, _DRIFTING_SHARE = 12, 5, 0.8
_ROUNDING = 0.005  # 0.3 - 0.1 falls just short of 0.2 in floats


def _readings(eye: Evidence, measure: str) -> dict[date, list[float]]:
    """Oldest first."""
    history = eye.chosen.history
    days: dict[date, list[float]] = {}
    for exam in history.exams:
        if measure not in exam.values or exam.id in history.excluded:
            continue
        if measure != "fovea" or is_standard(exam):  # another stimulus has another threshold
            days.setdefault(exam.day, []).append(exam.values[measure])
    return days


class _Fall(NamedTuple):
    """Of values that are signed so that higher is worse."""

    level: float  # the eye's own, before the fall
    newest: float
    day: date
    visits: int  # that show it
    beyond_scatter: bool
    gradual: bool = False
    last_step: tuple[float, float] = (0, 0)  # the reading before the newest, and the fall from it

    @property
    def size(self) -> float:
        return self.newest - self.level + _ROUNDING


def _beyond_scatter(earlier: Sequence[float], size: float, limit: float, sds: float) -> bool:
    """A site's limit holds for an eye that reads steadily. One that does not needs up to twice as much."""
    if len(earlier) < _LEVEL_READINGS:
        return size >= 1.5 * limit
    recent = earlier[-_SCATTER_READINGS:]
    if size < 1.25 * limit:  # two lines also part the best day of an unchanged eye from its worst
        return max(recent) - median(earlier[-_LEVEL_READINGS:]) < limit / 4
    # Differences between neighbours are blind to a slow drift, which is not scatter.
    scatter = stdev(after - before for before, after in pairwise(recent)) / 2**0.5
    return size >= min(sds * scatter, 2 * limit)


def _drift(days: list[date], values: list[float], limit: float, poor: float) -> _Fall | None:
    """A fall too slow to show between visits. Unlike an old step, it puts nearly every pair in order."""
    values = values[-_DRIFT_READINGS:]
    level = fmean(values[:2])
    needed = 1.25 * limit * (POOR_MARGIN if level >= poor else 1)
    if len(values) < _FEWEST_DRIFTING or min(values[-2:]) - level + _ROUNDING < needed:
        return None
    if fmean(before < after for before, after in combinations(values, 2)) < _DRIFTING_SHARE:
        return None
    visits = sum(value - level + _ROUNDING >= limit for value in values)
    return _Fall(level, values[-1], days[-1], visits, beyond_scatter=True, gradual=True)


def _fall(worst_up: dict[date, float], limit: float, poor: float) -> _Fall | None:
    """The best supported recent fall: a run of readings, up to the newest, beyond the level before them."""
    days, values, falls = list(worst_up), list(worst_up.values()), []
    for onset in range(len(values) - 1, 0, -1):
        run, earlier = values[onset:], values[:onset]
        if len(run) > 2 and (days[-1] - days[onset]).days > RECENT_DAYS:
            break
        level = median(earlier[-_LEVEL_READINGS:])
        if level - earlier[-1] >= 1.5 * limit:  # sight that was restored, as by cataract surgery
            level, earlier = earlier[-1], earlier[-1:]
        needed = limit * (POOR_MARGIN if level >= poor else 1)
        least, mean = min(run) - level + _ROUNDING, fmean(run) - level + _ROUNDING
        if least >= needed:
            sure = _beyond_scatter(earlier, mean, needed, _CONFIRMED_SDS if run[1:] else _ONCE_SDS)
            falls.append(_Fall(level, values[-1], days[-1], len(run), sure))
    best = max(falls, key=lambda fall: (fall.beyond_scatter, fall.visits), default=None)
    if best and best.beyond_scatter and (best.visits > 1 or best.size >= 2 * limit):
        return best
    return _drift(days, values, limit, poor) or best


def _acuity_fall(eye: Evidence) -> _Fall | None:
    if len(readings := _readings(eye, "acuity_logmar")) < 2:
        return None
    best = {day: min(values) for day, values in readings.items()}  # the others were not best corrected
    *_, before, newest = best.values()
    fall = _fall(best, eye.limits.acuity_fall_logmar, POOR_ACUITY)
    return fall and fall._replace(last_step=(before, newest - before + _ROUNDING))


def _is_stale(eye: Evidence, day: date) -> bool:
    return (eye.chosen.history.exams[-1].day - day).days > RECENT_DAYS


def _graded(eye: Evidence, fall: _Fall, large: float, poor: float, subject: str, seen: str) -> Raised:
    causes = "Look for a cause in the refraction, lens, macula and optic nerve."
    if _is_stale(eye, fall.day):
        text = f"{seen}. Measure it again."
        return Raised(text, Priority.WATCH, f"{subject} fell, and was not measured again", months=6)
    if fall.gradual:
        return Raised(
            f"{seen}, little by little. {causes}", Priority.REVIEW, f"{subject} is falling", months=6
        )
    if fall.size >= large * (POOR_MARGIN if fall.level >= poor else 1):
        return Raised(f"{seen}. {causes}", Priority.REVIEW, f"{subject} has fallen sharply")
    if not fall.beyond_scatter:
        text = f"{seen}, which the scatter of its readings could explain. Check it at the next visit."
        return Raised(text, Priority.WATCH, f"{subject} may have fallen", months=6)
    if fall.visits > 1:
        text = f"{seen}, and has been down at {fall.visits} visits running. {causes}"
        return Raised(text, Priority.REVIEW, f"{subject} has fallen")
    text = f"{seen}. It was seen once: measure it again soon, with the best correction."
    return Raised(text, Priority.REPEAT, f"{subject} fell at the last visit")


@rule(FlagCode.ACUITY_FALL)
def _acuity(eye: Evidence) -> Raised | None:
    if not (fall := _acuity_fall(eye)):
        return None
    seen = f"Acuity fell from {fall.level:.2f} to {fall.newest:.2f} logMAR, last measured on {fall.day}"
    said = _graded(eye, fall, LARGE_ACUITY_FALL, POOR_ACUITY, "Acuity", seen)
    # By a third visit the fall is known, and no longer a matter of days.
    sudden = (
        fall.size >= URGENT_ACUITY_FALL and fall.level < POOR_ACUITY and fall.visits <= 2 and not fall.gradual
    )
    before, step = fall.last_step
    sudden |= step >= URGENT_ACUITY_FALL and before < POOR_ACUITY
    return said._replace(priority=Priority.URGENT) if sudden and said.priority is Priority.REVIEW else said


@rule(FlagCode.FOVEA_FALL)
def _fovea(eye: Evidence) -> Raised | None:
    if len(readings := _readings(eye, "fovea")) < 2:
        return None
    best = {day: -max(*values, 0) for day, values in readings.items()}
    if not (fall := _fall(best, eye.limits.fovea_fall_db, -POOR_FOVEA_DB)):
        return None
    seen = (
        f"The fovea fell from {abs(fall.level):.0f} to {abs(fall.newest):.0f} dB, last measured on {fall.day}"
    )
    return _graded(eye, fall, LARGE_FOVEA_FALL_DB, -POOR_FOVEA_DB, "Foveal sensitivity", seen)


class _Pressure(NamedTuple):
    """On the newest day that has one. A peak counts even if treatment brought it down within the day."""

    day: date
    lowest: float
    highest: float
    earlier: list[float]  # the highest of each of the last few days before it

    def text(self, eye: Evidence, mmhg: float) -> str:
        several = f" (that day's readings ran from {self.lowest:g} to {self.highest:g})"
        since = ", and none has been recorded since" if eye.chosen.history.exams[-1].day > self.day else ""
        return f"The pressure was {mmhg:g} mmHg on {self.day}{several * (self.lowest < self.highest)}{since}."


def _pressure(eye: Evidence) -> _Pressure | None:
    if not (readings := _readings(eye, "iop")):
        return None
    day, newest = readings.popitem()
    earlier = [max(values) for values in list(readings.values())[-_LEVEL_READINGS:]]
    return _Pressure(day, round(min(newest), 1), round(max(newest), 1), earlier)


@rule(FlagCode.HIGH_PRESSURE)
def _high_pressure(eye: Evidence) -> str | Raised | None:
    if not (iop := _pressure(eye)):
        return None
    if iop.highest >= eye.limits.iop_urgent_mmhg and not _is_stale(eye, iop.day):
        text = f"{iop.text(eye, iop.highest)} Unless it has been treated, see the patient within a day."
        return Raised(text, Priority.URGENT, "The pressure is very high", months=1)
    if iop.highest >= eye.limits.iop_review_mmhg:
        return f"{iop.text(eye, iop.highest)} Confirm it, check the angle, and review the treatment."
    return None


@rule(FlagCode.RAISED_PRESSURE)
def _raised_pressure(eye: Evidence) -> str | Raised | None:
    limits, iop = eye.limits, _pressure(eye)
    if not iop or not limits.iop_raised_mmhg <= iop.highest < min(
        limits.iop_review_mmhg, limits.iop_urgent_mmhg
    ):
        return None
    # The better of the last two fields, so that one bad day is not taken for damage.
    seen, md = (
        iop.text(eye, iop.highest),
        max(eye.found.newest, eye.found.previous) if eye.chosen.fields else 0.0,
    )
    again = bool(iop.earlier) and iop.earlier[-1] >= limits.iop_raised_mmhg
    if md < SEVERE_MD or (md < MODERATE_MD and again):
        text = f"{seen} That is too high for an eye with this much loss. Review the target and the treatment."
        return Raised(text, Priority.REVIEW, "The pressure is too high for this eye", months=4)
    if iop.earlier and iop.highest - (usual := median(iop.earlier)) >= JUMP_MMHG:
        return f"{seen} It has risen from {usual:.0f}. Ask about drops and steroids, and measure it again."
    if md <= DAMAGED_MD_DB or any(
        r.within_normal is False or r.verdict is Thinning.CONFIRMED for r in eye.structure
    ):
        return f"{seen} That is raised for an eye with damage. Check it against the target."
    return Raised(f"{seen} That is raised. Check it against the target.", None, months=12)


@rule(FlagCode.LOW_PRESSURE)
def _low_pressure(eye: Evidence) -> str | Raised | None:
    if not (iop := _pressure(eye)) or iop.lowest >= eye.limits.iop_low_mmhg:
        return None
    seen, causes = iop.text(eye, iop.lowest), "Look for a leak, a choroidal effusion and maculopathy."
    if (fall := _acuity_fall(eye)) and not _is_stale(eye, fall.day):
        text = f"{seen} Acuity has fallen with it. {causes}"
        return Raised(text, Priority.URGENT, "The pressure is very low, and acuity has fallen", months=1)
    return f"{seen} {causes}"
