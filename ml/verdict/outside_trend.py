"""The rules for fields that the trend does not follow: the 10-2s, and tests on another scale."""

from itertools import groupby
from statistics import median

from ml.clinical.grids import Pattern
from ml.clinical.trends import ESTABLISHED_TESTS
from ml.models.estimates import Estimates
from ml.results import FlagCode, Priority
from ml.selection import OTHER_SCALES, RECENT_FIELD_DAYS, own_md
from ml.verdict.changes import fall_text, is_suspected, place_text
from ml.verdict.rules import Evidence, Raised, rule
from ml.verdict.wording import percent, rate_text

LEFT_OUT_WORSE_DB = 4.0  # other tests and perimeters read a dB or two apart in the same eye


def _side_series(found: Estimates, fields: int, name: str) -> Raised | None:
    """The series that the trend does not follow is judged as the trend's own is."""
    scotoma = found.cluster and f"new loss of {found.cluster.depth:.0f} dB {place_text(found.cluster)}"
    if found.confirmed:
        return Raised(
            f"The {name}s are worsening at {rate_text(found.rate)}, to an MD of {found.newest:+.1f} dB."
            f"{fall_text(found)}{f' They show {scotoma}.' if scotoma else ''} Review them and the treatment.",
            Priority.REVIEW,
        )
    if found.sudden > 0 or scotoma or found.suspect or is_suspected(found, fields):
        seen = scotoma or f"an MD of {found.newest:+.1f} dB, after {found.previous:+.1f}"
        return Raised(
            f"The newest {name} shows {seen}. Repeat it.", Priority.REPEAT, f"The newest {name} is worse"
        )
    slope = found.plain_slope.estimate if found.plain_slope else 0
    if found.progression >= 0.5 or (slope <= -0.5 and not found.calm) or found.previous - found.newest >= 2:
        text = f"The {name}s may be worsening ({percent(found.progression)}). Keep testing with them."
        return Raised(text, Priority.WATCH, f"The {name}s may be worsening", months=6)
    return None


@rule(FlagCode.TEN_TWO_WORSENING)
def _ten_two_worsening(eye: Evidence) -> Raised | None:
    return eye.found.ten_twos and _side_series(eye.found.ten_twos, len(eye.chosen.ten_twos), "measured 10-2")


@rule(FlagCode.WORSE_LEFT_OUT)
def _worse_left_out(eye: Evidence) -> Raised | None:
    """Leaving a field out of the trend must not hide it, nor a change of perimeter hide a fall."""
    chosen, found, history = eye.chosen, eye.found, eye.chosen.history
    if found.former and (raised := _side_series(found.former, len(chosen.former), "earlier wide field")):
        if (chosen.fields[-1].day - chosen.former[-1].day).days <= RECENT_FIELD_DAYS:
            return raised._replace(headline=raised.headline or "The earlier wide fields were worsening")
        if found.former.confirmed and chosen.scale is Pattern.P10_2:
            text = f"The wide fields were worsening up to {chosen.former[-1].day}. Order another."
            return Raised(text, Priority.WATCH, "The wide field has not been followed up", months=6)
    unlike = {(test.exam, test.day) for test in chosen.left_out if test.reason in OTHER_SCALES}
    if not (unlike and chosen.fields):
        return None
    trend = [(exam.day, own_md(history, exam), True) for exam in chosen.fields]
    apart = [
        (exam.day, own_md(history, exam), False)
        for exam in history.exams
        if (exam.id, exam.day) in unlike and exam.pattern not in (None, Pattern.P10_2)
        if not any(exam is used for used in chosen.fields)
    ]
    tests = sorted((test for test in trend + apart if test[1] is not None), key=lambda test: test[0])
    runs = [[md or 0.0 for _, md, _ in run] for _, run in groupby(tests, key=lambda test: test[2])]
    if len(runs) < 2 or (tests[-1][2] and len(runs[-1]) >= ESTABLISHED_TESTS):
        return None
    before = median(runs[-2][-3:])
    falls = [before - md >= LEFT_OUT_WORSE_DB for md in runs[-1][-2:]]
    if not falls[-1]:
        return None
    twice = falls == [True, True]
    return Raised(
        f"MD was {before:+.1f} dB, and read {runs[-1][-1]:+.1f} on {tests[-1][0]} in another kind of test. "
        + ("Two fields show this fall: review them." if twice else "Repeat the eye's usual field."),
        Priority.REVIEW if twice else Priority.REPEAT,
    )
