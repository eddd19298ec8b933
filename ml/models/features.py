"""What the networks see of a whole eye: statistics of its series, whatever their number and spacing."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ml.models import trend
from ml.models.encode import Batch
from ml.models.field_features import PointFeatures
from ml.models.series import Line, Series, sent
from ml.models.trend import Posterior, TrendInputs

# The eye's features come in these groups, in this order, so that a result can be laid at a group's door.
GROUPS = {"schedule": 6, "age": 2, "damage": 16, "trend": 24, "fluctuation": 4}
EYE_FEATURES = sum(GROUPS.values())
_TRIAL_RATES = (0.0, 0.25, -0.15, -0.35, -0.8)
_TRIAL_NOISES = (0.3, 0.7)
CHANGE_FEATURES = 4 + 2 * len(_TRIAL_RATES) * len(_TRIAL_NOISES)


class Observed(NamedTuple):
    """The batch as tensors, summed up by eye."""

    age: Tensor
    tests: Series
    indices: Tensor  # (tests, 3) MD, PSD, VFI
    psd: Line
    vfi: Line
    evidence: TrendInputs
    level_shift: Tensor


def observe(batch: Batch, device_md_offset: Tensor) -> Observed:
    """On the device of `device_md_offset`, and in its precision."""
    tensor = partial(sent, like=device_md_offset)
    eyes, tests, scans = len(batch.eyes.age), batch.tests, batch.scans
    series, scan_series = (Series(tensor(table.eye), tensor(table.years), eyes) for table in (tests, scans))
    indices = tensor(np.column_stack([tests.md, tests.psd, tests.vfi]))
    others = series.line(indices[:, 1:], gaps=True)
    rnfl = scan_series.line(tensor(scans.above_floor_um)[:, None]).column(0)
    age, shift = tensor(batch.eyes.age), tensor(batch.eyes.device_md) * device_md_offset
    psd, vfi = others.column(0), others.column(1)
    seen = trend.evidence(series, indices[:, :1], psd, age, tensor(batch.eyes.context), rnfl, shift)
    return Observed(
        age=age, tests=series, indices=indices, psd=psd, vfi=vfi, evidence=seen, level_shift=shift
    )


def eye_features(seen: Observed, posterior: Posterior, points: PointFeatures) -> Tensor:
    """(eyes, EYE_FEATURES)"""
    md, psd, series = seen.evidence.md, seen.psd, seen.tests
    centred = (seen.indices[:, :2] - torch.stack([md.mean, psd.mean], 1)[series.eye]).nan_to_num()
    last, before, first = series.back(centred, 0), series.back(centred, 1), series.first(centred)
    span, gap = -series.first(series.years)[:, 0], -series.back(series.years, 1)[:, 0]
    covariates = seen.evidence.covariates.T
    schedule = [1 / md.tests.clamp(min=1), md.tests.clamp(1, 24).log() - 1, span.clamp(max=20).log1p() - 1]
    schedule += [gap.clamp(max=10).log1p(), 1 / points.tests.clamp(min=1), (-points.last_years).log1p()]
    damage = [*covariates[:4], (md.mean + last[:, 0] + seen.level_shift) / 8, psd.mean / 5, *points.damage]
    changes = [md.slope(shrinkage) * 2 for shrinkage in (0.3, 3, 20)]
    changes += [part / 1.5 for part in (last[:, 0], before[:, 0], first[:, 0], last[:, 1])]
    changes += [psd.slope(3) * 3, seen.vfi.slope(1) * 0.7, seen.vfi.tests.clamp(max=1)]
    changes += [md.moment / (md.spread + 0.1).sqrt() / posterior.noise, posterior.acceleration]
    changes += [posterior.recent[:, 0] - posterior.rate[:, 0], posterior.level[:, 0] - md.mean]
    change = [*torch.stack(changes).asinh(), posterior.rapid / 3 + 1, *points.trend]
    fluctuation = [posterior.noise.log(), md.residual_sd().log1p(), psd.residual_sd().log1p()]
    columns = [*schedule, *covariates[4:], *damage, *change, *fluctuation, *points.fluctuation]
    return torch.stack(columns, 1).clamp(-6, 6)


def _robust_fits(series: Series, values: Tensor) -> Tensor:
    """How well each trial rate fits at each trial noise, if any one test may be a good or bad day.

    One bad day can mask or mimic a least-squares trend, and these scores see past it.
    """
    rates = sent(_TRIAL_RATES, values).repeat(len(_TRIAL_NOISES))
    variance = sent(_TRIAL_NOISES, values).repeat_interleave(len(_TRIAL_RATES)) ** 2
    residuals = values - rates * series.years
    weights = torch.ones_like(residuals)
    for _ in range(3):
        residuals = residuals - series.mean(residuals, weights)[series.eye]
        weights = 1 / (1 + residuals**2 / (3 * variance))
    fits = 2 * torch.unflatten(series.total(weights.log()), 1, (len(_TRIAL_NOISES), -1))
    no_change = fits[..., :1]
    return torch.cat(
        [no_change / series.tests.clamp(min=1)[:, None, None], fits[..., 1:] - no_change], 2
    ).flatten(1)


def change_features(seen: Observed, posterior: Posterior, points: PointFeatures) -> Tensor:
    """(eyes, CHANGE_FEATURES): for the network that only simulated eyes teach."""
    rnfl = seen.evidence.rnfl
    error = (trend.RNFL_NOISE_UM**2 / (rnfl.spread + 1e-9) + 0.3).sqrt()
    columns = [(rnfl.slope() - trend.RNFL_AGEING_UM) / error, rnfl.spread.clamp(max=100).sqrt() / 3]
    columns += [2 * posterior.recent[:, 0], posterior.sd.log() + 1]
    fits = _robust_fits(seen.tests, seen.indices[:, :1]), _robust_fits(points.series, points.shared)
    return torch.cat([torch.stack(columns, 1), *fits], 1).asinh()
