"""True fields, their course over time, and what a perimeter makes of them.

The constants match the UWHVF clinic and the retest series of Artes et al.; `isopter evaluate` sets the two
side by side. Each eye draws its own noise from a wider range than one clinic's, so that a network trained
here has to judge noise from the eye's own tests.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ml.clinical.surface import Floats
from ml.models.places import CENTRE, WIDE, averaging, similarity

# The retest SD of one point, by its true sensitivity. Below 0 dB a point is only now and then seen.
_NOISE_AT_DB = (-12, -4, 2, 10, 15, 20, 24, 27, 30, 34)
_NOISE_SD_DB = (3.0, 5.5, 7.5, 7.5, 6.2, 4.4, 2.7, 1.8, 1.4, 1.25)
STABLE_SHARE = 0.5
_MEDIAN_LOSS_DB_PER_YEAR, _LOSS_LOG_SD = 0.36, 0.95
_BEND_SHARE = 0.1
_POOR_TAKER_SHARE = 0.15


class Eyes(NamedTuple):
    """One row an eye."""

    age: Floats  # at the first test
    td: Floats  # (eyes, 52) true total deviation then
    rate: Floats  # of the mean over points, until any reaches the floor
    shape: Floats  # (eyes, 52) each point's multiple of that rate
    bend: Floats  # added to the rate from `knee_years` on
    knee_years: Floats
    drift: Floats  # dB a year at every point: ageing that differs from the norm, or practice
    detail: Floats  # (eyes, 68) what lies between the points of the 24-2
    point_noise: Floats  # a multiple of the usual
    noise_growth: Floats  # how steeply noise grows with damage; 1 is the usual
    visit_noise: Floats  # SD of what all points of one test share
    learning: Floats  # dB lost on the first test


@cache
def _root(central: bool, reach_deg: float, fibre_deg: float) -> Floats:
    places = CENTRE if central else WIDE
    values, vectors = np.linalg.eigh(similarity(places, places, reach_deg, fibre_deg))
    root: Floats = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    return root


def _patches(
    rng: Generator, rows: tuple[int, ...], reach: float, fibre: float, central: bool = False
) -> Floats:
    """Standard normal at each place, and alike along nerve fibres."""
    root = _root(central, reach, fibre)
    return rng.standard_normal((*rows, len(root))) @ root


def glaucomatous(rng: Generator, severity: Floats) -> Floats:
    """(eyes, 52) total deviation. A severity of -2 is healthy, 0 an early defect and 1.5 advanced loss."""
    count = len(severity)
    weakness = 0.25 * (WIDE[:, 1] > 0) - WIDE[:, 0] / 60 + np.hypot(*WIDE.T) / 45 - 0.5
    hemifield = rng.normal(0, 0.55, (count, 1)) * np.sign(WIDE[:, 1])
    latent = severity[:, None] + weakness + hemifield + 0.75 * _patches(rng, (count,), 30, 45)
    defect = 38 / (1 + np.exp(-2.6 * (latent - 1.25)))
    td: Floats = rng.normal(0, 1.1, (count, 1)) + 0.7 * _patches(rng, (count,), 8, 60) - defect
    return td


def _shapes(rng: Generator, td: Floats) -> Floats:
    """Loss is part diffuse and part focal, and favours the edges of what is already damaged."""
    count = len(td)
    defect = (np.quantile(td, 0.85, axis=1, keepdims=True) - td).clip(0, 12) / 12
    nearby = defect @ averaging(similarity(WIDE, WIDE, 6, 30))
    patches = np.where(
        rng.random((count, 1)) < 0.5, _patches(rng, (count,), 30, 40), _patches(rng, (count,), 12, 25)
    )
    weakened = nearby + 0.7 * defect * (td > -22)
    latent = (
        patches
        + rng.uniform(0, 2.5, (count, 1)) * weakened
        + 0.25 * rng.standard_normal(td.shape)
        - 3 * (td < -27)
    )
    edge = np.quantile(latent, 0.5, axis=1, keepdims=True) + rng.uniform(-0.5, 1.2, (count, 1))
    focal = np.logaddexp(0, 4 * (latent - edge))
    focal = np.minimum(focal / focal.mean(axis=1, keepdims=True), 10)
    share = rng.beta(1.6, 0.8, (count, 1))
    shapes: Floats = 1 - share + share * focal / focal.mean(axis=1, keepdims=True)
    return shapes


def draw(rng: Generator, count: int, td: Floats | None = None) -> Eyes:
    """`td` anchors the eyes in real fields, one row an eye."""
    td = glaucomatous(rng, rng.normal(-0.45, 0.95, count)) if td is None else td
    loss = rng.lognormal(np.log(_MEDIAN_LOSS_DB_PER_YEAR), _LOSS_LOG_SD, count).clip(max=7)
    damage = (-td.mean(axis=1)).clip(0, 8)
    poor_taker = rng.random(count) < _POOR_TAKER_SHARE
    return Eyes(
        age=rng.normal(63, 13, count).clip(22, 90),
        td=td,
        rate=-loss * (0.5 + damage / 8) * (rng.random(count) > STABLE_SHARE),
        shape=_shapes(rng, td),
        bend=-rng.lognormal(0, 0.6, count) * (rng.random(count) < _BEND_SHARE),
        knee_years=rng.uniform(1, 10, count),
        drift=rng.normal(0.02, 0.06, count) + rng.exponential(0.3, count) * (rng.random(count) < 0.06),
        detail=0.85 * _patches(rng, (count,), 7, 25, True) + 0.3 * rng.standard_normal((count, len(CENTRE))),
        point_noise=rng.lognormal(0.3 * poor_taker, 0.24),
        noise_growth=rng.uniform(0.5, 1.2, count),
        visit_noise=rng.lognormal(np.log(0.42 + damage / 40) + poor_taker, 0.6),
        learning=rng.exponential(0.7, count) * (rng.random(count) < 0.35),
    )


def true_td(eyes: Eyes, years: Floats) -> Floats:
    """(eyes, tests, 52) at `years` (eyes, tests) from the first test. It may lie below the floor."""
    lost = eyes.rate[:, None] * years + eyes.bend[:, None] * (years - eyes.knee_years[:, None]).clip(0)
    drift = (eyes.drift[:, None] * years.clip(max=8))[..., None]
    td: Floats = eyes.td[:, None] + lost[..., None] * eyes.shape[:, None] + drift
    return td


@cache
def _kriging() -> tuple[Floats, Floats]:
    """The weights that carry the 24-2 to the 10-2, and the SD that they leave unexplained at each place."""
    between = similarity(WIDE, CENTRE, 14, 50)
    weights = np.linalg.solve(similarity(WIDE, WIDE, 14, 50), between)
    return weights / weights.sum(axis=0), np.sqrt((1 - (weights * between).sum(axis=0)).clip(0))


def true_central_td(eyes: Eyes, wide_td: Floats) -> Floats:
    """(eyes, tests, 68) from (eyes, tests, 52). The two agree at the four places that they share."""
    weights, doubt = _kriging()
    height = np.quantile(wide_td, 0.85, axis=-1, keepdims=True).clip(-6)
    loss = (height - wide_td.clip(-36)) @ weights
    # The very centre is spared longest, and defects have steep edges that a coarse grid steps over.
    loss = loss * np.interp(np.hypot(*CENTRE.T), (0, 4.2), (0.45, 1))
    around = (height - wide_td).clip(0, 30) @ averaging(similarity(CENTRE, WIDE, 5, 60))
    latent = np.log(loss.clip(0) + 2.5) + eyes.detail[:, None] * doubt * (0.55 + 0.09 * around.clip(max=9))
    td: Floats = height - np.minimum(np.exp(latent) - 2.5 + loss.clip(max=0), 40)
    return td


def retest_sd(sensitivity: Floats) -> Floats:
    """The usual scatter of a point between tests, in dB."""
    sd: Floats = np.interp(sensitivity, _NOISE_AT_DB, _NOISE_SD_DB)
    return sd


def measure(rng: Generator, eyes: Eyes, sensitivity: Floats, years: Floats) -> Floats:
    """What tests at `years` read for the true `sensitivity` (eyes, tests, 52 or 68), in whole dB."""
    rows, central = years.shape, sensitivity.shape[-1] == len(CENTRE)
    usual = retest_sd(sensitivity)
    sd = 1.5 * (usual / 1.5) ** eyes.noise_growth[:, None, None] * eyes.point_noise[:, None, None]
    clustered = rng.uniform(0, 1, (len(years), 1, 1)) * (
        0.35 + 0.3 * eyes.visit_noise.clip(max=1.5)[:, None, None]
    )
    draws = np.sqrt(1 - clustered) * rng.standard_normal(sd.shape)
    draws += np.sqrt(clustered) * _patches(rng, rows, 20, 90, central)
    # A lapse of attention reads far too low; nothing reads as far too high.
    lapses = rng.exponential(5, sd.shape) * (rng.random(sd.shape) < rng.uniform(0, 0.03, (len(years), 1, 1)))
    visit = rng.standard_normal(rows)
    memory = rng.uniform(0.05, 1, len(years)) * (rng.random(len(years)) < 0.5) + 1e-3
    for test in range(1, rows[1]):
        kept = 0.7 * np.exp((years[:, test - 1] - years[:, test]) / memory)
        visit[:, test] = kept * visit[:, test - 1] + np.sqrt(1 - kept**2) * visit[:, test]
    visit *= eyes.visit_noise[:, None]
    off_day = rng.random(rows) < rng.uniform(0, 0.2, (len(years), 1))
    visit += off_day * rng.normal(-0.4, 1.8, rows) * rng.lognormal(0, 0.3, rows)
    visit[:, 0] -= eyes.learning
    scatter = sd * draws * rng.lognormal(-0.05, 0.18, (*rows, 1)) * np.where(draws > 0, 0.88, 1.05)
    read: Floats = sensitivity + scatter - lapses + visit[..., None] * (0.8 + 0.14 * usual)
    return read.clip(0, 42).round()


def schedule(rng: Generator, count: int, tests: int) -> Floats:
    """(count, tests) years from the first test, in whole days: from four a year to one in two years."""
    usual = rng.choice([0.25, 0.35, 0.5, 0.75, 1.0, 1.5], (count, 1), p=[0.07, 0.1, 0.28, 0.15, 0.3, 0.1])
    gaps = np.minimum(usual, 14 / tests) * rng.lognormal(0, rng.uniform(0, 0.7, (count, 1)), (count, tests))
    gaps = np.where(rng.random(gaps.shape) < 0.02, gaps / 20, gaps).clip(0.004, 6)
    years: Floats = np.round((gaps.cumsum(axis=1) - gaps[:, :1]) * 365.25) / 365.25
    return years


def mean_rnfl(rng: Generator, md: Floats, years: Floats, floor_um: float) -> Floats:
    """(eyes, tests) as scanned, for true MDs: thinning with age and with loss, by less near the floor."""
    count = len(md)
    above = (42 * 10 ** (md[:, :1] / 22) * rng.lognormal(-0.05, 0.28, (count, 1))).clip(1, 58)
    coupling = 0.07 * rng.lognormal(-0.1, 0.5, (count, 1))
    true = above * np.exp(coupling * (md - md[:, :1])) + rng.normal(-0.3, 0.45, (count, 1)) * years
    scanned: Floats = (
        floor_um + true.clip(-3) + rng.lognormal(0.6, 0.3, (count, 1)) * rng.standard_normal(md.shape)
    )
    return scanned
