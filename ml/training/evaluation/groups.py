"""What the parts of an evaluation share."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ml.clinical.exams import History, Sex
from ml.results import Assessment
from ml.training.cases import Course

Mask = NDArray[np.bool_]


def as_it_was(course: Course, tests: int) -> History:
    """The history on the day of the eye's `tests`th field."""
    history, today = course.chosen.history, course.chosen.fields[tests - 1].day
    exams, fellow = (tuple(e for e in eye if e.day <= today) for eye in (history.exams, history.fellow))
    return replace(history, exams=exams, fellow=fellow)


def once_each(eyes: Iterable[Course]) -> list[Course]:
    """One reading of each eye: the first, which is the eye as it was given."""
    first: dict[object, Course] = {}
    for course in eyes:
        first.setdefault((course.patient, course.chosen.history.eye), course)
    return list(first.values())


def subgroups(histories: Sequence[History], assessments: Sequence[Assessment]) -> dict[str, Mask]:
    """By severity, age and sex, as they were known at the time. Empty groups are left out."""
    md = np.array([found.md.estimate if found.md else None for found in assessments], float)
    age = np.array([history.age(history.exams[-1].day) for history in histories], float)
    groups = {
        "MD above -6": md > -6,
        "MD -6 to -12": (md <= -6) & (md > -12),
        "MD -12 or worse": md <= -12,
        "Under 60": age < 60,
        "60 to 74": (age >= 60) & (age < 75),
        "75 or over": age >= 75,
        "Female": np.array([history.sex is Sex.FEMALE for history in histories]),
        "Male": np.array([history.sex is Sex.MALE for history in histories]),
    }
    return {name: group for name, group in groups.items() if group.any()}


def percent(among: Mask, of: Mask | None = None) -> str:
    chosen = among if of is None else among[of]
    return f"{chosen.mean():.1%}" if len(chosen) else "-"
