"""The one normal model: a healthy eye's sensitivity by place and age, and how far healthy eyes stray.

`python -m ml.clinical.fitting` fits the parameters in norms.json. Per-pattern arrays follow GRIDS, on the
perimeter's own dB scale, with NaN at the blind spot.
"""

import json
import math
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.surface import Floats, basis, grid_basis

REFERENCE_AGE = 60.0  # also stands in for an unknown age
ADULT_AGE = 18.0  # no child is in the healthy sets, so the age line stops here
LEVELS = (0.05, 0.02, 0.01, 0.005)
# 0 dB is 10,000 apostilbs on a Humphrey and 4,000 on an Octopus 900.
OCTOPUS_TO_HUMPHREY_DB = 10 * math.log10(10_000 / 4_000)


class Norms(NamedTuple):
    mean: Floats  # (points,) dB at REFERENCE_AGE
    slope: Floats  # (points,) dB a year
    td_sd: Floats  # (points,) between-subject SD of total deviation
    pd_sd: Floats
    td_limits: Floats  # (LEVELS, points): that share of healthy eyes falls below
    pd_limits: Floats


@cache
def _fitted() -> dict[str, Any]:
    fitted: dict[str, Any] = json.loads(files("ml.clinical").joinpath("norms.json").read_bytes())
    return fitted


def _family(pattern: Pattern) -> dict[str, Any]:
    """Only the 24-2 and the 10-2 have healthy sets; the other wide patterns borrow the 24-2's."""
    family: dict[str, Any] = _fitted()[pattern if pattern is Pattern.P10_2 else Pattern.P24_2]
    return family


def scale_offset(pattern: Pattern) -> float:
    """What a healthy eye reads on this pattern above a Humphrey 24-2 at the same place, in dB."""
    return -OCTOPUS_TO_HUMPHREY_DB if pattern is Pattern.G1 else float(_family(pattern)["mean"])


def _dents(pattern: Pattern) -> list[float]:
    """What the smooth surface misses at the very places where healthy eyes were tested."""
    dents = {(x, y): dent for x, y, dent in _family(pattern)["dents"]}
    return [dents.get(place, 0.0) for place in GRIDS[pattern]]


@cache
def norms(pattern: Pattern) -> Norms:
    terms, surfaces, family = grid_basis(pattern), _fitted()["surfaces"], _family(pattern)
    td_sd, pd_sd = (np.exp(terms @ surfaces[name] + family[name]) for name in ("log_td_sd", "log_pd_sd"))
    fitted = Norms(
        mean=terms @ surfaces["mean"] + scale_offset(pattern) + _dents(pattern),
        slope=terms @ surfaces["slope"] + family["slope"],
        td_sd=td_sd,
        pd_sd=pd_sd,
        td_limits=np.outer(family["td_quantiles"], td_sd),
        pd_limits=np.outer(family["pd_quantiles"], pd_sd),
    )
    for shared in fitted:
        shared.flags.writeable = False
    return fitted


def years_past_reference(age: ArrayLike) -> Floats:
    years: Floats = np.maximum(np.asarray(age, float), ADULT_AGE) - REFERENCE_AGE
    return np.where(np.isnan(years), 0.0, years)


def normal(pattern: Pattern, age: ArrayLike) -> Floats:
    """(*age.shape, points) normal sensitivity. A NaN age counts as REFERENCE_AGE."""
    fitted = norms(pattern)
    sensitivity = fitted.slope * years_past_reference(age)[..., None]
    sensitivity += fitted.mean
    return sensitivity


def normal_at(x: ArrayLike, y: ArrayLike, age: ArrayLike) -> Floats:
    """The smooth hill of vision anywhere within 30 degrees, on a Humphrey 24-2's scale. All broadcast."""
    terms, surfaces = basis(x, y), _fitted()["surfaces"]
    sensitivity: Floats = terms @ surfaces["mean"] + terms @ surfaces["slope"] * years_past_reference(age)
    return sensitivity
