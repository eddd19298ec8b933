"""Review flags. Each says what was seen and what to do."""

from collections.abc import Iterator
from typing import NamedTuple

from ml import signs
from ml.clinical.exams import DAYS_PER_YEAR, Exam, Operation
from ml.clinical.grids import Pattern
from ml.results import Flag, FlagCode, Interval
from ml.selection import MAX_FALSE_POSITIVES_PCT, Reason, Selection
from ml.signs import Signs

# By the number of fields. The longer a stable eye's series, the more rarely it reaches an even chance.
PROGRESSION_FLAG = {0: 1.0, 1: 1.0, 2: 1.0, 3: 0.8, 4: 0.75, 5: 0.7, 6: 0.65, 7: 0.6, 8: 0.55}
LONG_PROGRESSION_FLAG = 0.52
RAPID_FLAG = 0.2  # over three times the share of all eyes that worsen rapidly
ACCELERATION_FLAG = 0.35
CENTRAL_FLAG, DEEP_CENTRAL_DB = 0.85, -12.0
ENOUGH_FIELDS, ENOUGH_YEARS = 5, 2.0  # what the Humphrey asks for before it shows a trend
FLOOR_MD_DB = -22.0
NEAR_RNFL_FLOOR_UM = 2.0
RNFL_THINNING_UM = -0.8  # a year; ageing takes 0.2 to 0.5
MAX_FALSE_NEGATIVES_PCT, MAX_FIXATION_LOSSES_PCT = 33, 20
WIDE_RATE_INTERVAL = 1.2  # dB a year: too wide to tell a stable eye from a rapid one
_ORDER = {code: rank for rank, code in enumerate(FlagCode)}
_BY_CLINICIAN = (Reason.EXCLUDED, Reason.BEFORE_BASELINE)


class Estimates(NamedTuple):
    """What the models say of one eye, as the flags and the wording need it."""

    md: Interval
    rate: Interval
    recent_rate: Interval
    progression: float
    rapid: float
    acceleration: float
    central_defect: float
    central_depth: float
    sudden_change: float
    noise: float
    height_rate: float
    psd_rate: float
    rnfl_rate: float
    rnfl_error: float
    above_rnfl_floor: float
    ten_two_rate: Interval | None  # of the measured 10-2s, where the trend follows wider fields

    @property
    def centre_worsening(self) -> bool:
        return self.ten_two_rate is not None and self.ten_two_rate.high <= -0.15


def span_years(exams: list[Exam]) -> float:
    return (exams[-1].day - exams[0].day).days / DAYS_PER_YEAR if exams else 0.0


def has_recent_ten_two(chosen: Selection) -> bool:
    return bool(chosen.ten_twos) and (chosen.fields[-1].day - chosen.ten_twos[-1].day).days <= 366


def percent(probability: float) -> str:
    """No model here can tell 99% from certainty."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def rate_text(rate: Interval) -> str:
    return f"{rate.estimate:+.2f} dB a year (90% interval {rate.low:+.2f} to {rate.high:+.2f})"


def _change(chosen: Selection, found: Estimates, seen: Signs) -> Iterator[Flag]:
    fields = chosen.fields
    if loss := signs.midline_loss(chosen.history, seen, fields[-1]):
        yield Flag(
            FlagCode.POSSIBLY_NEUROLOGICAL,
            f"There is {loss} that respects the vertical midline, which glaucoma does not. "
            "Unless it is already explained, review urgently and consider neuroimaging.",
        )
    if found.acceleration >= ACCELERATION_FLAG and found.recent_rate.estimate <= -0.5:
        yield Flag(
            FlagCode.ACCELERATION,
            f"Loss seems to have sped up: lately {rate_text(found.recent_rate)}, against "
            f"{found.rate.estimate:+.2f} overall. Confirm with a repeat field, and review the treatment.",
        )
    if found.progression >= PROGRESSION_FLAG.get(len(fields), LONG_PROGRESSION_FLAG):
        yield Flag(
            FlagCode.PROGRESSION,
            f"Progression is {'likely' if found.progression >= 0.7 else 'more likely than not'} "
            f"({percent(found.progression)}). "
            "Review the fields and the target pressure.",
        )
    if jump := found.sudden_change:
        yield Flag(
            FlagCode.SUDDEN_CHANGE,
            f"MD {'fell' if jump < 0 else 'rose'} by {abs(jump):.1f} dB at the last test, more than the "
            "trend explains. Check that the test is of this patient and eye, look for another cause, and "
            "repeat it soon.",
        )
    if found.ten_two_rate and found.centre_worsening:
        yield Flag(
            FlagCode.CENTRAL_LOSS,
            f"The measured 10-2s are worsening at {rate_text(found.ten_two_rate)}. "
            "Review them and the treatment.",
        )
    elif (
        seen.has_points
        and found.central_defect >= CENTRAL_FLAG
        and found.central_depth <= DEEP_CENTRAL_DB
        and not has_recent_ten_two(chosen)
    ):
        yield Flag(
            FlagCode.CENTRAL_LOSS,
            "A deep defect in the central 10 degrees is likely. Order a 10-2.",
        )
    diffuse = (
        found.height_rate <= 0.75 * found.rate.estimate if seen.has_points else "psd" in fields[-1].values
    )
    falling = found.rate.high < 0 and found.rate.estimate <= -0.25 and found.md.estimate > -15
    if diffuse and falling and found.psd_rate < -0.2 * found.rate.estimate and not _lens_replaced(chosen):
        yield Flag(
            FlagCode.POSSIBLY_CATARACT,
            "The loss is diffuse and the pattern is steady, as with cataract. "
            "Check the lens, acuity and refraction before changing glaucoma treatment.",
        )


def _lens_replaced(chosen: Selection) -> bool:
    history = chosen.history
    return any(s.eye is history.eye and s.operation is Operation.CATARACT for s in history.surgeries)


def _series(chosen: Selection) -> Iterator[Flag]:
    history, fields = chosen.history, chosen.fields
    spanned = [
        s for s in history.surgeries if s.eye is history.eye and fields[0].day <= s.day < fields[-1].day
    ]
    if spanned:
        surgery = max(spanned, key=lambda surgery: surgery.day)
        yield Flag(
            FlagCode.SPANS_SURGERY,
            f"The trend spans {surgery.operation} surgery on {surgery.day}. "
            "Consider a new baseline after it.",
        )
    if wrong := [exam for exam in fields if signs.blind_spot_on_wrong_side(exam)]:
        yield Flag(
            FlagCode.BLIND_SPOT_SIDE,
            f"The blind spot is on the wrong side for a {history.eye.side} eye on {wrong[-1].day}. "
            "The test may be of the other eye: check it, and exclude it if so.",
        )
    values = fields[-1].values
    if chosen.only_unreliable:
        yield Flag(
            FlagCode.UNRELIABLE_TEST,
            f"Every field has false positives of {MAX_FALSE_POSITIVES_PCT}% or more, so the results may "
            "hide loss. Instruct the patient again and repeat the field.",
        )
    elif newer := [
        t for t in chosen.left_out if t.reason == Reason.FALSE_POSITIVES and t.day > fields[-1].day
    ]:
        yield Flag(
            FlagCode.UNRELIABLE_TEST,
            f"The newest field ({newer[-1].day}) had {Reason.FALSE_POSITIVES}. Repeat it.",
        )
    elif lapses := [
        f"{values[name]:.0f}% {words}"
        for name, words, limit in (
            ("false_negative_pct", "false negatives", MAX_FALSE_NEGATIVES_PCT),
            ("fixation_loss_pct", "fixation losses", MAX_FIXATION_LOSSES_PCT),
        )
        if values.get(name, 0) > limit
    ]:
        yield Flag(
            FlagCode.UNRELIABLE_TEST,
            f"The last field had {' and '.join(lapses)}. It was used, since these rise with damage. "
            "Repeat it if it disagrees with the other findings.",
        )
    strategies = list(dict.fromkeys(exam.strategy for exam in reversed(fields) if exam.strategy))
    if len(strategies) > 1:
        yield Flag(
            FlagCode.STRATEGY_CHANGE,
            f"The strategy changed from {strategies[1]} to {strategies[0]}. That can shift MD by 1 dB in "
            "a damaged eye, and so hide or mimic loss. Keep to one strategy, or set a new baseline.",
        )


def _unusual(chosen: Selection, found: Estimates, seen: Signs) -> Iterator[str]:
    history = chosen.history
    first, last = history.age(history.exams[0].day), history.age(history.exams[-1].day)
    if first is None or last is None:
        yield "the age is unknown, so 60 was assumed"
    elif first < 18 or last > 105:
        yield f"the patient was {int(first if first < 18 else last)} years old"
    if seen.highest_td > 13:
        yield f"a point reads {seen.highest_td:.0f} dB above normal"
    if chosen.fields and found.md.estimate > 5:
        yield "MD is far above normal"
    if seen.has_points and chosen.scale is Pattern.P24_2 and seen.least_measured < 0.75:
        yield "a field lacks more than a quarter of its points"
    if chosen.scale in (Pattern.G1, Pattern.P10_2):
        yield f"the trend rests on {chosen.scale} fields, and the models were validated on the 24-2"


def _left_out(chosen: Selection) -> Iterator[Flag]:
    if tests := [test for test in chosen.left_out if test.reason not in _BY_CLINICIAN]:
        last = tests[-1]
        stale = not chosen.fields or last.day >= chosen.fields[-1].day
        count = "One test was left out" if len(tests) == 1 else f"{len(tests)} tests were left out, the last"
        action = (
            "It is the newest, so the results may be out of date: repeat it." if stale else "Check the list."
        )
        yield Flag(FlagCode.TEST_LEFT_OUT, f"{count} on {last.day}: {last.reason}. {action}")


def _limits(chosen: Selection, found: Estimates) -> Iterator[Flag]:
    fields, years = chosen.fields, span_years(chosen.fields)
    if fields and found.md.estimate <= FLOOR_MD_DB:
        instead = "a larger stimulus" if chosen.scale is Pattern.P10_2 else "10-2 fields or a larger stimulus"
        yield Flag(
            FlagCode.AT_FLOOR,
            f"The field is near the floor of the test, so a flat trend does not mean stable. "
            f"Follow it with {instead}.",
        )
    elif chosen.scans and found.above_rnfl_floor <= NEAR_RNFL_FLOOR_UM:
        yield Flag(
            FlagCode.AT_FLOOR,
            "The RNFL is at its floor, so a flat OCT trend does not mean stable. "
            "Follow the fields and the macula.",
        )
    if len(fields) < ENOUGH_FIELDS or years < ENOUGH_YEARS:
        have = (
            f"{len(fields)} fields over {years:.1f} years"
            if len(fields) > 1
            else ("No field", "One field")[len(fields)]
        )
        yield Flag(
            FlagCode.TOO_FEW_TESTS,
            f"{have} cannot rule out worsening: that takes at least {ENOUGH_FIELDS} fields over "
            f"{ENOUGH_YEARS:.0f} years. Test more often until there are enough.",
        )
    if not fields or found.rate.high - found.rate.low > WIDE_RATE_INTERVAL:
        doubt = f"The rate could be anywhere from {found.rate.low:+.1f} to {found.rate.high:+.1f} dB a year"
        yield Flag(
            FlagCode.LOW_CONFIDENCE,
            f"{doubt if fields else 'The risk rests on no field at all'}. Test again before acting on it.",
        )


def _all(chosen: Selection, found: Estimates, seen: Signs) -> Iterator[Flag]:
    history = chosen.history
    if chosen.fields:
        yield from _change(chosen, found, seen)
        yield from _series(chosen)
    if (chosen.fields or chosen.others) and found.rapid >= RAPID_FLAG:
        yield Flag(
            FlagCode.RAPID_WORSENING,
            f"The chance that MD is falling faster than 1 dB a year is {percent(found.rapid)}. "
            "Review the treatment, and test again within four months.",
        )
    if len(chosen.scans) >= 3 and found.rnfl_rate + 2 * found.rnfl_error < RNFL_THINNING_UM:
        yield Flag(
            FlagCode.RNFL_THINNING,
            f"The RNFL is thinning by {-found.rnfl_rate:.1f} um a year, faster than ageing. "
            "Check the scans' segmentation, and review the treatment.",
        )
    if history.incomplete:
        yield Flag(
            FlagCode.INCOMPLETE,
            "A result for this patient arrived but could not be read, so a test may be missing here. "
            "Ask for the message to be corrected and sent again.",
        )
    if history.birth_date_conflict:
        yield Flag(
            FlagCode.BIRTH_DATE_CONFLICT,
            "This patient's results carry different birth dates. Check that they all belong to one person.",
        )
    if oddities := "; ".join(_unusual(chosen, found, seen)):
        yield Flag(
            FlagCode.UNUSUAL_INPUT,
            f"This eye is unlike those that the models learned from: {oddities}. "
            "Check the record, and trust the tests over the estimates.",
        )
    yield from _left_out(chosen)
    yield from _limits(chosen, found)


def flags(chosen: Selection, found: Estimates, seen: Signs) -> list[Flag]:
    """Most pressing first."""
    return sorted(_all(chosen, found, seen), key=lambda flag: _ORDER[flag.code])
