"""The limits that a site may set."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    iop_urgent_mmhg: float = 40  # this or more. College of Optometrists, C205: seen within 24 hours
    iop_review_mmhg: float = 30  # this or more. NHS Cornwall's limit for an urgent referral
    iop_raised_mmhg: float = 24  # this or more. NICE NG81's limit for referral and treatment
    iop_low_mmhg: float = 6  # under this. The World Glaucoma Association's hypotony
    acuity_fall_logmar: float = 0.2  # two lines are beyond the retest range (Rosser 2004)
    fovea_fall_db: float = 8
