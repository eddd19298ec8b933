"""This model's fields of an Assessment, or the reason why it has none."""

from collections.abc import Set
from typing import Any

from ml.models.estimates import NO_FIELD, Estimates
from ml.results import CentralField, FlagCode, Model
from ml.selection import Selection

LIKELY_DEFECT = 0.85
_THIN_GCIPL_UM = 65


def result(chosen: Selection, found: Estimates, codes: Set[FlagCode], stable: bool) -> dict[str, Any] | str:
    if found.central_points is None:
        return "The fields have MD alone, and no point values." if chosen.fields else NO_FIELD
    model, chance, measured = Model.CENTRAL_FIELD, found.central_field, chosen.has_recent_ten_two
    thin_macula = any(
        exam.values.get("gcipl_min", exam.values.get("gcipl_mean", _THIN_GCIPL_UM)) < _THIN_GCIPL_UM
        for exam in chosen.others[-3:]
    )
    # A 24-2 can miss a small central defect, so only a real 10-2 or a validated model may call the risk low.
    reassuring = (measured or found.central_validated) and not chosen.only_unreliable
    central = CentralField(
        sensitivity=found.central_points,
        probability=chance,
        level=model.level(chance, high=chance >= LIKELY_DEFECT, reassuring=reassuring),
        order_test=not measured and (chance >= model.spec.moderate_from or thin_macula),
        preliminary=not found.central_validated,
    )
    return {"central_field": central}
