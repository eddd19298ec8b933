"""Trend lines that never join values from two sources, two patterns or two OCT devices."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.exams import MEASURES, Exam
from ml.clinical.grids import Pattern
from ml.clinical.regression import FEWEST_TESTS, POINT_EXCESS, fit_lines, point_changes, poplr
from ml.clinical.series import Series, Source, years_since_first
from ml.clinical.surface import Floats

COVERAGE = 0.9
SHORTEST_YEARS = 0.5  # over less, a rate per year is retest noise magnified
ESTABLISHED_TESTS, ESTABLISHED_YEARS = 5, 2.0  # what a Humphrey asks before it shows a rate
_THICKNESSES = [name for name in MEASURES if name.startswith(("rnfl", "gcipl"))]


class Line(NamedTuple):
    rate: float  # a year
    low: float  # 90% confidence interval
    high: float
    p: float  # one-sided: small where the values fall
    first: float  # the line's value at the first test
    last: float
    established: bool


class Trend(NamedTuple):
    measure: str  # a key of MEASURES
    source: Source
    instrument: str  # the pattern, or the OCT device ("" where it is not named)
    exams: list[Exam]
    values: list[float]
    line: Line | None  # None with under three tests or half a year

    @property
    def days(self) -> list[date]:
        return [exam.day for exam in self.exams]


class Pointwise(NamedTuple):
    """Regression of total deviation at each point. Arrays follow the series' pattern."""

    series: Series
    rate: Floats  # dB a year
    p: Floats  # one-sided
    change: NDArray[np.int8]  # -1 worsening, 1 improving

    @property
    def worsening(self) -> bool:
        return bool(self.change.sum() <= -POINT_EXCESS)

    def poplr(self) -> float:
        """PoPLR's p for the whole eye. It refits thousands of reorderings, so it waits to be asked."""
        # A point that is never seen gains on the falling norm, in a perfect line that is no evidence.
        varies = np.ptp(self.series.sensitivity, axis=0) > 1e-6
        return poplr(years_since_first(self.series.exams), self.series.indices.td[:, varies])


def _trends(
    measures: list[str], source: Source, instrument: str, exams: list[Exam], values: Floats
) -> list[Trend]:
    """One trend for each column of (tests, measures) values that has any."""
    years = years_since_first(exams)
    lines = fit_lines(years, values)
    fits = np.column_stack([lines.slope, lines.margin(COVERAGE), lines.p, lines.intercept]).tolist()
    trends = []
    for measure, column, (rate, margin, p, intercept) in zip(measures, values.T, fits, strict=True):
        rows = np.flatnonzero(~np.isnan(column))
        if not len(rows):
            continue
        start, end = float(years[rows[0]]), float(years[rows[-1]])
        line = None
        if len(rows) >= FEWEST_TESTS and end - start >= SHORTEST_YEARS:
            established = len(rows) >= ESTABLISHED_TESTS and end - start >= ESTABLISHED_YEARS
            first, last = intercept + rate * start, intercept + rate * end
            line = Line(
                rate=rate,
                low=rate - margin,
                high=rate + margin,
                p=p,
                first=first,
                last=last,
                established=established,
            )
        trends.append(
            Trend(measure, source, instrument, [exams[i] for i in rows], column[rows].tolist(), line)
        )
    return trends


def recomputed_trends(series: Series) -> list[Trend]:
    values = np.column_stack([series.indices.md, series.indices.vfi])
    return _trends(["md", "vfi"], series.source, series.pattern, series.exams, values)


def _reported_trends(measures: list[str], groups: dict[str, list[Exam]]) -> list[Trend]:
    trends = []
    for instrument, exams in groups.items():
        values = np.array([[exam.values.get(name) for name in measures] for exam in exams], float)
        trends += _trends(measures, Source.DEVICE, instrument, exams, values)
    return trends


def device_trends(exams: Iterable[Exam]) -> list[Trend]:
    """The perimeter's own MD and VFI. A 30-2's cover other points than a 24-2's, so they stay apart."""
    groups: dict[str, list[Exam]] = defaultdict(list)
    for exam in exams:
        if exam.pattern and ("md" in exam.values or "vfi" in exam.values):
            groups[Pattern.P24_2 if exam.pattern is Pattern.P24_2C else exam.pattern].append(exam)
    return _reported_trends(["md", "vfi"], groups)


def scanner(exam: Exam) -> str:
    """The same for every spelling of one device's name."""
    return " ".join((exam.device or "").split()).casefold()


def oct_trends(exams: Iterable[Exam]) -> list[Trend]:
    """Each thickness on each device: two devices read the same eye several micrometres apart."""
    groups: dict[str, list[Exam]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for exam in exams:
        if not exam.values.keys().isdisjoint(_THICKNESSES):
            device = " ".join((exam.device or "").split())
            groups[spellings.setdefault(scanner(exam), device)].append(exam)
    return _reported_trends(_THICKNESSES, groups)


def pointwise(series: Series) -> Pointwise | None:
    years = years_since_first(series.exams)
    if len(years) < FEWEST_TESTS or years[-1] < SHORTEST_YEARS:
        return None
    lines = fit_lines(years, series.indices.td)
    return Pointwise(series, lines.slope, lines.p, point_changes(lines))
