"""Loss that respects the vertical midline, which points to the chiasm or behind it, and not to glaucoma."""

from datetime import date
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ml.clinical.exams import Eye, History
from ml.clinical.grids import Pattern
from ml.clinical.series import is_standard
from ml.clinical.surface import Floats
from ml.models.encode import deviations, encode, fill_from_neighbours
from ml.models.places import resample
from ml.results import FlagCode, Priority
from ml.selection import has_points, is_reliable, select
from ml.verdict import signs
from ml.verdict.rules import Evidence, Raised, rule
from ml.verdict.signs import QUADRANTS, Signs, midline_steps

BOTH_EYES_DB = 5.0
# In one eye: a step both above and below, or in one quadrant. Glaucoma itself favours the nasal side.
TEMPORAL_DB, NASAL_DB = (6.0, 10.0), (10.0, np.inf)
NEW_NASAL_DB = (7.0, 13.0)
# End-stage glaucoma leaves a temporal island, but a damaged one.
SPARED_DB = -10.0
FELLOW_WITHIN_DAYS = 550
JUNCTIONAL_FALL_DB, JUNCTIONAL_STEP_DB = 4.0, 6.0
_BASELINE_FIELDS = 3
# Loss is old once it has been followed for this long from the first field, or for this long after it came.
OLD_YEARS, OLD_SINCE_ONSET_YEARS, DEEPER_DB = 1.0, 4.0, 5.0
_URGENTLY = "Unless it is already explained, review urgently and consider neuroimaging."


class Loss(NamedTuple):
    name: str
    temporal: bool
    halves: Floats  # (2,) 1 for the upper and lower quadrants that it takes

    def depth(self, td: Floats) -> Floats:
        """The mean deviation of those quadrants."""
        mean: Floats = td @ (self.halves @ QUADRANTS[int(self.temporal)]) / self.halves.sum()
        return mean


def _fellows_fields(history: History, day: date) -> Floats | None:
    """(fields, 52) the other eye's first few wide fields and its newest, if that is recent."""
    fields = [
        (exam.pattern, exam)
        for exam in history.fellow
        if exam.pattern and exam.pattern is not Pattern.P10_2
        if has_points(exam) and is_standard(exam) and is_reliable(exam)
    ]
    if not fields or (day - fields[-1][1].day).days > FELLOW_WITHIN_DAYS:
        return None
    td = [
        resample(
            pattern, deviations(pattern, [exam], np.array([history.age(exam.day)], float)), central=False
        )
        for pattern, exam in [*fields[:-1][:_BASELINE_FIELDS], fields[-1]]
    ]
    return fill_from_neighbours(np.concatenate(td))


def _change(td: Floats) -> Floats:
    """Of the last of these fields from the first few. It shows a step that older damage blurs."""
    change: Floats = td[-1] - np.median(td[:-1][:_BASELINE_FIELDS] if len(td) > 1 else td, axis=0)
    return change


def _steps(td: Floats, level: Floats, least_spared: float) -> Floats:
    """The steps in `td`, where the other side of the field saw well enough in `level`."""
    steps, (nasal, temporal) = midline_steps(td), QUADRANTS @ level
    return np.where(np.where(steps > 0, nasal, temporal) >= least_spared, steps, 0)


def _either_steps(td: Floats) -> Floats:
    """In the last field or in its change, for comparing with the other eye."""
    own, new = (_steps(field, td[-2:].max(axis=0), 2 * SPARED_DB) for field in (td[-1], _change(td)))
    return np.where(np.abs(new) - 1 > np.abs(own), new, own)


def _in_both_eyes(history: History, td: Floats, fellow: Floats) -> Loss | None:
    steps = _either_steps(td)
    if steps.max() >= JUNCTIONAL_STEP_DB and np.median(_change(fellow)) <= -2 * JUNCTIONAL_FALL_DB:
        return Loss("temporal loss, beside new loss in the other eye,", True, (steps == steps.max()) * 1.0)
    for half, (step, theirs) in enumerate(zip(steps, _either_steps(fellow), strict=True)):
        # Nasal loss in both eyes is glaucoma's own pattern.
        if min(abs(step), abs(theirs)) >= BOTH_EYES_DB and max(step, theirs) > 0:
            side = "right" if (step > 0) == (history.eye is Eye.OD) else "left"
            name = "temporal loss" if min(step, theirs) > 0 else f"loss to the {side}"
            return Loss(f"{name} in both eyes", bool(step > 0), np.eye(2)[half])
    return None


def _in_one_eye(steps: Floats, nasal_db: tuple[float, float]) -> Loss | None:
    for temporal, (half, quadrant) in (True, TEMPORAL_DB), (False, nasal_db):
        own = steps if temporal else -steps
        if own.min() >= half or own.max() >= quadrant:
            return Loss(
                f"{'temporal' if temporal else 'nasal'} loss in this eye", temporal, (own >= half) * 1.0
            )
    return None


def _loss(history: History, td: Floats, fellow: Floats | None) -> Loss | None:
    """In the last of these fields."""
    field, best = td[-1], td[-2:].max(axis=0) - (len(td) > 1)  # the better of two reads about 1 dB high
    loss = None if fellow is None else _in_both_eyes(history, td, fellow)
    loss = loss or _in_one_eye(_steps(field, best, SPARED_DB), NASAL_DB)
    change = _change(td)
    return loss or _in_one_eye(_steps(change, best - field + change, SPARED_DB / 2), NEW_NASAL_DB)


def _junctional(fellow: Floats | None) -> str | None:
    """Where the optic nerve meets the chiasm, one eye loses its centre and the other its temporal side."""
    if fellow is None or _either_steps(fellow).max() < JUNCTIONAL_STEP_DB:
        return None
    return (
        f"This eye has newly lost sight, and the other has temporal loss at the vertical midline. {_URGENTLY}"
    )


def _years_unchanged(loss: Loss, seen: Signs) -> float | None:
    """None for a loss that is new, or has deepened."""
    depth = loss.depth(seen.td)
    usual = min(np.median(depth[-3:]), depth[-1] + DEEPER_DB / 2)
    # The first field may be a poor one, and any one field a good one.
    lighter = np.flatnonzero(depth > max(usual + DEEPER_DB, 0.75 * usual))
    if len(lighter) == 1 and 0 < lighter[0] < len(depth) - 2:
        lighter = lighter[:0]
    years = float(seen.years[-1] - seen.years[min(lighter[-1] + 1, len(depth) - 1) if len(lighter) else 0])
    return (
        years if years >= (OLD_SINCE_ONSET_YEARS if len(lighter) else OLD_YEARS) and len(depth) > 2 else None
    )


@rule(FlagCode.POSSIBLY_NEUROLOGICAL)
def _neurological(eye: Evidence) -> str | Raised | None:
    history, seen = eye.chosen.history, eye.seen
    fell = max(eye.found.step, eye.found.sudden) >= JUNCTIONAL_FALL_DB
    if not (seen.midline_step >= BOTH_EYES_DB or (fell and history.fellow)):
        return None
    fellow = _fellows_fields(history, eye.chosen.fields[-1].day)
    if seen.midline_step < BOTH_EYES_DB:
        return _junctional(fellow)
    if history.baseline:  # a new baseline does not make an old loss new
        (whole,) = signs.read(encode([select(replace(history, baseline=None))]))
        seen = whole if whole.has_points else seen
    loss = _loss(history, seen.td, fellow)
    if loss is None and len(seen.td) > 1:
        # A newest field that is worse all over hides the step, and does not clear it.
        loss = _loss(history, seen.td[:-1], fellow)
        if loss and loss.depth(seen.td[-1]) > loss.depth(seen.td[-2]) + 2:
            loss = None
    if loss is None:
        return _junctional(fellow) if fell else None
    finding = f"There is {loss.name} that respects the vertical midline, which glaucoma does not."
    # A loss that has spread to the side's other quadrant is new.
    years, spread = (
        _years_unchanged(loss, seen),
        _years_unchanged(loss._replace(halves=np.ones(2)), seen) is None,
    )
    if years is None or spread:
        return f"{finding} {_URGENTLY}"
    return Raised(
        f"{finding} It has not changed in {years:.1f} years. Check once that its cause is known.",
        Priority.REVIEW,
        "Old loss that may be neurological",
        months=12,
    )
