"""What the networks see of each eye: statistics of its series, whatever their number and spacing.

Nothing here is learned, so training computes it once.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ml.clinical.grids import Pattern
from ml.clinical.norms import ADULT_AGE, REFERENCE_AGE, norms
from ml.models import places, trend
from ml.models.encode import Batch
from ml.models.places import CENTRE, SEEING, WIDE, averaging, likeness
from ml.models.series import Line, Series
from ml.models.trend import Evidence, Posterior

MEMORY_YEARS = 2.5
# The eye's features come in these groups, in this order, so that a result can be laid at a group's door.
GROUPS = {"schedule": 6, "age": 2, "damage": 16, "trend": 24, "fluctuation": 4}
EYE_FEATURES = sum(GROUPS.values())
SCAN_FEATURES = 2
POINT_FEATURES = 26
CENTRAL_FEATURES = 17


class Observed(NamedTuple):
    """The batch as tensors, summed up by eye."""

    age: Tensor
    tests: Series
    indices: Tensor  # (tests, 3) MD, PSD, VFI
    psd: Line
    vfi: Line
    evidence: Evidence
    level_shift: Tensor


class Points(NamedTuple):
    features: Tensor  # (eyes, 52, POINT_FEATURES)
    recent: Tensor  # (eyes, 52) total deviation, the newest tests counting most
    measured: Tensor  # (eyes, 52) the share of tests that measured the place
    damage: list[Tensor]  # each (eyes,)
    trend: list[Tensor]
    fluctuation: list[Tensor]
    tests: Tensor
    last_years: Tensor
    height_rate: Tensor  # of the field's best points, dB a year


def point_noise(sensitivity: Tensor) -> Tensor:
    """Roughly the retest SD at a true sensitivity: least at both ends of the scale. The nets refine it."""
    return 1.4 + 5.5 * (-(((sensitivity - 11) / 9.5) ** 2)).exp()


def observe(batch: Batch, like: Tensor, device_md_offset: Tensor) -> Observed:
    def tensor(array: np.typing.ArrayLike) -> Tensor:
        return torch.as_tensor(array).to(like)

    eyes, tests, scans = len(batch.eyes.age), batch.tests, batch.scans
    series = Series(torch.as_tensor(tests.eye, device=like.device), tensor(tests.years), eyes)
    indices = tensor(np.column_stack([tests.md, tests.psd, tests.vfi]))
    others = series.line(indices[:, 1:], gaps=True)
    scan_series = Series(torch.as_tensor(scans.eye, device=like.device), tensor(scans.years), eyes)
    rnfl = scan_series.line(tensor(scans.above_floor_um)[:, None]).column(0)
    age, shift = tensor(batch.eyes.age), tensor(batch.eyes.device_md) * device_md_offset
    psd, vfi = others.column(0), others.column(1)
    seen = trend.evidence(series, indices[:, :1], psd, age, tensor(batch.eyes.context), rnfl, shift)
    return Observed(age, series, indices, psd, vfi, seen, shift)


def eye_features(seen: Observed, posterior: Posterior, points: Points) -> Tensor:
    """(eyes, EYE_FEATURES + SCAN_FEATURES). The scans' come last: only simulated eyes can teach their use."""
    md, psd, rnfl, series = seen.evidence.md, seen.psd, seen.evidence.rnfl, seen.tests
    centred = (seen.indices[:, :2] - torch.stack([md.mean, psd.mean], 1)[series.eye]).nan_to_num()
    last, before, first = series.back(centred, 0), series.back(centred, 1), series.first(centred)
    span, gap = -series.first(series.years)[:, 0], -series.back(series.years, 1)[:, 0]
    covariates = seen.evidence.covariates.T
    schedule = [1 / md.tests.clamp(min=1), md.tests.clamp(1, 24).log() - 1, span.clamp(max=20).log1p() - 1]
    schedule += [gap.clamp(max=10).log1p(), 1 / points.tests.clamp(min=1), (-points.last_years).log1p()]
    damage = [*covariates[:4], (md.mean + last[:, 0] + seen.level_shift) / 8, psd.mean / 5, *points.damage]
    slopes = [(md.slope(shrinkage) * 2).asinh() for shrinkage in (0.3, 3, 20)]
    changes = [(part / 1.5).asinh() for part in (last[:, 0], before[:, 0], first[:, 0], last[:, 1])]
    changes += [(psd.slope(3) * 3).asinh(), (seen.vfi.slope(1) * 0.7).asinh(), (seen.vfi.tests > 0).to(span)]
    changes += [(md.moment / (md.spread + 0.1).sqrt() / posterior.noise).asinh(), posterior.acceleration]
    changes += [posterior.rapid / 3 + 1, (posterior.recent[:, 0] - posterior.rate[:, 0]).asinh()]
    changes += [(posterior.level[:, 0] - md.mean).asinh()]
    fluctuation = [posterior.noise.log(), md.residual_sd().log1p(), psd.residual_sd().log1p()]
    thinning = (rnfl.slope() - trend.RNFL_AGEING_UM) / (
        trend.RNFL_NOISE_UM**2 / (rnfl.spread + 1e-9) + 0.3
    ).sqrt()
    columns = [*schedule, *covariates[4:], *damage, *slopes, *changes, *points.trend]
    columns += [*fluctuation, *points.fluctuation, thinning.asinh(), rnfl.spread.clamp(max=100).log1p() / 3]
    return torch.stack(columns, 1).clamp(-6, 6)


class Geometry(nn.Module):
    """The fixed matrices that tie places together, kept on the networks' device."""

    near: Tensor
    along: Tensor
    mirror: Tensor
    upper: Tensor
    beside: Tensor
    to_centre: Tensor
    to_centre_along: Tensor
    centre_nearest: Tensor
    centre_near: Tensor
    centre_mirror: Tensor
    wide_norms: Tensor
    centre_norms: Tensor

    def __init__(self) -> None:
        super().__init__()
        others = 1 - np.eye(len(WIDE))
        wide, centre = norms(Pattern.P24_2), norms(Pattern.P10_2)
        fixed = {
            "near": averaging(likeness(WIDE, WIDE, 3, 60) * others),
            "along": averaging(likeness(WIDE, WIDE, 30, 12) * others),
            "mirror": places.nearest(WIDE * [1, -1], WIDE, 1)[:, 0],
            "upper": np.sign(WIDE[:, 1]) / 26,
            "beside": places.nearest(WIDE, WIDE, 5)[:, 1:],
            "to_centre": averaging(likeness(CENTRE, WIDE, 2, 60)),
            "to_centre_along": averaging(likeness(CENTRE, WIDE, 12, 15)),
            "centre_nearest": places.nearest(CENTRE, WIDE, 5),
            "centre_near": likeness(CENTRE, CENTRE, 2, 40) * (1 - np.eye(len(CENTRE))),
            "centre_mirror": places.nearest(CENTRE * [1, -1], CENTRE, 1)[:, 0],
            "wide_norms": np.stack([wide.mean[SEEING], wide.slope[SEEING]]),
            "centre_norms": np.stack([centre.mean, centre.slope]),
        }
        for name, array in fixed.items():
            values = torch.tensor(array)
            self.register_buffer(name, values.float() if values.is_floating_point() else values, False)

    def normal(self, age: Tensor, *, central: bool = False) -> Tensor:
        """(*age.shape, places), as `norms.normal` gives it."""
        mean, slope = self.centre_norms if central else self.wide_norms
        return mean + slope * (age.nan_to_num(REFERENCE_AGE).clamp(ADULT_AGE, 110) - REFERENCE_AGE)[..., None]

    def points(self, batch: Batch, age: Tensor) -> Points:
        fields = batch.fields
        td, measured, years = (torch.as_tensor(a).to(age) for a in (fields.td, fields.measured, fields.years))
        td = td.clamp(-38, 12)
        series = Series(torch.as_tensor(fields.eye, device=age.device), years, len(age))
        line, last_years = series.line(td), series.back(series.years, 0)
        has = (line.tests > 0).to(td)
        recent = series.mean(td, ((series.years - last_years[series.eye]) / MEMORY_YEARS).exp())
        measured = series.total(measured) / line.tests.clamp(min=1)
        last, before, first = (
            test - recent for test in (series.back(td, 0), series.back(td, 1), series.first(td))
        )
        normal = self.normal(age)
        sensitivity = (recent + normal).clamp(min=0)
        expected = point_noise(line.mean + normal)
        scatter = line.residual_sd(expected, 3)
        # Each slope in standard errors, and again without what the whole field did together.
        z = line.moment / (line.spread + 0.1).sqrt() / scatter
        common = (z / scatter).sum(1, keepdim=True) / (scatter**-2).sum(1, keepdim=True)
        local = z - common / scatter
        slope, sd = line.slope(2), (line.squares / line.tests.clamp(min=1)).sqrt()

        shared = torch.stack([recent / 8, local, (slope * 0.7).asinh(), (last / 3).asinh(), sd / 3])
        near, along = shared @ self.near, shared[:3] @ self.along
        beside = recent[:, self.beside]
        planes = [*shared, *near, *along, z / 1.5, (before / 3).asinh(), (first / 3).asinh(), measured]
        planes += [((line.mean - recent) / 2).asinh(), sensitivity / 12 - 2, (-sensitivity / 3).exp()]
        planes += [(recent / 2).asinh(), beside.amin(2) / 8, beside.amax(2) / 8, recent[:, self.mirror] / 8]
        planes += [expected / 3 - 1, ((recent - near[0] * 8) / 3).asinh()]

        best = recent.topk(7).values[:, -1]
        seeing = (recent - best[:, None] > -5).to(td)
        height_rate = (line.slope(0.5) * seeing).sum(1) / seeing.sum(1)
        lost = recent - best[:, None]
        damage = [
            has[:, 0],
            best / 3,
            (recent @ self.upper).abs() / 6,
            (recent - near[0] * 8).abs().mean(1) / 2,
        ]
        damage += [(sensitivity < 3).to(td).mean(1) * 3, (expected.mean(1) - 1.4) * has[:, 0]]
        damage += [(lost.clamp(-8, -3) + 3).mean(1), recent.amin(1) / 12]
        damage += [recent[:, self.centre_nearest[:, 0]].mean(1) / 8, recent[:, self.upper > 0].mean(1) / 8]
        clustered = local + 1.5 * near[1]
        change = [
            (slope.mean(1) * 2).asinh(),
            (height_rate * 2).asinh(),
            last.mean(1).asinh(),
            common[:, 0].asinh(),
        ]
        change += [z.clamp(max=0).square().mean(1).log1p(), z.clamp(min=0).square().mean(1).log1p()]
        change += [clustered.amin(1) / 4, clustered.amax(1) / 4, (slope * (1 - seeing)).mean(1).asinh()]
        features = torch.stack(planes, 2).clamp_(-8, 8)
        fluctuation = [(scatter / expected).mean(1).log() * 3]
        return Points(
            features,
            recent,
            measured,
            damage,
            change,
            fluctuation,
            line.tests[:, 0],
            last_years[:, 0],
            height_rate,
        )

    def central(self, batch: Batch, points: Points, rate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features of each 10-2 place and of the eye, and a first guess at the total deviations."""
        recent, has_wide = points.recent, (points.tests > 0).to(rate)[:, None]
        own = torch.as_tensor(batch.eyes.central_td).to(rate).clamp(-38, 12)
        since = -torch.as_tensor(batch.eyes.central_years).to(rate).nan_to_num()[:, None].clamp(-15, 0)
        known, own = (~own.isnan()).to(rate), own.nan_to_num()
        support = known @ self.centre_near
        around = own @ self.centre_near / (support + 1e-6)
        wide = torch.where(has_wide > 0, recent @ self.to_centre, around)
        guess = torch.where(known > 0, own, wide)
        planes = [
            wide,
            recent @ self.to_centre_along,
            wide[:, self.centre_mirror],
            guess,
            (own - wide) * known,
        ]
        planes += [((own - wide) * known) @ self.centre_near / (support + 0.3), (around - own) * known]
        planes = [plane / 8 for plane in planes] + [known, support / 2, (guess / 2).asinh()]
        planes += [points.measured[:, self.centre_nearest[:, 0]], points.measured @ self.to_centre]
        features = torch.cat([torch.stack(planes, 2), recent[:, self.centre_nearest] / 8], 2)
        drift = (since * rate[:, None]).asinh()
        whole = [recent / 16, has_wide, 1 / points.tests.clamp(min=1)[:, None], since.log1p(), drift]
        return features, torch.cat(whole, 1), guess
