"""The settings by which a site chooses the verdict's limits."""

from typing import Self

from pydantic import Field, model_validator

from gateway.settings import Section, Settings
from ml.errors import IsopterError
from ml.verdict.limits import Limits

_USUAL = Limits()


class LimitSettings(Section):
    # The upper bounds catch a slip that would switch a rule off.
    iop_urgent_mmhg: float = Field(default=_USUAL.iop_urgent_mmhg, gt=0, le=80)
    iop_review_mmhg: float = Field(default=_USUAL.iop_review_mmhg, gt=0, le=80)
    iop_raised_mmhg: float = Field(default=_USUAL.iop_raised_mmhg, gt=0, le=80)
    iop_low_mmhg: float = Field(default=_USUAL.iop_low_mmhg, ge=0, le=80)
    acuity_fall_logmar: float = Field(default=_USUAL.acuity_fall_logmar, gt=0, le=1)
    fovea_fall_db: float = Field(default=_USUAL.fovea_fall_db, gt=0, le=30)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not self.iop_low_mmhg < self.iop_raised_mmhg <= self.iop_review_mmhg <= self.iop_urgent_mmhg:
            raise IsopterError(
                f"The pressure limits must rise in this order: ISOPTER_IOP_LOW_MMHG ({self.iop_low_mmhg:g}), "
                f"ISOPTER_IOP_RAISED_MMHG ({self.iop_raised_mmhg:g}), "
                f"ISOPTER_IOP_REVIEW_MMHG ({self.iop_review_mmhg:g}), "
                f"ISOPTER_IOP_URGENT_MMHG ({self.iop_urgent_mmhg:g})."
            )
        return self


def site_limits(settings: Settings) -> Limits:
    return Limits(**settings.section(LimitSettings).model_dump())
