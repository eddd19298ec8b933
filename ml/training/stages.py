"""How each model is fitted. The settings were chosen by cross-validation; see docs/model-design.md."""

from collections.abc import Callable

import torch
from torch import Tensor

from ml.models.central_field.networks import CentralInputs
from ml.models.features import GROUPS
from ml.models.inputs import Inputs
from ml.models.places import WIDE
from ml.models.predictor import Predictor
from ml.models.rapid_worsening.networks import MEMBERS
from ml.models.trend import TrendInputs
from ml.results.model_table import RAPID_DB_PER_YEAR
from ml.training.fit import Trainer, log_loss, pinball, rows, sampler
from ml.training.split import FOLDS
from ml.training.tables import Centres, Later, Rates, Source

_TILT_PRIOR_SD = 0.3
# Cases in a batch, and their weight in the loss.
_CENTRAL_DIET = {
    Source.SIMULATED: (18, 1.0),
    Source.HIDDEN: (36, 2.0),
    Source.NEXT_TEST: (5, 0.1),
    Source.G1: (8, 0.35),
    Source.PAIR: (32, 4.0),
}


def fit_trend(trainer: Trainer, predictor: Predictor, seen: TrendInputs, weights: Tensor) -> None:
    trend = predictor.trend
    seen = seen._replace(context=torch.zeros_like(seen.context))
    priors = [weight for weight in trend.parameters() if weight is not trend.tilt]
    matrices = [weight for weight in priors if weight.ndim == 2]

    def loss() -> Tensor:
        penalty = torch.stack([matrix.square().sum() for matrix in matrices]).sum()
        return (penalty - trend.log_evidence(seen) @ weights) / weights.sum()

    trainer.run("Rate of MD", priors, loss, 250, 0.03)


def fit_tilt(trainer: Trainer, predictor: Predictor, seen: TrendInputs) -> None:
    """IOP and the like are compared only among eyes that have them: being recorded says nothing."""
    known = seen.context != 0
    usual = seen.context.sum(0) / known.sum(0).clamp(min=1)
    seen = seen._replace(context=(seen.context - usual) * known)
    trend, before = predictor.trend, predictor.trend.tilt.detach().clone()

    def loss() -> Tensor:
        return ((trend.tilt - before) / _TILT_PRIOR_SD).square().sum() / 2 - trend.log_evidence(seen).sum()

    trainer.run("IOP and OCT", [trend.tilt], loss, 60, 0.03)


def _by_fold(weights: Tensor, later: Later, members: int) -> list[Callable[..., Tensor]]:
    """Each member of a committee never sees one fold of the patients, which can then calibrate it."""
    return [sampler(weights * (later.fold != member % FOLDS)) for member in range(members)]


def fit_rapid(trainer: Trainer, predictor: Predictor, eye: Tensor, later: Later) -> None:
    slopes = torch.stack([later.slope, later.later_slope], 1)
    # Soft labels, since a slope of -0.99 is much like one of -1.01 and rapid eyes are few.
    labels, committee = ((RAPID_DB_PER_YEAR - slopes) / 0.2).sigmoid(), predictor.rapid.committee
    draws = _by_fold(later.weight * ~slopes.isnan().all(1), later, MEMBERS)

    def loss() -> Tensor:
        index = torch.stack([draw(128) for draw in draws])
        odds, truth = committee(eye[index] + 0.1 * torch.randn_like(eye[index])), labels[index]
        fit = log_loss(odds[..., 0], truth[..., 0]) + log_loss(odds[..., 1], truth[..., 1])
        return fit + 0.003 * committee.size()

    trainer.run("Rapid worsening", committee.parameters(), loss, 1500, 0.01)


def fit_md(trainer: Trainer, predictor: Predictor, inputs: Inputs, later: Later) -> None:
    draws, committee = _by_fold(later.weight, later, FOLDS), predictor.md.committee
    inputs = inputs._replace(points=inputs.rate, sensitivity=inputs.rate)  # large, and not read

    def loss() -> Tensor:
        index = torch.cat([draw(64) for draw in draws])
        forecast = predictor.md(rows(inputs, index), later.years[index].nan_to_num())
        unseen = later.fold[index] == torch.arange(FOLDS, device=index.device)[:, None]
        truth = torch.where(unseen[..., None], torch.nan, later.md[index])
        return pinball(forecast, truth) + 0.005 * committee.size()

    trainer.run("MD ahead", committee.parameters(), loss, 2000, 0.005)


def fit_forecast(
    trainer: Trainer, predictor: Predictor, inputs: Inputs, later: Later, weights: Tensor
) -> None:
    draw = sampler(weights)
    # Unblurred, these features tell one training eye from another, and its future is learned by heart.
    blur = inputs.eye.new_full(inputs.eye.shape[1:], 2.0)
    blur[: GROUPS["schedule"] + GROUPS["age"]] = 0.5

    def loss() -> Tensor:
        index = draw(48)
        answer, given = rows(later, index), rows(inputs, index)
        given = given._replace(eye=given.eye + blur * torch.randn_like(given.eye))
        forecast = predictor.forecast(given, answer.years.nan_to_num(), answer.simulated)
        return pinball(forecast, answer.sensitivity, floored=True)

    trainer.run("Points ahead", predictor.forecast.parameters(), loss, 5000, 0.004, 0.1)


def fit_change(trainer: Trainer, predictor: Predictor, inputs: Inputs, truth: Rates) -> None:
    draw, net = sampler(torch.ones_like(inputs.rate)), predictor.change

    def loss() -> Tensor:
        index = draw(96)
        true, change = rows(truth, index), net(rows(inputs, index))
        rates = pinball(change.point_rates, true.points) + 0.4 * pinball(change.vfi_rate, true.vfi)
        rates += pinball(change.sector_rates, true.points @ net.sector_means.T)
        return log_loss(change.progression, true.progressing) + rates

    trainer.run("Progression", net.parameters(), loss, 9000, 0.005, 0.1)


def fit_central(
    trainer: Trainer, predictor: Predictor, inputs: CentralInputs, truth: Centres, weights: Tensor
) -> None:
    # A source with few cases gets less say, or the network would learn them by heart.
    diet = [
        (sampler(cases), count, say * min(int(cases.count_nonzero()) / 500, 1))
        for source, (count, say) in _CENTRAL_DIET.items()
        if (cases := weights * (truth.source == source)).any()
    ]
    counts = [count for _, count, _ in diet]
    blur = inputs.whole.new_full(inputs.whole.shape[1:], 0.1)
    blur[: len(WIDE)] = 0.5  # as for forecasts: the whole field would give away whose it is

    def loss() -> Tensor:
        index = torch.cat([draw(count) for draw, count, _ in diet])
        given, true = rows(inputs, index), rows(truth, index)
        given = given._replace(whole=given.whole + blur * torch.randn_like(given.whole))
        interval, odds = predictor.central(given)
        parts = zip(torch.split(interval, counts), torch.split(true.sensitivity, counts), diet, strict=True)
        losses = [say * pinball(part, answer, floored=True) for part, answer, (_, _, say) in parts]
        return torch.stack(losses).sum() + 0.5 * log_loss(odds, true.defect)

    trainer.run("Central field", predictor.central.parameters(), loss, 5000, 0.004, 0.1)
