"""The table of flags. Each also has one rule in ml/verdict, which says when it is raised."""

from enum import StrEnum
from typing import NamedTuple, Self

from ml.results.model_table import Model


class Priority(StrEnum):
    URGENT = "urgent"
    REVIEW = "review"


class FlagSpec(NamedTuple):
    label: str
    priority: Priority | None = None  # with none, it only qualifies the result and opens no Task
    # The next field is due no later than this. Four months gives six tests in two years, which is what it
    # takes to find a loss of 2 dB a year (Chauhan 2008).
    months: int = 12
    model: Model | None = None  # the model that alone raises it, and that it falls silent with
    doubt: bool = False  # while it stands, no risk of worsening is called low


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
        "Possibly neurological", Priority.URGENT, months=1, doubt=True)
    RAPID_WORSENING = "rapid-worsening", FlagSpec(
        "Rapid worsening", Priority.REVIEW, months=3, model=Model.RAPID_WORSENING)
    ACCELERATION = "acceleration", FlagSpec(
        "Accelerating", Priority.REVIEW, months=3, model=Model.PROGRESSION, doubt=True)
    PROGRESSION = "progression", FlagSpec(
        "Likely progression", Priority.REVIEW, months=4, model=Model.PROGRESSION)
    SUDDEN_CHANGE = "sudden-change", FlagSpec("Sudden change", Priority.REVIEW, months=2, doubt=True)
    CENTRAL_LOSS = "central-loss", FlagSpec(
        "Central loss", Priority.REVIEW, months=6, model=Model.CENTRAL_FIELD)
    RNFL_THINNING = "rnfl-thinning", FlagSpec("RNFL thinning", Priority.REVIEW, months=4)
    POSSIBLY_CATARACT = "possibly-cataract", FlagSpec("Possibly cataract")
    AT_FLOOR = "at-floor", FlagSpec("At the floor", months=6, doubt=True)
    SPANS_SURGERY = "spans-surgery", FlagSpec("Spans surgery")
    BLIND_SPOT_SIDE = "blind-spot-side", FlagSpec("Possibly the other eye", Priority.REVIEW)
    INCOMPLETE = "incomplete", FlagSpec("Exam missing")
    BIRTH_DATE_CONFLICT = "birth-date-conflict", FlagSpec("Birth date conflict")
    UNRELIABLE_TEST = "unreliable-test", FlagSpec("Unreliable test", months=4)
    TEST_LEFT_OUT = "test-left-out", FlagSpec("Test left out")
    STRATEGY_CHANGE = "strategy-change", FlagSpec("Strategy change")
    UNUSUAL_INPUT = "unusual-input", FlagSpec("Unusual input")
    TOO_FEW_TESTS = "too-few-tests", FlagSpec("Too few tests", months=6, doubt=True)
    LOW_CONFIDENCE = "low-confidence", FlagSpec("Low confidence", months=6, doubt=True)
    # fmt: on


NEEDS_REVIEW = frozenset(code for code in FlagCode if code.spec.priority)
