"""Least-squares trends of a series of tests: of one index, of every point, and PoPLR."""

import itertools
import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.surface import Floats

FEWEST_TESTS = 3  # two always fit a line exactly
POINT_RATE_DB = 1.0  # a point changes at this many dB a year or more...
POINT_P = 0.01  # ...with this two-sided p or less
POINT_EXCESS = 3  # the eye worsens when worsening points outnumber improving ones by this many
POPLR_ORDERS = 5040  # every order of seven tests
_CORRELATION_STEPS = 8192


class Lines(NamedTuple):
    """Each array has the shape of one test's values, with NaN where too few tests measured it."""

    slope: Floats  # a year
    intercept: Floats  # at year 0
    error: Floats  # the slope's standard error
    p: Floats  # one-sided: small where the values fall
    tests: NDArray[np.intp]

    def margin(self, coverage: float) -> Floats:
        """Half the width of the slope's confidence interval."""
        from scipy.special import stdtrit

        margin: Floats = stdtrit(self.tests - 2, (1 + coverage) / 2) * self.error
        return margin


def fit_lines(years: Floats, values: Floats) -> Lines:
    """A line through each column of (tests, ...) values, leaving out NaNs. `years` has their leading axes."""
    from scipy.special import stdtr  # a third of a second that most commands never need

    measured = ~np.isnan(values)
    tests = measured.sum(axis=0)
    count = np.where(tests >= FEWEST_TESTS, tests, np.nan)
    times = np.where(measured, years.reshape(years.shape + (1,) * (values.ndim - years.ndim)), 0)
    values = np.where(measured, values, 0)
    mean_time, mean_value = times.sum(axis=0) / count, values.sum(axis=0) / count
    x, y = (times - mean_time) * measured, (values - mean_value) * measured
    spread = (x * x).sum(axis=0)
    spread = np.where(spread > 1e-12, spread, np.nan)
    slope = (x * y).sum(axis=0) / spread
    error = np.sqrt(((y - slope * x) ** 2).sum(axis=0) / (count - 2) / spread)
    # Values that never change leave only rounding in both slope and error; the floor makes that p = 0.5.
    p = stdtr(count - 2, slope / np.maximum(error, 1e-9))
    return Lines(slope, mean_value - slope * mean_time, error, p, tests)


def point_changes(lines: Lines) -> NDArray[np.int8]:
    """-1 where a point worsens by the pointwise rule, 1 where it improves, else 0."""
    worse = (lines.slope <= -POINT_RATE_DB) & (lines.p <= POINT_P / 2)
    better = (lines.slope >= POINT_RATE_DB) & (lines.p >= 1 - POINT_P / 2)
    return better.astype(np.int8) - worse


@lru_cache(maxsize=32)
def _orders(tests: int) -> NDArray[np.intp]:
    """Reorderings of the tests, the real order first. Seeded, so a page shows the same p each time."""
    if math.factorial(tests) <= POPLR_ORDERS:
        return np.array(list(itertools.permutations(range(tests))))
    orders = np.tile(np.arange(tests), (POPLR_ORDERS, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    return orders


@cache
def _surprise(tests: int) -> Floats:
    """-ln p of a slope, for correlations with time in even steps from -1 to 1."""
    from scipy.special import stdtr

    r = (np.arange(_CORRELATION_STEPS) + 0.5) * 2 / _CORRELATION_STEPS - 1
    p = stdtr(tests - 2, r * np.sqrt((tests - 2) / (1 - r * r)))
    surprise: Floats = -np.log(np.maximum(p, 1e-300)).astype(np.float32)
    return surprise


def poplr(years: Floats, values: Floats) -> float:
    """The eye's p by permutation of pointwise regression (O'Leary 2012), from (tests, points) values.

    Only points that every test measured take part. The real order counts among the reorderings, so p is
    never under 1 / tests!.
    """
    values = values[:, np.ptp(values, axis=0) > 0]
    if not values.size:
        return 1.0
    x, y = years - years.mean(), values - values.mean(axis=0)
    x, y = x / np.linalg.norm(x), y / np.linalg.norm(y, axis=0)
    # A slope's p depends only on the point's correlation with time, so one product and a table give them all.
    half = _CORRELATION_STEPS / 2
    steps = (x * half).astype(np.float32)[_orders(len(x))] @ y.astype(np.float32)
    steps += half
    evidence = _surprise(len(x)).take(steps.astype(np.intp), mode="clip") @ np.ones(y.shape[1], np.float32)
    return float(np.mean(evidence >= evidence[0] * (1 - 1e-5)))
