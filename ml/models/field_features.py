"""What the networks see at each place: statistics of its own series and of its neighbours'.

Nothing here is learned, so training computes it once.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ml.clinical.norms import ADULT_AGE, REFERENCE_AGE
from ml.models import places
from ml.models.encode import Batch
from ml.models.places import CENTRE, WIDE, averaging, similarity
from ml.models.series import Series, sent

MEMORY_YEARS = 2.5
POINT_FEATURES = 26
CENTRAL_FEATURES, CENTRAL_EYE_FEATURES = 21, len(WIDE) + 4
_TD_RANGE_DB = (-38, 12)


class PointFeatures(NamedTuple):
    """An eye without points has the values of a normal field that was tested no times."""

    features: Tensor  # (eyes, 52, POINT_FEATURES)
    recent: Tensor  # (eyes, 52) total deviation, the newest tests counting most
    last: Tensor  # (eyes, 52)
    measured: Tensor  # (eyes, 52) the share of tests that measured the place
    tests: Tensor  # (eyes,)
    last_years: Tensor
    lag_years: Tensor  # how long ago `recent` was true
    height: Tensor  # the deviation of the field's best points
    height_rate: Tensor
    series: Series
    shared: Tensor  # (fields, 1) how far each test as a whole lies from the eye's mean
    # The points' share of the eye's features, each (eyes,).
    damage: list[Tensor]
    trend: list[Tensor]
    fluctuation: list[Tensor]


def _point_noise(sensitivity: Tensor) -> Tensor:
    """Roughly the retest SD: least at both ends of the scale."""
    return 1.4 + 4.2 * (-(((sensitivity - 11) / 10) ** 2)).exp()


def soften(values: Tensor) -> Tensor:
    """Keeps small values and draws in large ones, like asinh at a tenth of its cost."""
    return values * (1 + 0.5 * values.abs()).rsqrt()


class Geometry(nn.Module):
    """The fixed matrices that tie places together, kept on the networks' device."""

    near: Tensor
    along: Tensor
    mirror: Tensor
    upper: Tensor
    beside: Tensor
    to_centre: Tensor
    to_centre_along: Tensor
    to_centre_around: Tensor
    centre_nearest: Tensor
    centre_near: Tensor
    centre_mirror: Tensor
    wide_norms: Tensor
    centre_norms: Tensor

    def __init__(self) -> None:
        super().__init__()
        others, ages = 1 - np.eye(len(WIDE)), REFERENCE_AGE + np.arange(2)
        fixed = {
            "near": averaging(similarity(WIDE, WIDE, 3, 60) * others),
            "along": averaging(similarity(WIDE, WIDE, 30, 12) * others),
            "mirror": places.nearest(WIDE * [1, -1], WIDE, 1)[:, 0],
            "upper": np.sign(WIDE[:, 1]) / 26,
            "beside": places.nearest(WIDE, WIDE, 5)[:, 1:].T,
            "to_centre": averaging(similarity(CENTRE, WIDE, 2, 60)),
            "to_centre_along": averaging(similarity(CENTRE, WIDE, 12, 15)),
            "to_centre_around": averaging(np.exp(-np.linalg.norm(CENTRE[:, None] - WIDE, axis=2) / 5)),
            "centre_nearest": places.nearest(CENTRE, WIDE, 5).T,
            "centre_near": similarity(CENTRE, CENTRE, 2, 40) * (1 - np.eye(len(CENTRE))),
            "centre_mirror": places.nearest(CENTRE * [1, -1], CENTRE, 1)[:, 0],
            "wide_norms": np.diff(places.wide_normal(ages), axis=0, prepend=0),
            "centre_norms": np.diff(places.central_normal(ages), axis=0, prepend=0),
        }
        for name, array in fixed.items():
            values = torch.tensor(array).contiguous()
            self.register_buffer(name, values.float() if values.is_floating_point() else values, False)

    def normal(self, age: Tensor, *, central: bool = False) -> Tensor:
        """(eyes, places), as `places.wide_normal` or `places.central_normal` gives it."""
        line = self.centre_norms if central else self.wide_norms
        return (
            line[0] + line[1] * (age.nan_to_num(REFERENCE_AGE).clamp(ADULT_AGE, 110) - REFERENCE_AGE)[:, None]
        )

    def points(self, batch: Batch, age: Tensor) -> PointFeatures:
        eye, years, td, measured = (sent(column, age) for column in batch.fields)
        td, series, normal = td.clamp(*_TD_RANGE_DB), Series(eye, years, len(age)), self.normal(age)
        tests, last_years = series.tests[:, None].to(age), series.back(series.years, 0)
        has, mean = tests.clamp(max=1), series.total(td) / tests.clamp(min=1)
        memory = ((series.years - last_years[eye]) / MEMORY_YEARS).exp()
        recent, last = series.mean(td, memory), series.back(td, 0)
        measured = series.total(measured) / tests.clamp(min=1)
        sensitivity = (recent + normal).clamp(min=0)

        # A good or bad day moves all points together, so local change is judged without it.
        expected = _point_noise(mean + normal)
        trust = (mean + normal).clamp(0.01, 4) / expected**2
        shared = ((td - mean[eye]) * (trust / trust.sum(1, keepdim=True))[eye]).sum(1, keepdim=True)
        line, common = series.line(td - shared * (mean + normal).clamp(0, 4)[eye] / 4), series.line(shared)
        ratio = ((line.residual_sd(expected, 1) / expected) ** 2).mean(1, keepdim=True).sqrt()
        scatter, pinned = line.residual_sd(expected * ratio, 4) + 0.3, (line.spread + 0.1).rsqrt()
        local = line.moment * pinned / scatter
        z = local + common.moment * pinned / scatter
        slope, sd = line.slope(2) + common.slope(2), (line.squares / tests.clamp(min=1)).sqrt()

        own = torch.stack([recent / 8, local, soften(slope * 0.7), soften((last - recent) / 3), sd / 3])
        near, along, beside = own @ self.near, own[:3] @ self.along, recent[:, self.beside]
        rough = recent - near[0] * 8
        earlier = torch.stack([series.back(td, 1), series.first(td), mean]) - recent
        planes = [z / 1.5, measured, sensitivity / 12 - 2, (-sensitivity / 3).exp(), soften(recent / 2)]
        planes += [beside.amin(1) / 8, beside.amax(1) / 8, recent[:, self.mirror] / 8]
        planes += [expected / 3 - 1, soften(rough / 3)]
        features = torch.cat([own, near, along, soften(earlier / 3), torch.stack(planes)]).clamp_(-8, 8)

        best = recent.topk(7).values[:, -1:]
        lost = recent - best
        seeing, clustered = (lost > -5).to(td), local + 1.5 * near[1]
        height_rate = (line.slope(0.5) * seeing).sum(1) / seeing.sum(1) + common.slope(0.5)[:, 0]
        damage = [has[:, 0], best[:, 0] / 3, (recent @ self.upper).abs() / 6, rough.abs().mean(1) / 2]
        damage += [(sensitivity < 3).to(td).mean(1) * 3, (expected.mean(1) - 1.4) * has[:, 0]]
        damage += [(lost.clamp(-8, -3) + 3).mean(1), recent.amin(1) / 12]
        damage += [recent[:, self.centre_nearest[0]].mean(1) / 8, recent @ self.upper.clamp(min=0) / 8]
        trend = [slope.mean(1) * 2, height_rate * 2, (last - recent).mean(1), (common.moment * pinned)[:, 0]]
        trend += [z.clamp(max=0).square().mean(1), z.clamp(min=0).square().mean(1)]
        trend += [clustered.amin(1) / 4, clustered.amax(1) / 4, (slope * (1 - seeing)).mean(1)]
        return PointFeatures(
            features=features.permute(1, 2, 0),
            recent=recent,
            last=last,
            measured=measured,
            tests=tests[:, 0],
            last_years=last_years[:, 0],
            lag_years=-series.mean(series.years, memory)[:, 0],
            height=best[:, 0],
            height_rate=height_rate,
            series=series,
            shared=shared,
            damage=damage,
            trend=list(torch.stack(trend).asinh()),
            fluctuation=[ratio[:, 0].log() * 3],
        )

    def central(self, batch: Batch, points: PointFeatures, rate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features of each 10-2 place and of the eye, and a first guess at each place's deviation."""
        recent, has_wide = points.recent, points.tests.clamp(max=1)[:, None]
        own = sent(batch.eyes.central_td, rate).clamp(*_TD_RANGE_DB)
        since = -sent(batch.eyes.central_years, rate).nan_to_num()[:, None].clamp(-15, 0)
        known, own = (~own.isnan()).to(rate), own.nan_to_num()
        support = known @ self.centre_near
        around = own @ self.centre_near / (support + 1e-6)
        wide = torch.where(has_wide > 0, recent @ self.to_centre, around)
        surprise = (own - wide) * known
        guess = wide + surprise
        levels = [wide, recent @ self.to_centre_along, wide[:, self.centre_mirror], guess, surprise]
        levels += [surprise @ self.centre_near / (support + 0.3), (around - own) * known]
        planes = [known, support / 2, soften(guess / 2), points.measured[:, self.centre_nearest[0]]]
        planes += [points.measured @ self.to_centre]
        # The level of what is undamaged, in the whole field and round the place.
        healthy = recent.clamp(min=points.height[:, None] - 5)
        planes += [
            soften(healthy.mean(1, keepdim=True) / 2).expand_as(wide),
            soften(healthy @ self.to_centre_around / 2),
        ]
        nearest = recent[:, self.centre_nearest].transpose(0, 1)
        levels += [nearest.amin(0), nearest.amax(0)]
        features = torch.cat([torch.stack(levels) / 8, nearest / 8, torch.stack(planes)])
        drift = (since * rate[:, None]).asinh()
        whole = [recent / 16, has_wide, 1 / points.tests.clamp(min=1)[:, None], since.log1p(), drift]
        return features.permute(1, 2, 0), torch.cat(whole, 1), guess
