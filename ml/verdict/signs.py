"""What is read straight off the fields' points, for a whole batch at once. The rules then look closer."""

from typing import NamedTuple

import numpy as np

from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.surface import Floats
from ml.models.encode import Batch
from ml.models.places import WIDE, wide_index
from ml.models.windows import Windows, median

# (upper and lower, 4 rows): the points either side of the vertical midline.
_NASAL_EDGE, _TEMPORAL_EDGE = (
    np.array([[wide_index(x, half * y) for y in (3, 9, 15, 21)] for half in (1, -1)]) for x in (-3, 3)
)
# (nasal and temporal, upper and lower, 52): each quadrant's mean.
QUADRANTS = np.array([[(WIDE[:, 0] * x > 0) & (WIDE[:, 1] * y > 0) for y in (1, -1)] for x in (-1, 1)])
QUADRANTS = QUADRANTS / QUADRANTS.sum(axis=2, keepdims=True)
_BLIND_SPOT, _OPPOSITE = (
    {pattern: grid.index((x, -3)) for pattern, grid in GRIDS.items() if (x, -3) in grid} for x in (15, -15)
)


class Signs(NamedTuple):
    """Of one eye's trend, on the places of the 24-2."""

    td: Floats  # (fields, 52), oldest first; empty without points
    years: Floats  # of each, counted from the eye's last field
    change: Floats  # (52,) of the newest field from the median of the three before it, or from normal
    midline_step: float  # the largest in either of the newest two fields, or in the change from baseline
    deep_falls: int  # points that fell by 8 dB or more
    high_points: int  # points far above both the rest of the field and their own earlier values
    highest_td: float
    least_measured: float  # the share of points in the least complete field

    @property
    def has_points(self) -> bool:
        return len(self.td) > 0


def midline_steps(td: Floats) -> Floats:
    """(..., upper and lower) in dB, positive if the temporal side is the worse.

    A step counts if three of four rows and the whole quadrant agree on it.
    """
    edge = np.sort(td[..., _NASAL_EDGE] - td[..., _TEMPORAL_EDGE], axis=-1)
    quadrant = td @ (QUADRANTS[0] - QUADRANTS[1]).T
    steps: Floats = np.minimum(edge[..., 1], quadrant).clip(min=0)
    steps += np.maximum(edge[..., 2], quadrant).clip(max=0)
    return steps


def read(batch: Batch) -> list[Signs]:
    fields, windows = batch.fields, Windows(batch.fields.eye, len(batch.eyes.age))
    newest = np.nan_to_num(windows.one(fields.td, 0))
    change = newest - np.nan_to_num(median(windows.back(fields.td, 1, 3)))
    lately = windows.back(fields.td, 0, 1)
    views = np.concatenate([lately, lately - windows.baseline(fields.td)[:, None], change[:, None]], 1)
    raised = np.minimum(newest - np.maximum(median(newest), -3)[:, None], change - median(change)[:, None])
    highest, least = np.zeros(len(newest)), np.ones(len(newest))
    np.maximum.at(highest, fields.eye, fields.td.max(axis=1, initial=0))
    np.minimum.at(least, fields.eye, fields.measured.mean(axis=1))
    ends = windows.tests.cumsum()[:-1]
    columns = {
        "td": np.split(fields.td, ends),
        "years": np.split(fields.years, ends),
        "change": list(change),
        "midline_step": np.abs(midline_steps(np.nan_to_num(views))).max(axis=(1, 2)).tolist(),
        "deep_falls": (change <= -8).sum(axis=1).tolist(),
        "high_points": (raised >= 8).sum(axis=1).tolist(),
        "highest_td": highest.tolist(),
        "least_measured": least.tolist(),
    }
    return list(map(Signs._make, zip(*(columns[name] for name in Signs._fields), strict=True)))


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
