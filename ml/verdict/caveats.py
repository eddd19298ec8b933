"""The rules for flags that qualify a result: what is wrong with the tests, or too little about them."""

from collections.abc import Iterator

from ml.clinical.grids import Pattern
from ml.clinical.trends import ESTABLISHED_TESTS, ESTABLISHED_YEARS
from ml.results import FlagCode
from ml.selection import MAX_FALSE_POSITIVES_PCT, SCAN_REASONS, Reason
from ml.verdict import signs
from ml.verdict.rules import Evidence, rule

FLOOR_MD_DB = -22.0
NEAR_RNFL_FLOOR_UM = 2.0
MAX_FALSE_NEGATIVES_PCT, MAX_FIXATION_LOSSES_PCT = 33, 20
WIDE_RATE_INTERVAL = 1.2  # dB a year: too wide to tell a stable eye from a rapid one
_BY_CLINICIAN = (Reason.EXCLUDED, Reason.BEFORE_BASELINE)


@rule(FlagCode.AT_FLOOR)
def _at_floor(eye: Evidence) -> str | None:
    chosen = eye.chosen
    if chosen.fields and eye.found.md.estimate <= FLOOR_MD_DB:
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
def _unreliable_test(eye: Evidence) -> str | None:
    chosen = eye.chosen
    if not chosen.fields:
        return None
    if chosen.only_unreliable:
        return (
            f"Every field has false positives of {MAX_FALSE_POSITIVES_PCT}% or more, so the results may "
            "hide loss. Instruct the patient again and repeat the field."
        )
    last = chosen.fields[-1]
    if newer := [t for t in chosen.left_out if t.reason == Reason.FALSE_POSITIVES and t.day > last.day]:
        return f"The newest field ({newer[-1].day}) had {Reason.FALSE_POSITIVES}. Repeat it."
    if lapses := [
        f"{last.values[name]:.0f}% {words}"
        for name, words, limit in (
            ("false_negative_pct", "false negatives", MAX_FALSE_NEGATIVES_PCT),
            ("fixation_loss_pct", "fixation losses", MAX_FIXATION_LOSSES_PCT),
        )
        if last.values.get(name, 0) > limit
    ]:
        return (
            f"The last field had {' and '.join(lapses)}. It was used, since these rise with damage. "
            "Repeat it if it disagrees with the other findings."
        )
    return None


@rule(FlagCode.TEST_LEFT_OUT)
def _test_left_out(eye: Evidence) -> str | None:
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
    action = "It is the newest of its kind, so the results may be out of date: repeat it."
    return f"{count} {named.day}: {named.reason}. {action if newest else 'Check the list.'}"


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


@rule(FlagCode.TOO_FEW_TESTS)
def _too_few_tests(eye: Evidence) -> str | None:
    fields, years = len(eye.chosen.fields), eye.chosen.years
    if fields >= ESTABLISHED_TESTS and years >= ESTABLISHED_YEARS:
        return None
    have = f"{fields} over {years:.1f} years" if fields > 1 else ("none", "one")[fields]
    return (
        f"Ruling out worsening takes {ESTABLISHED_TESTS} fields over {ESTABLISHED_YEARS:.0f} years, "
        f"and this eye has {have}. Test more often until there are enough."
    )


@rule(FlagCode.LOW_CONFIDENCE)
def _low_confidence(eye: Evidence) -> str | None:
    fields, rate = eye.chosen.fields, eye.found.rate
    if fields and rate.high - rate.low <= WIDE_RATE_INTERVAL:
        return None
    doubt = f"The rate could be anywhere from {rate.low:+.1f} to {rate.high:+.1f} dB a year"
    return f"{doubt if fields else 'The risk rests on no field at all'}. Test again before acting on it."
