"""All of Isopter's models as one torch module, from a packed batch to predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ml.clinical.surface import Floats
from ml.models import features
from ml.models.central_field.networks import CentralInputs, CentralNet
from ml.models.encode import Batch
from ml.models.features import GROUPS, Observed
from ml.models.field_features import Geometry, Points
from ml.models.inputs import Inputs
from ml.models.progression.networks import ChangeNet, ForecastNet, MdNet
from ml.models.rapid_worsening.networks import RapidNet
from ml.models.series import sent
from ml.models.trend import RNFL_NOISE_UM, Z_90, Posterior, Trend
from ml.results.model_table import RAPID_DB_PER_YEAR

MAX_HORIZON_YEARS = 10.0
MILESTONES_DB, MILESTONE_YEARS = (-12.0, -20.0), 5.0
MAX_SENSITIVITY_DB = 45.0
LOWEST_MD_DB = -35.0
DRIVERS = (*list(GROUPS)[1:], "scans", "clinical")
_LOGISTIC_90 = 2.944  # a logistic curve leaves 5% beyond this


class Predictions(NamedTuple):
    """One row an eye, meaningless where its inputs are absent. A last axis of 3 is estimate, low, high."""

    md: Floats
    rate: Floats
    recent_rate: Floats
    acceleration: Floats
    sudden_change: Floats  # of the last MD, or 0
    noise: Floats
    progression: Floats
    vfi_rate: Floats
    sector_rates: Floats
    point_rates: Floats
    rapid_worsening: Floats
    drivers: Floats  # (eyes, DRIVERS) each one's push on the log odds of rapid worsening
    md_forecast: Floats  # (eyes, horizons, 3)
    point_forecast: Floats  # (eyes, horizons, 52, 3) sensitivity
    milestones: Floats  # (eyes, MILESTONES_DB)
    central_points: Floats  # (eyes, 68, 3) sensitivity
    central_field: Floats  # the chance of a central defect
    central_depth: Floats  # the deviation of the fifth worst place
    height_rate: Floats  # of the field's best points
    psd_rate: Floats
    rnfl_rate: Floats
    rnfl_error: Floats  # the standard error of that rate
    above_rnfl_floor: Floats


def _chance_below(limit: Tensor | float, interval: Tensor) -> Tensor:
    """Logistic on each side of the estimate, since real losses have longer tails than a normal curve."""
    estimate, low, high = interval.unbind(-1)
    reach = torch.where(estimate > limit, estimate - low, high - estimate).clamp(min=1e-6)
    return ((limit - estimate) / reach * _LOGISTIC_90).sigmoid()


def _milestones(now: Tensor, measured_then: Tensor, noise: Tensor) -> Tensor:
    sides = measured_then - measured_then[:, :1]
    # A true value has none of a test's noise.
    true_sides = torch.maximum(sides**2 - (Z_90 * noise[:, None]) ** 2, sides**2 / 4).sqrt() * sides.sign()
    both = torch.stack([now, measured_then[:, :1] + true_sides])[:, :, None]
    return _chance_below(sent(MILESTONES_DB, now), both).amax(0)


def _reach_down(interval: Tensor, to: Tensor, eyes: Tensor) -> Tensor:
    """In place, for those `eyes` alone."""
    interval[..., 1] = torch.where(eyes, torch.minimum(interval[..., 1], to), interval[..., 1])
    return interval


class Predictor(nn.Module):
    device_md_offset: Tensor  # what a device's MD needs added to lie on our norms

    def __init__(self) -> None:
        super().__init__()
        self.geometry, self.trend = Geometry(), Trend()
        self.rapid, self.md, self.forecast = RapidNet(), MdNet(), ForecastNet()
        self.change, self.central = ChangeNet(), CentralNet()
        self.register_buffer("device_md_offset", torch.tensor(0.0))

    def observe(self, batch: Batch) -> Observed:
        return features.observe(batch, self.device_md_offset)

    def read(self, batch: Batch, seen: Observed) -> tuple[Posterior, Points, Inputs]:
        posterior, points = self.trend(seen.evidence), self.geometry.points(batch, seen.age)
        inputs = Inputs(
            eye=features.eye_features(seen, posterior, points),
            change=features.change_features(seen, posterior, points),
            points=points.features,
            sensitivity=points.recent + self.geometry.normal(seen.age),
            lag_years=points.lag_years,
            level=posterior.level[:, 0],
            rate=posterior.recent[:, 0],
            overall_rate=posterior.rate[:, 0],
            rate_sd=posterior.sd,
            noise=posterior.noise,
        )
        return posterior, points, inputs

    def read_central(self, batch: Batch, seen: Observed, points: Points, rate: Tensor) -> CentralInputs:
        places, whole, guess = self.geometry.central(batch, points, rate)
        return CentralInputs(places, whole, guess + self.geometry.normal(seen.age, central=True))

    def _rapid(self, eye: Tensor, posterior: Posterior, has_fields: Tensor) -> tuple[Tensor, Tensor]:
        odds, pushes = self.rapid.explained(eye)
        shifts = torch.stack([posterior.scan_shift, posterior.context_shift], 1)
        odds = torch.where(has_fields, odds, posterior.rapid) + shifts.sum(1)
        # A long calm past must not outvote the last two years.
        lately = _chance_below(RAPID_DB_PER_YEAR, posterior.recent) * posterior.acceleration
        return torch.maximum(odds.sigmoid(), lately), torch.cat([pushes * has_fields[:, None], shifts], 1)

    @torch.inference_mode()
    def rates(self, batch: Batch) -> Floats:
        """(eyes, 3) the rate of MD alone."""
        rates: Floats = self.trend(self.observe(batch).evidence).rate.cpu().numpy()
        return rates

    @torch.inference_mode()
    def predict(self, batch: Batch, horizons: Sequence[float]) -> Predictions:
        return Predictions(**{name: part.cpu().numpy() for name, part in self(batch, horizons).items()})

    def forward(self, batch: Batch, horizons: Sequence[float]) -> dict[str, Tensor]:
        """The parts of `Predictions`, still on the device. Nothing here waits for it."""
        seen = self.observe(batch)
        posterior, points, inputs = self.read(batch, seen)
        years = sent([*horizons, MILESTONE_YEARS], seen.age).expand(len(seen.age), -1)
        level, md, forecast = (
            posterior.level,
            self.md(inputs, years).mean(0),
            self.forecast(inputs, years[:, :-1]),
        )
        change = self.change(inputs)
        central, defect = self.central(self.read_central(batch, seen, points, inputs.rate))
        rapid, drivers = self._rapid(inputs.eye, posterior, seen.tests.tests > 0)

        # A sudden fall is as often real as not, and a stroke does not go away: the intervals cover both.
        sudden = features.sudden_change(seen, posterior)
        fell, last_md = sudden < 0, seen.tests.back(seen.indices, 0)[:, 0]
        level[:, 0] = torch.where(fell, torch.minimum(level[:, 0], (level[:, 0] + last_md) / 2), level[:, 0])
        _reach_down(level, last_md - 1, fell)
        _reach_down(md, last_md[:, None] - 1.5 + inputs.rate.clamp(max=0)[:, None] * years, fell[:, None])
        _reach_down(
            forecast, (points.last + self.geometry.normal(seen.age) - 2)[:, None], fell[:, None, None]
        )

        central_td = central[..., 0].clamp(min=0) - self.geometry.normal(seen.age, central=True)
        rnfl = seen.evidence.rnfl
        rnfl_error = rnfl.residual_sd(RNFL_NOISE_UM, 2) / (rnfl.spread + 1e-9).sqrt()
        return {
            "md": level.clamp(min=LOWEST_MD_DB),
            "rate": posterior.rate,
            "recent_rate": posterior.recent,
            "acceleration": posterior.acceleration,
            "sudden_change": sudden,
            "noise": posterior.noise,
            "progression": change.progression.sigmoid(),
            "vfi_rate": change.vfi_rate,
            "sector_rates": change.sector_rates,
            "point_rates": change.point_rates,
            "rapid_worsening": rapid,
            "drivers": drivers,
            "md_forecast": md[:, :-1].clamp(min=LOWEST_MD_DB),
            "point_forecast": forecast.clamp(0, MAX_SENSITIVITY_DB),
            "milestones": _milestones(level, md[:, -1], posterior.noise),
            "central_points": central.clamp(0, MAX_SENSITIVITY_DB),
            "central_field": defect.sigmoid(),
            "central_depth": central_td.kthvalue(5).values,
            "height_rate": points.height_rate,
            "psd_rate": seen.psd.slope(0.5),
            "rnfl_rate": rnfl.slope(),
            "rnfl_error": rnfl_error,
            "above_rnfl_floor": rnfl.mean - rnfl.slope(1) * rnfl.mean_years,
        }
