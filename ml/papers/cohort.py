"""Picks out of a set of histories the eyes that a paper would have enrolled."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ml.clinical.exams import Exam, History
from ml.clinical.grids import Pattern
from ml.clinical.norms import REFERENCE_AGE
from ml.clinical.series import Series, is_standard, point_series, years_since_first
from ml.clinical.surface import Floats
from ml.errors import IsopterError

Patient = tuple[str, History]  # a patient's id, and one of their eyes
FEWEST_CASES = 10


class Followed(NamedTuple):
    patient: str
    history: History
    series: Series  # the longest of the wide field
    years: Floats  # since its first test
    age: float  # at its first test


def usable(history: History, reliable: Callable[[Exam], bool]) -> list[Exam]:
    return [e for e in history.exams if e.id not in history.excluded and is_standard(e) and reliable(e)]


def followed(
    patients: Iterable[Patient], tests: int, reliable: Callable[[Exam], bool] = lambda _: True
) -> list[Followed]:
    """The eyes with at least this many reliable wide fields that have their points."""
    found = []
    for patient, history in patients:
        fields = [exam for exam in usable(history, reliable) if exam.pattern is not Pattern.P10_2]
        for series in point_series(history, fields)[:1]:
            if len(series.exams) >= tests:
                age = history.age(series.exams[0].day) or REFERENCE_AGE
                found.append(Followed(patient, history, series, years_since_first(series.exams), age))
    return found


def require(count: int, what: str) -> None:
    if count < FEWEST_CASES:
        raise IsopterError(f"This paper needs at least {FEWEST_CASES} {what}, and the data has {count}.")
