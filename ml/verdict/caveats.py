"""The flags that qualify a result: what is wrong with the tests, or too little about them."""

from collections.abc import Iterator

from ml.clinical.grids import Pattern
from ml.clinical.trends import ESTABLISHED_TESTS, ESTABLISHED_YEARS
from ml.results import Flag, FlagCode
from ml.selection import MAX_FALSE_POSITIVES_PCT, SCAN_REASONS, Reason, Selection
from ml.verdict.estimates import Estimates
from ml.verdict.signs import Signs

FLOOR_MD_DB = -22.0
NEAR_RNFL_FLOOR_UM = 2.0
MAX_FALSE_NEGATIVES_PCT, MAX_FIXATION_LOSSES_PCT = 33, 20
WIDE_RATE_INTERVAL = 1.2  # dB a year: too wide to tell a stable eye from a rapid one
_BY_CLINICIAN = (Reason.EXCLUDED, Reason.BEFORE_BASELINE)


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
    strategies = list(dict.fromkeys(exam.strategy for exam in reversed(fields) if exam.strategy))
    if len(strategies) > 1:
        yield Flag(
            FlagCode.STRATEGY_CHANGE,
            f"The strategy changed from {strategies[1]} to {strategies[0]}. That can shift MD by 1 dB in "
            "a damaged eye, and so hide or mimic loss. Keep to one strategy, or set a new baseline.",
        )


def _reliability(chosen: Selection) -> Iterator[Flag]:
    fields = chosen.fields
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
    tests = [test for test in chosen.left_out if test.reason not in _BY_CLINICIAN]
    if not tests:
        return
    scans = [exam for exam, _ in chosen.scans]
    newest = [
        test
        for test in tests
        if not (used := scans if test.reason in SCAN_REASONS else chosen.fields) or test.day > used[-1].day
    ]
    named = (newest or tests)[-1]
    count = "One test was left out, on" if len(tests) == 1 else f"{len(tests)} tests were left out, one on"
    action = "It is the newest of its kind, so the results may be out of date: repeat it."
    yield Flag(
        FlagCode.TEST_LEFT_OUT,
        f"{count} {named.day}: {named.reason}. {action if newest else 'Check the list.'}",
    )


def _limits(chosen: Selection, found: Estimates) -> Iterator[Flag]:
    fields, years = chosen.fields, chosen.years
    if fields and found.md.estimate <= FLOOR_MD_DB:
        instead = "a larger stimulus" if chosen.scale is Pattern.P10_2 else "10-2 fields or a larger stimulus"
        yield Flag(
            FlagCode.AT_FLOOR,
            "The field is near the floor of the test, so a flat trend does not mean stable. "
            f"Follow it with {instead}.",
        )
    elif chosen.scans and found.above_rnfl_floor <= NEAR_RNFL_FLOOR_UM:
        yield Flag(
            FlagCode.AT_FLOOR,
            "The RNFL is at its floor, so a flat OCT trend does not mean stable. "
            "Follow the fields and the macula.",
        )
    if len(fields) < ESTABLISHED_TESTS or years < ESTABLISHED_YEARS:
        have = f"{len(fields)} over {years:.1f} years" if len(fields) > 1 else ("none", "one")[len(fields)]
        yield Flag(
            FlagCode.TOO_FEW_TESTS,
            f"Ruling out worsening takes {ESTABLISHED_TESTS} fields over {ESTABLISHED_YEARS:.0f} years, "
            f"and this eye has {have}. Test more often until there are enough.",
        )
    if not fields or found.rate.high - found.rate.low > WIDE_RATE_INTERVAL:
        doubt = f"The rate could be anywhere from {found.rate.low:+.1f} to {found.rate.high:+.1f} dB a year"
        yield Flag(
            FlagCode.LOW_CONFIDENCE,
            f"{doubt if fields else 'The risk rests on no field at all'}. Test again before acting on it.",
        )


def caveats(chosen: Selection, found: Estimates, seen: Signs) -> Iterator[Flag]:
    history = chosen.history
    if chosen.fields:
        yield from _series(chosen)
        yield from _reliability(chosen)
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
