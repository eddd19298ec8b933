"""Whether an OCT thickness falls faster than ageing, by more than scans scatter.

Each region's scans are fitted with a few shapes of loss, and each fit gives a z: the loss beyond ageing, over
its standard error. The scatter is the published one, drawn towards the eye's own as scans accrue. A thinning
is confirmed only if no single scan explains it better than a lasting loss does.

The series are short, so plain Python is faster here than numpy.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from math import hypot, sqrt
from operator import mul
from typing import NamedTuple

from ml.clinical.exams import QUADRANTS, SECTORS

FEWEST_SCANS, SHORTEST_YEARS = 3, 0.5  # for a rate
Z_90 = 1.645
# An eye has up to 13 regions. These limits were set on simulated eyes, so that under 3% of those that only
# age have a region that is confirmed or seen once.
CONFIRMED_Z, SEEN_ONCE_Z, SUSPECT_Z = 2.25, 3.4, 1.4
_SHORT_SERIES_Z = {3: 0.6, 4: 0.45}  # asked in addition to confirm, while little is known of the scatter
_LATE_SHAPE_Z = 0.7  # asked in addition of a loss that starts late, since each shape is another chance
_UNLIKELY_PLACE_Z = 0.55  # asked in addition where glaucoma seldom starts
_SUSPECT_ONCE_Z = 2.7
_ALONE_Z = 1.3  # what the other scans must show, if one scan fits better than a lasting loss
_RECENT_SCANS = 4
_PUBLISHED_WEIGHT = 6  # the published scatter counts as this many of the eye's own residuals
_LEAST_SCATTER = 0.5  # of the published; a smoother series is luck
_FAILED_UM = 10  # no retina is this thin, so the segmentation failed


class Thinning(StrEnum):
    """What the scans say of one region, in words for the page. Most pressing first."""

    CONFIRMED = "thinning"
    SEEN_ONCE = "thinner on one scan"
    SUSPECT = "possibly thinning"
    TOO_FEW_SCANS = "too few scans"
    NONE = "no clear thinning"


class Course(NamedTuple):
    """What a healthy region does, in um."""

    ageing: float  # a year
    ageing_sd: float  # among eyes; an assumption, as none is published
    scatter: float  # SD about the eye's own line, over years
    pool: str  # the regions of one pool share an estimate of the eye's own scatter
    extra_z: float = 0.0  # a quiet measure can spare some power, which the noisy poles need


# Ageing: 0.5 um a year overall (PMC5844564). The poles lose 1.3 in Leung 2012 (unverified), and less in
# cross-sections. Scatter: 1.95 overall (Urata 2020), and 3 to 6 in the sectors of LEI-SFD.
_MEAN = Course(-0.5, 0.3, 2.0, "mean", 0.4)
_POLE = Course(-1.0, 0.4, 4.2, "parts")
_SIDE = Course(-0.4, 0.4, 4.2, "parts", _UNLIKELY_PLACE_Z)
# Ageing: 0.32 in Leung 2013 (unverified). Scatter: 1.16 over weeks (Mwanza 2011), with a margin for years.
_GANGLION_MEAN = Course(-0.3, 0.2, 1.4, "ganglion mean", 0.5)
# No scatter is published for the minimum. Single sectors scatter by up to 2.15 (Mwanza 2011).
_GANGLION_MINIMUM = Course(-0.3, 0.3, 2.5, "ganglion minimum", 0.6)


class Place(NamedTuple):
    name: str
    course: Course
    serves: tuple[str, ...]  # the sectors of the field, of SECTORS


def _part(name: str, kind: str) -> Place:
    serves = {"superior": ("superotemporal", "superonasal"), "inferior": ("inferotemporal", "inferonasal")}
    course = _SIDE if name in ("nasal", "temporal") else _POLE
    if name in ("superonasal", "inferonasal"):
        course = course._replace(extra_z=_UNLIKELY_PLACE_Z)
    return Place(f"{name.capitalize()} {kind}", course, serves.get(name, (name,)))


# Keyed by MEASURES.
PLACES = {
    "rnfl_mean": Place("Mean RNFL", _MEAN, SECTORS),
    **{f"rnfl_{name}": _part(name, "quadrant") for name in QUADRANTS},
    **{f"rnfl6_{name}": _part(name, "sector") for name in SECTORS},
    "gcipl_mean": Place("Mean ganglion cell layer", _GANGLION_MEAN, ("temporal",)),
    "gcipl_min": Place("Minimum ganglion cell layer", _GANGLION_MINIMUM, ("temporal",)),
}
# Hour 3 is nasal in both eyes (DICOM PS3.16).
_HOURS = {"superior": (11, 12, 1), "nasal": (2, 3, 4), "inferior": (5, 6, 7), "temporal": (8, 9, 10)}
_SECTOR_WIDTHS_DEG = (90, 40, 40, 110, 40, 40)  # Garway-Heath 2000
# What a scan does not report is made from its parts, by their shares; the first whole set counts.
_MADE_OF = [
    *((f"rnfl_{name}", {f"rnfl_clock{hour}": 1 / 3 for hour in hours}) for name, hours in _HOURS.items()),
    ("rnfl_mean", {f"rnfl_{name}": 1 / 4 for name in QUADRANTS}),
    ("rnfl_mean", {f"rnfl6_{s}": deg / 360 for s, deg in zip(SECTORS, _SECTOR_WIDTHS_DEG, strict=True)}),
]
THICKNESSES = frozenset(PLACES).union(*(parts for _, parts in _MADE_OF))


def thicknesses(values: Mapping[str, float]) -> dict[str, float]:
    """One scan's um in each of PLACES that it covers."""
    um = {name: value for name, value in values.items() if name in THICKNESSES and value > _FAILED_UM}
    for whole, parts in _MADE_OF:
        if whole not in um and parts.keys() <= um.keys():
            um[whole] = sum(um[part] * share for part, share in parts.items())
    return {name: value for name, value in um.items() if name in PLACES}


class Change(NamedTuple):
    verdict: Thinning
    rate: tuple[float, float, float] | None  # um a year with its 90% interval, ageing included


class _Fit(NamedTuple):
    """Of one shape, to thicknesses from which ageing has been taken."""

    size: float = 0.0  # negative for a loss
    spread: float = 1.0  # the shape's sum of squares
    likeness: float = 0.0  # the size that ageing faster by 1 um a year would give
    residual: float = 0.0  # sum of squares

    def z(self, scatter: float, course: Course) -> float:
        return -self.size / hypot(scatter / sqrt(self.spread), course.ageing_sd * self.likeness)


def _fit(shape: Sequence[float], years: Sequence[float], um: Sequence[float]) -> _Fit:
    count = len(um)
    middle = sum(shape) / count
    x = [value - middle for value in shape]
    spread = sum(map(mul, x, x))
    if spread < 1e-12:
        return _Fit()
    size = sum(map(mul, x, um)) / spread
    total = sum(map(mul, um, um)) - sum(um) ** 2 / count
    return _Fit(size, spread, sum(map(mul, x, years)) / spread, max(total - size * size * spread, 0))


class _Region:
    def __init__(self, course: Course, years: Sequence[float], um: Sequence[float]) -> None:
        self.course, self.years = course, years
        self.um = [value - course.ageing * when for when, value in zip(years, um, strict=True)]
        self.line, self.newest = _fit(years, years, self.um), self._step(1)
        self.late = [self._step(2)] if len(um) > FEWEST_SCANS else []
        if len(um) > _RECENT_SCANS + 1:
            onset = years[-_RECENT_SCANS - 1]
            self.late.append(_fit([max(when - onset, 0) for when in years], years, self.um))

    def _step(self, scans: int) -> _Fit:
        return _fit([0.0] * (len(self.um) - scans) + [1.0] * scans, self.years, self.um)

    @property
    def residual(self) -> float:
        """In units of the published variance. A plain step is not counted as scatter."""
        course = self.course
        steps = [fit for fit in (self.newest, *self.late) if fit.z(course.scatter, course) >= SEEN_ONCE_Z]
        return min(fit.residual for fit in (self.line, *steps)) / course.scatter**2

    def _rests_on(self, scan: _Fit, others: slice, lasting_z: float, scatter: float) -> bool:
        """Whether one scan fits better than a lasting loss, and the others show too little without it."""
        years = self.years[others]
        return (
            scan.z(scatter, self.course) > lasting_z
            and _fit(years, years, self.um[others]).z(scatter, self.course) < _ALONE_Z
        )

    def verdict(self, scatter: float) -> Thinning:
        course, scans = self.course, len(self.um)
        once = self.newest.z(scatter, course)
        if scans < FEWEST_SCANS:
            if once >= _SUSPECT_ONCE_Z:
                return Thinning.SEEN_ONCE if once >= SEEN_ONCE_Z else Thinning.SUSPECT
            return Thinning.TOO_FEW_SCANS
        line, late = self.line.z(scatter, course), [fit.z(scatter, course) for fit in self.late]
        strength = max([line, *(z - _LATE_SHAPE_Z for z in late)]) - course.extra_z
        if strength >= CONFIRMED_Z + _SHORT_SERIES_Z.get(scans, 0):
            best = max([line, *late])
            if self._rests_on(self.newest, slice(-1), best, scatter):
                return Thinning.SEEN_ONCE
            if not self._rests_on(self._step(scans - 1), slice(1, None), best, scatter):
                return Thinning.CONFIRMED
        if once >= SEEN_ONCE_Z:
            return Thinning.SEEN_ONCE
        if strength >= SUSPECT_Z or once >= _SUSPECT_ONCE_Z:
            return Thinning.SUSPECT
        return Thinning.NONE if self.has_rate else Thinning.TOO_FEW_SCANS

    @property
    def has_rate(self) -> bool:
        return len(self.um) >= FEWEST_SCANS and self.years[-1] - self.years[0] >= SHORTEST_YEARS

    def rate(self, scatter: float, freedom: int) -> tuple[float, float, float] | None:
        if not self.has_rate:
            return None
        # Student's t, by the first term of its expansion about the normal.
        margin = (Z_90 + (Z_90**3 + Z_90) / (4 * freedom)) * scatter / sqrt(self.line.spread)
        rate = self.line.size + self.course.ageing
        return rate, rate - margin, rate + margin


def changes(series: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> dict[str, Change]:
    """From each region's years and um on one device, oldest first, and one value a day."""
    regions = {name: _Region(PLACES[name].course, *scans) for name, scans in series.items()}
    pools: dict[str, tuple[float, int]] = {}
    for region in regions.values():
        squares, freedom = pools.get(region.course.pool, (_PUBLISHED_WEIGHT, _PUBLISHED_WEIGHT))
        pools[region.course.pool] = squares + region.residual, freedom + max(len(region.um) - 2, 0)
    found = {}
    for name, region in regions.items():
        squares, freedom = pools[region.course.pool]
        scatter = region.course.scatter * max(sqrt(squares / freedom), _LEAST_SCATTER)
        found[name] = Change(region.verdict(scatter), region.rate(scatter, freedom))
    return found
