"""Makes one story of what the networks say, each of which was trained by itself.

Invariants, for every eye:
- There is one distribution of the true rate. The trend gives its shape, and the networks say how much of it
  lies beyond the limits of progression and of rapid worsening. The rate's interval is read from it, so both
  probabilities fit that interval, and rapid worsening is never the likelier.
- Progression is likely only where `confirmation` has confirmed a change, and always is there.
- A forecast moves at that same rate, and never rises above normal.
- A milestone is read from the forecast, and is certain once it has been passed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ml.clinical.surface import Floats
from ml.models import focal
from ml.models.confirmation import Confirmation, Mask
from ml.models.predictor import LOWEST_MD_DB, Earlier, Predictions
from ml.models.trend import QUANTILES, Z_90
from ml.results import Model
from ml.results.model_table import PROGRESSION_DB_PER_YEAR, RAPID_DB_PER_YEAR

MILESTONES_DB, MILESTONE_YEARS = (-12.0, -20.0), 5.0
# The networks must forecast these horizons too, after those that were asked for.
OWN_HORIZONS = (1.0, MILESTONE_YEARS)
LEAST_CHANCE, LIKELY = 0.001, 0.7
_SHORT_SERIES = 3
_LOGISTIC_90 = 2.944  # a logistic curve leaves 5% beyond this
_RECOVERY_DB = 3.0  # the most that a fall seen once is expected to win back, beyond the modelled MD
_SLOWING = 0.04  # for each dB lost: fast loss slows, as points reach the floor and treatment is raised


class Story(NamedTuple):
    """As in `Predictions`, whose parts of the same names these replace."""

    progression: Floats
    rapid_worsening: Floats
    accelerating: Mask  # then `rate` is the recent rate
    rate: Floats
    recent_rate: Floats
    md: Floats
    md_forecast: Floats
    point_forecast: Floats
    milestones: Floats  # (eyes, MILESTONES_DB)


def _chance_below(limit: Floats | float, interval: Floats) -> Floats:
    """(eyes, limits). Logistic on each side of the estimate, since real losses have long tails."""
    estimate, low, high = interval.T[..., None]
    reach = np.where(estimate > limit, estimate - low, high - estimate).clip(1e-6)
    chance: Floats = expit((limit - estimate) / reach * _LOGISTIC_90)
    return chance


def _interpolate(x: Floats, xs: Floats, ys: Floats) -> Floats:
    """`np.interp` for each row."""
    right = (xs[:, None] < x[..., None]).sum(axis=2).clip(1, xs.shape[1] - 1)
    x0, x1, y0, y1 = (np.take_along_axis(table, at, 1) for table in (xs, ys) for at in (right - 1, right))
    y: Floats = y0 + (y1 - y0) * (x.clip(x0, x1) - x0) / (x1 - x0).clip(1e-300)
    return y


def _reweighted(edges: Floats, below: Floats, rapid: Floats, progression: Floats) -> Floats:
    """The rate's interval, once the two limits have these chances below them (Jeffrey's conditioning)."""
    ends, limits = np.ones(len(edges)), np.array([RAPID_DB_PER_YEAR, PROGRESSION_DB_PER_YEAR])
    had = _interpolate(ends[:, None] * limits, edges, below)
    old, new = (np.column_stack([0 * ends, *knots, ends]) for knots in (had.T, (rapid, progression)))
    wanted = ends[:, None] * QUANTILES
    rates = _interpolate(_interpolate(wanted, new, old), below, edges)
    # Where the trend left no mass on one side of a limit, the quantile stands at that limit.
    part = (wanted > rapid[:, None]) * 1 + (wanted > progression[:, None])
    bounds = np.array([-np.inf, *limits, np.inf])
    inside: Floats = rates.clip(bounds[part] + 0.01, bounds[part + 1] - 0.01)
    return inside


def _squeezed(chance: Floats, start: float, end: float) -> Floats:
    """Draws what lies above `start` in below `end`, keeping the order of the eyes."""
    return np.where(chance > start, start + (chance - start) * (end - start) / (1 - start), chance)


def _chances(
    found: Predictions, earlier: Earlier, seen: Confirmation, accelerating: Mask
) -> tuple[Floats, Floats]:
    confirmed, progression, rapid = seen.confirmed, found.progression, found.rapid_worsening
    # A long calm past must not outvote the last two years.
    lately = _chance_below(RAPID_DB_PER_YEAR, found.recent_rate)[:, 0]
    rapid = np.maximum(rapid, lately * np.where(accelerating, 1, found.acceleration * confirmed))
    # In a long series, the trend's own posterior knows more than a network that saw few such series.
    sure = _interpolate(np.full((len(rapid), 1), RAPID_DB_PER_YEAR), found.rate_edges, found.rate_below)[:, 0]
    rapid = np.where(confirmed & (sure > 0.5), np.maximum(rapid, sure), rapid)

    once = (seen.sudden > 0) | (seen.cluster.once >= focal.ONCE)
    doubtful = np.where(once, np.minimum(progression, np.maximum(earlier.progression, 0.42)), progression)
    doubtful = np.where(seen.calm, _squeezed(doubtful, 0.25, 0.37), doubtful)
    least = np.where(seen.fall > 0, 0.9, LIKELY + 0.02)
    progression = np.where(
        confirmed,
        expit(np.logaddexp(logit(progression), logit(least))),
        _squeezed(doubtful, 0.6, LIKELY - 0.01),
    )
    rapid = np.where(confirmed, rapid, _squeezed(rapid, 0.3, (LIKELY - 0.01) ** 2))
    # Rapid loss is at most this share of all loss. Of the two networks, only the rapid one learnt from real
    # eyes, but the other knows a longer series better.
    rapid_leads = confirmed | (seen.tests <= _SHORT_SERIES)
    progression = np.where(rapid_leads, np.maximum(progression, np.sqrt(rapid)), progression)
    progression = progression.clip(2 * LEAST_CHANCE, Model.PROGRESSION.spec.most_certain)
    rapid = np.minimum(rapid, progression**2).clip(LEAST_CHANCE, Model.RAPID_WORSENING.spec.most_certain)
    return progression, rapid


def _moved(interval: Floats, estimate: Floats) -> Floats:
    moved: Floats = interval + (estimate - interval[..., 0])[..., None]
    return moved


def _level(found: Predictions, seen: Confirmation, held: Floats) -> Floats:
    """True MD at the last test. A sudden fall is as often real as not, so the interval covers both."""
    level, fell = found.md[:, 0], seen.sudden > 0
    # A line through a wild early field can end far from both of the newest.
    level = np.fmax(level, np.fmin(seen.newest, seen.previous) - 2)
    level = np.fmin(level, np.fmax(seen.newest, seen.previous) + 2)
    level = np.where(fell, np.minimum(level, (level + seen.newest) / 2), level)
    two = np.nan_to_num((2 * seen.newest + seen.previous) / 3)
    md = _moved(found.md, level + held * (two - level).clip(max=0))
    md[:, 1] = np.where(fell, np.minimum(md[:, 1], seen.newest - 1), md[:, 1])
    md[:, 2] = np.where(fell & (held == 0), np.maximum(md[:, 2], found.md[:, 2]), md[:, 2])
    return md.clip(LOWEST_MD_DB)


def _md_forecast(
    found: Predictions, seen: Confirmation, md: Floats, rate: Floats, held: Floats, years: Floats
) -> Floats:
    """The network's forecast for a year ahead, carried on at the rate. The network gives the widths."""
    # Real eyes that have just fallen by a step stay down, but do not keep falling at that pace.
    rate = (rate - 0.75 * held * (rate + 0.6).clip(max=0))[:, None]
    change = rate * years / (1 + _SLOWING * np.abs(rate) * years)
    in_a_year = found.md_forecast[:, -2, 0]
    in_a_year = np.minimum(in_a_year, md[:, 0] + np.where(seen.confirmed, 0.5 * (1 - held), _RECOVERY_DB))
    start = in_a_year - change[:, -2]
    # Glaucoma does not heal: practice can lift a field, but only as far as normal.
    ceiling = np.fmin(md[:, 0], seen.newest + 0.5).clip(0)[:, None]
    forecast = _moved(found.md_forecast, np.minimum(start[:, None] + change, ceiling))
    either = np.column_stack(
        [(seen.fall > 0) | (seen.sudden > 0)] * len(years)
    )  # a fall may go on, or recover
    forecast[either, 1] = np.minimum(forecast, found.md_forecast)[either, 1]
    forecast[either, 2] = np.maximum(forecast, found.md_forecast)[either, 2]
    forecast[..., 2] = np.minimum(forecast[..., 2], ceiling + (Z_90 * 1.5 * found.noise[:, None]).clip(2, 4))
    real = seen.newest[:, None] - 1.5 + change.clip(max=0)
    forecast[..., 1] = np.where(
        seen.sudden[:, None] > 0, np.minimum(forecast[..., 1], real), forecast[..., 1]
    )
    return forecast.clip(LOWEST_MD_DB)


def _point_forecast(found: Predictions, seen: Confirmation, lately: Floats, held: Floats) -> Floats:
    points = found.point_forecast[:, : -len(OWN_HORIZONS)].copy()
    estimate, low, sensitivity = points[..., 0], points[..., 1], lately + found.normal[:, None]
    # After a confirmed fall, a point is not forecast to read better than it did in both of those fields.
    estimate += held[:, None, None] * np.fmin(sensitivity.max(axis=1, keepdims=True) - estimate, 0)
    np.minimum(estimate, np.maximum(found.normal, found.sensitivity)[:, None], out=estimate)
    real = np.where(seen.sudden[:, None, None] > 0, sensitivity[:, :1] - 2, np.nan)
    np.fmin(np.minimum(low, estimate), real, out=low)
    return points.clip(0)


def _milestones(seen: Confirmation, md: Floats, measured_then: Floats, noise: Floats) -> Floats:
    sides, limits = measured_then - measured_then[:, :1], np.array(MILESTONES_DB)
    # A true value has none of a test's noise.
    true_sides = np.sqrt(np.maximum(sides**2 - (Z_90 * noise[:, None]) ** 2, sides**2 / 4)) * np.sign(sides)
    chance = np.maximum(_chance_below(limits, md), _chance_below(limits, measured_then[:, :1] + true_sides))
    passed = seen.newest.round(2)[:, None] <= limits
    return np.where(passed, 1.0, chance.clip(LEAST_CHANCE, 0.99))


def reconcile(
    found: Predictions, earlier: Earlier, seen: Confirmation, lately: Floats, horizons: Sequence[float]
) -> Story:
    """`found` forecasts `horizons` and then OWN_HORIZONS. `lately` is (eyes, 2, 52) the newest deviations."""
    overall, recent = found.rate[:, 0], found.recent_rate[:, 0]
    accelerating = seen.confirmed & seen.steepened
    progression, rapid = _chances(found, earlier, seen, accelerating)
    below = np.where(
        accelerating[:, None], _chance_below(found.rate_edges, found.recent_rate), found.rate_below
    )
    rate = _reweighted(found.rate_edges, below, rapid, progression)
    # Less is known of the recent rate than of the overall one, so its interval is never the narrower.
    sides = np.maximum(np.abs(found.recent_rate - recent[:, None]), np.abs(rate - rate[:, :1])) * [0, -1, 1]
    recent_rate = (rate[:, 0] + (recent - overall) * (seen.sudden == 0))[:, None] + sides

    # A line through all the tests lags behind a fall that the newest two confirm. It is trusted from 4 dB.
    held = ((seen.step - 2.5) / 1.5).clip(0, 1) * (seen.fall > 0)
    md = _level(found, seen, held)
    forecast = _md_forecast(found, seen, md, rate[:, 0], held, np.array([*horizons, *OWN_HORIZONS]))
    return Story(
        progression=progression,
        rapid_worsening=rapid,
        accelerating=accelerating,
        rate=rate,
        recent_rate=np.where(accelerating[:, None], rate, recent_rate),
        md=md,
        md_forecast=forecast[:, : len(horizons)],
        point_forecast=_point_forecast(found, seen, lately, held),
        milestones=_milestones(seen, md, forecast[:, -1], found.noise),
    )
