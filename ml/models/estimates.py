"""What the models say of each eye, as rounded Python values."""

from collections.abc import Iterable, Sequence
from itertools import repeat, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.exams import SECTORS
from ml.clinical.grids import BLIND_SPOT, Pattern
from ml.clinical.surface import Floats
from ml.models.bundle import ModelBundle
from ml.models.encode import Batch, encode
from ml.models.predictor import MAX_SENSITIVITY_DB, MILESTONE_YEARS, MILESTONES_DB
from ml.results import Forecast, Interval, Milestone, Model, PointIntervals
from ml.selection import FIELDS_TO_FOLLOW_10_2, Selection, one_kind_of_md

NO_FIELD = "There is no usable visual field."
_LEAST_CHANCE = 0.001
# Most of an assessment is sensitivities. Sharing these few floats is much faster than making each anew.
_TENTHS = (np.arange(MAX_SENSITIVITY_DB * 10 + 1) / 10).astype(object)


class Estimates(NamedTuple):
    """The parts that need point values are None without them. `Predictions` explains the rest."""

    progression: float
    rapid_worsening: float
    central_field: float
    md: Interval
    rate: Interval
    recent_rate: Interval
    vfi_rate: Interval
    sector_rates: dict[str, Interval] | None
    point_rates: PointIntervals | None
    forecast: list[Forecast]
    milestones: list[Milestone]
    drivers: list[float]
    acceleration: float
    central_points: PointIntervals | None
    central_validated: bool
    central_depth: float
    sudden_change: float
    noise: float
    height_rate: float
    psd_rate: float
    rnfl_rate: float
    rnfl_error: float
    above_rnfl_floor: float
    ten_two_rate: Interval | None  # of the measured 10-2s, where the trend follows wider fields

    @property
    def centre_worsening(self) -> bool:
        return self.ten_two_rate is not None and self.ten_two_rate.high <= -0.15


def estimate(
    selections: list[Selection], batch: Batch, bundle: ModelBundle, horizons: Sequence[float]
) -> list[Estimates]:
    """Whole columns are rounded at once, which is many times faster than an eye at a time."""
    found = bundle.predictor.predict(batch, horizons)
    pointed = np.isin(np.arange(len(selections)), batch.fields.eye)
    points = _on_grid(_sensitivities(found.point_forecast)).tolist()
    columns: dict[str, Iterable[Any]] = {
        "acceleration": _rounded(found.acceleration.clip(_LEAST_CHANCE, 0.995), 4),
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
            for mds, fields, has in zip(_rounded(found.md_forecast, 2), points, pointed, strict=True)
        ],
        "milestones": [
            list(map(Milestone, MILESTONES_DB, repeat(MILESTONE_YEARS), chances))
            for chances in _rounded(found.milestones.clip(_LEAST_CHANCE, 0.99), 3)
        ],
        "drivers": _rounded(found.drivers, 3),
        "central_points": _points(
            _sensitivities(found.central_points), pointed | ~np.isnan(batch.eyes.central_years)
        ),
        "central_validated": [bundle.manifest.provenance.central_validated] * len(selections),
        "ten_two_rate": map(_ten_two_rates(selections, bundle).get, range(len(selections))),
    }
    for model in Model:
        chance = getattr(found, model.field).clip(_LEAST_CHANCE, model.spec.most_certain)
        columns[model.field] = _rounded(chance, 4)
    for name in set(Estimates._fields) - columns.keys():
        values = getattr(found, name)
        columns[name] = _rounded(values, 4) if values.ndim == 1 else starmap(Interval, _rounded(values, 2))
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


def _ten_two_rates(selections: list[Selection], bundle: ModelBundle) -> dict[int, Interval]:
    """The rate of the measured 10-2s, for the eyes whose main trend follows wider fields."""
    series = {}
    for eye, chosen in enumerate(selections):
        if chosen.scale is not Pattern.P10_2 and len(chosen.ten_twos) >= FIELDS_TO_FOLLOW_10_2:
            fields, device_md = one_kind_of_md(chosen.ten_twos, [])
            series[eye] = chosen._replace(fields=fields, device_md=device_md, scale=Pattern.P10_2, scans=[])
    if not series:
        return {}
    rates = _rounded(bundle.predictor.rates(encode(list(series.values()))), 2)
    return {eye: Interval(*rate) for eye, rate in zip(series, rates, strict=True)}
