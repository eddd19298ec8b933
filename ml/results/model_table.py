"""The table of models. Every output, search and setting takes its list of models from here."""

from enum import StrEnum
from typing import NamedTuple, Self

# What each model's probability is of. Progression is true loss beyond ageing: of MD at this rate, or of
# this many points at 1 dB a year.
PROGRESSION_DB_PER_YEAR, PROGRESSING_POINTS = -0.1, 3
RAPID_DB_PER_YEAR = -1.0
# A central defect: this many points of one hemifield of the 10-2, this far below normal.
DEFECT_POINTS, DEFECT_DB = 3, -6.0


class Level(StrEnum):
    """A risk in a word. INDETERMINATE stands in for LOW where the tests are too few to reassure."""

    INDETERMINATE = "indeterminate"
    LOW = "low"
    MODERATE = "moderate"
    HIGH = "high"


class ModelSpec(NamedTuple):
    title: str
    risk_name: str  # names its probability in an ORU
    event_name: str  # what its probability is of, in a few words
    event: str  # the same, exactly. It is about the eye as it stands at its last test
    threshold: tuple[float, str]  # the limit in `event`, and its UCUM unit
    low_below: float
    moderate_from: float  # between these two the tests have not decided
    most_certain: float  # no validation here can vouch for a greater probability
    about_worsening: bool = True  # its resource also carries the summary, the drivers and the next test


class Model(StrEnum):
    spec: ModelSpec

    def __new__(cls, code: str, spec: ModelSpec | None = None) -> Self:
        if spec is None:
            raise ImportError(f"The model {code} needs a ModelSpec.")
        member = str.__new__(cls, code)
        member._value_, member.spec = code, spec
        return member

    # fmt: off
    PROGRESSION = "progression", ModelSpec(
        title="Glaucoma progression",
        risk_name="Risk of progression",
        event_name="True worsening",
        event=f"MD is truly falling by {-PROGRESSION_DB_PER_YEAR:g} dB a year or more, "
        f"or {PROGRESSING_POINTS} points by 1 dB a year or more",
        threshold=(PROGRESSION_DB_PER_YEAR, "dB/a"),
        low_below=0.3, moderate_from=0.5, most_certain=0.995,
    )
    RAPID_WORSENING = "rapid-worsening", ModelSpec(
        title="Rapid worsening",
        risk_name="Risk of rapid worsening",
        event_name="Rapid worsening",
        event=f"MD is falling faster than {-RAPID_DB_PER_YEAR:g} dB a year",
        threshold=(RAPID_DB_PER_YEAR, "dB/a"),
        low_below=0.1, moderate_from=0.1, most_certain=0.97,
    )
    CENTRAL_FIELD = "central-field", ModelSpec(
        title="Central field (predicted 10-2)",
        risk_name="Risk of a central defect (predicted, not measured)",
        event_name="A central defect",
        event=f"{DEFECT_POINTS} or more points in one hemifield of the 10-2 "
        f"are at least {-DEFECT_DB:g} dB below normal",
        threshold=(DEFECT_DB, "dB"),
        low_below=0.2, moderate_from=0.5, most_certain=0.97,
        about_worsening=False,
    )
    # fmt: on

    @property
    def key(self) -> str:
        """The name of its folder in ml/models, of its field in Assessment and of its column in the store."""
        return self.name.lower()

    def level(self, probability: float, *, high: bool, reassuring: bool) -> Level:
        if high:
            return Level.HIGH
        if probability >= self.spec.moderate_from:
            return Level.MODERATE
        return Level.LOW if reassuring and probability < self.spec.low_below else Level.INDETERMINATE
