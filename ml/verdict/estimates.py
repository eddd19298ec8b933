"""What the models say of one eye, as the flags and the wording need it."""

from typing import NamedTuple

from ml.results import Interval


class Estimates(NamedTuple):
    md: Interval
    rate: Interval
    recent_rate: Interval
    progression: float
    rapid: float
    acceleration: float
    central_defect: float
    central_depth: float  # the deviation of the fifth worst place of the predicted 10-2
    sudden_change: float  # of the last MD, or 0
    noise: float
    height_rate: float  # of the field's best points
    psd_rate: float
    rnfl_rate: float
    rnfl_error: float
    above_rnfl_floor: float
    ten_two_rate: Interval | None  # of the measured 10-2s, where the trend follows wider fields

    @property
    def centre_worsening(self) -> bool:
        return self.ten_two_rate is not None and self.ten_two_rate.high <= -0.15


def percent(probability: float) -> str:
    """No model here can tell 99% from certainty."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def rate_text(rate: Interval) -> str:
    return f"{rate.estimate:+.2f} dB a year (90% interval {rate.low:+.2f} to {rate.high:+.2f})"
