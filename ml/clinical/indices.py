"""Deviations and indices of single fields.

Every function takes (..., points) arrays of any number of fields, with NaN where a point was not measured,
and gives NaN for a field without one measured point. Ages have the shape of the leading axes.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.norms import normal, norms
from ml.clinical.surface import Floats

Levels = NDArray[np.int8]

# Bengtsson and Heijl 2008: cortical magnification, in square rings 6 degrees wide from the centre out.
VFI_RING_WEIGHTS = (3.29, 1.28, 0.79, 0.57, 0.45)
SEVERELY_DEPRESSED_MD = -20.0  # below this too few healthy points remain to give a general height


class Indices(NamedTuple):
    td: Floats  # (..., points)
    pd: Floats
    td_level: Levels  # 0 within limits or unmeasured; 1 to 4 below norms.LEVELS: 5, 2, 1 and 0.5%
    pd_level: Levels
    general_height: Floats  # (...,)
    md: Floats
    psd: Floats
    vfi: Floats


@cache
def places_of_24_2(pattern: Pattern) -> list[int]:
    return [GRIDS[pattern].index(place) for place in GRIDS[Pattern.P24_2]]


def as_24_2(pattern: Pattern, points: Floats) -> Floats:
    """The 54 points that a 24-2C or a 30-2 shares with the 24-2."""
    return points[..., places_of_24_2(pattern)]


def total_deviation(pattern: Pattern, sensitivity: ArrayLike, age: ArrayLike) -> Floats:
    """A point that was not seen counts as 0 dB, however its source wrote it."""
    td: Floats = np.maximum(np.asarray(sensitivity, float), 0) - normal(pattern, age)
    return td


def general_height(td: Floats) -> Floats:
    """The 85th percentile of total deviation: 7th highest of 52 points, 10th of 68."""
    rank = np.maximum((~np.isnan(td)).sum(axis=-1, keepdims=True) * 15 // 100, 1)
    return -np.take_along_axis(np.sort(-td), rank - 1, axis=-1)[..., 0]


def probability_level(deviation: Floats, limits: Floats) -> Levels:
    level = np.zeros(deviation.shape, np.int8)
    for limit in limits:
        level += deviation < limit
    return level


def _weighted_mean(values: Floats, weights: Floats) -> Floats:
    measured, weights = ~np.isnan(values), np.where(np.isnan(weights), 0, weights)
    total = measured @ weights
    return np.where(measured, values, 0) @ weights / np.where(total > 0, total, np.nan)


@cache
def md_weights(pattern: Pattern) -> Floats:
    """Each point's share of MD: the inverse of its healthy variance (Heijl 1987). 0 at the blind spot."""
    weights = np.nan_to_num(norms(pattern).td_sd ** -2)
    if pattern is Pattern.P24_2C:  # its ten extra points would tilt MD to the centre, away from a 24-2's
        weights[np.setdiff1d(np.arange(len(weights)), places_of_24_2(pattern))] = 0
    shares: Floats = weights / weights.sum()
    return shares


def mean_deviation(pattern: Pattern, td: Floats) -> Floats:
    return _weighted_mean(td, md_weights(pattern))


def pattern_standard_deviation(pattern: Pattern, td: Floats) -> Floats:
    """Heijl 1987: the spread of total deviation about MD, weighted as MD is."""
    variance = np.where(md_weights(pattern) > 0, norms(pattern).td_sd ** 2, np.nan)
    squares = (td - mean_deviation(pattern, td)[..., None]) ** 2 / variance
    measured = ~np.isnan(squares)
    count = measured.sum(axis=-1)
    count = np.where(count > 1, count, np.nan)
    mean_variance = np.where(measured, variance, 0).sum(axis=-1) / count
    psd: Floats = np.sqrt(mean_variance * np.where(measured, squares, 0).sum(axis=-1) / (count - 1))
    return psd


@cache
def vfi_weights(pattern: Pattern) -> Floats:
    ring = np.abs(GRIDS[pattern]).max(axis=1) // 6
    weights: Floats = np.take(VFI_RING_WEIGHTS, ring) * (md_weights(pattern) > 0)
    return weights


def from_total_deviation(pattern: Pattern, td: Floats, age: ArrayLike) -> Indices:
    fitted = norms(pattern)
    td = np.where(np.isnan(fitted.mean), np.nan, td)
    height, md = general_height(td), mean_deviation(pattern, td)
    pd = td - height[..., None]
    td_level, pd_level = probability_level(td, fitted.td_limits), probability_level(pd, fitted.pd_limits)
    defect = np.where((md < SEVERELY_DEPRESSED_MD)[..., None], td_level, pd_level) > 0
    change = np.clip(td / normal(pattern, age), -1, 0) * defect
    vfi = 100 * (1 + _weighted_mean(change, vfi_weights(pattern)))
    return Indices(td, pd, td_level, pd_level, height, md, pattern_standard_deviation(pattern, td), vfi)


def indices(pattern: Pattern, sensitivity: ArrayLike, age: ArrayLike) -> Indices:
    return from_total_deviation(pattern, total_deviation(pattern, sensitivity, age), age)
