"""Real and simulated cases as tables of tensors, one row a case, for the networks to draw batches from."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.random import Generator
from torch import Tensor

from ml.clinical.grids import Pattern
from ml.clinical.norms import normal
from ml.clinical.surface import Floats
from ml.models.central_field.networks import CentralInputs
from ml.models.encode import encode
from ml.models.inputs import Inputs
from ml.models.places import defect, wide_normal
from ml.models.predictor import Predictor
from ml.selection import Selection, has_points, select
from ml.simulate import cohort, fields
from ml.training import cases, central_cases, fit
from ml.training.cases import Case, Course
from ml.training.central_cases import CentralCase
from ml.training.split import Share, fold, share

SIMULATED = -1  # in place of a fold
# Real series with points may all be shorter than this, and then only simulated ones can teach longer ones.
LONG_SERIES = 6
_SERIES_LENGTHS = (1, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 9, 10, 11, 12, 14, 17, 22, 32)
_CHUNK = 512


class Later(NamedTuple):
    """`cases.Answers`, and where each case came from."""

    years: Tensor
    md: Tensor
    sensitivity: Tensor
    slope: Tensor
    later_slope: Tensor
    weight: Tensor
    tests: Tensor
    has_points: Tensor
    simulated: Tensor  # 1 for a short simulated series, where real ones have the last word
    fold: Tensor
    validation: Tensor
    as_seen: Tensor  # real, from the eye's first test, with none skipped


class Rates(NamedTuple):
    vfi: Tensor
    points: Tensor
    progressing: Tensor


class Source(IntEnum):
    SIMULATED = 0
    HIDDEN = 1
    NEXT_TEST = 2
    G1 = 3
    PAIR = 4


class Centres(NamedTuple):
    sensitivity: Tensor
    defect: Tensor
    source: Tensor
    validation: Tensor


def eye_weights(eyes: Sequence[Course]) -> list[float]:
    """An eye counts once, in however many ways it is read."""
    keys = [(course.patient, course.chosen.history.eye) for course in eyes]
    readings = Counter(keys)
    return [1 / readings[key] for key in keys]


def points_only(eyes: Sequence[Course]) -> list[Course]:
    return [course for course in eyes if not course.chosen.device_md]


def _tensors(predictor: Predictor, *columns: Floats | Sequence[float]) -> list[Tensor]:
    return [torch.as_tensor(np.asarray(column, float)).to(predictor.device_md_offset) for column in columns]


@torch.no_grad()
def read(predictor: Predictor, selections: Sequence[Selection]) -> Inputs:
    parts = []
    for start in range(0, len(selections), _CHUNK):
        batch = encode(selections[start : start + _CHUNK])
        _, _, inputs = predictor.read(batch, predictor.observe(batch))
        parts.append(inputs._replace(points=inputs.points.half()))
    return fit.stack(parts)


@torch.no_grad()
def _read_central(predictor: Predictor, selections: Sequence[Selection]) -> CentralInputs:
    parts = []
    for start in range(0, len(selections), _CHUNK):
        batch = encode(selections[start : start + _CHUNK])
        seen = predictor.observe(batch)
        _, points, inputs = predictor.read(batch, seen)
        central = predictor.read_central(batch, seen, points, inputs.rate)
        parts.append(central._replace(places=central.places.half()))
    return fit.stack(parts)


def _series(
    predictor: Predictor, windows: list[Case], weights: list[float], real: bool
) -> tuple[Inputs, Later]:
    about = [
        (
            len(case.seen),
            any(map(has_points, case.chosen.fields)),
            not real and len(case.seen) < LONG_SERIES,
            fold(case.course.patient) if real else SIMULATED,
            real and share(case.course.patient) is Share.VALIDATION,
            real and case.from_first_test,
        )
        for case in windows
    ]
    later = Later(*_tensors(predictor, *cases.answers(windows), weights, *np.array(about).T))
    return read(predictor, [case.chosen for case in windows]), later


def real_series(predictor: Predictor, rng: Generator, eyes: list[Course]) -> tuple[Inputs, Later]:
    weight = dict(zip(map(id, eyes), eye_weights(eyes), strict=True))
    windows = cases.windows(rng, eyes, extra=8)
    weights = [weight[id(case.course)] * (1 if case.from_first_test else 0.5) for case in windows]
    return _series(predictor, windows, weights, real=True)


class Simulator:
    """Simulated eyes, most of which start from one of the clinic's own fields."""

    def __init__(self, predictor: Predictor, rng: Generator, eyes: list[Course]) -> None:
        self.predictor, self.rng, self.anchors = predictor, rng, np.empty((0, 52))
        if early := [cases.cut(eye, range(3)).chosen for eye in points_only(eyes) if len(eye.years) >= 3]:
            batch = encode(early)
            td = np.median(batch.fields.td.reshape(len(early), 3, -1), axis=1).clip(max=5)
            # Where the perimeter reads nothing, the truth lies anywhere below its floor.
            self.anchors = td - 6 * (td + wide_normal(batch.eyes.age) < 1.5)

    def draw(self, count: int) -> fields.Eyes:
        rng = self.rng
        td = fields.glaucomatous(rng, rng.normal(-0.3, 1.1, count))
        if (real := rng.random(count) < 0.7 * min(len(self.anchors) / 500, 1)).any():
            td[real] = rng.choice(self.anchors, real.sum()) + rng.normal(0, 0.7, (real.sum(), 1))
        return fields.draw(rng, count, td)

    def _indices_alone(self, chosen: Selection) -> Selection:
        """The same eye from a hospital that keeps no points."""
        tests, names = encode([chosen]).tests, ("md", "psd", "vfi")[: self.rng.integers(1, 4)]
        exams = [
            replace(cases.without_points(exam), values={name: getattr(tests, name)[test] for name in names})
            for test, exam in enumerate(chosen.fields)
        ]
        return chosen._replace(fields=exams, device_md=True)

    def rates(self, count: int) -> tuple[Inputs, Rates]:
        inputs, truths, rng = [], [], self.rng
        for tests in _SERIES_LENGTHS:
            eyes = self.draw(count // len(_SERIES_LENGTHS))
            # Damaged eyes do worsen more often, but progression must be shown by change and not presumed.
            eyes = eyes._replace(rate=rng.permutation(eyes.rate))
            years = fields.schedule(rng, len(eyes.age), tests)
            chosen = map(select, cohort.histories(rng, eyes, years, scanned_share=0.3))
            mixed = [self._indices_alone(one) if rng.random() < 0.06 else one for one in chosen]
            inputs.append(read(self.predictor, mixed))
            true = cohort.truth(eyes, years)
            truths.append(Rates(*_tensors(self.predictor, true.vfi_rate, true.point_rates, true.progressing)))
        return fit.stack(inputs), fit.stack(truths)

    def series(self, count: int) -> tuple[Inputs, Later]:
        tables = []
        for tests in _SERIES_LENGTHS:
            eyes = self.draw(count // len(_SERIES_LENGTHS))
            past = fields.schedule(self.rng, len(eyes.age), tests)
            ahead = np.sort(self.rng.random((len(past), 3)) ** 1.5 * 8 + 0.1, axis=1)
            histories = cohort.histories(self.rng, eyes, np.hstack([past, past[:, -1:] + ahead]))
            courses = cases.courses([("", history) for history in histories])
            windows = [cases.cut(course, range(tests)) for course in courses]
            tables.append(_series(self.predictor, windows, [1.0] * len(windows), real=False))
        inputs, later = zip(*tables, strict=True)
        return fit.stack(inputs), fit.stack(later)

    def pairs(self, count: int) -> list[CentralCase]:
        lengths = (1, 1, 1, 2, 3, 4, 6, 10)
        return [
            case
            for tests in lengths
            for case in central_cases.simulated_pairs(self.rng, self.draw(count // len(lengths)), tests)
        ]


def centres(
    predictor: Predictor, rng: Generator, wide: list[Course], g1: list[Course], simulated: list[CentralCase]
) -> tuple[CentralInputs, Centres]:
    groups = [(simulated, Source.SIMULATED, False)]
    for held in False, True:
        own, own_g1 = (
            [c for c in eyes if (share(c.patient) is Share.VALIDATION) == held] for eyes in (wide, g1)
        )
        groups += [
            (central_cases.hidden_centres(own), Source.HIDDEN, held),
            (central_cases.next_centres(own), Source.NEXT_TEST, held),
            (central_cases.hidden_centres(own_g1 * 4, rng), Source.G1, held),
            (central_cases.real_pairs(own), Source.PAIR, held),
        ]
    pairs = [case for group, _, _ in groups for case in group]
    sensitivity = np.array([case.sensitivity for case in pairs])
    ages = np.array([case.chosen.history.age(case.chosen.fields[-1].day) for case in pairs], float)
    about = np.repeat([labels for _, *labels in groups], [len(group) for group, _, _ in groups], axis=0)
    truth = _tensors(predictor, sensitivity, defect(sensitivity - normal(Pattern.P10_2, ages)), *about.T)
    return _read_central(predictor, [case.chosen for case in pairs]), Centres(*truth)
