"""All of Isopter's models as one torch module, from a packed batch to predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ml.clinical.exams import SECTORS
from ml.clinical.surface import Floats
from ml.models import features
from ml.models.encode import Batch
from ml.models.features import CENTRAL_FEATURES, EYE_FEATURES, GROUPS, POINT_FEATURES, SCAN_FEATURES
from ml.models.networks import Committee, PlaceNetwork
from ml.models.places import CENTRE, WIDE, WIDE_SECTORS, averaging
from ml.models.trend import Z_90, Posterior, Trend
from ml.results import RAPID_DB_PER_YEAR

MAX_HORIZON_YEARS = 10.0
MILESTONES_DB = (-12.0, -20.0)
MILESTONE_YEARS = 5.0
MAX_SENSITIVITY_DB = 45.0
LOWEST_MD_DB = -35.0
DRIVERS = ("age", "damage", "trend", "fluctuation", "scans", "clinical")
COMMITTEE = 10
# The rapid network also learns neighbouring thresholds, which many more eyes cross. The first is the one shown.
RATE_THRESHOLDS = (RAPID_DB_PER_YEAR, -0.5, -0.75, -1.5)
_CURVES = 3


class Inputs(NamedTuple):
    """What the networks read, one row an eye."""

    eye: Tensor  # (eyes, EYE_FEATURES + SCAN_FEATURES)
    points: Tensor  # (eyes, 52, POINT_FEATURES)
    recent: Tensor  # (eyes, 52)
    age: Tensor
    level: Tensor
    rate: Tensor
    rate_sd: Tensor
    noise: Tensor


class CentralInputs(NamedTuple):
    places: Tensor  # (eyes, 68, CENTRAL_FEATURES)
    whole: Tensor
    guess: Tensor  # (eyes, 68)
    age: Tensor


class Change(NamedTuple):
    progression: Tensor  # log odds
    vfi_rate: Tensor  # (eyes, 3)
    sector_rates: Tensor  # (eyes, 6, 3)
    point_rates: Tensor  # (eyes, 52, 3)


class Predictions(NamedTuple):
    """One row an eye. A last axis of 3 is estimate, low, high. A row means nothing where its inputs are absent."""

    md: Floats
    rate: Floats
    recent_rate: Floats
    acceleration: Floats
    noise: Floats
    progression: Floats
    vfi_rate: Floats
    sector_rates: Floats
    point_rates: Floats
    rapid: Floats
    drivers: Floats  # (eyes, DRIVERS) each one's push on the log odds of rapid worsening
    md_forecast: Floats  # (eyes, horizons, 3)
    point_forecast: Floats  # (eyes, horizons, 52, 3) sensitivity
    milestones: Floats  # (eyes, MILESTONES_DB)
    central: Floats  # (eyes, 68, 3) sensitivity
    central_defect: Floats
    height_rate: Floats
    psd_rate: Floats
    rnfl: Floats  # (eyes, 3) slope, its standard error, and the thickness above the floor


def _interval(centre: Tensor, below: Tensor, above: Tensor, unit: Tensor | float) -> Tensor:
    return torch.stack([centre, centre - unit * softplus(below), centre + unit * softplus(above)], -1)


def _curves(years: Tensor) -> Tensor:
    """(..., _CURVES): any forecast is a blend of these, so one pass answers every horizon."""
    return torch.stack([torch.ones_like(years), years / 5, (years / 1.5).tanh()], -1)


def widen(interval: Tensor, factor: Tensor) -> Tensor:
    return interval[..., :1] + factor * (interval - interval[..., :1])


class Predictor(nn.Module):
    sector_means: Tensor
    device_md_offset: Tensor  # what a device's MD needs added to lie on our norms
    widening: Tensor  # of the intervals for MD, points and the 10-2, fitted on patients set aside
    rapid_calibration: Tensor  # slope and intercept on the log odds
    progression_threshold: Tensor
    usual_eye: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.geometry = features.Geometry()
        self.trend = Trend()
        self.rapid_net = Committee(COMMITTEE, EYE_FEATURES, 24, len(RATE_THRESHOLDS))
        self.md_net = Committee(3, EYE_FEATURES, 32, 3 * _CURVES)
        self.forecast_net = PlaceNetwork(len(WIDE), POINT_FEATURES, EYE_FEATURES + 1, 64, 3 * _CURVES, 1)
        self.change_net = PlaceNetwork(len(WIDE), POINT_FEATURES, EYE_FEATURES + SCAN_FEATURES + 2, 32, 3, 4)
        self.sector_head = nn.Linear(32, 3)
        self.central_net = PlaceNetwork(len(CENTRE), CENTRAL_FEATURES, len(WIDE) + 4, 48, 3, 1)
        members = np.arange(len(SECTORS))[:, None] == WIDE_SECTORS
        self.register_buffer("sector_means", torch.tensor(averaging(members * 1.0).T).float(), False)
        self.register_buffer("device_md_offset", torch.tensor(0.0))
        self.register_buffer("widening", torch.ones(3))
        self.register_buffer("rapid_calibration", torch.tensor([1.0, 0.0]))
        self.register_buffer("progression_threshold", torch.tensor(0.85))
        self.register_buffer("usual_eye", torch.zeros(EYE_FEATURES))

    def observe(self, batch: Batch) -> features.Observed:
        return features.observe(batch, self.widening, self.device_md_offset)

    def read(self, batch: Batch, seen: features.Observed) -> tuple[Posterior, features.Points, Inputs]:
        posterior = self.trend(seen.evidence)
        points = self.geometry.points(batch, seen.age)
        eye = features.eye_features(seen, posterior, points)
        summary = posterior.level[:, 0], posterior.recent[:, 0], posterior.sd, posterior.noise
        return posterior, points, Inputs(eye, points.features, points.recent, seen.age, *summary)

    def read_central(self, batch: Batch, points: features.Points, inputs: Inputs) -> CentralInputs:
        return CentralInputs(*self.geometry.central(batch, points, inputs.rate), inputs.age)

    def md_forecast(self, inputs: Inputs, years: Tensor) -> Tensor:
        """(members, eyes, horizons, 3): the Bayesian line, corrected by what real eyes went on to do."""
        weights = self.md_net(inputs.eye[:, :EYE_FEATURES]).unflatten(2, (_CURVES, 3))
        shift, below, above = (_curves(years) @ weights).unbind(-1)
        unit = (inputs.noise[:, None] ** 2 + (inputs.rate_sd[:, None] ** 2 + 0.04) * years**2).sqrt()
        line = inputs.level[:, None] + inputs.rate[:, None] * years
        return _interval(line + shift * unit, below + 1.5, above + 1.5, unit)

    def point_forecast(self, inputs: Inputs, years: Tensor, simulated: Tensor | None = None) -> Tensor:
        """(eyes, horizons, 52, 3) sensitivity, not yet held to the perimeter's range."""
        source = torch.zeros_like(inputs.age) if simulated is None else simulated
        weights, _, _ = self.forecast_net(
            inputs.points, torch.cat([inputs.eye[:, :EYE_FEATURES], source[:, None]], 1)
        )
        blend = _curves(years) @ weights.unflatten(2, (_CURVES, 3)).permute(0, 2, 3, 1).flatten(2)
        shift, below, above = blend.unflatten(2, (3, -1)).unbind(2)
        normal = self.geometry.normal(inputs.age)[:, None] + self.geometry.wide_norms[1] * years[..., None]
        return _interval(normal + inputs.recent[:, None] + 3 * shift, below, above, 6)

    def change(self, inputs: Inputs) -> Change:
        rate = torch.stack([(2 * inputs.rate).asinh(), inputs.rate_sd.log() + 1], 1)
        points, state, eye = self.change_net(inputs.points, torch.cat([inputs.eye, rate], 1))
        sectors = self.sector_head(self.sector_means @ state)
        own = points[..., 0] + inputs.rate[:, None]
        return Change(
            eye[:, 0],
            _interval(2 * eye[:, 1] + 2.5 * inputs.rate, eye[:, 2], eye[:, 3], 2),
            _interval(own @ self.sector_means.T + 0.2 * sectors[..., 0], sectors[..., 1], sectors[..., 2], 1),
            _interval(own, points[..., 1], points[..., 2], 1),
        )

    def central(self, inputs: CentralInputs) -> tuple[Tensor, Tensor]:
        """(eyes, 68, 3) sensitivity, and the log odds of a central defect."""
        out, _, defect = self.central_net(inputs.places, inputs.whole)
        centre = self.geometry.normal(inputs.age, central=True) + inputs.guess + 3 * out[..., 0]
        return _interval(centre, out[..., 1], out[..., 2], 5), defect[:, 0]

    def _rapid(self, eye: Tensor, posterior: Posterior, has_fields: Tensor) -> tuple[Tensor, Tensor]:
        """The probability, and each driver's push: how the odds move from a usual eye's values to this one's."""
        group = torch.tensor(np.repeat(np.arange(len(GROUPS)), list(GROUPS.values())), device=eye.device)
        swapped = group == torch.tensor([-1, *range(1, len(GROUPS))], device=eye.device)[:, None]
        variants = torch.where(swapped[:, None], self.usual_eye, eye[:, :EYE_FEATURES])
        odds = self.rapid_net(variants.flatten(0, 1))[..., 0].mean(0).view(len(GROUPS), -1)
        odds = odds * self.rapid_calibration[0] + self.rapid_calibration[1]
        pushes = torch.stack(
            [*((odds[0] - odds[1:]) * has_fields), posterior.scan_shift, posterior.context_shift], 1
        )
        odds = (
            torch.where(has_fields, odds[0], posterior.rapid) + posterior.scan_shift + posterior.context_shift
        )
        # A long calm past must not outvote the last two years.
        recent = posterior.recent
        lately = torch.special.ndtr(
            (RAPID_DB_PER_YEAR - recent[:, 0]) * 2 * Z_90 / (recent[:, 2] - recent[:, 1])
        )
        return torch.maximum(odds.sigmoid(), lately * posterior.acceleration), pushes

    def _milestones(self, now: Tensor, then: Tensor, noise: Tensor) -> Tensor:
        """From the forecast's lower and upper spread, less the noise that a true value does not have."""
        limits = now.new_tensor(MILESTONES_DB)
        spread = (
            torch.where(limits < then[:, :1], then[:, :1] - then[:, 1:2], then[:, 2:] - then[:, :1]) / Z_90
        )
        true_spread = torch.maximum(spread**2 - noise[:, None] ** 2, spread**2 / 4).sqrt()
        # Logistic, with the same 5% tail as the interval: real losses have longer tails than a normal curve.
        later = ((limits - then[:, :1]) / true_spread * 1.79).sigmoid()
        already = ((limits - now[:, :1]) * 2 * Z_90 / (now[:, 2:] - now[:, 1:2]) * 1.79).sigmoid()
        return torch.maximum(later, already)

    @torch.inference_mode()
    def rates(self, batch: Batch) -> Floats:
        """(eyes, 3) the rate of MD alone."""
        rates: Floats = self.trend(self.observe(batch).evidence).rate.cpu().numpy()
        return rates

    @torch.inference_mode()
    def predict(self, batch: Batch, horizons: Sequence[float]) -> Predictions:
        seen = self.observe(batch)
        posterior, points, inputs = self.read(batch, seen)
        years = inputs.age.new_tensor([*horizons, MILESTONE_YEARS]).expand(len(inputs.age), -1)
        md = widen(self.md_forecast(inputs, years).mean(0), self.widening[0]).clamp(min=LOWEST_MD_DB)
        forecast = widen(self.point_forecast(inputs, years[:, :-1]), self.widening[1])
        change = self.change(inputs)
        central, defect = self.central(self.read_central(batch, points, inputs))
        rapid, drivers = self._rapid(inputs.eye, posterior, seen.evidence.md.tests > 0)
        rnfl = seen.evidence.rnfl
        rnfl_error = rnfl.residual_sd(2.0, 2) / (rnfl.spread + 1e-9).sqrt()
        parts = (
            posterior.level.clamp(min=LOWEST_MD_DB),
            posterior.rate,
            posterior.recent,
            posterior.acceleration,
            posterior.noise,
            change.progression.sigmoid(),
            change.vfi_rate,
            change.sector_rates,
            change.point_rates,
            rapid,
            drivers,
            md[:, :-1],
            forecast.clamp(0, MAX_SENSITIVITY_DB),
            self._milestones(posterior.level, md[:, -1], posterior.noise),
            widen(central, self.widening[2]).clamp(0, MAX_SENSITIVITY_DB),
            defect.sigmoid(),
            points.height_rate,
            seen.psd.slope(0.5),
            torch.stack([rnfl.slope(), rnfl_error, rnfl.mean - rnfl.slope(1) * rnfl.mean_years], 1),
        )
        return Predictions(*(part.cpu().numpy() for part in parts))
