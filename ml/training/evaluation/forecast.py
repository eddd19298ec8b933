"""Forecasts of points and MD, against the tests that followed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ml.assess import assess
from ml.clinical.exams import MEASURES, History, Kind
from ml.clinical.surface import Floats
from ml.models.bundle import ModelBundle
from ml.models.places import SEEING
from ml.models.reconcile import MILESTONE_YEARS, MILESTONES_DB
from ml.results import Assessment
from ml.results.model_table import RAPID_DB_PER_YEAR
from ml.selection import has_points
from ml.training.cases import Course, slope
from ml.training.evaluation.groups import Mask, as_it_was, once_each, subgroups
from ml.training.figures import Bootstrap, Cell, Table, figure
from ml.training.tables import points_only

_HORIZONS = (0.25, 1, 2, 3, 4, 5)
MODEL, LAST_TEST, MEAN, LINE, COVERAGE, INTERVAL_SCORE = range(6)


class Errors(NamedTuple):
    """One row a later test."""

    patients: list[str]
    years: Floats
    scores: Floats  # (tests, 6): the columns above
    groups: dict[str, Mask]


def _curves(found: Assessment, points: bool) -> Floats:
    """(horizons, estimate and low and high, 52 or 1)"""
    if points:
        fields = [f.sensitivity for f in found.forecast if f.sensitivity]
        return np.array([[part.estimate, part.low, part.high] for part in fields], float)[..., SEEING]
    return np.array([[f.md.estimate, f.md.low, f.md.high] for f in found.forecast])[..., None]


def _later_tests(
    course: Course, tests: int, found: Assessment, points: bool
) -> Iterator[tuple[float, list[float]]]:
    values, years = (
        course.sensitivity if points else course.md[:, None],
        course.years - course.years[tests - 1],
    )
    curves, seen, mean = _curves(found, points), values[:tests], values[:tests].mean(axis=0)
    centred = years[:tests] - years[:tests].mean()
    rate = centred @ seen / (centred @ centred + 1e-9)
    for ahead, truth in zip(years[tests:], values[tests:], strict=True):
        known = ~np.isnan(truth + mean)
        if ahead <= _HORIZONS[-1] and known.any():
            blend = np.array([np.interp(ahead, _HORIZONS, unit) for unit in np.eye(len(_HORIZONS))])
            estimate, low, high = np.tensordot(blend, curves, 1)
            line = (mean + rate * (ahead - years[:tests].mean())).clip(*((0, 40) if points else (-35, 5)))
            misses = (low - truth).clip(0) + (truth - high).clip(0)
            errors = np.abs(np.array([estimate, seen[-1], mean, line]) - truth)
            yield (
                ahead,
                np.vstack([errors, misses < 1e-6, high - low + 20 * misses])[:, known].mean(axis=1).tolist(),
            )


def _errors(
    eyes: list[Course], histories: list[History], tests: int, bundle: ModelBundle, points: bool
) -> Errors | None:
    assessments = assess(histories, bundle, _HORIZONS)
    rows = [
        (eye, ahead, scores)
        for eye, (course, found) in enumerate(zip(eyes, assessments, strict=True))
        for ahead, scores in _later_tests(course, tests, found, points)
    ]
    if not rows:
        return None
    eye, years, scores = map(np.array, zip(*rows, strict=True))
    worsening = np.array([slope(course.years, course.md) < RAPID_DB_PER_YEAR for course in eyes])
    groups = {"All": np.ones(len(eyes), bool), "Worsening": worsening} | subgroups(histories, assessments)
    groups = {name: group[eye] for name, group in groups.items() if group[eye].any()}
    return Errors([eyes[row].patient for row in eye], years, scores, groups)


def score(eyes: list[Course], bundle: ModelBundle) -> dict[str, Errors]:
    scored = {}
    for what, pool in (
        ("Points", [c for c in points_only(eyes) if has_points(c.chosen.fields[0])]),
        ("MD", once_each(eyes)),
    ):
        for tests in (1, 3) if what == "Points" else (1, 3, 6):
            longer = [course for course in pool if len(course.years) > tests]
            histories = [as_it_was(course, tests) for course in longer]
            if errors := _errors(longer, histories, tests, bundle, what == "Points"):
                scored[f"{what} from {tests} field{'s' * (tests > 1)}"] = errors
    return scored


def tables(scored: dict[str, Errors]) -> Iterator[Table]:
    columns = [
        "Eyes",
        "Tests",
        "Isopter",
        "Last test",
        "Mean of tests",
        "Regression",
        "Isopter over the mean",
    ]
    for name, errors in scored.items():
        resampling = Bootstrap(errors.patients)
        rows: dict[str, list[Cell]] = {}
        for group, among in errors.groups.items():
            means = resampling.means(errors.scores, among)
            ratio, coverage = f"{figure(means[:, MODEL] / means[:, MEAN]):.3f}", f"{means[0, COVERAGE]:.1%}"
            rows[group] = [int(among.sum()), *means[0, :COVERAGE], ratio, coverage, means[0, INTERVAL_SCORE]]
        yield Table(f"{name}, up to five years ahead", [*columns, "Coverage", "Interval score"], dict(rows))


def milestones(eyes: list[Course], bundle: ModelBundle) -> Table:
    """A test's MD stands in for the true one, so noise alone takes a few eyes past a limit."""
    followed = [
        (course, course.md[near].mean())
        for course in once_each(eyes)
        if len(course.years) > 3
        and (near := np.abs(course.years - course.years[2] - MILESTONE_YEARS) <= 1).any()
    ]
    assessments = assess([as_it_was(course, 3) for course, _ in followed], bundle)
    rows: dict[str, list[Cell]] = {}
    for number, limit in enumerate(MILESTONES_DB):
        risks = [
            (found.milestones[number].probability, then <= limit)
            for (course, then), found in zip(followed, assessments, strict=True)
            if course.md[:3].mean() > limit
        ]
        if risks:
            chance, reached = np.array(risks).T
            brier, plain = np.mean((chance - reached) ** 2), reached.var()
            rows[f"{limit:.0f} dB"] = [len(risks), chance.mean(), reached.mean(), brier, plain]
    columns = [
        "MD",
        "Eyes above it",
        "Mean chance",
        "Share that reached it",
        "Brier score",
        "Brier of the share",
    ]
    return Table("Reaching an MD within five years, from 3 fields", columns, dict(rows), 3)


def _fields_alone(history: History) -> History:
    exams = (
        replace(
            exam, values={name: v for name, v in exam.values.items() if MEASURES[name].kind is Kind.FIELD}
        )
        for exam in history.exams
        if exam.pattern
    )
    return replace(history, exams=tuple(exams))


def other_inputs(eyes: list[Course], bundle: ModelBundle) -> Table:
    rows: dict[str, list[Cell]] = {}
    for tests in 1, 2:
        longer = [course for course in once_each(eyes) if course.chosen.others and len(course.years) > tests]
        whole = [as_it_was(course, tests) for course in longer]
        both, alone = (
            _errors(longer, given, tests, bundle, False) for given in (whole, [*map(_fields_alone, whole)])
        )
        if both and alone:
            errors = np.column_stack([both.scores[:, MODEL], alone.scores[:, MODEL], both.scores[:, MEAN]])
            means = Bootstrap(both.patients).means(errors)
            rows[str(tests)] = [len(errors), *means[0], figure(means[:, 0] - means[:, 1])]
    columns = ["Fields", "Tests", "With them", "Without", "Mean of tests", "With less without"]
    return Table("MD forecasts with and without OCT and clinical values", columns, dict(rows), 3)
