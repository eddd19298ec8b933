"""What was measured in one eye: single exams, and the history that the models read."""

from datetime import date, datetime
from enum import StrEnum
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


class Measure(NamedTuple):
    label: str
    kind: Kind
    unit: str  # UCUM
    low: float  # anything outside low..high is impossible, not merely unusual
    high: float


QUADRANTS = ("superior", "nasal", "inferior", "temporal")
SECTORS = ("temporal", "superotemporal", "superonasal", "nasal", "inferonasal", "inferotemporal")


def _rnfl(where: str) -> Measure:
    return Measure(f"RNFL thickness, {where}", Kind.OCT, "um", 0, 400)


# Keyed by the table format's column names.
MEASURES: dict[str, Measure] = {
    "md": Measure("Mean deviation", Kind.FIELD, "dB", -45, 25),
    "psd": Measure("Pattern standard deviation", Kind.FIELD, "dB", 0, 30),
    "vfi": Measure("Visual field index", Kind.FIELD, "%", 0, 100),
    "fovea": Measure("Foveal sensitivity", Kind.FIELD, "dB", NOT_SEEN, 55),
    "duration_s": Measure("Test duration", Kind.FIELD, "s", 0, 7200),
    "false_positive_pct": Measure("False positives", Kind.FIELD, "%", 0, 100),
    "false_negative_pct": Measure("False negatives", Kind.FIELD, "%", 0, 100),
    "fixation_loss_pct": Measure("Fixation losses", Kind.FIELD, "%", 0, 100),
    "stimulus_size": Measure("Goldmann stimulus size", Kind.FIELD, "1", 1, 6),
    # As tested, never mirrored: it should be positive in a right eye and negative in a left one.
    "blind_spot_x": Measure("Blind spot, horizontal place", Kind.FIELD, "deg", -40, 40),
    "rnfl_mean": _rnfl("mean"),
    **{f"rnfl_{quadrant}": _rnfl(f"{quadrant} quadrant") for quadrant in QUADRANTS},
    **{f"rnfl6_{sector}": _rnfl(f"{sector} sector") for sector in SECTORS},
    **{f"rnfl_clock{hour}": _rnfl(f"clock hour {hour}") for hour in range(1, 13)},
    "cup_disc_ratio": Measure("Vertical cup-to-disc ratio", Kind.OCT, "{ratio}", 0, 1),
    "cup_disc_area_ratio": Measure("Cup-to-disc area ratio", Kind.OCT, "{ratio}", 0, 1),
    "rim_area": Measure("Rim area", Kind.OCT, "mm2", 0, 10),
    "disc_area": Measure("Disc area", Kind.OCT, "mm2", 0, 15),
    "cup_volume": Measure("Cup volume", Kind.OCT, "mm3", 0, 10),
    "gcipl_mean": Measure("Ganglion cell layer, mean", Kind.OCT, "um", 0, 300),
    "gcipl_min": Measure("Ganglion cell layer, minimum", Kind.OCT, "um", 0, 300),
    # On the device's own scale: Cirrus runs to 10, Spectralis to about 40.
    "oct_signal": Measure("OCT signal strength", Kind.OCT, "1", 0, 100),
    "iop": Measure("Intraocular pressure", Kind.CLINICAL, "mm[Hg]", 0, 99),
    "cct": Measure("Central corneal thickness", Kind.CLINICAL, "um", 200, 1200),
    "acuity_logmar": Measure("Visual acuity", Kind.CLINICAL, "{logMAR}", -0.5, 4),
}
SENSITIVITY = Measure("Sensitivity", Kind.FIELD, "dB", NOT_SEEN, 55)
TOTAL_DEVIATION = Measure("Total deviation", Kind.FIELD, "dB", -50, 40)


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
