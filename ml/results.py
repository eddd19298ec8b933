"""What the models say about one eye. This is stored, and is the line that `isopter assess --json` prints.

Probabilities run from 0 to 1 and intervals are 90%. Only a part whose inputs are absent is None.
"""

from datetime import date, timedelta
from enum import StrEnum

from msgspec import Struct

from ml.clinical.exams import DAYS_PER_YEAR, Eye
from ml.clinical.grids import Pattern

HORIZONS = (1.0, 2.0, 5.0)
# What each model's probability is of. Progression is true loss beyond ageing: of MD at this rate, or of
# this many points at 1 dB a year.
PROGRESSION_DB_PER_YEAR, PROGRESSING_POINTS = -0.1, 3
RAPID_DB_PER_YEAR = -1.0
# A central defect: this many points of one hemifield of the 10-2, this far below normal.
DEFECT_POINTS, DEFECT_DB = 3, -6.0


class Model(StrEnum):
    PROGRESSION = "progression"
    RAPID_WORSENING = "rapid-worsening"
    CENTRAL_FIELD = "central-field"


class Level(StrEnum):
    """A risk in a word. INDETERMINATE stands in for LOW where the tests are too few to reassure."""

    INDETERMINATE = "indeterminate"
    LOW = "low"
    MODERATE = "moderate"
    HIGH = "high"


class FlagCode(StrEnum):
    """Most pressing first."""

    POSSIBLY_NEUROLOGICAL = "possibly-neurological"
    RAPID_WORSENING = "rapid-worsening"
    ACCELERATION = "acceleration"
    PROGRESSION = "progression"
    SUDDEN_CHANGE = "sudden-change"
    CENTRAL_LOSS = "central-loss"
    RNFL_THINNING = "rnfl-thinning"
    POSSIBLY_CATARACT = "possibly-cataract"
    AT_FLOOR = "at-floor"
    SPANS_SURGERY = "spans-surgery"
    BLIND_SPOT_SIDE = "blind-spot-side"
    INCOMPLETE = "incomplete"
    BIRTH_DATE_CONFLICT = "birth-date-conflict"
    UNRELIABLE_TEST = "unreliable-test"
    TEST_LEFT_OUT = "test-left-out"
    STRATEGY_CHANGE = "strategy-change"
    UNUSUAL_INPUT = "unusual-input"
    TOO_FEW_TESTS = "too-few-tests"
    LOW_CONFIDENCE = "low-confidence"


# These put the eye on a clinician's list; the rest qualify the result.
NEEDS_REVIEW = frozenset(
    {
        FlagCode.POSSIBLY_NEUROLOGICAL,
        FlagCode.RAPID_WORSENING,
        FlagCode.ACCELERATION,
        FlagCode.PROGRESSION,
        FlagCode.SUDDEN_CHANGE,
        FlagCode.CENTRAL_LOSS,
        FlagCode.RNFL_THINNING,
        FlagCode.BLIND_SPOT_SIDE,
    }
)


class Flag(Struct, frozen=True):
    code: FlagCode
    text: str  # what was seen, and what to do


class Interval(Struct, frozen=True):
    estimate: float
    low: float
    high: float


class PointIntervals(Struct, frozen=True):
    """In the grid's order and right-eye orientation, with None at the blind spot."""

    estimate: list[float | None]
    low: list[float | None]
    high: list[float | None]


class Risk(Struct, frozen=True):
    probability: float
    level: Level


class Forecast(Struct, frozen=True):
    """What a 24-2 would measure, `years` after the eye's last field. MD is on the scale of the trend."""

    years: float
    md: Interval
    sensitivity: PointIntervals | None


class CentralField(Struct, frozen=True):
    sensitivity: PointIntervals  # the 68 points of the 10-2
    probability: float  # of a central defect
    level: Level
    order_test: bool  # False is not advice against a real 10-2
    preliminary: bool  # until the bundle has been validated on real 24-2/10-2 pairs


class Milestone(Struct, frozen=True):
    """The chance that true MD is at or below `md` within `years`."""

    md: float
    years: float
    probability: float


class LeftOut(Struct, frozen=True):
    exam: str  # Exam.id
    day: date
    reason: str


class Assessment(Struct, frozen=True, kw_only=True):
    eye: Eye
    bundle: str  # the version of the models
    last_test: date  # the newest exam used
    fields_used: int
    last_field: date | None = None  # the newest field in the trend; forecasts count from it
    pattern: Pattern | None = None  # the scale of MD: 24-2 (also for 24-2C and 30-2), 10-2 or G1
    device_md: bool = False  # the trend follows the device's own MD, not one computed from points
    summary: str  # the conclusion in a sentence, with its uncertainty
    md: Interval | None = None  # true MD at the last test, dB
    md_rate: Interval | None = None  # true rate, dB a year
    recent_md_rate: Interval | None = None
    vfi_rate: Interval | None = None  # percentage points a year
    sector_rates: dict[str, Interval] | None = None  # keyed by SECTORS
    point_rates: PointIntervals | None = None
    progression: Risk | None = None
    rapid_worsening: Risk | None = None
    forecast: list[Forecast] = []
    milestones: list[Milestone] = []
    central_field: CentralField | None = None
    absent: dict[Model, str] = {}  # why a model gave nothing
    next_test_months: int | None = None  # after the last field
    drivers: list[str] = []  # what drove the result, in a clinician's words
    left_out: list[LeftOut] = []
    flags: list[Flag] = []

    @property
    def next_test(self) -> date | None:
        if self.next_test_months is None:
            return None
        return (self.last_field or self.last_test) + timedelta(
            round(self.next_test_months * DAYS_PER_YEAR / 12)
        )

    def risk(self, model: Model) -> Risk | CentralField | None:
        if model is Model.CENTRAL_FIELD:
            return self.central_field
        return self.progression if model is Model.PROGRESSION else self.rapid_worsening
