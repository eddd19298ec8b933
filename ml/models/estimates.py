"""What the models say of each eye, as rounded Python values."""

from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from ml.clinical.exams import SECTORS, Exam
from ml.clinical.grids import BLIND_SPOT, Pattern
from ml.clinical.regression import FEWEST_TESTS, fit_lines
from ml.clinical.surface import Floats
from ml.models import focal
from ml.models.bundle import ModelBundle
from ml.models.confirmation import Confirmation, confirm
from ml.models.encode import Batch, encode
from ml.models.places import SEEING
from ml.models.predictor import MAX_SENSITIVITY_DB, Predictions
from ml.models.reconcile import LEAST_CHANCE, MILESTONE_YEARS, MILESTONES_DB, OWN_HORIZONS, reconcile
from ml.models.windows import Windows
from ml.results import Forecast, Interval, Milestone, Model, PointIntervals
from ml.selection import Selection

NO_FIELD = "There is no usable visual field."
# Most of an assessment is sensitivities. Sharing these few floats is much faster than making each anew.
_TENTHS = (np.arange(MAX_SENSITIVITY_DB * 10 + 1) / 10).astype(object)


class Cluster(NamedTuple):
    """New focal loss."""

    confirmed: bool
    x: float
    y: float
    depth: float


class Estimates(NamedTuple):
    """`Predictions` and `Confirmation` explain the parts. Those that need points are None without them."""

    progression: float
    rapid_worsening: float
    central_field: float
    md: Interval
    rate: Interval
    recent_rate: Interval
    overall_rate: Interval
    accelerating: bool
    unconfirmed_chance: float  # of progression, from the network alone
    newest: float
    previous: float
    plain_slope: Interval | None
    confirmed: bool
    suspect: bool
    steepened: bool
    fall: float
    step: float
    sudden: float
    calm: bool
    cluster: Cluster | None
    worsening_points: list[int]
    vfi_rate: Interval
    sector_rates: dict[str, Interval] | None
    point_rates: PointIntervals | None
    forecast: list[Forecast]
    milestones: list[Milestone]
    drivers: list[float]
    central_points: PointIntervals | None
    central_validated: bool
    central_depth: float
    noise: float
    height_rate: float
    psd_rate: float
    rnfl_rate: float
    rnfl_error: float
    above_rnfl_floor: float
    # Of the series that the trend does not follow, where they have two fields or more.
    ten_twos: "Estimates | None"
    former: "Estimates | None"


if _missing := {model.key for model in Model} - (set(Predictions._fields) & set(Estimates._fields)):
    raise ImportError(f"Predictions and Estimates need a field for each model, and lack {_missing}.")


def estimate(
    selections: list[Selection], batch: Batch, bundle: ModelBundle, horizons: Sequence[float]
) -> list[Estimates]:
    """Whole columns are rounded at once, which is many times faster than an eye at a time."""
    found, earlier = (
        bundle.predictor.predict(batch, [*horizons, *OWN_HORIZONS]),
        bundle.predictor.earlier(batch),
    )
    seen, fields = confirm(batch, earlier, found), Windows(batch.fields.eye, len(selections))
    story = reconcile(found, earlier, seen, fields.back(batch.fields.td, 0, 1), horizons)
    arrays = found._asdict() | seen._asdict() | story._asdict()
    arrays |= {
        "overall_rate": found.rate,
        "unconfirmed_chance": found.progression,
        "confirmed": seen.confirmed,
    }
    pointed = fields.tests > 0
    points = _on_grid(_sensitivities(story.point_forecast)).tolist()
    columns: dict[str, Iterable[Any]] = {
        "plain_slope": _plain_slopes(seen),
        "cluster": _clusters(seen.cluster),
        "worsening_points": _worsening_points(batch, fields, found, seen),
        "sector_rates": [
            dict(zip(SECTORS, starmap(Interval, rates), strict=True)) if has else None
            for rates, has in zip(_rounded(found.sector_rates, 2), pointed, strict=True)
        ],
        "point_rates": _points(_on_grid(found.point_rates.swapaxes(-1, -2).round(2) + 0.0), pointed),
        "forecast": [
            [
                Forecast(years, Interval(*md), PointIntervals(*field) if has else None)
                for years, md, field in zip(horizons, mds, fields, strict=True)
            ]
            for mds, fields, has in zip(_rounded(story.md_forecast, 2), points, pointed, strict=True)
        ],
        "milestones": [
            [
                Milestone(md, MILESTONE_YEARS, p, passed=p == 1)
                for md, p in zip(MILESTONES_DB, row, strict=True)
            ]
            for row in _rounded(story.milestones, 3)
        ],
        "drivers": _rounded(found.drivers, 3),
        "central_points": _points(
            _sensitivities(found.central_points), pointed | ~np.isnan(batch.eyes.central_years)
        ),
        "central_validated": [bundle.manifest.provenance.central_validated] * len(selections),
        "ten_twos": _alone(
            selections, [[] if s.scale is Pattern.P10_2 else s.ten_twos for s in selections], bundle
        ),
        "former": _alone(selections, [chosen.former for chosen in selections], bundle),
    }
    for model in Model:
        arrays[model.key] = arrays[model.key].clip(LEAST_CHANCE, model.spec.most_certain)
    for name in set(Estimates._fields) - columns.keys():
        if (values := arrays[name]).ndim > 1:
            columns[name] = starmap(Interval, _rounded(values, 2))
        else:
            columns[name] = values.tolist() if values.dtype == bool else _rounded(values, 4)
    return list(map(Estimates._make, zip(*(columns[name] for name in Estimates._fields), strict=True)))


def _rounded(values: Floats, decimals: int) -> list[Any]:
    listed: list[Any] = (values.round(decimals) + 0.0).tolist()  # adding zero turns -0.0 into 0.0
    return listed


def _sensitivities(intervals: Floats) -> NDArray[np.object_]:
    """(..., places, 3) to (..., 3, places), rounded to a tenth of a dB."""
    return _TENTHS.take((intervals.swapaxes(-1, -2) * 10).round().astype(np.intp))


def _on_grid(points: NDArray[Any]) -> NDArray[np.object_]:
    upper, lower = BLIND_SPOT[Pattern.P24_2]
    return np.insert(points.astype(object, copy=False), [upper, lower - 1], np.array(None), axis=-1)


def _points(values: NDArray[np.object_], present: NDArray[np.bool_]) -> list[PointIntervals | None]:
    return [PointIntervals(*row) if has else None for row, has in zip(values.tolist(), present, strict=True)]


def _plain_slopes(seen: Confirmation) -> list[Interval | None]:
    line = seen.line
    margin = stdtrit((seen.tests - 2).clip(1), 0.95) * line.scatter / line.spread
    slopes = _rounded(line.slope[:, None] + margin[:, None] * [0, -1, 1], 2)
    known = (seen.tests >= FEWEST_TESTS) & ~np.isnan(margin)
    return [Interval(*slope) if has else None for slope, has in zip(slopes, known, strict=True)]


def _clusters(found: focal.Focal) -> list[Cluster | None]:
    clusters: list[Cluster | None] = [None] * len(found.once)
    confirmed = found.twice >= focal.CONFIRMED
    for eye in np.flatnonzero(confirmed | (found.once >= focal.ONCE)):
        x, y = found.place[eye].tolist()
        clusters[eye] = Cluster(bool(confirmed[eye]), x, y, float(found.depth[eye]))
    return clusters


def _worsening_points(
    batch: Batch, fields: Windows, found: Predictions, seen: Confirmation
) -> list[list[int]]:
    """The network lends each point the eye's rate, so a point must also show the loss in its own tests."""
    sure: list[list[int]] = [[] for _ in seen.tests]
    ends, table = fields.tests.cumsum(), batch.fields
    for eye in np.flatnonzero(seen.confirmed & (fields.tests >= FEWEST_TESTS)):
        rows = slice(ends[eye] - fields.tests[eye], ends[eye])
        td = np.where(table.measured[rows] > 0, table.td[rows], np.nan)
        lines = fit_lines(table.years[rows], td)
        own = (
            (lines.p <= 0.05) & (lines.slope <= -0.5) & (td[-2:].max(axis=0) <= table.td[rows][:2].max(0) - 2)
        )
        sure[eye] = SEEING[own & (found.point_rates[eye, :, 2] < 0)].tolist()
    return sure


def _alone(
    selections: list[Selection], series: list[list[Exam]], bundle: ModelBundle
) -> list[Estimates | None]:
    sides = [
        chosen.alone(fields) for chosen, fields in zip(selections, series, strict=True) if len(fields) > 1
    ]
    found = iter(estimate(sides, encode(sides), bundle, ()) if sides else ())
    return [next(found) if len(fields) > 1 else None for fields in series]
