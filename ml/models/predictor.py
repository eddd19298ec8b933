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
from ml.models.field_features import Geometry, PointFeatures
from ml.models.inputs import Inputs
from ml.models.progression.networks import ChangeNet, ForecastNet, MdNet
from ml.models.rapid_worsening.networks import RapidNet
from ml.models.series import sent
from ml.models.trend import RNFL_NOISE_UM, Posterior, Trend

MAX_HORIZON_YEARS = 10.0
MAX_SENSITIVITY_DB = 45.0
LOWEST_MD_DB = -35.0
DRIVERS = (*list(GROUPS)[1:], "scans", "clinical")


class Predictions(NamedTuple):
    """What each network says by itself. `reconcile` makes one story of it.

    One row an eye, meaningless where its inputs are absent. A last axis of 3 is estimate, low, high.
    """

    md: Floats
    rate: Floats
    recent_rate: Floats
    acceleration: Floats
    rate_edges: Floats  # (eyes, edges) a grid of rates
    rate_below: Floats  # the chance that the rate is under each
    noise: Floats
    progression: Floats
    vfi_rate: Floats
    sector_rates: Floats
    point_rates: Floats
    rapid_worsening: Floats
    drivers: Floats  # (eyes, DRIVERS) each one's push on the log odds of rapid worsening
    md_forecast: Floats  # (eyes, horizons, 3)
    point_forecast: Floats  # (eyes, horizons, 52, 3) sensitivity
    normal: Floats  # (eyes, 52) a healthy eye's sensitivity at this age
    sensitivity: Floats  # (eyes, 52) the eye's own, its newest tests counting most
    central_points: Floats  # (eyes, 68, 3) sensitivity
    central_field: Floats  # the chance of a central defect
    central_depth: Floats  # the deviation of the fifth worst place
    height_rate: Floats  # of the field's best points
    psd_rate: Floats
    rnfl_rate: Floats
    rnfl_error: Floats  # the standard error of that rate
    above_rnfl_floor: Floats


class Earlier(NamedTuple):
    """What the models said before each eye's newest field."""

    progression: Floats
    rate: Floats
    noise: Floats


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

    def read(self, batch: Batch, seen: Observed) -> tuple[Posterior, PointFeatures, Inputs]:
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

    def read_central(
        self, batch: Batch, seen: Observed, points: PointFeatures, rate: Tensor
    ) -> CentralInputs:
        places, whole, guess = self.geometry.central(batch, points, rate)
        return CentralInputs(places, whole, guess + self.geometry.normal(seen.age, central=True))

    def _rapid(self, eye: Tensor, posterior: Posterior, has_fields: Tensor) -> tuple[Tensor, Tensor]:
        odds, pushes = self.rapid.explained(eye)
        shifts = torch.stack([posterior.scan_shift, posterior.context_shift], 1)
        odds = torch.where(has_fields, odds, posterior.rapid) + shifts.sum(1)
        return odds.sigmoid(), torch.cat([pushes * has_fields[:, None], shifts], 1)

    @torch.inference_mode()
    def rates(self, batch: Batch) -> Floats:
        """(eyes, 3) the rate of MD alone."""
        rates: Floats = self.trend(self.observe(batch).evidence).rate.cpu().numpy()
        return rates

    @torch.inference_mode()
    def earlier(self, batch: Batch) -> Earlier:
        before = batch.before_newest()
        posterior, _, inputs = self.read(before, self.observe(before))
        parts = self.change(inputs).progression.sigmoid(), posterior.rate[:, 0], posterior.noise
        return Earlier(*(part.cpu().numpy() for part in parts))

    @torch.inference_mode()
    def predict(self, batch: Batch, horizons: Sequence[float]) -> Predictions:
        return Predictions(**{name: part.cpu().numpy() for name, part in self(batch, horizons).items()})

    def forward(self, batch: Batch, horizons: Sequence[float]) -> dict[str, Tensor]:
        """The parts of `Predictions`, still on the device. Nothing here waits for it."""
        seen = self.observe(batch)
        posterior, points, inputs = self.read(batch, seen)
        years = sent(horizons, seen.age).expand(len(seen.age), -1)
        change = self.change(inputs)
        central, defect = self.central(self.read_central(batch, seen, points, inputs.rate))
        rapid, drivers = self._rapid(inputs.eye, posterior, seen.tests.tests > 0)

        median = posterior.rate[:, :1]
        central_td = central[..., 0].clamp(min=0) - self.geometry.normal(seen.age, central=True)
        rnfl = seen.evidence.rnfl
        rnfl_error = rnfl.residual_sd(RNFL_NOISE_UM, 2) / (rnfl.spread + 1e-9).sqrt()
        return {
            "md": posterior.level.clamp(min=LOWEST_MD_DB),
            "rate": posterior.rate,
            "recent_rate": posterior.recent,
            "acceleration": posterior.acceleration,
            "rate_edges": median + self.trend.widening * (self.trend.edges - median),
            "rate_below": posterior.below,
            "noise": posterior.noise,
            "progression": change.progression.sigmoid(),
            "vfi_rate": change.vfi_rate,
            "sector_rates": change.sector_rates,
            "point_rates": change.point_rates,
            "rapid_worsening": rapid,
            "drivers": drivers,
            "md_forecast": self.md(inputs, years).mean(0).clamp(min=LOWEST_MD_DB),
            "point_forecast": self.forecast(inputs, years).clamp(0, MAX_SENSITIVITY_DB),
            "normal": self.geometry.normal(seen.age),
            "sensitivity": inputs.sensitivity,
            "central_points": central.clamp(0, MAX_SENSITIVITY_DB),
            "central_field": defect.sigmoid(),
            "central_depth": central_td.kthvalue(5).values,
            "height_rate": points.height_rate,
            "psd_rate": seen.psd.slope(0.5),
            "rnfl_rate": rnfl.slope(),
            "rnfl_error": rnfl_error,
            "above_rnfl_floor": rnfl.mean - rnfl.slope(1) * rnfl.mean_years,
        }
