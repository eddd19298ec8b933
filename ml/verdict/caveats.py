"""The rules for flags that qualify a result: what is wrong with the tests, or too little about them."""

from collections.abc import Iterator

from ml.clinical.grids import Pattern
from ml.clinical.trends import ESTABLISHED_TESTS, ESTABLISHED_YEARS
from ml.models.estimates import Estimates
from ml.results import FlagCode, Priority
from ml.selection import (
    RECENT_FIELD_DAYS,
    SCAN_REASONS,
    Reason,
    Selection,
    has_points,
    is_reliable,
)
from ml.verdict import signs
from ml.verdict.artefacts import lapses_of
from ml.verdict.rules import Evidence, Raised, rule

FLOOR_MD_DB = -22.0
NEAR_RNFL_FLOOR_UM = 2.0
WIDE_RATE_INTERVAL = 1.2  # dB a year: too wide to tell a stable eye from a rapid one
_BY_CLINICIAN = (Reason.EXCLUDED, Reason.BEFORE_BASELINE)


@rule(FlagCode.AT_FLOOR)
def _at_floor(eye: Evidence) -> str | None:
    chosen = eye.chosen
    if chosen.fields and min(eye.found.newest, eye.found.previous) <= FLOOR_MD_DB:
        instead = "a larger stimulus" if chosen.scale is Pattern.P10_2 else "10-2 fields or a larger stimulus"
        return (
            "The field is near the floor of the test, so a flat trend does not mean stable. "
            f"Follow it with {instead}."
        )
    if chosen.scans and eye.found.above_rnfl_floor <= NEAR_RNFL_FLOOR_UM:
        return (
            "The RNFL is at its floor, so a flat OCT trend does not mean stable. "
            "Follow the fields and the macula."
        )
    return None


@rule(FlagCode.SPANS_SURGERY)
def _spans_surgery(eye: Evidence) -> str | None:
    history, fields = eye.chosen.history, eye.chosen.fields
    own = [s for s in history.surgeries if s.eye is history.eye and fields]
    if not (spanned := [s for s in own if fields[0].day <= s.day < fields[-1].day]):
        return None
    surgery = max(spanned, key=lambda surgery: surgery.day)
    return f"The trend spans {surgery.operation} surgery on {surgery.day}. Consider a new baseline after it."


@rule(FlagCode.BLIND_SPOT_SIDE)
def _blind_spot_side(eye: Evidence) -> str | None:
    if not (wrong := [exam for exam in eye.chosen.fields if signs.blind_spot_on_wrong_side(exam)]):
        return None
    return (
        f"The blind spot is on the wrong side for a {wrong[-1].eye.side} eye on {wrong[-1].day}. "
        "The test may be of the other eye: check it, and exclude it if so."
    )


@rule(FlagCode.INCOMPLETE)
def _incomplete(eye: Evidence) -> str | None:
    if not eye.chosen.history.incomplete:
        return None
    return (
        "A result for this patient arrived but could not be read, so a test may be missing here. "
        "Ask for the message to be corrected and sent again."
    )


@rule(FlagCode.BIRTH_DATE_CONFLICT)
def _birth_date_conflict(eye: Evidence) -> str | None:
    if not eye.chosen.history.birth_date_conflict:
        return None
    return "This patient's results carry different birth dates. Check that they all belong to one person."


@rule(FlagCode.UNRELIABLE_TEST)
def _unreliable_test(eye: Evidence) -> str | Raised | None:
    chosen = eye.chosen
    if not chosen.fields:
        return None
    last = max(chosen.fields[-1], *chosen.ten_twos[-1:], chosen.fields[-1], key=lambda exam: exam.day)
    doubtful = [t.day for t in chosen.left_out if t.reason == Reason.FALSE_POSITIVES and t.day > last.day]
    if doubtful or not is_reliable(last):
        which = (
            "Every field has"
            if chosen.only_unreliable
            else f"The newest field ({max([last.day, *doubtful])}) had"
        )
        use = "It is worse in spite of that, so it counts. " * (not doubtful and not chosen.only_unreliable)
        text = (
            f"{which} {Reason.FALSE_POSITIVES}: a trigger-happy patient may hide loss. "
            f"{use}Instruct the patient again and repeat the field."
        )
        return Raised(text, Priority.REPEAT, "A trigger-happy field that needs repeating")
    if lapses := lapses_of(last):
        text = f"The last field had {lapses}. It was used, since these rise with damage."
        return Raised(f"{text} Repeat it if it disagrees with the other findings.", None, months=6)
    return None


@rule(FlagCode.TEST_LEFT_OUT)
def _test_left_out(eye: Evidence) -> str | Raised | None:
    chosen = eye.chosen
    if not (tests := [test for test in chosen.left_out if test.reason not in _BY_CLINICIAN]):
        return None
    scans = [exam for exam, _ in chosen.scans]
    newest = [
        test
        for test in tests
        if not (used := scans if test.reason in SCAN_REASONS else chosen.fields) or test.day > used[-1].day
    ]
    named = (newest or tests)[-1]
    count = "One test was left out, on" if len(tests) == 1 else f"{len(tests)} tests were left out, one on"
    if not newest:
        return f"{count} {named.day}: {named.reason}. Check the list."
    action = "It is the newest of its kind, so the results may be out of date: repeat it."
    return Raised(
        f"{count} {named.day}: {named.reason}. {action}", Priority.WATCH, "The newest test was left out"
    )


@rule(FlagCode.MIXED_MD)
def _mixed_md(eye: Evidence) -> str | None:
    fields = eye.chosen.fields
    given = [exam for exam in fields if "md" in exam.values] if eye.chosen.device_md else fields
    if len(given) == len(fields) or any(map(has_points, given)):
        return None
    return (
        "Some MDs are the device's and some were computed from points. The two can differ by a dB or two "
        "in the same eye, and no field has both. Check any step where they meet."
    )


@rule(FlagCode.STRATEGY_CHANGE)
def _strategy_change(eye: Evidence) -> str | None:
    strategies = list(dict.fromkeys(exam.strategy for exam in reversed(eye.chosen.fields) if exam.strategy))
    if len(strategies) < 2:
        return None
    return (
        f"The strategy changed from {strategies[1]} to {strategies[0]}. That can shift MD by 1 dB in "
        "a damaged eye, and so hide or mimic loss. Keep to one strategy, or set a new baseline."
    )


def _oddities(eye: Evidence) -> Iterator[str]:
    chosen, found, seen = eye.chosen, eye.found, eye.seen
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


@rule(FlagCode.UNUSUAL_INPUT)
def _unusual_input(eye: Evidence) -> str | None:
    if not (oddities := "; ".join(_oddities(eye))):
        return None
    return (
        f"This eye is unlike those that the models learned from: {oddities}. "
        "Check the record, and trust the tests over the estimates."
    )


@rule(FlagCode.NO_RECENT_FIELD)
def _no_recent_field(eye: Evidence) -> str | None:
    fields, newest = eye.chosen.fields, eye.chosen.history.exams[-1].day
    if not fields or (newest - fields[-1].day).days <= RECENT_FIELD_DAYS:
        return None
    return f"The last usable field was on {fields[-1].day}, over two years before the newest exam. Order one."


def _has_enough(chosen: Selection) -> bool:
    fields, years = len(chosen.fields), chosen.years
    # One field fewer pins a slope down as well if the series is half as long again.
    return (
        fields >= ESTABLISHED_TESTS - (years >= 1.5 * ESTABLISHED_YEARS) and years >= ESTABLISHED_YEARS - 0.02
    )


@rule(FlagCode.TOO_FEW_TESTS)
def _too_few_tests(eye: Evidence) -> Raised | None:
    fields, years = len(eye.chosen.fields), eye.chosen.years
    if _has_enough(eye.chosen) or eye.found.confirmed:
        return None
    have = f"{fields} over {years:.1f} years" if fields > 1 else ("none", "one")[fields]
    return Raised(
        f"Ruling out worsening takes {ESTABLISHED_TESTS} fields over {ESTABLISHED_YEARS:.0f} years, or "
        f"{ESTABLISHED_TESTS - 1} over {1.5 * ESTABLISHED_YEARS:.0f}, and this eye has {have}. "
        "Test more often until there are enough.",
        Priority.WATCH,
        months=4 if years < ESTABLISHED_YEARS else None,
    )


def _is_wide(found: Estimates) -> bool:
    return found.rate.high - found.rate.low > WIDE_RATE_INTERVAL


@rule(FlagCode.LOW_CONFIDENCE)
def _low_confidence(eye: Evidence) -> str | None:
    found, rate = eye.found, eye.found.rate
    if not eye.chosen.fields:
        return "There is no usable field, so no rate of loss can be given. Order one."
    if found.confirmed or found.calm or not _is_wide(found):
        return None
    return (
        f"The rate could be from {rate.low:+.1f} to {rate.high:+.1f} dB a year. More fields will narrow it."
    )


@rule(FlagCode.UNSETTLED)
def _unsettled(eye: Evidence) -> Raised | None:
    """The fields are enough, but have not earned "stable". Any other case has a flag that says why."""
    found = eye.found
    if found.calm or found.confirmed or _is_wide(found) or not _has_enough(eye.chosen):
        return None
    return Raised(
        "The fields hint at loss, but too slightly to confirm it. The next one will help to settle that.",
        Priority.WATCH,
        "Possibly worsening" if found.progression >= 0.5 else "",
    )
