"""The rules for flags that say that an eye has changed. Each text says what was seen and what to do."""

from ml.clinical.exams import Operation
from ml.models.central_field.result import LIKELY_DEFECT
from ml.results import FlagCode
from ml.verdict import signs
from ml.verdict.rules import Evidence, rule
from ml.verdict.wording import percent, rate_text

# By the number of fields. The longer a stable eye's series, the more rarely it reaches an even chance.
PROGRESSION_FLAG = {0: 1.0, 1: 1.0, 2: 1.0, 3: 0.8, 4: 0.75, 5: 0.7, 6: 0.65, 7: 0.6, 8: 0.55}
LONG_PROGRESSION_FLAG = 0.52
RAPID_FLAG = 0.2  # over three times the share of all eyes that worsen rapidly
ACCELERATION_FLAG = 0.35
DEEP_CENTRAL_DB = -12.0
RNFL_THINNING_UM = -0.8  # a year; ageing takes 0.2 to 0.5


@rule(FlagCode.POSSIBLY_NEUROLOGICAL)
def _neurological(eye: Evidence) -> str | None:
    fields = eye.chosen.fields
    if not (loss := fields and signs.midline_loss(eye.chosen.history, eye.seen, fields[-1])):
        return None
    return (
        f"There is {loss} that respects the vertical midline, which glaucoma does not. "
        "Unless it is already explained, review urgently and consider neuroimaging."
    )


@rule(FlagCode.RAPID_WORSENING)
def _rapid_worsening(eye: Evidence) -> str | None:
    if eye.found.rapid_worsening < RAPID_FLAG or not (eye.chosen.fields or eye.chosen.others):
        return None
    return (
        f"The chance that MD is falling faster than 1 dB a year is {percent(eye.found.rapid_worsening)}. "
        "Review the treatment, and test again within three months."
    )


@rule(FlagCode.ACCELERATION)
def _acceleration(eye: Evidence) -> str | None:
    found = eye.found
    if found.acceleration < ACCELERATION_FLAG or found.recent_rate.estimate > -0.5:
        return None
    return (
        f"Loss seems to have sped up: lately {rate_text(found.recent_rate)}, against "
        f"{found.rate.estimate:+.2f} overall. Confirm with a repeat field, and review the treatment."
    )


@rule(FlagCode.PROGRESSION)
def _progression(eye: Evidence) -> str | None:
    chance = eye.found.progression
    if chance < PROGRESSION_FLAG.get(len(eye.chosen.fields), LONG_PROGRESSION_FLAG):
        return None
    return (
        f"Progression is {'likely' if chance >= 0.7 else 'more likely than not'} ({percent(chance)}). "
        "Review the fields and the target pressure."
    )


@rule(FlagCode.SUDDEN_CHANGE)
def _sudden_change(eye: Evidence) -> str | None:
    if not (jump := eye.found.sudden_change):
        return None
    return (
        f"MD {'fell' if jump < 0 else 'rose'} by {abs(jump):.1f} dB at the last test, more than the "
        "trend explains. Check that the test is of this patient and eye, look for another cause, and "
        "repeat it soon."
    )


@rule(FlagCode.CENTRAL_LOSS)
def _central_loss(eye: Evidence) -> str | None:
    found = eye.found
    if found.ten_two_rate and found.centre_worsening:
        rate = rate_text(found.ten_two_rate)
        return f"The measured 10-2s are worsening at {rate}. Review them and the treatment."
    deep = found.central_field >= LIKELY_DEFECT and found.central_depth <= DEEP_CENTRAL_DB
    if deep and eye.seen.has_points and not eye.chosen.has_recent_ten_two:
        return "A deep defect in the central 10 degrees is likely. Order a 10-2."
    return None


@rule(FlagCode.RNFL_THINNING)
def _rnfl_thinning(eye: Evidence) -> str | None:
    if len(eye.chosen.scans) < 3 or eye.found.rnfl_rate + 2 * eye.found.rnfl_error >= RNFL_THINNING_UM:
        return None
    return (
        f"The RNFL is thinning by {-eye.found.rnfl_rate:.1f} um a year, faster than ageing. "
        "Check the scans' segmentation, and review the treatment."
    )


@rule(FlagCode.POSSIBLY_CATARACT)
def _cataract(eye: Evidence) -> str | None:
    chosen, found, seen = eye.chosen, eye.found, eye.seen
    history, rate = chosen.history, found.rate.estimate
    # The best points fall as fast as MD, and PSD hardly rises.
    diffuse = found.height_rate if seen.has_points else rate
    if (
        chosen.fields
        and found.progression > 0.6
        and found.md.estimate > -15
        and diffuse <= min(-0.3, 0.85 * rate)
        and found.psd_rate < -0.35 * diffuse
        and (seen.has_points or all("psd" in exam.values for exam in chosen.fields))
        and not any(s.eye is history.eye and s.operation is Operation.CATARACT for s in history.surgeries)
    ):
        return (
            "The loss is diffuse and the pattern is steady, as with cataract. "
            "Check the lens, acuity and refraction before changing glaucoma treatment."
        )
    return None
