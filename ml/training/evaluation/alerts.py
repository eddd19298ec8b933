"""How often each flag is raised on real eyes, and on the same eyes with their tests shuffled."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from ml.assess import assess
from ml.clinical.exams import History
from ml.models.bundle import ModelBundle
from ml.results import Assessment, FlagCode
from ml.selection import Selection
from ml.training.cases import Course, Patients
from ml.training.evaluation.groups import Mask, once_each
from ml.training.figures import Cell, Table

_OF_A_TREND = (
    FlagCode.PROGRESSION,
    FlagCode.ACCELERATION,
    FlagCode.RAPID_WORSENING,
    FlagCode.POSSIBLY_CATARACT,
)


def raised(assessments: Sequence[Assessment], *codes: FlagCode) -> Mask:
    return np.array([any(flag.code in codes for flag in found.flags) for found in assessments], bool)


def shuffled(rng: Generator, chosen: Selection) -> History:
    """The eye's own fields in a random order on the same dates. Any real change becomes more noise."""
    fields = [chosen.fields[test] for test in rng.permutation(len(chosen.fields))]
    exams = tuple(replace(exam, day=dated.day) for exam, dated in zip(fields, chosen.fields, strict=True))
    return History(chosen.history.eye, exams, chosen.history.birth_date)


def tables(patients: Patients, eyes: list[Course], bundle: ModelBundle, seed: int) -> Iterator[Table]:
    rng, real = np.random.default_rng(seed), assess([history for _, history in patients], bundle)
    series = [course.chosen for course in once_each(eyes) if len(course.years) >= 5]
    stable = assess([shuffled(rng, chosen) for chosen in series for _ in range(5)], bundle)
    rows: dict[str, list[Cell]] = {
        code: [
            100 * raised(real, code).mean(),
            100 * raised(stable, code).mean() if stable and code in _OF_A_TREND else "-",
        ]
        for code in FlagCode
    }
    opened = np.array([any(flag.opens_task for flag in found.flags) for found in real])
    rows["any that asks for review"] = [100 * opened.mean(), "-"]
    columns = ["Flag", "Whole histories", "False alarms: five or more fields, shuffled"]
    yield Table("Flags per 100 eyes", columns, dict(rows), 1)
