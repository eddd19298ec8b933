"""Where each place's nerve fibres enter the optic disc, after Garway-Heath et al. 2000."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ml.clinical.exams import SECTORS
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from ml.clinical.surface import Floats

# Degrees round the disc (0 temporal, 90 superior) for the 52 seeing points of the 24-2.
_ANGLES_24_2 = (
    268, 262, 252, 245,
    264, 274, 281, 275, 260, 246,
    271, 285, 291, 296, 298, 283, 253, 229,
    278, 287, 291, 298, 312, 329, 318, 218,
    83, 76, 68, 55, 34, 11, 13, 167,
    85, 78, 66, 56, 48, 60, 95, 136,
    88, 81, 77, 80, 93, 112,
    93, 95, 100, 108,
)  # fmt: skip
_SECTOR_EDGES = (40.5, 80.5, 120.5, 230.5, 270.5, 310.5)  # each sector of SECTORS ends at one


def disc_angle(x: ArrayLike, y: ArrayLike) -> Floats:
    """The entry angle for any place: the published value at a 24-2 point, interpolated between them.

    No fibre crosses the horizontal midline, so a place draws on its own hemifield alone.
    """
    places = np.delete(np.array(GRIDS[Pattern.P24_2]), BLIND_SPOT[Pattern.P24_2], axis=0)
    x_deg, y_deg = (np.asarray(axis, float)[..., None] for axis in (x, y))
    upper = y_deg > 0
    distance2 = (x_deg - places[:, 0]) ** 2 + (y_deg - places[:, 1]) ** 2
    weights = (upper == (places[:, 1] > 0)) / (distance2 + 1e-9) ** 2
    # The fovea's own fibres run straight to the temporal edge.
    fovea = 1 / (x_deg**2 + y_deg**2 + 1e-9) ** 2
    total = weights @ np.array(_ANGLES_24_2) + (fovea * 360 * upper)[..., 0]
    angle: Floats = np.round(total / (weights.sum(axis=-1) + fovea[..., 0]), 6) % 360
    return angle


def sector_of(angle: ArrayLike) -> NDArray[np.intp]:
    """The index into SECTORS of each angle round the disc."""
    return np.digitize(np.asarray(angle, float), _SECTOR_EDGES) % len(SECTORS)


@cache
def sectors(pattern: Pattern) -> NDArray[np.intp]:
    """The index into SECTORS of each point of a pattern, -1 at the blind spot."""
    sector = sector_of(disc_angle(*np.transpose(GRIDS[pattern])))
    sector[list(BLIND_SPOT[pattern])] = -1
    sector.flags.writeable = False
    return sector
