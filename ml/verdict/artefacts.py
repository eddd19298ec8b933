"""Patterns in the newest field that come from the test and not from the eye.

No validated limits are published for these. They follow the textbook descriptions, and were checked on
simulated artefacts and for false alarms on real fields. Naming one asks for a repeat. It never lowers what
another rule has found.
"""

import numpy as np

from ml.clinical.exams import Exam
from ml.models.places import WIDE, wide_index
from ml.results import FlagCode, Priority
from ml.verdict.rules import Evidence, Raised, rule
from ml.verdict.signs import QUADRANTS, Signs

MAX_FALSE_NEGATIVES_PCT, MAX_FIXATION_LOSSES_PCT = 33, 20
_OUT = np.hypot(*WIDE.T)
_EDGE, _TOP, _UNDER_LID = _OUT > 21, WIDE[:, 1] == 21, WIDE[:, 1] >= 15
# The perimeter begins with these four points, one in each quadrant, while the patient is still alert.
_FIRST_POINTS = [wide_index(x, y) for x in (-9, 9) for y in (9, -9)]
_AROUND = (QUADRANTS.reshape(4, -1) > 0) & (_OUT > 17)


def lapses_of(exam: Exam) -> str:
    limits = (
        ("false_negative_pct", "false negatives", MAX_FALSE_NEGATIVES_PCT),
        ("fixation_loss_pct", "fixation losses", MAX_FIXATION_LOSSES_PCT),
    )
    values = exam.values
    return " and ".join(
        f"{values[name]:.0f}% {words}" for name, words, most in limits if values.get(name, 0) > most
    )


def shape(seen: Signs) -> tuple[str, str] | None:
    """The name of an artefact that the newest field's points show, and what to do about it."""
    if not seen.has_points or seen.years[-1] < 0:
        return None
    if seen.high_points >= 4 or (seen.highest_td > 8 and np.median(seen.td[-1]) > 6):
        return "a trigger-happy patient", "Instruct the patient again"
    if seen.deep_falls < 3:
        return None
    change, fell = seen.change, seen.change <= -8
    # An eye that was blind at a point cannot show an artefact there.
    could = seen.td[-1] - change > -20
    inner = fell[_OUT < 17].mean() <= 0.12
    if inner and fell[_TOP].sum() >= 3 and fell[~_UNDER_LID & (WIDE[:, 1] < 9)].sum() <= 2:
        return "a drooping lid", "Tape the lid"
    below = (fell & (WIDE[:, 1] < 0)).any() or fell[WIDE[:, 0] > 15].any()
    if inner and below and fell[_EDGE].sum() >= max(5, 0.3 * (could & _EDGE).sum()):
        return "a lens rim", "Centre the trial lens close to the eye"
    if seen.deep_falls < 10 or change[_FIRST_POINTS].mean() <= -8:
        return None
    spared = change[_FIRST_POINTS] - np.array([np.median(change[around]) for around in _AROUND])
    if np.sort(spared)[1] >= 4 and spared.mean() >= 5:
        return (
            "a cloverleaf",
            "The patient stopped responding after the first points: rest and encourage them",
        )
    return None


@rule(FlagCode.ARTEFACT)
def _artefact(eye: Evidence) -> Raised | None:
    found, fields = eye.found, eye.chosen.fields
    if not fields:
        return None
    named = shape(eye.seen)
    if not named and (lapses := lapses_of(fields[-1])):
        # False negatives rise with damage, but in a good field they can only be lapses.
        missed = fields[-1].values.get("false_negative_pct", 0) > MAX_FALSE_NEGATIVES_PCT
        before = found.previous if len(fields) > 1 else found.newest
        if before - found.newest >= 2 or (missed and before > -6):
            named = f"inattention, with {lapses}", "Rest and encourage the patient"
    if not named:
        return None
    name, advice = named
    text = f"The newest field ({fields[-1].day}) has the look of {name}. {advice}, and repeat it."
    return Raised(text, Priority.REPEAT, f"A doubtful field, as from {name.partition(',')[0]}")
