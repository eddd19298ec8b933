"""Hand-made eyes for the models' tests: a normal field, less whatever loss a test asks for."""

from datetime import date

import numpy as np
from hypothesis import strategies as st
from msgspec.structs import replace

from ml.clinical.exams import MEASURES, Exam, Eye, History, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.norms import normal
from ml.simulate.cohort import day

BORN = date(1940, 1, 3)  # 60 at year 0
X, Y = np.transpose(GRIDS[Pattern.P24_2])
ARCUATE = (Y >= 9) & (Y <= 15) & (X <= 9)


def field(year, loss=0.0, *, pattern=Pattern.P24_2, eye=Eye.OD, strategy=None, seed=0, **values):
    noise = np.random.default_rng([seed, round(year * 365)]).normal(0, 1.2, len(GRIDS[pattern]))
    read = (normal(pattern, 60 + year) - loss + noise).clip(0).round()
    points = tuple(None if np.isnan(value) else float(value) for value in read)
    name = f"{eye}-{pattern}-{year}"
    return Exam(eye, day(year), None, values, pattern, points, strategy=strategy, id=name)


def indices(year, md, **values):
    return Exam(Eye.OD, day(year), values={"md": md, **values}, pattern=Pattern.P24_2, id=f"md-{year}")


def reading(year, device=None, **values):
    return Exam(Eye.OD, day(year), values=values, device=device, id=f"reading-{year}")


def history(exams, **more):
    exams = tuple(sorted(exams, key=lambda exam: exam.day))
    return History(exams[0].eye, exams, **{"birth_date": BORN} | more)


def half_years(tests):
    return [test / 2 for test in range(tests)]


def stable(tests=8, loss=0.0, **more):
    return [field(year, loss, **more) for year in half_years(tests)]


def codes(assessment):
    return {flag.code for flag in assessment.flags}


@st.composite
def any_exam(draw):
    names = draw(st.sets(st.sampled_from(sorted(MEASURES)), max_size=3)) | draw(st.sets(st.just("md")))
    values = {name: draw(st.floats(MEASURES[name].low, MEASURES[name].high)) for name in names}
    exam = Exam(Eye.OD, day(draw(st.sampled_from([0, 0.003, 1, 2, 5, 40]))), values=values)
    if pattern := draw(st.sampled_from([None, Pattern.P24_2, *Pattern])):
        motif = draw(st.lists(st.sampled_from([None, None, -1.0, 15.0, 30.0, 55.0]), min_size=1, max_size=9))
        points = {
            draw(st.sampled_from(["sensitivity", "total_deviation"])): tuple(motif * 76)[
                : len(GRIDS[pattern])
            ]
        }
        return replace(exam, pattern=pattern, strategy=draw(st.none() | st.sampled_from(Strategy)), **points)
    return exam
