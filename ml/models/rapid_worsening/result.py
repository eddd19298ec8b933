"""This model's fields of an Assessment, or the reason why it has none."""

from collections.abc import Set
from typing import Any

from ml.models.estimates import Estimates
from ml.results import FlagCode, Model, Risk
from ml.selection import Selection


def result(chosen: Selection, found: Estimates, codes: Set[FlagCode], stable: bool) -> dict[str, Any] | str:
    if not (chosen.fields or chosen.scans):
        return "There is no usable visual field or RNFL scan."
    level = Model.RAPID_WORSENING.level(
        found.rapid_worsening, high=FlagCode.RAPID_WORSENING in codes, reassuring=stable
    )
    return {"rapid_worsening": Risk(found.rapid_worsening, level)}
