"""Sorts an eye's fields into series whose values may share a trend line."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ml.clinical.exams import DAYS_PER_YEAR, OFF_SCALE, Exam, History, Points
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.indices import Indices, as_24_2, from_total_deviation, total_deviation
from ml.clinical.norms import REFERENCE_AGE, normal
from ml.clinical.surface import Floats

_HOLD_A_24_2 = (Pattern.P24_2C, Pattern.P30_2)


class Source(StrEnum):
    """Whose normal values stand behind a number. Two sources differ by a dB or two in the same eye."""

    RECOMPUTED = "recomputed"  # from sensitivities, under Isopter's norms
    DEVICE_POINTS = "device deviations"  # from the device's total deviations
    DEVICE = "device"  # the device's own index


class Series(NamedTuple):
    pattern: Pattern
    source: Source
    exams: list[Exam]
    normal: Floats  # (tests, points)
    indices: Indices

    @property
    def sensitivity(self) -> Floats:
        return self.normal + self.indices.td


def years_since_first(exams: Sequence[Exam]) -> Floats:
    days = np.array([exam.day.toordinal() for exam in exams])
    years: Floats = (days - days[0]) / DAYS_PER_YEAR
    return years


def is_standard(exam: Exam) -> bool:
    """Whether this is a white size III threshold test, the only kind that the norms describe."""
    size = exam.values.get("stimulus_size", 3)
    return exam.strategy not in OFF_SCALE and size == 3


def points_of(exam: Exam, source: Source) -> Points | None:
    points = exam.sensitivity if source is Source.RECOMPUTED else exam.total_deviation
    return points if points and (points[0] is not None or points.count(None) < len(points)) else None


def trend_pattern(pattern: Pattern) -> Pattern:
    return Pattern.P24_2 if pattern in _HOLD_A_24_2 else pattern


def _ages(history: History, exams: Sequence[Exam]) -> Floats:
    """An eye with no birth date still ages, or its ageing would read as loss."""
    last = history.exams[-1].day
    age = history.age(last)
    days = np.array([(exam.day - last).days for exam in exams])
    ages: Floats = (REFERENCE_AGE if age is None else age) + days / DAYS_PER_YEAR
    return ages


def series_of(history: History, exams: list[Exam], pattern: Pattern, source: Source) -> Series:
    """The deviations and indices of exams that all have this source's points, read on one pattern."""
    points = np.empty((len(exams), len(GRIDS[pattern])))
    for test, exam in enumerate(exams):
        row = np.array(points_of(exam, source), float)
        points[test] = as_24_2(exam.pattern, row) if exam.pattern and exam.pattern is not pattern else row
    ages = _ages(history, exams)
    td = total_deviation(pattern, points, ages) if source is Source.RECOMPUTED else points
    return Series(pattern, source, exams, normal(pattern, ages), from_total_deviation(pattern, td, ages))


def point_series(history: History, exams: Iterable[Exam]) -> list[Series]:
    """Every series of point values in these exams, longest first. A 24-2C or a 30-2 is read as a 24-2."""
    groups: dict[tuple[Pattern, Source], list[Exam]] = defaultdict(list)
    for exam in exams:
        for source in Source.RECOMPUTED, Source.DEVICE_POINTS:
            if exam.pattern and points_of(exam, source):
                groups[trend_pattern(exam.pattern), source].append(exam)
    found = [
        series_of(history, group, pattern, source)
        for (pattern, source), group in groups.items()
        # The device's deviations add nothing where the same tests have sensitivities.
        if source is Source.RECOMPUTED or not all(points_of(exam, Source.RECOMPUTED) for exam in group)
    ]
    return sorted(found, key=lambda series: (-len(series.exams), series.source is not Source.RECOMPUTED))
