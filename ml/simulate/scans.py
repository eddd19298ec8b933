"""Series of OCT scans of an eye that only ages, or in which one region thins."""

from collections.abc import Mapping, Sequence
from datetime import date

import numpy as np
from numpy.random import Generator

from ml.clinical.exams import DAYS_PER_YEAR, QUADRANTS, SECTORS, Exam, Eye

CIRRUS, SPECTRALIS = "Cirrus HD-OCT", "Spectralis"
# For each device: the parts of the RNFL that it reports, their healthy um, and their widths in degrees.
_PARTS = {
    CIRRUS: ([f"rnfl_{name}" for name in QUADRANTS], (118, 69, 123, 64), (90, 90, 90, 90)),
    SPECTRALIS: (
        [f"rnfl6_{name}" for name in SECTORS],
        (71, 134, 102, 75, 106, 142),
        (90, 40, 40, 110, 40, 40),
    ),
}
_RNFL_AGEING_UM, _GANGLION_AGEING_UM = (-0.5, 0.25), (-0.3, 0.15)  # a year: the mean, and the SD among eyes
_MEAN_NOISE_UM, _PART_NOISE_UM = (1.5, 2.3), (3.5, 5.0)  # the range among eyes of the scatter over years
_GANGLION_NOISE_UM = (0.9, 1.5)


def series(
    rng: Generator,
    eye: Eye,
    days: Sequence[date],
    device: str = CIRRUS,
    thinning: Mapping[str, float] | None = None,
) -> list[Exam]:
    """`thinning` gives a part, or `gcipl_mean`, its true loss in um a year, in place of ageing."""
    thinning = thinning or {}
    names, healthy, widths = _PARTS[device]
    years = np.array([(day - days[0]).days for day in days]) / DAYS_PER_YEAR
    shares = np.array(widths) / 360
    start = np.array(healthy) * rng.uniform(0.85, 1.08) * rng.normal(1, 0.06, len(names))
    ageing = rng.normal(*_RNFL_AGEING_UM) * start / (start @ shares)
    rates = np.array([-thinning.get(name, -usual) for name, usual in zip(names, ageing, strict=True)])

    # A scan that is off centre moves thickness from one part to another, and leaves the mean alone.
    shared_sd, part_sd = rng.uniform(*_MEAN_NOISE_UM), rng.uniform(*_PART_NOISE_UM)
    moved = rng.standard_normal((len(days), len(names)))
    moved -= (moved @ shares)[:, None]
    moved *= np.sqrt((part_sd**2 - shared_sd**2) / (1 - 1 / len(names)))
    parts = start + rates * years[:, None] + moved + rng.normal(0, shared_sd, (len(days), 1))
    columns = {"rnfl_mean": parts @ shares, **dict(zip(names, parts.T, strict=True))}

    if device == CIRRUS:
        rate, loss = rng.normal(*_GANGLION_AGEING_UM), thinning.get("gcipl_mean")
        level = rng.normal(81, 4) + rng.normal(0, rng.uniform(*_GANGLION_NOISE_UM), len(days))
        columns["gcipl_mean"] = level + (-loss if loss else rate) * years
        # Glaucoma thins one side of the macula first, so the thinnest spoke outruns the mean.
        thinnest = level - rng.uniform(3, 6) + (-loss * rng.uniform(1, 1.8) if loss else rate) * years
        columns["gcipl_min"] = np.minimum(thinnest + rng.normal(0, 1.8, len(days)), columns["gcipl_mean"])
    signals = rng.integers(7, 11, len(days)) if device == CIRRUS else rng.integers(20, 33, len(days))
    columns["oct_signal"] = signals
    return [
        Exam(eye, day, values={name: float(round(um[scan])) for name, um in columns.items()}, device=device)
        for scan, day in enumerate(days)
    ]
