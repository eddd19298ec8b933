"""From whole histories to cases: some of an eye's tests as the input, and the later ones as the answer."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from ml.clinical.exams import Exam, History
from ml.clinical.grids import Pattern
from ml.clinical.surface import Floats
from ml.models.encode import encode
from ml.models.places import WIDE, wide_normal
from ml.models.predictor import MAX_HORIZON_YEARS
from ml.selection import Selection, has_points, select

Patients = list[tuple[str, History]]  # each eye, under its patient's id
LATER_TESTS = 5
LABEL_TESTS = 5  # a slope over fewer tests is too noisy to call an eye rapid
_INDICES = ("md", "psd", "vfi")


class Course(NamedTuple):
    """One eye's usable series, read one way."""

    patient: str
    chosen: Selection
    years: Floats  # (tests,)
    md: Floats
    sensitivity: Floats  # (tests, 52), NaN without points


class Case(NamedTuple):
    course: Course
    seen: list[int]  # the tests that the models get
    chosen: Selection

    @property
    def from_first_test(self) -> bool:
        """The series as the clinic had it one day, and not a thinned or shortened copy."""
        return self.seen[-1] == len(self.seen) - 1


class Answers(NamedTuple):
    """One row a case. NaN where there is no answer."""

    years: Floats  # (cases, LATER_TESTS) ahead
    md: Floats
    sensitivity: Floats  # (cases, LATER_TESTS, 52)
    slope: Floats  # (cases,) of MD, from the first test seen to the last of all
    later_slope: Floats  # over the unseen tests alone, if there are three


def without_indices(exam: Exam) -> Exam:
    return replace(exam, values={name: value for name, value in exam.values.items() if name not in _INDICES})


def without_points(exam: Exam) -> Exam:
    return replace(exam, sensitivity=None, total_deviation=None)


def _joined(exams: Iterable[Exam]) -> Iterator[Exam]:
    """One file may hold a test's points and another its indices."""
    for _, same_day in groupby(exams, key=lambda exam: exam.day):
        tests = list(same_day)
        pointed = [exam for exam in tests if has_points(exam)]
        bare = [exam for exam in tests if "md" in exam.values and not has_points(exam)]
        if len(pointed) == len(bare) == 1 and pointed[0].pattern is bare[0].pattern:
            tests = [exam for exam in tests if exam is not bare[0] and exam is not pointed[0]]
            tests.append(replace(pointed[0], values=bare[0].values | pointed[0].values))
        yield from tests


def _readings(history: History) -> Iterator[History]:
    """An eye as different hospitals would send it: points alone, indices alone, and both."""
    exams = tuple(_joined(history.exams))
    pointed, indexed = any(map(has_points, exams)), any("md" in exam.values for exam in exams)
    yield replace(history, exams=exams)
    if pointed and indexed:
        yield replace(history, exams=tuple(map(without_indices, exams)))
        yield replace(history, exams=tuple(map(without_points, exams)))


def courses(patients: Patients, scale: Pattern = Pattern.P24_2) -> list[Course]:
    chosen = [
        (patient, selection)
        for patient, history in patients
        for selection in map(select, _readings(history))
        if selection.scale is scale and not selection.only_unreliable
    ]
    found = []
    for start in range(0, len(chosen), 2000):
        part = chosen[start : start + 2000]
        batch = encode([selection for _, selection in part])
        tests, fields = batch.tests, batch.fields
        sensitivity = np.full((len(tests.eye), len(WIDE)), np.nan)
        read = (fields.td + wide_normal(batch.eyes.age[fields.eye] + fields.years)).clip(0).round(6)
        pointed = [has_points(exam) for _, selection in part for exam in selection.fields]
        if scale is Pattern.P24_2:
            sensitivity[pointed] = np.where(fields.measured > 0, read, np.nan)
        ends = np.flatnonzero(np.diff(tests.eye)) + 1
        columns = (np.split(column, ends) for column in (tests.years, tests.md, sensitivity))
        found += [Course(*eye, *series) for eye, *series in zip(part, *columns, strict=True)]
    return found


def cut(course: Course, seen: Iterable[int]) -> Case:
    """Nothing that was measured after the last test seen reaches the input."""
    seen, chosen = list(seen), course.chosen
    today = chosen.fields[seen[-1]].day
    known = chosen._replace(
        fields=[chosen.fields[test] for test in seen],
        ten_twos=[exam for exam in chosen.ten_twos if exam.day <= today],
        scans=[scan for scan in chosen.scans if scan[0].day <= today],
        others=[exam for exam in chosen.others if exam.day <= today],
    )
    return Case(course, seen, known)


def with_gaps(rng: Generator, chosen: Selection) -> Selection:
    """The gaps that real records have: no birth date, no PSD, points for some tests only."""
    luck, fields = rng.random(3), chosen.fields
    if luck[0] < 0.08 and not has_points(chosen.fields[-1]):
        chosen = chosen._replace(history=replace(chosen.history, birth_date=None))
    if luck[1] < 0.12 and chosen.device_md:
        fields = [replace(exam, values={"md": exam.values["md"]}) for exam in fields]
    if luck[2] < 0.2 and chosen.device_md:
        fields = [without_points(exam) if rng.random() < 0.4 else exam for exam in fields]
    return chosen._replace(fields=fields)


def windows(rng: Generator, eyes: Iterable[Course], extra: int) -> list[Case]:
    """Each series up to each test but its last, and up to `extra` copies that start later or skip tests."""
    cases = []
    for course in eyes:
        tests = len(course.years)
        cases += [cut(course, range(stop)) for stop in range(1, min(tests, 24))]
        drawn = set()
        for _ in range(extra * (tests > 2)):
            last = int(rng.integers(1, tests - 1))
            start = int(rng.integers(0, last + 1))
            drawn.add((*(test for test in range(start, last) if rng.random() < 0.8), last))
        copies = [cut(course, seen) for seen in sorted(drawn) if len(seen) <= seen[-1]]
        cases += [case._replace(chosen=with_gaps(rng, case.chosen)) for case in copies]
    return cases


def slope(years: Floats, md: Floats) -> float:
    centred = years - years.mean()
    return float(centred @ md / (centred @ centred)) if years[-1] > years[0] else np.nan


def answers(cases: list[Case]) -> Answers:
    count = len(cases)
    shapes = (count, LATER_TESTS), (count, LATER_TESTS), (count, LATER_TESTS, len(WIDE)), count, count
    found = Answers(*(np.full(shape, np.nan) for shape in shapes))
    for row, (course, seen, _) in enumerate(cases):
        years, md, after = course.years, course.md, seen[-1] + 1
        ahead = years[after:] - years[seen[-1]]
        later = np.flatnonzero(ahead <= MAX_HORIZON_YEARS)
        later = later[:: -(-len(later) // LATER_TESTS) or 1]
        found.years[row, : len(later)] = ahead[later]
        found.md[row, : len(later)] = md[after + later]
        found.sensitivity[row, : len(later)] = course.sensitivity[after + later]
        whole = [*seen, *range(after, len(years))]
        if len(whole) >= LABEL_TESTS and len(ahead) >= 2:
            found.slope[row] = slope(years[whole], md[whole])
        if len(ahead) >= 3:
            found.later_slope[row] = slope(years[after:], md[after:])
    return found
