"""The five networks that answer a clinic's questions. An interval's last axis is estimate, low, high."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ml.clinical.exams import SECTORS
from ml.models.features import CHANGE_FEATURES, EYE_FEATURES, GROUPS
from ml.models.field_features import CENTRAL_EYE_FEATURES, CENTRAL_FEATURES, POINT_FEATURES
from ml.models.networks import Committee, PlaceNetwork, Widened, summariser
from ml.models.places import CENTRE, WIDE, WIDE_SECTORS, averaging

MEMBERS = 10
_CURVES = 3
_AGEING_DB_PER_YEAR = -0.06


class Inputs(NamedTuple):
    """One row an eye."""

    eye: Tensor  # (eyes, EYE_FEATURES)
    change: Tensor  # (eyes, CHANGE_FEATURES)
    points: Tensor  # (eyes, 52, POINT_FEATURES)
    sensitivity: Tensor  # (eyes, 52) the newest tests counting most
    lag_years: Tensor
    # From the Bayesian trend.
    level: Tensor
    rate: Tensor  # of late
    overall_rate: Tensor
    rate_sd: Tensor
    noise: Tensor


class CentralInputs(NamedTuple):
    places: Tensor  # (eyes, 68, CENTRAL_FEATURES)
    whole: Tensor
    guess: Tensor  # (eyes, 68) sensitivity


class Change(NamedTuple):
    progression: Tensor  # log odds
    vfi_rate: Tensor  # (eyes, 3)
    sector_rates: Tensor  # (eyes, 6, 3)
    point_rates: Tensor  # (eyes, 52, 3)


def _interval(centre: Tensor, below: Tensor, above: Tensor, unit: Tensor | float) -> Tensor:
    return torch.stack([centre, centre - unit * softplus(below), centre + unit * softplus(above)], -1)


def _curves(years: Tensor) -> Tensor:
    """(..., _CURVES): any forecast is a blend of these, so one pass answers every horizon."""
    return torch.stack([torch.ones_like(years), years / 5, (years / 1.5).tanh()], -1)


class RapidNet(nn.Module):
    """The log odds that MD's slope is under -1 dB a year."""

    calibration: Tensor  # the weights of `terms`
    usual_eye: Tensor
    swaps: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Two outputs: the slope over the whole series, and over the tests still to come.
        self.committee = Committee(MEMBERS, EYE_FEATURES, 16, 2)
        # Until it is fitted: a vote adds up one and a half log odds.
        self.register_buffer("calibration", torch.tensor([2 / 3, 0.0, 0.0]))
        self.register_buffer("usual_eye", torch.zeros(EYE_FEATURES))
        group = np.repeat(np.arange(len(GROUPS)), list(GROUPS.values()))
        self.register_buffer("swaps", torch.tensor(group == np.c_[[-1, *range(1, len(GROUPS))]]), False)

    def votes(self, eye: Tensor) -> Tensor:
        """(members, eyes), before calibration. The second output tempers what is only noise in the inputs."""
        out: Tensor = self.committee(eye)
        return out[..., 0] + 0.5 * out[..., 1]

    @staticmethod
    def terms(vote: Tensor, eye: Tensor) -> Tensor:
        """(..., 3) for calibration. A vote on a short series deserves less trust than on a long one."""
        short = (3 * eye[:, 0]).clamp(max=1) ** 2  # the first feature is one over the number of tests
        return torch.stack([vote, vote * short, torch.ones_like(vote)], -1)

    def explained(self, eye: Tensor) -> tuple[Tensor, Tensor]:
        """The log odds, and how much of them goes when each group of features takes a usual eye's values."""
        variants = torch.where(self.swaps[:, None], self.usual_eye, eye).flatten(0, 1)
        odds = self.votes(variants).mean(0).view(len(GROUPS), -1)
        odds = self.terms(odds, eye) @ self.calibration
        return odds[0], (odds[0] - odds[1:]).T


class MdNet(Widened):
    """What MD a test will read: the Bayesian line, corrected by what real eyes went on to do."""

    def __init__(self) -> None:
        super().__init__()
        self.committee = Committee(MEMBERS // 2, EYE_FEATURES, 24, 3 * _CURVES)

    def forward(self, inputs: Inputs, years: Tensor) -> Tensor:
        """(members, eyes, horizons, 3) for `years` (eyes, horizons)."""
        shift, below, above = (_curves(years) @ self.committee(inputs.eye).unflatten(2, (_CURVES, 3))).unbind(
            -1
        )
        unit = (inputs.noise[:, None] ** 2 + (inputs.rate_sd[:, None] ** 2 + 0.04) * years**2).sqrt()
        line = inputs.level[:, None] + inputs.rate[:, None] * years
        return _interval(line + shift * unit, below + 1.5, above + 1.5, unit * self.widening)


class ForecastNet(Widened):
    """What each point of a 24-2 will read, not yet held to the perimeter's range."""

    def __init__(self) -> None:
        super().__init__()
        self.network = PlaceNetwork(len(WIDE), POINT_FEATURES, EYE_FEATURES + 3, 56, 3 * _CURVES)

    def forward(self, inputs: Inputs, years: Tensor, simulated: Tensor | None = None) -> Tensor:
        """(eyes, horizons, 52, 3). Told which eyes are simulated, it learns without copying them."""
        source = torch.zeros_like(inputs.rate) if simulated is None else simulated
        rate = inputs.rate.clamp(-5, 2)
        whole = torch.cat([inputs.eye, torch.stack([source, rate, (rate * inputs.lag_years).asinh()], 1)], 1)
        weights, _ = self.network(inputs.points, whole)
        shift, below, above = (_curves(years) @ weights.mT.unflatten(1, (3, _CURVES)).transpose(0, 1)).unbind(
            0
        )
        centre = inputs.sensitivity[:, None] + _AGEING_DB_PER_YEAR * years[..., None] + 3 * shift
        return _interval(centre, below, above, 6 * self.widening)


class ChangeNet(nn.Module):
    """True rates and the chance of progression. No clinic knows these, so simulated eyes teach them."""

    sector_means: Tensor

    def __init__(self) -> None:
        super().__init__()
        width, whole = 32, EYE_FEATURES + CHANGE_FEATURES
        self.network = PlaceNetwork(len(WIDE), POINT_FEATURES, whole, width, 3)
        self.sector, self.eye = nn.Linear(width, 3), summariser(width + whole, 4)
        members = np.arange(len(SECTORS))[:, None] == WIDE_SECTORS
        self.register_buffer("sector_means", torch.tensor(averaging(members * 1.0).T).float(), False)

    def forward(self, inputs: Inputs) -> Change:
        whole, rate = torch.cat([inputs.eye, inputs.change], 1), inputs.overall_rate
        points, state = self.network(inputs.points, whole)
        sectors, eye = self.sector(self.sector_means @ state), self.eye(torch.cat([state.mean(1), whole], 1))
        own = points[..., 0] + rate[:, None]
        return Change(
            eye[:, 0],
            _interval(2 * eye[:, 1] + 2.5 * rate, eye[:, 2], eye[:, 3], 2),
            _interval(own @ self.sector_means.T + 0.2 * sectors[..., 0], sectors[..., 1], sectors[..., 2], 1),
            _interval(own, points[..., 1], points[..., 2], 1),
        )


class CentralNet(Widened):
    def __init__(self) -> None:
        super().__init__()
        width = 40
        self.network = PlaceNetwork(len(CENTRE), CENTRAL_FEATURES, CENTRAL_EYE_FEATURES, width, 3)
        self.defect = summariser(width + CENTRAL_EYE_FEATURES, 1)

    def forward(self, inputs: CentralInputs) -> tuple[Tensor, Tensor]:
        """(eyes, 68, 3) what a 10-2 would read today, and the log odds of a central defect in it."""
        out, state = self.network(inputs.places, inputs.whole)
        interval = _interval(inputs.guess + 3 * out[..., 0], out[..., 1], out[..., 2], 5 * self.widening)
        return interval, self.defect(torch.cat([state.mean(1), inputs.whole], 1))[:, 0]
