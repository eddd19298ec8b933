"""Simulated eyes as histories, beside the truth that no clinic knows."""

from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ml.clinical.exams import DAYS_PER_YEAR, Exam, Eye, History, Points
from ml.clinical.grids import BLIND_SPOT, Pattern
from ml.clinical.indices import from_total_deviation, md_weights
from ml.clinical.surface import Floats
from ml.models.encode import USUAL_RNFL_FLOOR_UM
from ml.models.places import SEEING, central_normal, wide_normal
from ml.results.model_table import PROGRESSING_POINTS, PROGRESSION_DB_PER_YEAR
from ml.simulate import fields
from ml.simulate.fields import Eyes

FIRST_DAY = date(2000, 1, 3)


class Truth(NamedTuple):
    """Mean rates from the first test to the last, or over a year if that is longer."""

    md_rate: Floats
    vfi_rate: Floats
    point_rates: Floats  # (eyes, 52)
    progressing: Floats  # 1 or 0
    bent: Floats  # dB a year added to the rate before the last test


def day(years: float, first: date = FIRST_DAY) -> date:
    return first + timedelta(days=round(years * DAYS_PER_YEAR))


def as_points(values: Floats) -> Points:
    """52 or 68 values as an exam holds them."""
    points: list[float | None] = values.tolist()
    if len(points) == len(SEEING):
        for place in BLIND_SPOT[Pattern.P24_2]:
            points.insert(place, None)
    return tuple(points)


def on_grid(wide: Floats) -> Floats:
    """(..., 52) to (..., 54), with NaN at the blind spot."""
    full = np.full((*wide.shape[:-1], 54), np.nan)
    full[..., SEEING] = wide
    return full


def true_md(eyes: Eyes, years: Floats) -> Floats:
    td = np.maximum(fields.true_td(eyes, years), -wide_normal(eyes.age[:, None] + years))
    md: Floats = td @ md_weights(Pattern.P24_2)[SEEING]
    return md


def wide_tests(rng: Generator, eyes: Eyes, years: Floats) -> Floats:
    true = fields.true_td(eyes, years) + wide_normal(eyes.age[:, None] + years)
    return fields.measure(rng, eyes, true, years)


def central_tests(rng: Generator, eyes: Eyes, years: Floats) -> Floats:
    td = fields.true_central_td(eyes, fields.true_td(eyes, years))
    return fields.measure(rng, eyes, td + central_normal(eyes.age[:, None] + years), years)


def ten_twos(rng: Generator, wide_td: Floats, age: Floats) -> Floats:
    """(eyes, 68) sensitivities that a 10-2 might read, for real 24-2 total deviations (eyes, 52)."""
    eyes = fields.draw(rng, len(age), wide_td)._replace(age=age)
    return central_tests(rng, eyes, np.zeros((len(age), 1)))[:, 0]


def truth(eyes: Eyes, years: Floats) -> Truth:
    span = years[:, -1:].clip(1)
    ends = span * [0, 1]
    ages = eyes.age[:, None] + ends
    td = np.maximum(fields.true_td(eyes, ends), -wide_normal(ages))
    found = from_total_deviation(Pattern.P24_2, on_grid(td), ages)
    points, md, vfi = (td[:, 1] - td[:, 0]) / span, np.diff(found.md) / span, np.diff(found.vfi) / span
    progressing = (md[:, 0] <= PROGRESSION_DB_PER_YEAR) | ((points <= -1).sum(axis=1) >= PROGRESSING_POINTS)
    return Truth(md[:, 0], vfi[:, 0], points, progressing * 1.0, eyes.bend * (eyes.knee_years < years[:, -1]))


def histories(rng: Generator, eyes: Eyes, years: Floats, scanned_share: float = 0.0) -> list[History]:
    """Right eyes with a 24-2 at each of `years` (eyes, tests); a share of them have a scan at each too."""
    tests = wide_tests(rng, eyes, years)
    rnfl = fields.mean_rnfl(rng, true_md(eyes, years), years, USUAL_RNFL_FLOOR_UM)
    scanned = rng.random(len(years)) < scanned_share
    return [
        History(
            Eye.OD,
            tuple(
                Exam(
                    Eye.OD,
                    day(when),
                    values={"rnfl_mean": float(rnfl[eye, test])} if scanned[eye] else {},
                    pattern=Pattern.P24_2,
                    sensitivity=as_points(tests[eye, test]),
                )
                for test, when in enumerate(times)
            ),
            birth_date=day(-eyes.age[eye]),
        )
        for eye, times in enumerate(years.tolist())
    ]
