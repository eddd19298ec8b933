"""What was measured in one eye: single exams, and the history that the models read."""

from collections.abc import Callable
from datetime import date, datetime
from enum import Enum, StrEnum, auto
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from ml.clinical.grids import Pattern

# One value for each place of the pattern's grid, in right-eye orientation; None was not measured.
Points = tuple[float | None, ...]
NOT_SEEN = -1.0
DAYS_PER_YEAR = 365.25


class Eye(StrEnum):
    OD = "OD"
    OS = "OS"

    @property
    def fellow(self) -> "Eye":
        return Eye.OS if self is Eye.OD else Eye.OD

    @property
    def side(self) -> str:
        return "right" if self is Eye.OD else "left"


class Sex(StrEnum):
    FEMALE = "F"
    MALE = "M"
    OTHER = "O"


class Kind(StrEnum):
    FIELD = "field"
    OCT = "oct"
    CLINICAL = "clinical"


class Strategy(StrEnum):
    SITA_STANDARD = "SITA Standard"
    SITA_FAST = "SITA Fast"
    SITA_FASTER = "SITA Faster"
    FULL_THRESHOLD = "Full Threshold"
    FASTPAC = "FastPac"
    DYNAMIC = "Dynamic"
    TOP = "TOP"
    SWAP = "SWAP"
    SCREENING = "Screening"
    OTHER_THRESHOLD = "Other threshold"  # white on white, such as the Octopus's Normal or GATE
    OTHER_STIMULUS = "Other stimulus"  # such as frequency doubling, flicker or red


# The norms describe none of these. Where a test is named in two ways, the first of them holds.
OFF_SCALE = (Strategy.SCREENING, Strategy.SWAP, Strategy.OTHER_STIMULUS)


class Role(Enum):
    MAIN = auto()  # it stands for its kind of exam, and each kind has one
    RESULT = auto()  # it makes an exam by itself
    SUPPORTING = auto()  # it makes no exam until a result has come


class Match(Enum):
    """What a measure says about whether two reports are of one test."""

    IDENTIFIES = auto()  # it seldom comes out the same twice, and every route gives it alike
    MUST_AGREE = auto()  # a difference shows two tests, but agreement is too common to show one
    DETAIL = auto()  # routes may differ on it, so it decides only where nothing better does


class Measure(NamedTuple):
    label: str
    kind: Kind
    unit: str  # UCUM
    low: float  # anything outside low..high is impossible, not merely unusual
    high: float
    role: Role = Role.RESULT
    match: Match = Match.DETAIL
    # Routes round differently: DICOM holds 32-bit floats, and a printout two decimals or none.
    tolerance: float = 0.51
    # Makes one value of two from the same visit. With none, two values are a contradiction.
    combine: Callable[[float, float], float] | None = None
    threshold: bool = False  # it may be NOT_SEEN
    generic: bool = False  # tests of other organs have it too, so it does not show an eye exam


QUADRANTS = ("superior", "nasal", "inferior", "temporal")
SECTORS = ("temporal", "superotemporal", "superonasal", "nasal", "inferonasal", "inferotemporal")
LOGMAR = "{logMAR}"
_TENTH = 0.051  # the tolerance of a value that some routes round to one decimal
_field = partial(Measure, kind=Kind.FIELD, low=0, role=Role.SUPPORTING)
_layer = partial(Measure, kind=Kind.OCT, unit="um", low=0, high=400, match=Match.IDENTIFIES)
_disc = partial(Measure, kind=Kind.OCT, low=0, tolerance=_TENTH)
_clinical = partial(Measure, kind=Kind.CLINICAL, match=Match.IDENTIFIES)

# Keyed by the table format's column names.
MEASURES: dict[str, Measure] = {
    "md": _field(
        "Mean deviation",
        unit="dB",
        low=-45,
        high=25,
        role=Role.MAIN,
        match=Match.IDENTIFIES,
        tolerance=_TENTH,
    ),
    "psd": _field("Pattern standard deviation", unit="dB", high=30, match=Match.IDENTIFIES, tolerance=_TENTH),
    "vfi": _field("Visual field index", unit="%", high=100, role=Role.RESULT, match=Match.MUST_AGREE),
    "fovea": _field("Foveal sensitivity", unit="dB", low=NOT_SEEN, high=55, threshold=True),
    "duration_s": _field("Test duration", unit="s", high=7200, generic=True),
    "false_positive_pct": _field("False positives", unit="%", high=100),
    "false_negative_pct": _field("False negatives", unit="%", high=100),
    "fixation_loss_pct": _field("Fixation losses", unit="%", high=100),
    "stimulus_size": _field("Goldmann stimulus size", unit="1", low=1, high=6),
    # The stimulus of 0 dB. It sets the scale of the sensitivities sent with it, and no exam keeps it.
    "max_luminance": _field("Maximum stimulus luminance", unit="{asb}", low=1, high=12_000),
    # As tested, never mirrored: it should be positive in a right eye and negative in a left one.
    "blind_spot_x": _field("Blind spot, horizontal place", unit="deg", low=-40, high=40),
    "rnfl_mean": _layer("RNFL thickness, mean", role=Role.MAIN),
    **{f"rnfl_{quadrant}": _layer(f"RNFL thickness, {quadrant} quadrant") for quadrant in QUADRANTS},
    **{f"rnfl6_{sector}": _layer(f"RNFL thickness, {sector} sector") for sector in SECTORS},
    **{f"rnfl_clock{hour}": _layer(f"RNFL thickness, clock hour {hour}") for hour in range(1, 13)},
    "cup_disc_ratio": _disc("Vertical cup-to-disc ratio", unit="{ratio}", high=1),
    "cup_disc_area_ratio": _disc("Cup-to-disc area ratio", unit="{ratio}", high=1),
    "rim_area": _disc("Rim area", unit="mm2", high=10),
    "disc_area": _disc("Disc area", unit="mm2", high=15),
    "cup_volume": _disc("Cup volume", unit="mm3", high=10),
    "gcipl_mean": _layer("Ganglion cell layer, mean", high=300),
    "gcipl_min": _layer("Ganglion cell layer, minimum", high=300),
    # On the device's own scale: Cirrus runs to 10, Spectralis to about 40.
    "oct_signal": Measure("OCT signal strength", Kind.OCT, unit="1", low=0, high=100, role=Role.SUPPORTING),
    "iop": _clinical("Intraocular pressure", unit="mm[Hg]", low=0, high=99, role=Role.MAIN, tolerance=_TENTH),
    "cct": _clinical("Central corneal thickness", unit="um", low=200, high=1200),
    # Unaided, corrected and best corrected come together. The models read the best, which is the lowest.
    "acuity_logmar": _clinical("Visual acuity", unit=LOGMAR, low=-0.5, high=4, tolerance=0.02, combine=min),
}
MAIN_MEASURES = {measure.kind: name for name, measure in MEASURES.items() if measure.role is Role.MAIN}
SENSITIVITY = _field("Sensitivity", unit="dB", low=NOT_SEEN, high=55, threshold=True)
TOTAL_DEVIATION = _field("Total deviation", unit="dB", low=-50, high=40)


class Exam(Struct, frozen=True, omit_defaults=True):
    """One exam of one eye. A field may carry the same visit's OCT values, IOP or acuity as well."""

    eye: Eye
    day: date  # on the clinic's own calendar
    time: datetime | None = None  # with its offset, where the source gave a time of day
    values: dict[str, float] = {}  # keyed by MEASURES; indices here are the device's own
    pattern: Pattern | None = None  # set for every field, and only for fields
    sensitivity: Points | None = None
    total_deviation: Points | None = None
    strategy: Strategy | None = None
    device: str | None = None
    id: str = ""  # stable across corrections and replays

    def has(self, kind: Kind) -> bool:
        if kind is Kind.FIELD:
            return self.pattern is not None
        return any(MEASURES[name].kind is kind for name in self.values)

    @property
    def kind(self) -> Kind:
        return Kind.FIELD if self.pattern else Kind.OCT if self.has(Kind.OCT) else Kind.CLINICAL


class Operation(StrEnum):
    GLAUCOMA = "glaucoma"
    CATARACT = "cataract"


class Surgery(Struct, frozen=True):
    eye: Eye
    day: date
    operation: Operation
    name: str = ""


class History(Struct, frozen=True):
    """Everything that one eye's assessment depends on."""

    eye: Eye
    exams: tuple[Exam, ...]  # oldest first, never empty
    birth_date: date | None = None
    sex: Sex | None = None
    fellow: tuple[Exam, ...] = ()  # the other eye's exams, less those a clinician excluded
    excluded: frozenset[str] = frozenset()  # ids of exams that a clinician left out
    baseline: date | None = None  # trends start here, if a clinician said so
    surgeries: tuple[Surgery, ...] = ()
    incomplete: bool = False  # an exam of this patient arrived but could not be read
    birth_date_conflict: bool = False

    def age(self, day: date) -> float | None:
        return None if self.birth_date is None else (day - self.birth_date).days / DAYS_PER_YEAR
