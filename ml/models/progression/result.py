"""This model's fields of an Assessment, or the reason why it has none."""

from collections.abc import Set
from typing import Any

from ml.clinical.grids import Pattern
from ml.models.estimates import NO_FIELD, Estimates
from ml.results import FlagCode, Measured, Model, Risk
from ml.selection import Selection


def result(chosen: Selection, found: Estimates, codes: Set[FlagCode], stable: bool) -> dict[str, Any] | str:
    if not chosen.fields:
        return NO_FIELD
    level = Model.PROGRESSION.level(found.progression, high=FlagCode.PROGRESSION in codes, reassuring=stable)
    return {
        "progression": Risk(found.progression, level),
        "measured": Measured(found.md.estimate, chosen.fields[-1].day, None),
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
