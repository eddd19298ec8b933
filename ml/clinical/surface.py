"""A smooth function of place in the field: the shape that every normal value is fitted to."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern

Floats = NDArray[np.floating[Any]]

_KNOTS = np.array([(x, y) for x in range(-28, 29, 8) for y in range(-28, 29, 8) if x * x + y * y < 900])
_BUMP_WIDTH_DEG = 6.0
TREND_TERMS = 7


def basis(x: ArrayLike, y: ArrayLike) -> Floats:
    """(..., terms): a cone and a quadric for the hill of vision, then local bumps for its dents."""
    x_deg, y_deg = np.broadcast_arrays(np.asarray(x, float), np.asarray(y, float))
    u, v = x_deg / 30, y_deg / 30
    trend = np.stack([np.ones_like(u), np.hypot(u, v), u, v, u * u, v * v, u * v], axis=-1)
    distance2 = (x_deg[..., None] - _KNOTS[:, 0]) ** 2 + (y_deg[..., None] - _KNOTS[:, 1]) ** 2
    return np.concatenate([trend, np.exp(-distance2 / (2 * _BUMP_WIDTH_DEG**2))], axis=-1)


def grid_basis(pattern: Pattern) -> Floats:
    """The basis at each place of a pattern, NaN at the blind spot."""
    terms = basis(*np.transpose(GRIDS[pattern]))
    terms[list(BLIND_SPOT[pattern])] = np.nan
    return terms
