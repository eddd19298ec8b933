"""The table of flags. Each also has one rule in ml/verdict, which says when it is raised."""

from enum import StrEnum
from typing import NamedTuple, Self

from ml.results.model_table import Model


class Priority(StrEnum):
    """Most pressing first."""

    URGENT = "urgent"
    REVIEW = "review"
    REPEAT = "repeat"
    WATCH = "watch"
    STABLE = "stable"

    @property
    def rank(self) -> int:
        """Higher is more pressing."""
        return _RANKS[self]

    @property
    def opens_task(self) -> bool:
        return self.rank >= Priority.REPEAT.rank

    @property
    def action(self) -> str:
        return _ACTIONS[self]


_RANKS = {priority: rank for rank, priority in enumerate(reversed(Priority))}
_ACTIONS = {
    Priority.URGENT: "A clinician should see this within days.",
    Priority.REVIEW: "A clinician should review this eye and decide on its care.",
    Priority.REPEAT: "Repeat the test soon.",
    Priority.WATCH: "Keep testing: the evidence can neither confirm a change nor rule one out.",
    Priority.STABLE: "Continue routine care.",
}


class FlagSpec(NamedTuple):
    label: str
    # An eye has the priority of its most pressing flag. A flag with none only qualifies the result.
    priority: Priority | None = None
    # The next field is due no later than this. Four months gives six tests in two years, which is what it
    # takes to find a loss of 2 dB a year (Chauhan 2008).
    months: int = 12
    model: Model | None = None  # the model that alone raises it, and that it falls silent with
    headline: str = ""  # opens the summary where this flag sets the priority; by default the label does


class FlagCode(StrEnum):
    """Most pressing first. The codes are stored, so they never change."""

    spec: FlagSpec

    def __new__(cls, code: str, spec: FlagSpec | None = None) -> Self:
        if spec is None:
            raise ImportError(f"The flag {code} needs a FlagSpec.")
        member = str.__new__(cls, code)
        member._value_, member.spec = code, spec
        return member

    # fmt: off
    POSSIBLY_NEUROLOGICAL = "possibly-neurological", FlagSpec(
        "Possibly neurological", Priority.URGENT, months=1, headline="Possibly neurological loss")
    HIGH_PRESSURE = "high-pressure", FlagSpec(
        "High pressure", Priority.REVIEW, months=2, headline="The pressure is high")
    LOW_PRESSURE = "low-pressure", FlagSpec(
        "Very low pressure", Priority.REVIEW, months=4, headline="The pressure is very low")
    ACUITY_FALL = "acuity-fall", FlagSpec("Acuity fell", Priority.REVIEW, months=2)
    FOVEA_FALL = "fovea-fall", FlagSpec("Foveal sensitivity fell", Priority.REVIEW, months=2)
    RAPID_WORSENING = "rapid-worsening", FlagSpec(
        "Rapid worsening", Priority.REVIEW, months=3, model=Model.RAPID_WORSENING)
    ACCELERATION = "acceleration", FlagSpec(
        "Accelerating", Priority.REVIEW, months=3, model=Model.PROGRESSION)
    PROGRESSION = "progression", FlagSpec(
        "Likely progression", Priority.REVIEW, months=4, model=Model.PROGRESSION)
    TEN_TWO_WORSENING = "ten-two-worsening", FlagSpec(
        "10-2s worsening", Priority.REVIEW, months=4, headline="The measured 10-2s are worsening")
    ARTEFACT = "artefact", FlagSpec("Likely artefact", Priority.REPEAT, months=2)
    FOCAL_LOSS = "focal-loss", FlagSpec("New focal loss", Priority.REVIEW, months=3)
    WORSE_LEFT_OUT = "worse-left-out", FlagSpec(
        "Worse outside the trend", Priority.REPEAT, months=2, headline="Worse in a field outside the trend")
    SUDDEN_CHANGE = "sudden-change", FlagSpec(
        "Sudden change", Priority.REPEAT, months=2, headline="A sudden change that needs confirming")
    UNEVEN_FALL = "uneven-fall", FlagSpec(
        "Uneven fall", Priority.REPEAT, months=3, headline="A fall in MD that needs confirming")
    CENTRAL_LOSS = "central-loss", FlagSpec("Central loss", model=Model.CENTRAL_FIELD)
    RNFL_THINNING = "rnfl-thinning", FlagSpec(
        "RNFL thinning", Priority.REVIEW, months=4, headline="The RNFL is thinning")
    GANGLION_CELL_THINNING = "ganglion-cell-thinning", FlagSpec(
        "Ganglion cell thinning", Priority.REVIEW, months=4, headline="The ganglion cell layer is thinning")
    RNFL_SWELLING = "rnfl-swelling", FlagSpec(
        "RNFL swelling", Priority.REVIEW, months=2, headline="The RNFL has swollen")
    POSSIBLE_THINNING = "possible-thinning", FlagSpec(
        "Possible thinning", Priority.REPEAT, months=4, headline="One scan is thinner, and needs confirming")
    RAISED_PRESSURE = "raised-pressure", FlagSpec(
        "Raised pressure", Priority.WATCH, months=6, headline="The pressure is raised")
    POSSIBLY_CATARACT = "possibly-cataract", FlagSpec("Possibly cataract")
    AT_FLOOR = "at-floor", FlagSpec(
        "At the floor", Priority.WATCH, months=6, headline="Too advanced to rule out worsening")
    SPANS_SURGERY = "spans-surgery", FlagSpec("Spans surgery")
    BLIND_SPOT_SIDE = "blind-spot-side", FlagSpec("Possibly the other eye", Priority.REVIEW)
    INCOMPLETE = "incomplete", FlagSpec("Exam missing", Priority.WATCH, headline="An exam is missing")
    BIRTH_DATE_CONFLICT = "birth-date-conflict", FlagSpec("Birth date conflict", Priority.WATCH)
    UNRELIABLE_TEST = "unreliable-test", FlagSpec("Unreliable test", Priority.REPEAT, months=3)
    TEST_LEFT_OUT = "test-left-out", FlagSpec("Test left out")
    STRATEGY_CHANGE = "strategy-change", FlagSpec("Strategy change")
    MIXED_MD = "mixed-md", FlagSpec("Two kinds of MD")
    UNUSUAL_INPUT = "unusual-input", FlagSpec("Unusual input")
    NO_RECENT_FIELD = "no-recent-field", FlagSpec("No recent field", Priority.WATCH)
    TOO_FEW_TESTS = "too-few-tests", FlagSpec(
        "Too few tests", Priority.WATCH, months=6, headline="Too early to tell")
    LOW_CONFIDENCE = "low-confidence", FlagSpec(
        "Low confidence", Priority.WATCH, months=6, headline="Too uncertain to call stable")
    UNSETTLED = "unsettled", FlagSpec(
        "Not yet stable", Priority.WATCH, months=6, headline="Too uncertain to call stable")
    # fmt: on
