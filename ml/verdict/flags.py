"""Review flags. Each says what was seen and what to do."""

from collections.abc import Iterator

from ml.clinical.exams import Operation
from ml.results import Flag, FlagCode
from ml.selection import Selection
from ml.verdict import signs
from ml.verdict.caveats import caveats
from ml.verdict.estimates import Estimates, percent, rate_text
from ml.verdict.signs import Signs

# By the number of fields. The longer a stable eye's series, the more rarely it reaches an even chance.
PROGRESSION_FLAG = {0: 1.0, 1: 1.0, 2: 1.0, 3: 0.8, 4: 0.75, 5: 0.7, 6: 0.65, 7: 0.6, 8: 0.55}
LONG_PROGRESSION_FLAG = 0.52
RAPID_FLAG = 0.2  # over three times the share of all eyes that worsen rapidly
ACCELERATION_FLAG = 0.35
CENTRAL_FLAG, DEEP_CENTRAL_DB = 0.85, -12.0
RNFL_THINNING_UM = -0.8  # a year; ageing takes 0.2 to 0.5
_ORDER = {code: rank for rank, code in enumerate(FlagCode)}


def _worsening(chosen: Selection, found: Estimates) -> Iterator[Flag]:
    if (chosen.fields or chosen.others) and found.rapid >= RAPID_FLAG:
        yield Flag(
            FlagCode.RAPID_WORSENING,
            f"The chance that MD is falling faster than 1 dB a year is {percent(found.rapid)}. "
            "Review the treatment, and test again within three months.",
        )
    if len(chosen.scans) >= 3 and found.rnfl_rate + 2 * found.rnfl_error < RNFL_THINNING_UM:
        yield Flag(
            FlagCode.RNFL_THINNING,
            f"The RNFL is thinning by {-found.rnfl_rate:.1f} um a year, faster than ageing. "
            "Check the scans' segmentation, and review the treatment.",
        )
    if found.acceleration >= ACCELERATION_FLAG and found.recent_rate.estimate <= -0.5:
        yield Flag(
            FlagCode.ACCELERATION,
            f"Loss seems to have sped up: lately {rate_text(found.recent_rate)}, against "
            f"{found.rate.estimate:+.2f} overall. Confirm with a repeat field, and review the treatment.",
        )
    if found.progression >= PROGRESSION_FLAG.get(len(chosen.fields), LONG_PROGRESSION_FLAG):
        yield Flag(
            FlagCode.PROGRESSION,
            f"Progression is {'likely' if found.progression >= 0.7 else 'more likely than not'} "
            f"({percent(found.progression)}). "
            "Review the fields and the target pressure.",
        )


def _centre(chosen: Selection, found: Estimates, seen: Signs) -> Iterator[Flag]:
    deep = seen.has_points and found.central_defect >= CENTRAL_FLAG and found.central_depth <= DEEP_CENTRAL_DB
    if found.ten_two_rate and found.centre_worsening:
        yield Flag(
            FlagCode.CENTRAL_LOSS,
            f"The measured 10-2s are worsening at {rate_text(found.ten_two_rate)}. "
            "Review them and the treatment.",
        )
    elif deep and not chosen.has_recent_ten_two:
        yield Flag(FlagCode.CENTRAL_LOSS, "A deep defect in the central 10 degrees is likely. Order a 10-2.")


def _looks_like_cataract(chosen: Selection, found: Estimates, seen: Signs) -> bool:
    history, rate = chosen.history, found.rate.estimate
    # The best points fall as fast as MD, and PSD hardly rises.
    diffuse = found.height_rate if seen.has_points else rate
    return (
        found.progression > 0.6
        and found.md.estimate > -15
        and diffuse <= min(-0.3, 0.85 * rate)
        and found.psd_rate < -0.35 * diffuse
        and (bool(seen.has_points) or all("psd" in exam.values for exam in chosen.fields))
        and not any(s.eye is history.eye and s.operation is Operation.CATARACT for s in history.surgeries)
    )


def _other_causes(chosen: Selection, found: Estimates, seen: Signs) -> Iterator[Flag]:
    history, fields = chosen.history, chosen.fields
    if loss := signs.midline_loss(history, seen, fields[-1]):
        yield Flag(
            FlagCode.POSSIBLY_NEUROLOGICAL,
            f"There is {loss} that respects the vertical midline, which glaucoma does not. "
            "Unless it is already explained, review urgently and consider neuroimaging.",
        )
    if jump := found.sudden_change:
        yield Flag(
            FlagCode.SUDDEN_CHANGE,
            f"MD {'fell' if jump < 0 else 'rose'} by {abs(jump):.1f} dB at the last test, more than the "
            "trend explains. Check that the test is of this patient and eye, look for another cause, and "
            "repeat it soon.",
        )
    if _looks_like_cataract(chosen, found, seen):
        yield Flag(
            FlagCode.POSSIBLY_CATARACT,
            "The loss is diffuse and the pattern is steady, as with cataract. "
            "Check the lens, acuity and refraction before changing glaucoma treatment.",
        )
    if wrong := [exam for exam in fields if signs.blind_spot_on_wrong_side(exam)]:
        yield Flag(
            FlagCode.BLIND_SPOT_SIDE,
            f"The blind spot is on the wrong side for a {history.eye.side} eye on {wrong[-1].day}. "
            "The test may be of the other eye: check it, and exclude it if so.",
        )


def flags(chosen: Selection, found: Estimates, seen: Signs) -> list[Flag]:
    """Most pressing first."""
    raised = [*_worsening(chosen, found), *_centre(chosen, found, seen), *caveats(chosen, found, seen)]
    if chosen.fields:
        raised += _other_causes(chosen, found, seen)
    return sorted(raised, key=lambda flag: _ORDER[flag.code])
