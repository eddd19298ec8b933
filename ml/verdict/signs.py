"""Signs read straight off the fields, by rule."""

from typing import NamedTuple

import numpy as np

from ml.clinical.exams import Exam, Eye, History
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.surface import Floats
from ml.models.encode import Batch, encode
from ml.models.places import WIDE, wide_index
from ml.selection import select

MIDLINE_STEP_DB = 5.0  # in both eyes
LONE_MIDLINE_STEP_DB = 12.0  # in one eye, above and below, when the other has no field
FELLOW_WITHIN_DAYS = 550

# (upper and lower, 4 rows): the points either side of the vertical midline, and each quadrant's points.
_NASAL_EDGE, _TEMPORAL_EDGE = (
    np.array([[wide_index(x, half * y) for y in (3, 9, 15, 21)] for half in (1, -1)]) for x in (-3, 3)
)
_QUADRANTS = np.array([[(WIDE[:, 0] * x > 0) & (WIDE[:, 1] * y > 0) for y in (1, -1)] for x in (-1, 1)])
_NASAL, _TEMPORAL = _QUADRANTS / _QUADRANTS.sum(axis=2, keepdims=True)
_BLIND_SPOT, _OPPOSITE = (
    {pattern: grid.index((x, -3)) for pattern, grid in GRIDS.items() if (x, -3) in grid} for x in (15, -15)
)


class Signs(NamedTuple):
    """Of one eye. Each is 0 where its inputs are absent."""

    step_upper: float  # dB across the vertical midline; positive if the temporal side is the worse
    step_lower: float
    highest_td: float
    least_measured: float  # the share of points in the least complete field
    has_points: float


def _midline_steps(td: Floats) -> Floats:
    """(fields, upper and lower). A step counts if three of four rows and the whole quadrant agree on it."""
    edge = np.sort(td[:, _NASAL_EDGE] - td[:, _TEMPORAL_EDGE], axis=2)
    quadrant = td @ (_NASAL - _TEMPORAL).T
    steps: Floats = np.minimum(edge[..., 1], quadrant).clip(min=0) + np.maximum(edge[..., 2], quadrant).clip(
        max=0
    )
    return steps


def read(batch: Batch) -> list[Signs]:
    fields = batch.fields
    signs = np.zeros((len(batch.eyes.age), len(Signs._fields)))
    if len(fields.eye):
        first = np.flatnonzero(np.diff(fields.eye, prepend=-1))
        last, eyes = np.append(first[1:], len(fields.eye)) - 1, fields.eye[first]
        signs[eyes, :2] = _midline_steps(fields.td[last])
        signs[eyes, 2] = np.maximum.reduceat(fields.td.max(axis=1), first)
        signs[eyes, 3] = np.minimum.reduceat(fields.measured.mean(axis=1), first)
        signs[eyes, 4] = 1
    return list(map(Signs._make, signs.tolist()))


def midline_loss(history: History, own: Signs, last_field: Exam) -> str | None:
    """The name of a loss that respects the vertical midline, as glaucoma does not."""
    steps = own.step_upper, own.step_lower
    if max(map(abs, steps)) < MIDLINE_STEP_DB:
        return None
    near = tuple(exam for exam in history.fellow if (last_field.day - exam.day).days <= FELLOW_WITHIN_DAYS)
    fellow = (
        read(encode([select(History(history.eye.fellow, near, history.birth_date))]))[0] if near else None
    )
    if fellow is None or not fellow.has_points:
        if min(map(abs, steps)) >= LONE_MIDLINE_STEP_DB and steps[0] * steps[1] > 0:
            return (
                f"{'temporal' if steps[0] > 0 else 'nasal'} loss in this eye (the other has no recent field)"
            )
        return None
    for step, other in zip(steps, (fellow.step_upper, fellow.step_lower), strict=True):
        if min(abs(step), abs(other)) < MIDLINE_STEP_DB:
            continue
        if step > 0 and other > 0:
            return "temporal loss in both eyes"
        if step * other < 0:  # nasal loss in both eyes is glaucoma's own pattern
            return f"loss to the {'right' if (step > 0) == (history.eye is Eye.OD) else 'left'} in both eyes"
    return None


def blind_spot_on_wrong_side(exam: Exam) -> bool:
    if place := exam.values.get("blind_spot_x"):
        return (place > 0) != (exam.eye is Eye.OD)
    pattern, points = exam.pattern or Pattern.G1, exam.sensitivity
    if not points or pattern not in _BLIND_SPOT:
        return False
    at, opposite = points[_BLIND_SPOT[pattern]], _OPPOSITE[pattern]
    if at is None or at < 20:
        return False
    inner, hole, outer = points[opposite + 1], points[opposite], points[opposite - 1]
    return hole is not None and hole <= 5 and min(inner or 0, outer or 0) >= 20
