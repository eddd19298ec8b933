"""What the models say about one eye. This is stored, and is the line that `isopter assess --json` prints.

Probabilities run from 0 to 1 and intervals are 90%. Only a part whose inputs are absent is None.
"""

from collections.abc import Collection
from datetime import date, timedelta
from enum import StrEnum

from msgspec import Struct

from ml.clinical.exams import DAYS_PER_YEAR, Eye
from ml.clinical.grids import Pattern
from ml.clinical.thickness import Thinning as Thinning
from ml.results.flag_table import FlagCode as FlagCode
from ml.results.flag_table import Priority as Priority
from ml.results.model_table import Level as Level
from ml.results.model_table import Model as Model

HORIZONS = (1.0, 2.0, 5.0)


class Flag(Struct, frozen=True):
    code: FlagCode
    text: str  # what was seen, and what to do
    priority: Priority | None = None  # what this finding calls for; None only qualifies the result

    @property
    def opens_task(self) -> bool:
        return self.priority is not None and self.priority.opens_task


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
    passed: bool = False  # it is there already, and the probability is 1


class Measured(Struct, frozen=True):
    """What a clinician reads off the printouts, with no model between."""

    md: float  # the newest on the trend's scale. An unreliable one counts only if it is worse
    date: date
    md_slope: Interval | None  # plain regression of the trend's fields; None under three
    note: str = ""  # why the models' figures differ from these, where they do


class TenTwoTrend(Struct, frozen=True):
    """The measured 10-2s' own verdict, from three tests on."""

    tests: int
    measured: Measured
    md_rate: Interval
    progression: Risk


class Agreement(StrEnum):
    """How a region compares with the part of the field that it serves."""

    BOTH_WORSENING = "both worsening"
    BOTH_DAMAGED = "both damaged"
    STRUCTURE_ONLY = "not seen in the field"
    FIELD_ONLY = "seen in the field alone"
    NEITHER = "neither is affected"

    @property
    def agrees(self) -> bool:
        return self not in (Agreement.STRUCTURE_ONLY, Agreement.FIELD_ONLY)


class NormalRange(Struct, frozen=True):
    """Of healthy eyes, in um. It is a published sample's, not the device's own age-matched database."""

    mean: float
    low: float  # the 5th percentile
    high: float  # the 95th
    source: str


class Region(Struct, frozen=True, kw_only=True):
    """One thickness on one OCT device."""

    measure: str  # a key of MEASURES
    name: str
    device: str | None
    scans: int  # that were judged: those of the last eight years, and at least five
    thickness_um: float  # on the newest usable scan
    earlier_um: float | None = None  # on the first scan; for a fall seen once, the mean of all before it
    date: date
    normal: NormalRange | None  # None where no norm is known for the device
    within_normal: bool | None  # not under `normal.low`
    rate: Interval | None  # um a year, ageing included; None under three scans or half a year
    verdict: Thinning
    field: Agreement | None  # None without a recent field that has points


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
    priority: Priority | None = None  # None only in a result that release 0.2.0 stored
    summary: str  # the conclusion in a sentence: a headline, a colon, then the figures
    measured: Measured | None = None
    md: Interval | None = None  # true MD at the last test, dB
    # The one true rate that every output leads with, in dB a year: the recent rate once loss has sped up.
    md_rate: Interval | None = None
    overall_md_rate: Interval | None = None  # over all the fields; set only where loss has sped up
    recent_md_rate: Interval | None = None
    vfi_rate: Interval | None = None  # percentage points a year
    sector_rates: dict[str, Interval] | None = None  # keyed by SECTORS
    point_rates: PointIntervals | None = None
    worsening_points: list[int] = []  # places of the 24-2's grid whose own loss is sure
    last_points: date | None = None  # the newest field with points, which the results at points date from
    ten_two: TenTwoTrend | None = None
    structure: list[Region] = []  # the RNFL's mean, quadrants and sectors, then the ganglion cells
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
        risk: Risk | CentralField | None = getattr(self, model.key)
        return risk

    def is_preliminary(self, model: Model) -> bool:
        return getattr(self.risk(model), "preliminary", False)

    def flags_of(self, models: Collection[Model]) -> list[Flag]:
        """Without the flags of the other models, for a destination that must hear nothing of those."""
        return [flag for flag in self.flags if flag.code.spec.model in (None, *models)]

    def priority_of(self, models: Collection[Model]) -> Priority | None:
        """For the same destination. Calm draws on every model, so with one silent it can only say to act."""
        if self.priority is None or set(models) == set(Model):
            return self.priority
        return next((flag.priority for flag in self.flags_of(models) if flag.opens_task), None)

    @property
    def last_seen(self) -> date:
        """The newest exam, even one that was left out: a patient who gives poor tests still attends."""
        return max([self.last_test, *(test.day for test in self.left_out)])

    @property
    def headline(self) -> str:
        return self.summary.partition(":")[0]

    @property
    def shown_rate(self) -> Interval | None:
        """`md_rate`, unless it rests on one field, when it is only what such eyes usually do."""
        return self.md_rate if self.fields_used > 1 else None


if _missing := {model.key for model in Model} - set(Assessment.__struct_fields__):
    raise ImportError(f"Assessment needs a field for each model, and lacks {_missing}.")
