"""Intervals and probabilities, set on patients that a network did not learn from."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ml.models.central_field.networks import CentralInputs
from ml.models.encode import encode
from ml.models.inputs import Inputs
from ml.models.predictor import Predictor
from ml.results.model_table import RAPID_DB_PER_YEAR
from ml.selection import select
from ml.simulate import cohort, fields
from ml.training.fit import rows
from ml.training.split import FOLDS
from ml.training.tables import Centres, Later, Simulator, Source

COVERAGE = 0.9
_CALIBRATED_YEARS = 5
_MIN_RAPID_CASES = 30


def _widening(interval: Tensor, truth: Tensor, *, floored: bool = False) -> Tensor:
    """The factor on both sides of the intervals that makes them cover."""
    known = ~truth.isnan()
    (estimate, low, high), truth = interval[known].unbind(-1), truth[known]
    needed = torch.where(
        truth < estimate, (estimate - truth) / (estimate - low), (truth - estimate) / (high - estimate)
    )
    if floored:  # an interval wholly below the floor covers a point that was not seen
        needed = torch.where((truth == 0) & (estimate <= 0), 0, needed)
    if not len(needed):
        return truth.new_tensor(1.0)
    return needed.sort().values[int(COVERAGE * len(needed))].clamp(0.7, 2)


def _soon(truth: Tensor, years: Tensor) -> Tensor:
    soon = (years <= _CALIBRATED_YEARS).view(*years.shape, *[1] * (truth.ndim - 2))
    return torch.where(soon, truth, torch.nan)


@torch.no_grad()
def forecast_widening(predictor: Predictor, inputs: Inputs, later: Later) -> Tensor:
    index = (later.validation * later.as_seen * later.has_points).nonzero()[:5000, 0]
    answer = rows(later, index)
    forecast = predictor.forecast(rows(inputs, index), answer.years.nan_to_num())
    return _widening(forecast, _soon(answer.sensitivity, answer.years), floored=True)


@torch.no_grad()
def central_widening(predictor: Predictor, inputs: CentralInputs, truth: Centres) -> Tensor:
    """On real pairs, if there are any; else on the hidden centres of real 24-2s."""
    pairs, hidden = (truth.validation * (truth.source == source) for source in (Source.PAIR, Source.HIDDEN))
    index = (pairs if pairs.sum() >= 20 else hidden).nonzero()[:5000, 0]
    return _widening(predictor.central(rows(inputs, index))[0], truth.sensitivity[index], floored=True)


def rate(predictor: Predictor, simulator: Simulator, count: int) -> None:
    """On simulated eyes, which have what the line lacks: practice, and moods that outlast a visit."""
    chosen, truth = [], []
    for tests in 3, 5, 8, 12:
        eyes = simulator.draw(count // 4)
        years = fields.schedule(simulator.rng, len(eyes.age), tests)
        chosen += [select(history) for history in cohort.histories(simulator.rng, eyes, years)]
        truth += cohort.truth(eyes, years).md_rate.tolist()
    predictor.trend.widening.fill_(1)
    intervals = torch.tensor(predictor.rates(encode(chosen)))
    predictor.trend.widening.copy_(_widening(intervals, torch.tensor(truth)).clamp(min=1))


def _out_of_fold(by_member: Tensor, fold: Tensor) -> Tensor:
    """(members, cases, ...) to (cases, ...), from the members that never saw each case."""
    by_fold = torch.unflatten(by_member, 0, (-1, FOLDS)).mean(0)
    return by_fold[fold.long(), torch.arange(len(fold), device=fold.device)]


@torch.no_grad()
def md(predictor: Predictor, inputs: Inputs, later: Later) -> None:
    index = later.as_seen.nonzero()[:, 0]
    answer = rows(later._replace(sensitivity=later.md), index)
    given = rows(inputs._replace(points=inputs.rate), index)
    forecast = _out_of_fold(predictor.md(given, answer.years.nan_to_num()), answer.fold)
    predictor.md.widening.mul_(_widening(forecast, _soon(answer.md, answer.years)))


@torch.no_grad()
def rapid(predictor: Predictor, eye: Tensor, later: Later) -> None:
    cases = (later.as_seen > 0) & ~later.slope.isnan()
    predictor.rapid.usual_eye.copy_(eye[later.as_seen > 0].median(0).values)
    label = (later.slope[cases] < RAPID_DB_PER_YEAR).cpu().numpy()
    if min(label.sum(), (~label).sum()) < _MIN_RAPID_CASES:
        return
    votes = _out_of_fold(predictor.rapid.votes(eye[cases]), later.fold[cases])
    terms, weights = predictor.rapid.terms(votes, eye[cases]).cpu().numpy(), later.weight[cases].cpu().numpy()
    fitted = LogisticRegression(C=100, fit_intercept=False).fit(terms, label, weights)
    predictor.rapid.calibration.copy_(torch.tensor(fitted.coef_[0]))
