"""Scores what was said of an eye against the tests that arrived afterwards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from gateway.record.results import Result
from ml.clinical.exams import DAYS_PER_YEAR, Exam, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.indices import as_24_2, total_deviation
from ml.clinical.norms import normal
from ml.clinical.regression import FEWEST_TESTS, fit_lines
from ml.clinical.surface import Floats
from ml.clinical.trends import ESTABLISHED_TESTS, ESTABLISHED_YEARS
from ml.models.places import CENTRE, averaging, defect, distances
from ml.results import Assessment, PointIntervals
from ml.results.model_table import RAPID_DB_PER_YEAR
from ml.selection import Selection

# A later test is scored once for each horizon, by the forecast that was made nearest to that long before it.
HORIZONS = {"1 year": (0.25, 1.0, 1.5), "2 years": (1.5, 2.0, 3.5), "5 years": (3.5, 5.0, 5.5)}
_CENTRAL_DAYS = 366
_TO_CENTRE = averaging(distances(CENTRE, np.array(GRIDS[Pattern.P24_2], float)).clip(min=0.1) ** -4)


class Target(StrEnum):
    MD = "md"
    POINTS = "points"
    CENTRAL = "central"


class Event(StrEnum):
    RAPID = "rapid"  # by the slope of the whole series, which is what the model was fitted to
    RAPID_LATER = "rapid-later"  # by the slope of the unseen fields alone
    CENTRAL_DEFECT = "central-defect"


class ScoredForecast(NamedTuple):
    """One prediction of one test. Errors are absolute, in dB, and averaged over the points."""

    target: Target
    horizon: str
    error: float
    baseline: float  # of the last test before it
    regression: float  # of a plain line through the tests before it; NaN where there were too few
    covered: float


class ScoredRisk(NamedTuple):
    event: Event
    probability: float
    happened: bool


class Scorer:
    """One eye. `md` has a value for each of the selection's fields, on the scale that the models follow."""

    def __init__(self, chosen: Selection, md: Floats, results: Sequence[Result]) -> None:
        self._chosen, self._md = chosen, md
        self._days = np.array([exam.day.toordinal() for exam in chosen.fields])
        # The first word on each state of the eye: what a clinician saw at the time.
        first = {tuple(result.basis): result for result in reversed(results) if not result.withdrawn}
        self._said = [
            (found, found.last_field, {name.rpartition("-")[2] for name in result.basis})
            for result in first.values()
            if (found := result.assessment).last_field
        ]
        self._comparable = [
            (found, day, seen)
            for found, day, seen in self._said
            if (found.pattern, found.device_md) == (chosen.scale, chosen.device_md)
            and any(exam.day == day for exam in chosen.fields)
        ]

    def scores(self) -> Iterator[ScoredForecast | ScoredRisk]:
        for index, exam in enumerate(self._chosen.fields):
            for horizon, (shortest, usual, longest) in HORIZONS.items():
                made = [
                    (abs(years - usual), years, found, day)
                    for found, day, seen in self._comparable
                    if shortest <= (years := (exam.day - day).days / DAYS_PER_YEAR) < longest
                    and exam.id not in seen
                    and not self._operated(day, exam.day)
                ]
                if made:
                    yield from self._forecast(index, horizon, *min(made, key=lambda one: one[0])[1:])
        yield from self._rapid(Event.RAPID)
        yield from self._rapid(Event.RAPID_LATER)
        central = [score for exam in self._chosen.ten_twos for score in self._central(exam)]
        yield from (score for score in central if isinstance(score, ScoredForecast))
        yield from [score for score in central if isinstance(score, ScoredRisk)][:1]

    def _operated(self, start: date, end: date) -> bool:
        return any(start <= surgery.day < end for surgery in self._chosen.history.surgeries)

    def _forecast(
        self, index: int, horizon: str, years: float, found: Assessment, day: date
    ) -> Iterator[ScoredForecast]:
        known, md = int(np.searchsorted(self._days, day.toordinal(), "right")), self._md
        ahead = [forecast.years for forecast in found.forecast]
        intervals = np.array([(f.md.estimate, f.md.low, f.md.high) for f in found.forecast])
        estimate, low, high = _at(years, ahead, intervals)
        line = fit_lines((self._days[:known] - self._days[index]) / DAYS_PER_YEAR, md[:known])
        guesses = np.array([estimate, md[known - 1], line.intercept])
        error, baseline, regression = np.abs(guesses - md[index]).tolist()
        yield ScoredForecast(
            target=Target.MD,
            horizon=horizon,
            error=error,
            baseline=baseline,
            regression=regression,
            covered=float(low <= md[index] <= high),
        )

        measured, last = (_wide(self._chosen.fields[at]) for at in (index, known - 1))
        points = [_array(forecast.sensitivity) for forecast in found.forecast if forecast.sensitivity]
        if points and measured is not None and last is not None:
            yield from _points(Target.POINTS, horizon, _at(years, ahead, np.array(points)), measured, last)

    def _rapid(self, event: Event) -> Iterator[ScoredRisk]:
        """Once for each eye, from the middle of its predictions, or a long series would count often."""
        judged = []
        for found, day, _ in sorted(self._comparable, key=lambda said: said[1]):
            unseen = int(np.searchsorted(self._days, day.toordinal(), "right"))
            start = unseen if event is Event.RAPID_LATER else 0
            days = self._days[start:]
            if (
                found.rapid_worsening
                and len(self._days) - unseen >= FEWEST_TESTS
                and len(days) >= ESTABLISHED_TESTS
                and days[-1] - days[0] >= ESTABLISHED_YEARS * DAYS_PER_YEAR
                and not self._operated(day, self._chosen.fields[-1].day)
            ):
                judged.append((found.rapid_worsening.probability, start))
        if judged:
            probability, start = judged[len(judged) // 2]
            slope = fit_lines(self._days[start:] / DAYS_PER_YEAR, self._md[start:]).slope
            yield ScoredRisk(event, probability, bool(slope < RAPID_DB_PER_YEAR))

    def _central(self, exam: Exam) -> Iterator[ScoredForecast | ScoredRisk]:
        made = [
            (day, found.central_field, seen)
            for found, day, seen in self._said
            if found.central_field and exam.id not in seen and 0 <= (exam.day - day).days <= _CENTRAL_DAYS
        ]
        if not made or not exam.sensitivity:
            return
        _, centre, seen = max(made, key=lambda said: said[0])
        measured, age = np.array(exam.sensitivity, float).clip(min=0), self._age(exam)
        if (plain := self._plain_centre(seen, age)) is not None:
            yield from _points(Target.CENTRAL, "", _array(centre.sensitivity), measured, plain)
        if not np.isnan(found := defect(total_deviation(Pattern.P10_2, measured, age))):
            yield ScoredRisk(Event.CENTRAL_DEFECT, centre.probability, bool(found))

    def _age(self, exam: Exam) -> float:
        age = self._chosen.history.age(exam.day)
        return np.nan if age is None else age

    def _plain_centre(self, seen: set[str], age: float) -> Floats | None:
        """The last real 10-2; failing that, the last 24-2's deviations, interpolated."""
        for exam in reversed(self._chosen.ten_twos):
            if exam.id in seen and exam.sensitivity:
                return np.array(exam.sensitivity, float).clip(min=0)
        for exam in reversed(self._chosen.fields):
            if exam.id in seen and (wide := _wide(exam)) is not None:
                td = total_deviation(Pattern.P24_2, wide, self._age(exam))
                spread = np.nan_to_num(td) @ _TO_CENTRE / (~np.isnan(td) @ _TO_CENTRE)
                return (normal(Pattern.P10_2, age) + spread).clip(min=0)
        return None


def _array(points: PointIntervals) -> Floats:
    return np.array([points.estimate, points.low, points.high], float)


def _wide(exam: Exam) -> Floats | None:
    if not exam.sensitivity or exam.pattern in (None, Pattern.P10_2, Pattern.G1):
        return None
    return as_24_2(exam.pattern or Pattern.P24_2, np.array(exam.sensitivity, float)).clip(min=0)


def _at(years: float, horizons: list[float], forecasts: Floats) -> Floats:
    """Between two stored horizons, their blend; outside them, the nearest."""
    weights = [np.interp(years, horizons, one) for one in np.eye(len(horizons))]
    return np.tensordot(weights, forecasts, 1)


def _points(
    target: Target, horizon: str, predicted: Floats, measured: Floats, plain: Floats
) -> Iterator[ScoredForecast]:
    known = ~np.isnan(predicted[0] + measured + plain)
    if known.any():
        (estimate, low, high), measured, plain = predicted[:, known], measured[known], plain[known]
        errors = float(np.abs(estimate - measured).mean()), float(np.abs(plain - measured).mean())
        # The blend of two equal limits can differ from them by rounding.
        inside = (low - 1e-6 <= measured) & (measured <= high + 1e-6)
        yield ScoredForecast(target, horizon, *errors, np.nan, float(inside.mean()))


def inputs(chosen: Selection, md: Floats) -> dict[str, list[tuple[date, float]]]:
    """What the models read of this eye, test by test, for watching drift. A share is 0 or 100."""
    read = defaultdict(list)
    for exam, value in zip(chosen.fields, md.tolist(), strict=True):
        read["md"].append((exam.day, value))
    for exam in chosen.history.exams:
        values = {name: exam.values.get(name) for name in ("false_positive_pct", "iop", "rnfl_mean")}
        if exam.pattern:
            values["age"] = chosen.history.age(exam.day)
            values["with_points"] = 100 * bool(exam.sensitivity or exam.total_deviation)
            values["other_pattern"] = 100 * (exam.pattern not in (Pattern.P24_2, Pattern.P10_2))
            values["sita_faster"] = 100 * (exam.strategy is Strategy.SITA_FASTER)
        for name, found in values.items():
            if found is not None:
                read[name].append((exam.day, found))
    return read
