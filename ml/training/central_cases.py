"""Cases for the 10-2 model: real pairs, real fields with their centre hidden, and simulated pairs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from ml.clinical.exams import Exam, Eye, History
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.surface import Floats
from ml.models.encode import central_deviations, deviations
from ml.models.places import central_normal
from ml.selection import Selection, has_points, select
from ml.simulate import cohort, fields
from ml.training.cases import Course, cut, without_indices, without_points

PAIR_WITHIN_DAYS = 30
_HIDDEN = {
    Pattern.P24_2: [i for i, (x, y) in enumerate(GRIDS[Pattern.P24_2]) if abs(x) == abs(y) == 3],
    # The G1 points that stand for none of the 24-2's.
    Pattern.G1: [i for i, (x, y) in enumerate(GRIDS[Pattern.G1]) if abs(x) == abs(y) <= 2],
}
_G1_CENTRE = [i for i, (x, y) in enumerate(GRIDS[Pattern.G1]) if x * x + y * y <= 90]
_24_2C_ONLY = np.array([place not in GRIDS[Pattern.P24_2] for place in GRIDS[Pattern.P24_2C]])
_24_2C_IN_10_2 = [
    GRIDS[Pattern.P10_2].index(p) for p in GRIDS[Pattern.P24_2C] if p not in GRIDS[Pattern.P24_2]
]


class CentralCase(NamedTuple):
    chosen: Selection
    sensitivity: Floats  # (68,) NaN where the answer is unknown


def _centre(exam: Exam, history: History) -> Floats:
    """(68,) on a Humphrey's scale."""
    pattern, age = exam.pattern or Pattern.P24_2, np.array([history.age(exam.day)], float)
    read = central_deviations(pattern, deviations(pattern, [exam], age), age) + central_normal(age)
    centre: Floats = read[0].clip(0).round(6)
    return centre


def _blank(exam: Exam, hidden: Sequence[int]) -> Exam:
    points = list(exam.sensitivity or exam.total_deviation or ())
    for place in hidden:
        points[place] = None
    name = "sensitivity" if exam.sensitivity else "total_deviation"
    return replace(without_points(without_indices(exam)), **{name: tuple(points)})


def hide_centre(exam: Exam, history: History, also: Sequence[int] = ()) -> CentralCase:
    """One 24-2 without the four points that it shares with the 10-2, or one G1 without its innermost."""
    shown = _blank(exam, [*_HIDDEN[exam.pattern or Pattern.P24_2], *also])
    answer = np.where(np.isnan(_centre(shown, history)), _centre(exam, history), np.nan)
    return CentralCase(select(History(history.eye, (shown,), history.birth_date, history.sex)), answer)


def hidden_centres(eyes: Iterable[Course], rng: Generator | None = None) -> list[CentralCase]:
    """With `rng`, each G1 field also loses some more of its central points."""
    cases = []
    for course in eyes:
        for exam in course.chosen.fields:
            if exam.pattern in _HIDDEN and has_points(exam):
                more = [i for i in _G1_CENTRE if rng and exam.pattern is Pattern.G1 and rng.random() < 0.5]
                cases.append(hide_centre(exam, course.chosen.history, more))
    return cases


def next_centres(eyes: Iterable[Course]) -> list[CentralCase]:
    """The centre of a 24-2 within a year stands in for a 10-2 at the four places that they share."""
    return [
        CentralCase(
            cut(course, range(test)).chosen, _centre(course.chosen.fields[test], course.chosen.history)
        )
        for course in eyes
        for test in range(1, len(course.years))
        if course.years[test] - course.years[test - 1] <= 1 and has_points(course.chosen.fields[test])
    ]


def real_pairs(eyes: Iterable[Course]) -> list[CentralCase]:
    cases = []
    for course in eyes:
        chosen = course.chosen
        for ten_two in filter(has_points, chosen.ten_twos):
            apart = [abs((exam.day - ten_two.day).days) for exam in chosen.fields]
            test = int(np.argmin(apart))
            if apart[test] <= PAIR_WITHIN_DAYS and has_points(chosen.fields[test]):
                before = cut(course, range(test + 1)).chosen
                earlier = [exam for exam in before.ten_twos if exam.day < ten_two.day]
                cases.append(CentralCase(before._replace(ten_twos=earlier), _centre(ten_two, chosen.history)))
    return cases


def _as_24_2c(wide: Floats, central: Floats) -> Floats:
    points = np.empty(len(_24_2C_ONLY))
    points[~_24_2C_ONLY], points[_24_2C_ONLY] = cohort.on_grid(wide), central[_24_2C_IN_10_2]
    return points


def simulated_pairs(rng: Generator, eyes: fields.Eyes, tests: int) -> list[CentralCase]:
    """24-2s, with 10-2s or 24-2Cs among or instead of them. The answer is a new 10-2 on the last day."""
    years = fields.schedule(rng, len(eyes.age), tests)
    wide, central = cohort.wide_tests(rng, eyes, years), cohort.central_tests(rng, eyes, years)
    truth = cohort.central_tests(rng, eyes, years)[:, -1]
    kinds = rng.choice(["24-2", "both", "24-2C", "10-2"], len(years), p=[0.55, 0.25, 0.1, 0.1])
    cases = []
    for eye, kind in enumerate(kinds):
        exams = []
        for test, when in enumerate(years[eye]):
            read = {Pattern.P24_2: wide[eye, test]} if kind in ("24-2", "both") else {}
            if kind == "24-2C":
                read[Pattern.P24_2C] = _as_24_2c(wide[eye, test], central[eye, test])
            if kind == "10-2" or (kind == "both" and rng.random() < 1.5 / tests):
                read[Pattern.P10_2] = central[eye, test]
            exams += [
                Exam(Eye.OD, cohort.day(when), pattern=pattern, sensitivity=cohort.as_points(points))
                for pattern, points in read.items()
            ]
        history = History(Eye.OD, tuple(exams), cohort.day(-eyes.age[eye]))
        cases.append(CentralCase(select(history), truth[eye]))
    return cases
