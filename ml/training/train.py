"""Fit every model to a clinic's histories, calibrate them on patients set aside, and pack a bundle."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from numpy.random import Generator
from torch import Tensor

from ml.clinical.grids import Pattern
from ml.clinical.indices import md_weights
from ml.clinical.surface import Floats
from ml.errors import IsopterError
from ml.models.bundle import Bundle, Cohort, Provenance, best_device, pack
from ml.models.encode import encode
from ml.models.features import EYE_FEATURES
from ml.models.places import SEEING, defect
from ml.models.predictor import CentralInputs, Inputs, Predictor
from ml.selection import has_points
from ml.simulate import cohort, fields
from ml.training import cases, central_cases, fit, stages
from ml.training.cases import Case, Course, Patients
from ml.training.central_cases import CentralCase
from ml.training.fit import Trainer
from ml.training.split import Share, fold, share
from ml.training.stages import Centres, Later, Rates

MIN_TRAINING_EYES = 50
MIN_CENTRAL_PAIRS = 50  # among the validation patients, to drop the 10-2's `preliminary` mark
SIMULATED_EYES = 120_000
_SERIES_LENGTHS = (1, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 9, 10, 11, 12, 14, 17, 22, 32)


def eye_weights(eyes: Sequence[Course]) -> list[float]:
    """An eye counts once, in however many ways it is read."""
    keys = [(course.patient, course.chosen.history.eye) for course in eyes]
    readings = Counter(keys)
    return [1 / readings[key] for key in keys]


def points_only(eyes: Sequence[Course]) -> list[Course]:
    return [course for course in eyes if not course.chosen.device_md]


def _device_md_offset(eyes: list[Course]) -> float | None:
    both = [c.chosen for c in eyes if c.chosen.device_md and all(map(has_points, c.chosen.fields))][:2000]
    if not both:
        return None
    batch = encode(both)
    return float(np.median(batch.fields.td @ md_weights(Pattern.P24_2)[SEEING] - batch.tests.md))


def _anchors(eyes: list[Course]) -> Floats | None:
    """Real fields to start simulated eyes from: the median of an eye's first three, which has little noise."""
    early = [cases.cut(course, range(3)).chosen for course in points_only(eyes) if len(course.years) >= 3]
    if not early:
        return None
    batch = encode(early)
    td: Floats = np.median(batch.fields.td.reshape(len(early), 3, -1), axis=1)
    # Where the perimeter reads nothing, the truth lies anywhere below its floor.
    return td - 6 * (td + fields.wide_normal(batch.eyes.age) < 1.5)


def _draw(rng: Generator, count: int, anchors: Floats | None) -> fields.Eyes:
    made = fields.glaucomatous(rng, rng.normal(-0.3, 1.1, count))
    if anchors is not None:
        real = anchors[rng.integers(len(anchors), size=count)].clip(max=5) + rng.normal(0, 0.7, (count, 1))
        made = np.where(rng.random((count, 1)) < 0.7 * min(len(anchors) / 500, 1), real, made)
    return fields.draw(rng, count, made)


def real_table(predictor: Predictor, rng: Generator, eyes: list[Course], extra: int) -> tuple[Inputs, Later]:
    weight = dict(zip(map(id, eyes), eye_weights(eyes), strict=True))
    windows = cases.windows(rng, eyes, extra)
    weights = [weight[id(case.course)] * (1 if case.from_first_test else 0.5) for case in windows]
    return _table(predictor, windows, np.array(weights), [fold(case.course.patient) for case in windows])


def _table(
    predictor: Predictor, windows: list[Case], weights: Floats, folds: Sequence[int]
) -> tuple[Inputs, Later]:
    """A fold of -1 marks a simulated case."""
    later = Later(*cases.answers(windows), weights, np.less(folds, 0), np.array(folds))  # type: ignore[arg-type]
    return fit.read(predictor, [case.chosen for case in windows]), fit.tensors(later, predictor.widening)


def _simulated_courses(rng: Generator, eyes: fields.Eyes, years: Floats, scanned: float) -> list[Course]:
    return cases.courses([("", history) for history in cohort.histories(rng, eyes, years, scanned)])


def _md_alone(rng: Generator, course: Course, chosen_md: bool) -> Course:
    """The same eye as a hospital that keeps only the indices would send it."""
    if not chosen_md:
        return course
    tests, names = encode([course.chosen]).tests, ("md", "psd", "vfi")[: rng.integers(1, 4)]
    exams = [
        replace(
            cases.without_points(exam), values={name: float(getattr(tests, name)[test]) for name in names}
        )
        for test, exam in enumerate(course.chosen.fields)
    ]
    return course._replace(chosen=course.chosen._replace(fields=exams, device_md=True))


def simulated_rates(
    predictor: Predictor, rng: Generator, anchors: Floats | None, count: int
) -> tuple[Inputs, Rates]:
    inputs, truths = [], []
    for tests in _SERIES_LENGTHS:
        eyes = _draw(rng, count // len(_SERIES_LENGTHS), anchors)
        years = fields.schedule(rng, len(eyes.age), tests)
        courses = [
            _md_alone(rng, course, rng.random() < 0.06)
            for course in _simulated_courses(rng, eyes, years, 0.3)
        ]
        inputs.append(fit.read(predictor, [course.chosen for course in courses]))
        true = cohort.truth(eyes, years)
        truths.append(
            fit.tensors(Rates(true.vfi_rate, true.point_rates, true.progressing), predictor.widening)
        )  # type: ignore[arg-type]
    return fit.stack(inputs), fit.stack(truths)


def simulated_table(
    predictor: Predictor, rng: Generator, anchors: Floats | None, count: int
) -> tuple[Inputs, Later]:
    tables = []
    for tests in _SERIES_LENGTHS:
        eyes = _draw(rng, count // len(_SERIES_LENGTHS), anchors)
        past = fields.schedule(rng, len(eyes.age), tests)
        ahead = np.sort(rng.uniform(0, 1, (len(past), 3)) ** 1.5 * 8 + 0.1, axis=1)
        courses = _simulated_courses(rng, eyes, np.hstack([past, past[:, -1:] + ahead]), 0)
        windows = [cases.cut(course, range(tests)) for course in courses]
        tables.append(_table(predictor, windows, np.ones(len(past)), [-1] * len(past)))
    inputs, later = zip(*tables, strict=True)
    return fit.stack(inputs), fit.stack(later)


def blend(real: Later, simulated: Later, simulated_weights: Tensor, simulated_share: float) -> Later:
    scale = simulated_share * real.weight.sum() / simulated_weights.sum()
    return fit.stack([real, simulated._replace(weight=simulated_weights * scale)])


def central_table(predictor: Predictor, pairs: list[CentralCase]) -> tuple[CentralInputs, Centres]:
    td = np.array([case.td for case in pairs])
    truth = fit.tensors(Centres(td, defect(td)), predictor.widening)  # type: ignore[arg-type]
    return fit.read_central(predictor, [case.chosen for case in pairs]), truth


def _fit_central(
    trainer: Trainer,
    predictor: Predictor,
    rng: Generator,
    wide: list[Course],
    g1: list[Course],
    anchors: Floats | None,
    count: int,
) -> None:
    simulated = [
        case
        for tests in (1, 1, 1, 2, 3, 4, 6, 10)
        for case in central_cases.simulated_pairs(rng, _draw(rng, count // 8, anchors), tests)
    ]
    groups = [
        (simulated, 24, 1.0),
        (central_cases.hidden_centres(wide), 24, 0.5),
        (central_cases.next_centres(wide), 6, 0.1),
        ([case for _ in range(4) for case in central_cases.hidden_centres(g1, rng)], 10, 0.3),
        (central_cases.real_pairs(wide), 32, 3.0),
    ]
    inputs, truth = central_table(predictor, [case for group, _, _ in groups for case in group])
    source = torch.tensor(np.repeat(np.arange(len(groups)), [len(group) for group, _, _ in groups])).to(
        inputs.age
    )
    sources = [
        (fit.sampler(source == number), size, weight * min(len(group) / 500, 1))
        for number, (group, size, weight) in enumerate(groups)
        if group
    ]
    stages.fit_central(trainer, predictor, inputs, truth, sources)


def _cohort(eyes: list[Course]) -> Cohort:
    tests = {
        (course.patient, exam.eye, exam.day, pointed)
        for course in eyes
        for exam in course.chosen.fields
        for pointed in {False, has_points(exam)}
    }
    return Cohort(
        patients=len({course.patient for course in eyes}),
        eyes=round(sum(eye_weights(eyes))),
        fields=sum(not pointed for *_, pointed in tests),
        fields_with_points=sum(pointed for *_, pointed in tests),
        central_pairs=len(central_cases.real_pairs(points_only(eyes))),
    )


def train(patients: Patients, seed: int, trainer: Trainer, start: Bundle | None = None) -> dict[str, bytes]:
    """The files of a new bundle. Patients of the test share are never read."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    learn, check = (
        [eye for eye in patients if share(eye[0]) is part] for part in (Share.TRAIN, Share.VALIDATION)
    )
    wide, held = cases.courses(learn), cases.courses(check)
    g1, held_g1 = cases.courses(learn, Pattern.G1), cases.courses(check, Pattern.G1)
    series = [course for course in wide if len(course.years) >= 3]
    if (found := round(sum(eye_weights(series)))) < MIN_TRAINING_EYES or not any(
        len(c.years) > 1 for c in held
    ):
        raise IsopterError(
            f"Training needs {MIN_TRAINING_EYES} eyes with three or more reliable 24-2s among the 70% of patients "
            f"that it learns from, and some among the 15% that it calibrates on. It found {found}."
        )

    predictor = Predictor().to(best_device())
    if start:
        predictor.load_state_dict(start.predictor.state_dict())
    if (offset := _device_md_offset(wide)) is not None:
        predictor.device_md_offset.fill_(offset)
    stages.fit_trend(trainer, predictor, rng, series, predictor.widening.new_tensor(eye_weights(series)))
    stages.fit_tilt(trainer, predictor, points_only(series + g1) or series)

    anchors, count = _anchors(wide), max(round(SIMULATED_EYES * min(trainer.effort, 1)), 800)
    stages.fit_change(trainer, predictor, *simulated_rates(predictor, rng, anchors, count * 2 // 3))
    real_inputs, real = real_table(predictor, rng, wide, 8)
    made_inputs, made = simulated_table(predictor, rng, anchors, count // 6)
    inputs = fit.stack([real_inputs, made_inputs])
    long = (made_inputs.eye[:, 0] < 1 / 5.5).float()
    stages.fit_point_forecast(trainer, predictor, inputs, blend(real, made, 0.3 + long, 0.15))
    stages.fit_md_forecast(trainer, predictor, inputs, blend(real, made, long, 0.05))
    stages.fit_rapid(trainer, predictor, inputs.eye, blend(real, made, long, 0.05))
    predictor.usual_eye.copy_(real_inputs.eye[:, :EYE_FEATURES].median(0).values)
    _fit_central(trainer, predictor, rng, points_only(wide), g1, anchors, count // 6)

    trained_on, validated_on = _cohort(wide + g1), _cohort(held + held_g1)
    validated = validated_on.central_pairs >= MIN_CENTRAL_PAIRS
    return pack(
        predictor, Provenance(seed, trained_on, validated_on, count, validated, start and start.version)
    )
