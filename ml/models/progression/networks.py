"""The networks that forecast MD and each point, and that give the true rates."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ml.clinical.exams import SECTORS
from ml.models.features import CHANGE_FEATURES, EYE_FEATURES
from ml.models.field_features import POINT_FEATURES
from ml.models.inputs import Inputs, interval
from ml.models.networks import Committee, PlaceNetwork, Widened, summariser
from ml.models.places import WIDE, WIDE_SECTORS, averaging

_MEMBERS = 5  # one for each fold of the patients
_CURVES = 3
# These set where training starts from, and the networks learn the rest. A bundle's weights depend on them.
_AGEING_DB_PER_YEAR = -0.06  # about the mean age slope of the 24-2 in ml/clinical/norms.json
_RATE_DRIFT_SD = 0.2  # dB a year, chosen by us: even a well-measured rate may not hold
_UNTRAINED_REACH = 1.5  # its softplus is 1.7, close to the 1.64 SDs of a 90% interval
_VFI_PER_DB = 2.5  # a little under 100% over the 32 dB from a normal field to a blind one


class Change(NamedTuple):
    progression: Tensor  # log odds
    vfi_rate: Tensor  # (eyes, 3)
    sector_rates: Tensor  # (eyes, 6, 3)
    point_rates: Tensor  # (eyes, 52, 3)


def _curves(years: Tensor) -> Tensor:
    """(..., _CURVES): any forecast is a blend of these, so one pass answers every horizon."""
    return torch.stack([torch.ones_like(years), years / 5, (years / 1.5).tanh()], -1)


class MdNet(Widened):
    """What MD a test will read: the Bayesian line, corrected by what real eyes went on to do."""

    def __init__(self) -> None:
        super().__init__()
        self.committee = Committee(_MEMBERS, EYE_FEATURES, 24, 3 * _CURVES)

    def forward(self, inputs: Inputs, years: Tensor) -> Tensor:
        """(members, eyes, horizons, 3) for `years` (eyes, horizons)."""
        shift, below, above = (_curves(years) @ self.committee(inputs.eye).unflatten(2, (_CURVES, 3))).unbind(
            -1
        )
        unit = (
            inputs.noise[:, None] ** 2 + (inputs.rate_sd[:, None] ** 2 + _RATE_DRIFT_SD**2) * years**2
        ).sqrt()
        line = inputs.level[:, None] + inputs.rate[:, None] * years
        return interval(
            line + shift * unit, below + _UNTRAINED_REACH, above + _UNTRAINED_REACH, unit * self.widening
        )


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
        return interval(centre, below, above, 6 * self.widening)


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
            interval(2 * eye[:, 1] + _VFI_PER_DB * rate, eye[:, 2], eye[:, 3], 2),
            interval(own @ self.sector_means.T + 0.2 * sectors[..., 0], sectors[..., 1], sectors[..., 2], 1),
            interval(own, points[..., 1], points[..., 2], 1),
        )
