"""This model's fields of an Assessment, or the reason why it has none."""

from collections.abc import Set
from typing import Any

from ml.clinical.grids import Pattern
from ml.models.estimates import NO_FIELD, Estimates
from ml.results import FlagCode, Measured, Model, Risk, TenTwoTrend
from ml.selection import FIELDS_TO_FOLLOW_10_2, Selection, has_points


def _risk(found: Estimates, stable: bool) -> Risk:
    chance = found.progression
    return Risk(
        chance, Model.PROGRESSION.level(chance, high=found.confirmed, reassuring=stable and found.calm)
    )


def _why_they_differ(found: Estimates, fields: int) -> str:
    slope, rate = found.plain_slope, found.rate.estimate
    if found.sudden > 0 and not found.confirmed:
        return "The model doubts a fall that only one field has shown."
    if found.accelerating:
        return "The plain line runs through all the fields, and the model gives the rate of late."
    if slope and abs(slope.estimate - rate) >= 0.3:
        if rate < slope.estimate and rate < -0.1:
            return "The model expects more loss, since it also weighs the points, the damage and any scans."
        cause = "a short series" if fields < 8 else "a scattered series"
        return f"The model expects less change, since the slope of {cause} is partly noise and seldom lasts."
    if abs(found.md.estimate - found.newest) >= 1:
        return "The model smooths the newest field with the earlier ones."
    return ""


def _measured(chosen: Selection, found: Estimates) -> Measured:
    note = _why_they_differ(found, len(chosen.fields))
    return Measured(
        md=round(found.newest, 2), date=chosen.fields[-1].day, md_slope=found.plain_slope, note=note
    )


def _ten_two(chosen: Selection, found: Estimates, stable: bool) -> TenTwoTrend | None:
    if len(chosen.ten_twos) < FIELDS_TO_FOLLOW_10_2:
        return None
    if found.ten_twos:
        chosen, found = chosen.alone(chosen.ten_twos), found.ten_twos
    return TenTwoTrend(
        tests=len(chosen.fields),
        measured=_measured(chosen, found),
        md_rate=found.rate,
        progression=_risk(found, stable),
    )


def result(chosen: Selection, found: Estimates, codes: Set[FlagCode], stable: bool) -> dict[str, Any] | str:
    if not chosen.fields:
        return NO_FIELD
    return {
        "progression": _risk(found, stable),
        "measured": _measured(chosen, found),
        "overall_md_rate": found.overall_rate if found.accelerating else None,
        "worsening_points": found.worsening_points,
        "last_points": next((exam.day for exam in chosen.fields[::-1] if has_points(exam)), None)
        if found.point_rates
        else None,
        "ten_two": _ten_two(chosen, found, stable),
        "last_field": chosen.fields[-1].day,
        "pattern": chosen.scale,
        "device_md": chosen.device_md,
        "md": found.md,
        "md_rate": found.rate,
        "recent_md_rate": found.recent_rate,
        "vfi_rate": None if chosen.scale is Pattern.P10_2 else found.vfi_rate,
        "sector_rates": found.sector_rates,
        "point_rates": found.point_rates,
        "forecast": found.forecast,
        "milestones": found.milestones,
    }
