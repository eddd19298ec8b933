"""The two sets of places that the networks work on, and how any pattern's points reach them."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ml.clinical.anatomy import disc_angle, sectors
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from ml.clinical.norms import normal, normal_at
from ml.clinical.surface import Floats
from ml.results.model_table import DEFECT_DB, DEFECT_POINTS

Indexes = NDArray[np.intp]

SEEING = np.delete(np.arange(len(GRIDS[Pattern.P24_2])), BLIND_SPOT[Pattern.P24_2])
WIDE: Floats = np.array(GRIDS[Pattern.P24_2], float)[SEEING]  # (52, 2)
CENTRE: Floats = np.array(GRIDS[Pattern.P10_2], float)  # (68, 2)
WIDE_SECTORS = sectors(Pattern.P24_2)[SEEING]
# How far a point may lie from a place and still stand for it. Only G1 points lie off the two grids.
_G1_REACH_WIDE_DEG = 4.5
_G1_REACH_CENTRE_DEG = 1.5


def wide_normal(age: Floats) -> Floats:
    return normal(Pattern.P24_2, age)[..., SEEING]


def central_normal(age: Floats) -> Floats:
    """(*age.shape, 68) the 24-2's own hill of vision at the 10-2's places, which the 10-2 model works from.

    The 10-2's norms come from other people, and lie about 1 dB higher at the four places the two share.
    """
    hill, shared = normal_at(CENTRE[:, 0], CENTRE[:, 1], age[..., None]), (np.abs(CENTRE) == 3).all(axis=1)
    dent = wide_normal(age)[..., (np.abs(WIDE) == 3).all(axis=1)] - hill[..., shared]
    level: Floats = hill + dent.mean(axis=-1, keepdims=True)
    return level


def distances(to: Floats, source: Floats) -> Floats:
    """(to, source) in degrees; very large across the horizontal midline, which no nerve fibre crosses."""
    apart: Floats = np.linalg.norm(to[:, None] - source, axis=-1)
    return apart + 1000 * (to[:, None, 1] * source[:, 1] < 0)


def similarity(to: Floats, source: Floats, reach_deg: float, fibre_deg: float) -> Floats:
    """(to, source) from 1 down to 0: near in the field, and served by nearby fibres at the disc."""
    turn = (disc_angle(*to.T)[:, None] - disc_angle(*source.T) + 180) % 360 - 180
    alike: Floats = np.exp(-np.hypot(distances(to, source) / reach_deg, turn / fibre_deg))
    return alike


def averaging(weights: Floats) -> Floats:
    """(source, to): multiplying by it gives each place its weighted mean."""
    matrix: Floats = (weights / weights.sum(axis=1, keepdims=True)).T
    return matrix


def nearest(to: Floats, source: Floats, count: int) -> Indexes:
    """(to, count) indices into `source`, nearest first."""
    return np.argsort(distances(to, source), axis=1, kind="stable")[:, :count]


def wide_index(x: float, y: float) -> int:
    return int(np.flatnonzero((np.array([x, y]) == WIDE).all(axis=1))[0])


def defect(td: Floats) -> Floats:
    """1 or 0 for each (..., 68) field, or NaN if too few of its points are known."""
    deep, upper = td <= DEFECT_DB, CENTRE[:, 1] > 0
    found = np.maximum((deep & upper).sum(axis=-1), (deep & ~upper).sum(axis=-1)) >= DEFECT_POINTS
    return np.where(np.isnan(td).sum(axis=-1) <= 8, found, np.nan)


@cache
def _sources(pattern: Pattern, central: bool) -> tuple[Indexes, NDArray[np.bool_]]:
    places, grid = CENTRE if central else WIDE, np.array(GRIDS[pattern], float)
    apart = distances(places, grid)
    apart[:, list(BLIND_SPOT[pattern])] = np.inf
    reach = 0 if pattern is not Pattern.G1 else _G1_REACH_CENTRE_DEG if central else _G1_REACH_WIDE_DEG
    if pattern is Pattern.G1:
        apart[:, 0] = np.inf  # the fovea is spared long after the places round it
    return apart.argmin(axis=1), apart.min(axis=1) <= reach


def resample(pattern: Pattern, points: Floats, *, central: bool) -> Floats:
    """(..., pattern's points) to (..., 68) or (..., 52), with NaN where the pattern has no point."""
    source, present = _sources(pattern, central)
    return np.where(present, points[..., source], np.nan)
