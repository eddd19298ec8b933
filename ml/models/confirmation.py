"""Whether a change in an eye's fields is confirmed, seen once, or absent.

Invariants:
- One field never confirms a change. Each test of confirmation needs the fields before the newest as well.
- A lower newest MD never undoes a confirmation, and never makes an eye calm. The networks give no such
  promise, since a very low test also reads to them as a noisy eye. So each test here takes its baseline, its
  noise and its odds from the earlier fields alone, and the newest field only pushes it one way. The
  exceptions can only withhold calm: the models may see loss in the newest field's points, or a steeper rate.

The limits were set on the training patients of UWHVF, on the retest series and on simulated eyes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.surface import Floats
from ml.models import focal
from ml.models.encode import Batch, Tests
from ml.models.predictor import Earlier, Predictions
from ml.models.windows import Windows, median

Mask = NDArray[np.bool_]

SUDDEN_DB = 3.0
# A confirmed fall in MD, by the baseline's MD: retests scatter most in moderate and advanced loss.
_BASELINE_DB, _FALL_DB = (-10.0, -3.0), (4.0, 2.5)
_NEWEST_SAY = 1.8  # the most that the newest field adds to the earlier fields' log odds
_CONFIRMING_CHANCE, _SUSPECTED_CHANCE, _CALM_CHANCE = 0.75, 0.62, 0.36
_STEEPENING_CHANCE = 0.35
_LEAST_SCATTER_DB = 0.35  # a few tests can lie on a line by luck


class Line(NamedTuple):
    """Plain regression of MD on time. NaN where the tests are too few, or all on one day."""

    slope: Floats
    scatter: Floats
    spread: Floats  # the root of the sum of squared times about their mean
    mean: Floats
    mean_years: Floats


class Confirmation(NamedTuple):
    """One row an eye. Falls are in dB, and positive for loss."""

    tests: NDArray[np.intp]
    newest: Floats  # the last MD
    previous: Floats
    line: Line
    fall: Floats  # that both of the newest two fields show, or 0 if it is within retest noise
    step: Floats  # the same against the three fields just before them, however small
    sudden: Floats  # of the newest field against those before it, or 0. Negative for a rise
    trend: Mask  # the earlier fields suggested loss, and the newest bears it out
    suspect: Mask  # MD has fallen far, but too unevenly to confirm
    steepened: Mask  # the rate has lately grown worse, whether or not a change is confirmed
    cluster: focal.Focal
    calm: Mask  # nothing in the fields says worse

    @property
    def confirmed(self) -> Mask:
        return self.trend | (self.fall > 0) | (self.cluster.twice >= focal.CONFIRMED)


def _line(tests: Tests, rows: Mask | slice, eyes: int) -> Line:
    eye, years, md = tests.eye[rows], tests.years[rows], tests.md[rows]

    def total(values: Floats) -> Floats:
        return np.bincount(eye, values, eyes).astype(float)

    count = np.bincount(eye, minlength=eyes)
    mean_years, mean = total(years) / count.clip(1), total(md) / count.clip(1)
    x, y = years - mean_years[eye], md - mean[eye]
    squares = np.where(total(x * x) > 1e-9, total(x * x), np.nan)
    slope = total(x * y) / squares
    scatter = np.sqrt(total((y - slope[eye] * x) ** 2) / np.where(count > 2, count - 2, np.nan))
    return Line(slope, scatter, np.sqrt(squares), mean, mean_years)


def _chance(earlier: Earlier, below: Floats, years: Floats, noise: Floats) -> Floats:
    """The earlier chance of progression, times how much likelier the newest MD is in a losing eye."""
    expected = (np.maximum(-earlier.rate, 0.25) * years / noise).clip(max=3)
    ratio = expected * below / noise - expected**2 / 2
    chance = earlier.progression.clip(1e-4, 1 - 1e-4)
    odds: Floats = chance / (1 - chance) * np.exp(_NEWEST_SAY * np.tanh(ratio / 2))
    return odds / (1 + odds)


def _clusters(batch: Batch, eyes: int) -> focal.Focal:
    fields, centres = batch.fields, batch.centres
    wide = focal.read(fields.eye, np.where(fields.measured > 0, fields.td, np.nan), eyes, central=False)
    if len(centres.eye):
        narrow = np.unique(centres.eye)
        for whole, part in zip(wide, focal.read(centres.eye, centres.td, eyes, central=True), strict=True):
            whole[narrow] = part[narrow]
    return wide


def confirm(batch: Batch, earlier: Earlier, found: Predictions) -> Confirmation:
    """`found` is what the models say with the newest field, and `earlier` without it."""
    tests, eyes = batch.tests, len(batch.eyes.age)
    windows = Windows(tests.eye, eyes)
    count, newest, previous = windows.tests, windows.one(tests.md, 0), windows.one(tests.md, 1)
    line = _line(tests, slice(None), eyes)
    before = _line(tests, np.append(np.diff(tests.eye) == 0, False)[: len(tests.eye)], eyes)

    just_before = median(windows.back(tests.md, 2, 4))
    baseline, better = np.maximum(windows.baseline(tests.md), just_before), np.maximum(newest, previous)
    limit = np.interp(baseline, _BASELINE_DB, _FALL_DB) + 0.5 * (count == 3)
    # A fall that keeps going counts by its mean, if the first of the two is half way there.
    going = (baseline - previous >= 0.6 * limit) & (baseline - newest >= 1.6 * limit) & (count == 3)
    fall = np.where((baseline - better >= limit) | going, baseline - better, 0)

    noise = earlier.noise * np.sqrt(1 + 1 / (count - 1).clip(1))
    below = before.mean - newest
    chance = _chance(earlier, below, -before.mean_years, noise)
    suspected = (earlier.progression >= _SUSPECTED_CHANCE) & (previous < before.mean) & (count > 3)
    scatter = np.maximum(before.scatter, _LEAST_SCATTER_DB)
    steep = (before.slope <= -0.6) & (before.slope * before.spread / scatter <= -2)
    steep &= (line.slope <= -0.8) & (line.slope * line.spread / scatter <= -3.3) & (below > 0)
    trend = steep | (suspected & (chance >= _CONFIRMING_CHANCE) & (below >= 0.5 * noise))

    drop = median(windows.back(tests.md, 1, 3)) - newest
    allowed = np.maximum(SUDDEN_DB, 2.2 * np.minimum(noise, 1.8))
    cluster = _clusters(batch, eyes)
    quiet = (cluster.once < focal.SUSPECT) & (cluster.twice < focal.CONFIRMED / 2) & (fall == 0) & ~trend
    level = (drop < 0.6 * allowed) & (baseline - better < 0.6 * limit) & (line.slope > -0.5)
    level &= baseline - newest < 0.9 * limit
    lost = line.slope * windows.first(tests.years)[:, 0]
    suspect = (line.slope <= -1) & (lost >= 0.8 * limit) & (count > 4)
    suspect |= (baseline - newest >= 1.2 * limit) & (baseline - previous >= 0.4 * limit)
    overall, recent = found.rate[:, 0], found.recent_rate[:, 0]
    steepened = (found.acceleration >= _STEEPENING_CHANCE) & (recent <= np.minimum(-0.5, overall - 0.3))
    return Confirmation(
        tests=count,
        newest=newest,
        previous=previous,
        line=line,
        fall=fall,
        step=np.nan_to_num(just_before - better),
        sudden=np.where(np.abs(drop) >= allowed, drop, 0),
        trend=trend,
        suspect=suspect,
        steepened=steepened,
        cluster=cluster,
        calm=quiet & level & ~steepened & (chance < _CALM_CHANCE) & (found.progression < 0.55),
    )
