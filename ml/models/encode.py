"""From selected exams to arrays. Training and service share this one encoder.

Tests lie in flat tables, eye after eye and oldest first, so a long series pads nothing.
Time is in years from the eye's last field, and so never positive. NaN is "not measured".
"""

from collections import defaultdict
from collections.abc import Sequence
from math import nan
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.exams import DAYS_PER_YEAR, Exam
from ml.clinical.grids import Pattern
from ml.clinical.indices import as_24_2, from_total_deviation, total_deviation
from ml.clinical.norms import normal
from ml.clinical.surface import Floats
from ml.models.places import CENTRE, WIDE, Indexes, averaging, central_normal, resample, similarity
from ml.selection import Selection, has_points

# Each is the mean of the eye's last three readings.
CONTEXT = ("iop", "cct", "acuity_logmar", "cup_disc_ratio", "gcipl_mean")
# Where the mean RNFL stops thinning however much sight is lost (Mwanza 2015).
RNFL_FLOORS_UM = {"cirrus": 57.0, "spectralis": 49.2, "rtvue": 64.7}
USUAL_RNFL_FLOOR_UM = 52.0
CENTRAL_MEMORY_YEARS = 1.0

_SIMILARITY = averaging(similarity(WIDE, WIDE, 4, 30))
_NO_CONTEXT = [nan] * len(CONTEXT)


class Tests(NamedTuple):
    """The series that the trend follows."""

    eye: Indexes  # (tests,)
    years: Floats
    md: Floats
    psd: Floats
    vfi: Floats


class Fields(NamedTuple):
    """Those of the tests that have points, on the places of the 24-2."""

    eye: Indexes  # (fields,)
    years: Floats
    td: Floats  # (fields, 52) with the gaps filled
    measured: Floats  # (fields, 52) 1 or 0


class Centres(NamedTuple):
    """Those of the tests that have points, where the trend follows 10-2s."""

    eye: Indexes  # (fields,)
    years: Floats
    td: Floats  # (fields, 68), NaN where not measured


class Scans(NamedTuple):
    eye: Indexes  # (scans,)
    years: Floats
    above_floor_um: Floats


class Eyes(NamedTuple):
    age: Floats  # (eyes,) at the last field
    device_md: Floats  # 1 or 0
    context: Floats  # (eyes, CONTEXT)
    central_td: Floats  # (eyes, 68) as 10-2, 24-2C and G1 tests measured it
    central_years: Floats  # (eyes,) when they did


class Batch(NamedTuple):
    eyes: Eyes
    tests: Tests
    fields: Fields
    scans: Scans
    centres: Centres

    def before_newest(self) -> "Batch":
        """As each eye stood at its previous test. An eye with one test is left with none."""
        tests, eyes = self.tests, len(self.eyes.age)
        earlier = np.append(np.diff(tests.eye) == 0, False)[: len(tests.eye)]
        then = np.zeros(eyes)
        then[tests.eye[earlier]] = tests.years[earlier]  # the last assignment to each eye stands
        newest = np.append(np.diff(self.fields.eye) != 0, True)[: len(self.fields.eye)]
        pointed = ~(newest & (self.fields.years == 0))

        def moved(table: Tests | Fields | Scans, rows: NDArray[np.bool_] | slice) -> Any:
            table = table._replace(years=table.years - then[table.eye])
            return type(table)._make(column[rows] for column in table)

        return self._replace(
            eyes=self.eyes._replace(age=self.eyes.age + then),
            tests=moved(tests, earlier),
            fields=moved(self.fields, pointed),
            scans=moved(self.scans, slice(None)),
        )


def rnfl_floor_um(device: str | None) -> float:
    name = (device or "").lower()
    return next((floor for maker, floor in RNFL_FLOORS_UM.items() if maker in name), USUAL_RNFL_FLOOR_UM)


def deviations(pattern: Pattern, exams: Sequence[Exam], age: Floats) -> Floats:
    """(exams, points) total deviation: from sensitivities under our norms where there are any."""
    given = np.array([exam.sensitivity or exam.total_deviation for exam in exams], float)
    sensitivities = np.array([bool(exam.sensitivity) for exam in exams])
    return np.where(sensitivities[:, None], total_deviation(pattern, given, age), given)


def central_deviations(pattern: Pattern, td: Floats, age: Floats) -> Floats:
    """(exams, 68) from `places.central_normal`, with NaN where the pattern has no point."""
    if pattern is Pattern.G1:
        return resample(pattern, td, central=True)
    return resample(pattern, td + normal(pattern, age), central=True) - central_normal(age)


def _sum_by_eye(values: Floats, eye: Indexes) -> Floats:
    """Each row gets its eye's sum. `eye` is sorted."""
    first = np.diff(eye, prepend=-1) > 0
    sums: Floats = np.add.reduceat(values, np.flatnonzero(first))[np.cumsum(first) - 1]
    return sums


def _fill_from_own_tests(td: Floats, eye: Indexes) -> Floats:
    """A point missing from one test takes the eye's usual value there, so that the gap is no change in MD."""
    measured = ~np.isnan(td)
    count = _sum_by_eye(measured.astype(float), eye)
    gaps = ~measured & (count > 0)
    if not gaps.any():
        return td
    usual = _sum_by_eye(np.where(measured, td, 0), eye) / np.maximum(count, 1)
    shift = np.where(measured, td - usual, 0).sum(axis=1) / np.maximum(measured.sum(axis=1), 1)
    return np.where(gaps, usual + shift[:, None], td)


def fill_from_neighbours(td: Floats) -> Floats:
    measured = ~np.isnan(td)
    if measured.all():
        return td
    weights = _SIMILARITY + 1e-6  # an untested hemifield borrows from the other
    return np.where(measured, td, np.where(measured, td, 0) @ weights / np.maximum(measured @ weights, 1e-12))


class _Points(NamedTuple):
    indices: Floats  # (exams, 3) MD, PSD and VFI
    wide: Floats  # (exams, 52)
    measured: Floats
    central: Floats  # (exams, 68)


def _read_points(exams: list[Exam], eye: Indexes, age: Floats) -> _Points:
    rows_of = defaultdict(list)
    for row, exam in enumerate(exams):
        rows_of[exam.pattern or Pattern.P24_2].append(row)
    points = _Points(*(np.full((len(exams), width), nan) for width in (3, len(WIDE), len(WIDE), len(CENTRE))))
    for pattern, rows in rows_of.items():
        td = deviations(pattern, [exams[row] for row in rows], age[rows])
        if pattern not in (Pattern.P24_2, Pattern.P30_2):
            points.central[rows] = central_deviations(pattern, td, age[rows])
        scale = pattern
        if pattern in (Pattern.P24_2C, Pattern.P30_2):
            td, scale = as_24_2(pattern, td), Pattern.P24_2
        points.measured[rows] = ~np.isnan(resample(scale, td, central=False))
        td = _fill_from_own_tests(td, eye[rows])
        found = from_total_deviation(scale, td, age[rows])
        vfi = found.vfi if scale is not Pattern.P10_2 else np.full(len(rows), nan)
        points.indices[rows] = np.column_stack([found.md, found.psd, vfi])
        points.wide[rows] = resample(scale, td, central=False)
    return points


def _central(td: Floats, eye: Indexes, years: Floats, eyes: int) -> tuple[Floats, Floats]:
    """Each eye's measured central points, the newest counting most, and their mean time."""
    central, when = np.full((eyes, len(CENTRE)), nan), np.full(eyes, nan)
    rows = np.flatnonzero(~np.isnan(td).all(axis=1))
    if len(rows):
        td, eye, years = td[rows], eye[rows], years[rows]
        weights = ~np.isnan(td) * np.exp(years.clip(-100, 100) / CENTRAL_MEMORY_YEARS)[:, None]
        total = _sum_by_eye(weights, eye)
        central[eye] = _sum_by_eye(np.nan_to_num(td) * weights, eye) / np.where(total > 0, total, nan)
        when[eye] = _sum_by_eye(weights.sum(axis=1) * years, eye) / total.sum(axis=1)
    return central, when


def _context(exams: list[Exam]) -> list[float]:
    if not exams:
        return _NO_CONTEXT
    readings = ([exam.values[name] for exam in exams if name in exam.values][-3:] for name in CONTEXT)
    return [fmean(last) if last else nan for last in readings]


def _device_index(fields: list[Exam], name: str) -> list[float]:
    """The device's own values. Only MD may mix them with computed ones."""
    values = [exam.values.get(name, nan) for exam in fields]
    return values if name == "md" or nan not in values else [nan] * len(fields)


def _one_md(given: Floats, computed: Floats, eye: Indexes) -> Floats:
    """A field without the device's MD takes its computed one, moved by the gap in fields that have both."""
    both = ~np.isnan(given + computed)
    if not both.any():
        return np.where(np.isnan(given), computed, given)
    gap = _sum_by_eye(np.where(both, given - computed, 0), eye) / _sum_by_eye(both * 1.0, eye).clip(1)
    return np.where(np.isnan(given), computed + gap, given)


def encode(selections: Sequence[Selection]) -> Batch:
    exams: list[Exam] = []
    rows: list[tuple[int, int, bool, bool]] = []  # eye, days, in the trend, has points
    device: tuple[list[float], list[float], list[float]] = ([], [], [])
    scans, ages = [], []
    for eye, chosen in enumerate(selections):
        fields = chosen.fields
        today = (fields or chosen.others or chosen.history.exams)[-1].day
        age = chosen.history.age(today)
        ages.append(nan if age is None else age)
        beside = [] if chosen.scale is Pattern.P10_2 else chosen.ten_twos
        for series, in_trend in (fields, True), (beside, False):
            exams += series
            rows += [(eye, (exam.day - today).days, in_trend, has_points(exam)) for exam in series]
        for column, name in zip(device, ("md", "psd", "vfi"), strict=True):
            column += _device_index(fields, name) if chosen.device_md else [nan] * len(fields)
        if chosen.scans:
            floor = rnfl_floor_um(chosen.scans[-1][0].device)
            scans += [(eye, (exam.day - today).days, rnfl - floor) for exam, rnfl in chosen.scans]

    owner, days, trend, pointed = np.array(rows, np.intp).reshape(-1, 4).T
    years, age_now = days / DAYS_PER_YEAR, np.array(ages)
    with_points, trend = np.flatnonzero(pointed), trend.astype(bool)
    owners, when = owner[with_points], years[with_points]
    points = _read_points([exams[row] for row in with_points], owners, age_now[owners] + when)

    computed = np.full((len(exams), 3), nan)
    computed[with_points] = points.indices
    given = np.array(device).T
    md = _one_md(given[:, 0], computed[trend, 0], owner[trend])
    psd, vfi = np.where(np.isnan(given), computed[trend], given)[:, 1:].T
    ten_two = np.array([chosen.scale is Pattern.P10_2 for chosen in selections], bool)
    wide = trend[with_points] & ~ten_two[owners] & (points.measured > 0).any(axis=1)
    narrow = trend[with_points] & ten_two[owners]
    scan_eye, scan_days, above_floor = np.array(scans, float).reshape(-1, 3).T
    return Batch(
        Eyes(
            age_now,
            np.array([chosen.device_md for chosen in selections], float),
            np.array([_context(chosen.others) for chosen in selections]),
            *_central(points.central, owners, when, len(selections)),
        ),
        Tests(owner[trend], years[trend], np.nan_to_num(md), psd, vfi),
        Fields(owners[wide], when[wide], fill_from_neighbours(points.wide[wide]), points.measured[wide]),
        Scans(scan_eye.astype(np.intp), scan_days / DAYS_PER_YEAR, above_floor),
        Centres(owners[narrow], when[narrow], points.central[narrow]),
    )
