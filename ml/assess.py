"""From eyes' histories to their assessments. The workers and `isopter assess` share this one function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.exams import SECTORS, History
from ml.clinical.grids import BLIND_SPOT, Pattern
from ml.clinical.surface import Floats
from ml.errors import IsopterError
from ml.models.bundle import ModelBundle
from ml.models.encode import encode
from ml.models.predictor import (
    MAX_HORIZON_YEARS,
    MAX_SENSITIVITY_DB,
    MILESTONE_YEARS,
    MILESTONES_DB,
    Predictions,
)
from ml.results import (
    HORIZONS,
    Assessment,
    CentralField,
    FlagCode,
    Forecast,
    Interval,
    Milestone,
    Model,
    PointIntervals,
    Risk,
)
from ml.selection import FIELDS_TO_FOLLOW_10_2, Selection, one_kind_of_md, select
from ml.verdict import signs, wording
from ml.verdict.estimates import Estimates
from ml.verdict.flags import CENTRAL_FLAG, flags
from ml.verdict.signs import Signs

# Enough to spread the fixed cost of a pass. More gains a CPU nothing, and takes memory.
EYES_AT_ONCE = {"cpu": 256, "cuda": 8192}
_PROGRESSION_LEVELS, _RAPID_LEVELS, _CENTRAL_LEVELS = (0.3, 0.5), (0.1, 0.1), (0.2, 0.5)
# Of progression, rapid worsening, acceleration and a central defect. No validation here can vouch for more.
_LEAST_CHANCE, _GREATEST_CHANCE = 0.001, (0.995, 0.97, 0.995, 0.97)
_THIN_GCIPL_UM = 65
# Most of an assessment is sensitivities. Sharing these few floats is much faster than making each anew.
_TENTHS = (np.arange(MAX_SENSITIVITY_DB * 10 + 1) / 10).astype(object)
_NO_FIELD = "There is no usable visual field."


class _Row(NamedTuple):
    """One eye's predictions as rounded Python values. Intervals are [estimate, low, high]."""

    rates: list[list[float]]  # MD, its rate, its recent rate, the VFI's rate, then the sectors'
    scalars: list[float]
    drivers: list[float]
    milestones: list[float]
    md_forecast: list[list[float]]
    point_forecast: list[list[list[float | None]]]
    point_rates: list[list[float | None]]
    central: list[list[float | None]]


def _rounded(values: Floats, decimals: int) -> list[Any]:
    listed: list[Any] = (values.round(decimals) + 0.0).tolist()  # adding zero turns -0.0 into 0.0
    return listed


def _sensitivities(intervals: Floats) -> NDArray[np.object_]:
    """(..., places, 3) to (..., 3, places), rounded to a tenth of a dB."""
    return _TENTHS.take((intervals.swapaxes(-1, -2) * 10).round().astype(np.intp))


def _on_grid(points: NDArray[np.object_]) -> NDArray[np.object_]:
    upper, lower = BLIND_SPOT[Pattern.P24_2]
    return np.insert(points, [upper, lower - 1], np.array(None), axis=-1)


def _rows(found: Predictions) -> list[_Row]:
    rates = np.stack([found.md, found.rate, found.recent_rate, found.vfi_rate], 1)
    chances = np.stack([found.progression, found.rapid, found.acceleration, found.central_defect], 1)
    scalars = [
        chances.clip(_LEAST_CHANCE, _GREATEST_CHANCE),
        found.central_depth,
        found.sudden_change,
        found.noise,
        found.height_rate,
        found.psd_rate,
        found.rnfl,
    ]
    columns = (
        _rounded(np.concatenate([rates, found.sector_rates], 1), 2),
        _rounded(np.column_stack(scalars), 4),
        _rounded(found.drivers, 3),
        _rounded(found.milestones.clip(_LEAST_CHANCE, 0.99), 3),
        _rounded(found.md_forecast, 2),
        _on_grid(_sensitivities(found.point_forecast)).tolist(),
        _on_grid((found.point_rates.swapaxes(-1, -2).round(2) + 0.0).astype(object)).tolist(),
        _sensitivities(found.central).tolist(),
    )
    return list(map(_Row._make, zip(*columns, strict=True)))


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


def _central_field(chosen: Selection, row: _Row, probability: float, bundle: ModelBundle) -> CentralField:
    preliminary, measured = not bundle.manifest.provenance.central_validated, chosen.has_recent_ten_two
    thin_macula = bool(chosen.others) and any(
        exam.values.get("gcipl_min", exam.values.get("gcipl_mean", np.inf)) < _THIN_GCIPL_UM
        for exam in chosen.others[-3:]
    )
    # A 24-2 can miss a small central defect, so only a real 10-2 or a validated model may call the risk low.
    reassuring = (measured or not preliminary) and not chosen.only_unreliable
    return CentralField(
        PointIntervals(*row.central),
        probability,
        wording.level(probability, _CENTRAL_LEVELS, probability >= CENTRAL_FLAG, reassuring),
        order_test=not measured and (probability >= _CENTRAL_LEVELS[1] or thin_macula),
        preliminary=preliminary,
    )


def _assessment(
    chosen: Selection,
    row: _Row,
    found: Estimates,
    seen: Signs,
    central: bool,
    bundle: ModelBundle,
    horizons: Sequence[float],
) -> Assessment:
    fields, raised = chosen.fields, flags(chosen, found, seen)
    codes = {flag.code for flag in raised}
    reassuring = wording.can_reassure(chosen, codes)
    progression = wording.level(
        found.progression, _PROGRESSION_LEVELS, FlagCode.PROGRESSION in codes, reassuring
    )
    rapid = wording.level(found.rapid, _RAPID_LEVELS, FlagCode.RAPID_WORSENING in codes, reassuring)
    sectors = (
        dict(zip(SECTORS, [Interval(*rate) for rate in row.rates[4:]], strict=True))
        if seen.has_points
        else None
    )
    used = [*fields[-1:], *chosen.ten_twos[-1:], *chosen.others[-1:]]

    absent = {}
    if not fields:
        absent[Model.PROGRESSION] = _NO_FIELD
    if not used:
        absent[Model.RAPID_WORSENING] = "There is no usable field, scan or clinical value."
    if not central:
        absent[Model.CENTRAL_FIELD] = (
            "The fields have MD alone, and no point values." if fields else _NO_FIELD
        )
    trend: dict[str, Any] = {}
    if fields:
        trend = {
            "last_field": fields[-1].day,
            "pattern": chosen.scale,
            "device_md": chosen.device_md,
            "md": found.md,
            "md_rate": found.rate,
            "recent_md_rate": found.recent_rate,
            "vfi_rate": None if chosen.scale is Pattern.P10_2 else Interval(*row.rates[3]),
            "point_rates": PointIntervals(*row.point_rates) if seen.has_points else None,
            "progression": Risk(found.progression, progression),
            "forecast": [
                Forecast(years, Interval(*md), PointIntervals(*points) if seen.has_points else None)
                for years, md, points in zip(horizons, row.md_forecast, row.point_forecast, strict=True)
            ],
            "milestones": [
                Milestone(md, MILESTONE_YEARS, chance)
                for md, chance in zip(MILESTONES_DB, row.milestones, strict=True)
            ],
        }
    return Assessment(
        eye=chosen.history.eye,
        bundle=bundle.version,
        last_test=max(exam.day for exam in used or chosen.history.exams),
        fields_used=len(fields),
        summary=wording.summary(chosen, found, codes, (progression, rapid)),
        sector_rates=sectors,
        rapid_worsening=Risk(found.rapid, rapid) if used else None,
        central_field=_central_field(chosen, row, found.central_defect, bundle) if central else None,
        absent=absent,
        next_test_months=wording.next_test_months(chosen, codes, (progression, rapid)),
        drivers=wording.drivers(
            chosen, found, row.drivers, sectors if FlagCode.PROGRESSION in codes else None
        ),
        left_out=chosen.left_out,
        flags=raised,
        **trend,
    )


def _assess_batch(
    histories: Sequence[History], bundle: ModelBundle, horizons: Sequence[float]
) -> list[Assessment]:
    selections = [select(history) for history in histories]
    batch = encode(selections)
    rows = _rows(bundle.predictor.predict(batch, horizons))
    ten_two_rates = _ten_two_rates(selections, bundle)
    has_central = (~np.isnan(batch.eyes.central_years)).tolist()
    assessments = []
    for eye, (chosen, row, seen) in enumerate(zip(selections, rows, signs.read(batch), strict=True)):
        md, rate, recent = (Interval(*interval) for interval in row.rates[:3])
        found = Estimates._make([md, rate, recent, *row.scalars, ten_two_rates.get(eye)])
        central = bool(seen.has_points) or has_central[eye]
        assessments.append(_assessment(chosen, row, found, seen, central, bundle, horizons))
    return assessments


def assess(
    histories: Sequence[History], bundle: ModelBundle, horizons: Sequence[float] = HORIZONS
) -> list[Assessment]:
    """One assessment for each history, in order. None depends on the others."""
    if not all(0 <= years <= MAX_HORIZON_YEARS for years in horizons):
        raise IsopterError(f"A forecast's horizon must be from 0 to {MAX_HORIZON_YEARS:.0f} years.")
    horizons = [float(years) for years in horizons]
    size = EYES_AT_ONCE["cpu" if bundle.device == "cpu" else "cuda"]
    return [
        assessment
        for start in range(0, len(histories), size)
        for assessment in _assess_batch(histories[start : start + size], bundle, horizons)
    ]
