"""GPA-style event analysis of a series of 24-2 fields.

The rule is the Humphrey's. Its limits are proprietary, so ours are fitted from glaucoma eyes retested weekly.
"""

import json
from enum import StrEnum
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.indices import SEVERELY_DEPRESSED_MD, Indices
from ml.clinical.surface import Floats

BASELINE_TESTS = 2
ALERT_POINTS = 3
OUT_OF_RANGE = -1  # a mark: the point is too depressed for a change to show
IS_OUTER = np.hypot(*np.transpose(GRIDS[Pattern.P24_2])) > 18  # retests differ more out there


class Alert(StrEnum):
    BASELINE = "baseline"
    NONE = "no progression detected"
    POSSIBLE = "possible progression"
    LIKELY = "likely progression"
    TOO_DEPRESSED = "too depressed to judge"


class ChangeLimits(NamedTuple):
    """The 5th percentile of retest change in pattern deviation, by the baseline's pattern deviation."""

    baseline: list[float]
    inner: list[float]
    outer: list[float]

    def at(self, baseline: Floats) -> Floats:
        inner, outer = (np.interp(baseline, self.baseline, limits) for limits in (self.inner, self.outer))
        return np.where(IS_OUTER, outer, inner)


class Events(NamedTuple):
    # (tests, 54): how many tests in a row, up to 3, found the point worse than its limit; or OUT_OF_RANGE.
    marks: NDArray[np.int8]
    alerts: list[Alert]  # one for each test


@cache
def shipped_limits() -> ChangeLimits:
    return ChangeLimits(**json.loads(files("ml.clinical").joinpath("change_limits.json").read_bytes()))


def events(series: Indices, normal: Floats, limits: ChangeLimits) -> Events:
    """Compare each test with the mean of the first two. `normal` is (tests, 54) normal sensitivity."""
    baseline = series.pd[:BASELINE_TESTS].mean(axis=0)
    limit = limits.at(baseline)
    in_range = (normal + series.td)[:BASELINE_TESTS].mean(axis=0) + limit > 0
    depressed = series.md < SEVERELY_DEPRESSED_MD
    depressed |= series.md[:BASELINE_TESTS].mean() < SEVERELY_DEPRESSED_MD
    worse = (series.pd - baseline < limit) & in_range & ~depressed[:, None]
    worse[:BASELINE_TESTS] = False
    tests = np.arange(len(worse))[:, None]
    run = tests - np.maximum.accumulate(tests * ~worse)  # since the last test that was not worse
    marks = np.minimum(run, 3).astype(np.int8)
    strongest = np.sort(marks)[:, -ALERT_POINTS].tolist()
    marks[BASELINE_TESTS:, ~in_range & ~np.isnan(baseline)] = OUT_OF_RANGE
    by_run = (Alert.NONE, Alert.NONE, Alert.POSSIBLE, Alert.LIKELY)
    alerts = [Alert.TOO_DEPRESSED if low else by_run[n] for low, n in zip(depressed, strongest, strict=True)]
    return Events(marks, [Alert.BASELINE] * min(len(alerts), BASELINE_TESTS) + alerts[BASELINE_TESTS:])
