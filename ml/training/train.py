"""Fit every model to a clinic's histories, calibrate them, and pack a bundle."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from numpy.random import Generator
from rich.progress import Progress
from torch import Tensor

from ml.clinical.grids import Pattern
from ml.clinical.indices import md_weights
from ml.errors import IsopterError
from ml.models.bundle import Cohort, ModelBundle, Provenance, best_device, pack
from ml.models.central_field.networks import CentralInputs
from ml.models.encode import encode
from ml.models.networks import Widened
from ml.models.places import SEEING
from ml.models.predictor import Predictor
from ml.selection import has_points
from ml.training import calibrate, cases, central_cases, fit, stages, tables
from ml.training.cases import Course, Patients
from ml.training.fit import Trainer
from ml.training.split import Share, share
from ml.training.tables import LONG_SERIES, SIMULATED, Centres, Simulator, eye_weights, points_only

MIN_TRAINING_EYES = 50
MIN_CENTRAL_PAIRS = 50  # among the validation patients, for the 10-2 to lose its `preliminary` mark
SIMULATED_EYES = 180_000
_FINE_TUNING_PACE = 0.1


def _fit_rates(
    trainer: Trainer, predictor: Predictor, rng: Generator, series: list[Course], g1: list[Course]
) -> None:
    if both := [c.chosen for c in series if c.chosen.device_md and all(map(has_points, c.chosen.fields))]:
        batch = encode(both[:2000])
        ours = batch.fields.td @ md_weights(Pattern.P24_2)[SEEING]
        predictor.device_md_offset.fill_(float(np.median(ours - batch.tests.md)))
    seen = predictor.observe(encode([cases.with_gaps(rng, course.chosen) for course in series])).evidence
    stages.fit_trend(trainer, predictor, seen, seen.covariates.new_tensor(eye_weights(series)))
    once = {(course.patient, course.chosen.history.eye): course.chosen for course in series + g1}
    stages.fit_tilt(trainer, predictor, predictor.observe(encode(list(once.values()))).evidence)


def _fit_twice(
    net: Widened, fit_to: Callable[[Tensor], None], validation: Tensor, widening: Callable[[], Tensor]
) -> None:
    """Without the validation patients, to see how far the intervals fall short on them; then with them."""
    net.widening.fill_(1)
    start = deepcopy(net.state_dict())
    fit_to(1 - validation)
    factor = widening()
    net.load_state_dict(start)
    fit_to(torch.ones_like(validation))
    net.widening.copy_(factor)


def _fit_outlook(
    trainer: Trainer, predictor: Predictor, simulator: Simulator, eyes: list[Course], count: int
) -> None:
    parts = tables.real_series(predictor, simulator.rng, eyes), simulator.series(count)
    inputs, later = fit.stack([part[0] for part in parts]), fit.stack([part[1] for part in parts])
    made, long = later.fold == SIMULATED, later.tests >= LONG_SERIES

    def blend(real: Tensor, simulated: Tensor, simulated_share: float) -> Tensor:
        real, simulated = real * ~made, simulated * made
        return real + simulated / simulated.sum() * simulated_share * real.sum().clamp(min=1)

    with_points = later.has_points * ~later.sensitivity.isnan().flatten(1).all(1)
    weights = blend(later.weight * with_points, 0.3 + long, 0.6)
    _fit_twice(
        predictor.forecast,
        lambda allowed: stages.fit_forecast(trainer, predictor, inputs, later, weights * allowed),
        later.validation,
        lambda: calibrate.forecast_widening(predictor, inputs, later),
    )
    later = later._replace(weight=blend(later.weight, long.float(), 0.05))
    predictor.md.widening.fill_(1)
    stages.fit_md(trainer, predictor, inputs, later)
    calibrate.md(predictor, inputs, later)
    stages.fit_rapid(trainer, predictor, inputs.eye, later)
    calibrate.rapid(predictor, inputs.eye, later)


def _fit_central(trainer: Trainer, predictor: Predictor, inputs: CentralInputs, truth: Centres) -> None:
    _fit_twice(
        predictor.central,
        lambda allowed: stages.fit_central(trainer, predictor, inputs, truth, allowed),
        truth.validation,
        lambda: calibrate.central_widening(predictor, inputs, truth),
    )


def _cohort(eyes: list[Course], part: Share) -> Cohort:
    eyes = [course for course in eyes if share(course.patient) is part]
    tests = [((c.patient, exam.eye, exam.day), has_points(exam)) for c in eyes for exam in c.chosen.fields]
    return Cohort(
        patients=len({course.patient for course in eyes}),
        eyes=round(sum(eye_weights(eyes))),
        fields=len({test for test, _ in tests}),
        fields_with_points=len({test for test, pointed in tests if pointed}),
        central_pairs=len(central_cases.real_pairs(points_only(eyes))),
    )


def train(
    patients: Patients,
    seed: int = 0,
    effort: float = 1.0,
    start: ModelBundle | None = None,
    progress: Progress | None = None,
) -> dict[str, bytes]:
    """The files of a new bundle, from scratch or from `start`. Patients of the test share are never read."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    patients = [eye for eye in patients if share(eye[0]) is not Share.TEST]
    patients.sort(key=lambda eye: (eye[0], eye[1].eye))
    wide, g1 = cases.courses(patients), cases.courses(patients, Pattern.G1)
    series = [course for course in wide if len(course.years) >= 3]
    if (found := round(sum(eye_weights(series)))) < MIN_TRAINING_EYES:
        raise IsopterError(
            f"Training needs at least {MIN_TRAINING_EYES} eyes with three or more reliable 24-2 fields, "
            f"besides the 15% of patients kept for testing. There are {found}."
        )

    # Small steps keep what the first bundle knew, which a small clinic could not teach again.
    trainer = Trainer(effort, _FINE_TUNING_PACE if start else 1.0, progress or Progress(disable=True))
    predictor = Predictor().to(best_device())
    if start:
        predictor.load_state_dict(start.predictor.state_dict())
    _fit_rates(trainer, predictor, rng, series, g1)
    simulator, count = Simulator(predictor, rng, wide), max(round(SIMULATED_EYES * min(effort, 2)), 1600)
    calibrate.rate(predictor, simulator, count // 30)
    with trainer.step("Simulating eyes"):
        simulated = simulator.rates(count * 3 // 4)
    stages.fit_change(trainer, predictor, *simulated)
    del simulated
    _fit_outlook(trainer, predictor, simulator, wide, count // 8)
    centres = tables.centres(predictor, rng, points_only(wide), g1, simulator.pairs(count // 8))
    _fit_central(trainer, predictor, *centres)

    trained_on, validated_on = _cohort(wide + g1, Share.TRAIN), _cohort(wide + g1, Share.VALIDATION)
    validated = validated_on.central_pairs >= MIN_CENTRAL_PAIRS
    tuned_from = start.version if start else None
    return pack(
        predictor,
        Provenance(
            seed=seed,
            trained_on=trained_on,
            validated_on=validated_on,
            simulated_eyes=count,
            central_validated=validated,
            tuned_from=tuned_from,
        ),
    )
