"""How each model is fitted."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec.structs import replace
from numpy.random import Generator
from torch import Tensor

from ml.models.encode import encode
from ml.models.features import EYE_FEATURES
from ml.models.predictor import COMMITTEE, RATE_THRESHOLDS, CentralInputs, Inputs, Predictor
from ml.models.trend import Evidence
from ml.selection import Selection
from ml.training.cases import Course
from ml.training.fit import Trainer, log_loss, pinball, rows, sampler

_TILT_PRIOR_SD = 0.3


class Later(NamedTuple):
    """`cases.Answers` as tensors, with each case's weight and kind."""

    years: Tensor
    md: Tensor
    sensitivity: Tensor
    slope: Tensor
    later_slope: Tensor
    weight: Tensor
    simulated: Tensor
    fold: Tensor


class Rates(NamedTuple):
    """`cohort.Truth` as tensors."""

    vfi: Tensor
    points: Tensor
    progressing: Tensor


class Centres(NamedTuple):
    td: Tensor
    defect: Tensor


def _sparser(rng: Generator, chosen: Selection) -> Selection:
    """So that the priors know what to do without an age or a PSD."""
    if chosen.device_md and rng.random() < 0.15:
        chosen = chosen._replace(
            fields=[replace(exam, values={"md": exam.values["md"]}) for exam in chosen.fields]
        )
    if chosen.device_md and rng.random() < 0.1:
        chosen = chosen._replace(history=replace(chosen.history, birth_date=None))
    return chosen


def _evidence(predictor: Predictor, selections: list[Selection]) -> Evidence:
    return predictor.observe(encode(selections)).evidence


def fit_trend(
    trainer: Trainer, predictor: Predictor, rng: Generator, eyes: list[Course], weights: Tensor
) -> None:
    trend = predictor.trend
    seen = _evidence(predictor, [_sparser(rng, course.chosen) for course in eyes])
    seen = seen._replace(context=torch.zeros_like(seen.context))
    priors = [weight for name, weight in trend.named_parameters() if name != "tilt"]

    def loss() -> Tensor:
        penalty = sum(
            weight.square().sum() for name, weight in trend.prior.named_parameters() if "weight" in name
        )
        return (penalty - trend.log_evidence(seen) @ weights) / weights.sum()

    trainer.run("Rate of MD", priors, loss, 300, 0.03)


def fit_tilt(trainer: Trainer, predictor: Predictor, eyes: list[Course]) -> None:
    """IOP and the like, compared only among the eyes that have them: that they were recorded says nothing."""
    seen = _evidence(predictor, [course.chosen for course in eyes])
    known = seen.context != 0
    usual = seen.context.sum(0) / known.sum(0).clamp(min=1)
    seen = seen._replace(context=(seen.context - usual) * known)
    trend, before = predictor.trend, predictor.trend.tilt.detach().clone()

    def loss() -> Tensor:
        return ((trend.tilt - before) / _TILT_PRIOR_SD).square().sum() / 2 - trend.log_evidence(seen).sum()

    trainer.run("IOP and OCT", [trend.tilt], loss, 60, 0.03)


def rapid_labels(later: Later) -> Tensor:
    """(cases, thresholds). Soft, since a slope of -0.99 is much like one of -1.01."""
    return ((later.slope.new_tensor(RATE_THRESHOLDS) - later.slope[:, None]) / 0.08).sigmoid()


def fit_rapid(trainer: Trainer, predictor: Predictor, eye: Tensor, later: Later) -> None:
    """Each member never sees one fold of the patients, which then calibrates it."""
    weights = later.weight * ~later.slope.isnan()
    draws = [sampler(weights * (later.fold != member % 5)) for member in range(COMMITTEE)]
    labels, eye, net = rapid_labels(later), eye[:, :EYE_FEATURES], predictor.rapid_net

    def loss() -> Tensor:
        index = torch.stack([draw(128) for draw in draws])
        return log_loss(net(eye[index] + 0.15 * torch.randn_like(eye[index])), labels[index])

    trainer.run("Rapid worsening", net.parameters(), loss, 1200, 0.004, 0.3)


def fit_md_forecast(trainer: Trainer, predictor: Predictor, inputs: Inputs, later: Later) -> None:
    draw = sampler(later.weight)
    inputs, later = (
        inputs._replace(points=inputs.age, recent=inputs.age),
        later._replace(sensitivity=later.md),
    )

    def loss() -> Tensor:
        index = draw(256)
        answer = rows(later, index)
        forecast = predictor.md_forecast(rows(inputs, index), answer.years.nan_to_num())
        return pinball(forecast, answer.md.expand(len(forecast), -1, -1))

    trainer.run("MD ahead", predictor.md_net.parameters(), loss, 2000, 0.003, 0.3)


def fit_point_forecast(trainer: Trainer, predictor: Predictor, inputs: Inputs, later: Later) -> None:
    draw = sampler(
        later.weight * (~later.sensitivity.isnan()).flatten(1).any(1) * (inputs.points[:, :, 16].sum(1) > 0)
    )

    def loss() -> Tensor:
        index = draw(48)
        answer, given = rows(later, index), rows(inputs, index)
        given = given._replace(eye=given.eye + 0.2 * torch.randn_like(given.eye))
        forecast = predictor.point_forecast(given, answer.years.nan_to_num(), answer.simulated)
        return pinball(forecast, answer.sensitivity, floored=True)

    trainer.run("Points ahead", predictor.forecast_net.parameters(), loss, 6000, 0.004, 0.1)


def fit_change(trainer: Trainer, predictor: Predictor, inputs: Inputs, truth: Rates) -> None:
    draw = sampler(torch.ones_like(inputs.age))

    def loss() -> Tensor:
        index = draw(96)
        true, change = rows(truth, index), predictor.change(rows(inputs, index))
        rates = pinball(change.point_rates, true.points) + pinball(
            change.sector_rates, true.points @ predictor.sector_means.T
        )
        return (
            log_loss(change.progression, true.progressing) + rates + 0.4 * pinball(change.vfi_rate, true.vfi)
        )

    weights = [*predictor.change_net.parameters(), *predictor.sector_head.parameters()]
    trainer.run("Progression", weights, loss, 8000, 0.005, 0.02)


def fit_central(
    trainer: Trainer,
    predictor: Predictor,
    inputs: CentralInputs,
    truth: Centres,
    sources: list[tuple[Callable[..., Tensor], int, float]],
) -> None:
    """Each source has a way to draw its cases, their number in a batch, and its weight in the loss."""

    def loss() -> Tensor:
        index = torch.cat([draw(count) for draw, count, _ in sources])
        given, true = rows(inputs, index), rows(truth, index)
        interval, odds = predictor.central(given)
        sensitivity = (
            (true.td + predictor.geometry.normal(given.age, central=True)).clamp(min=0).round(decimals=2)
        )
        counts = [count for _, count, _ in sources]
        parts = zip(interval.split(counts), sensitivity.split(counts), sources, strict=True)
        losses = [weight * pinball(part, answer, floored=True) for part, answer, (_, _, weight) in parts]
        return torch.stack(losses).sum() + 0.5 * log_loss(odds, true.defect)

    trainer.run("Central field", predictor.central_net.parameters(), loss, 6000, 0.004, 0.1)
