"""The rapid-worsening paper's cohort, labels and eight sets of inputs."""

from collections.abc import Iterable, Sequence
from datetime import date
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ml.clinical.anatomy import sector_of
from ml.clinical.exams import SECTORS, Exam, History, Sex
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.regression import fit_lines
from ml.clinical.staging import SEVERE_MD
from ml.clinical.surface import Floats
from ml.models.places import distances
from ml.papers.cohort import Followed, Patient, followed
from ml.papers.learning import Batch, standardised, tensor
from ml.papers.rapid_network import SIDE
from ml.selection import MAX_FALSE_POSITIVES_PCT, select

RAPID_DB_A_YEAR = -1.0
MOST_FIELDS, FEWEST_TESTS = 3, 5
_SAME_VISIT_DAYS = 90
_RELIABILITY = ("duration_s", "false_positive_pct", "false_negative_pct", "fixation_loss_pct")
_OCT = (
    "rnfl_mean",
    "cup_disc_ratio",
    "cup_disc_area_ratio",
    "rim_area",
    "disc_area",
    "cup_volume",
    "oct_signal",
)
_CELLS = np.array([(x, y) for y in range(33, -34, -6) for x in range(-33, 34, 6)], float)
_EDGE_DEG = 27.2  # of the outermost 24-2 points
# The disc is drawn upside down, so that each part lies over the half of the field that it serves.
_ANGLES = np.degrees(np.arctan2(-_CELLS[:, 1], -_CELLS[:, 0])) % 360
_QUADRANTS = [f"rnfl_{name}" for name in ("temporal", "superior", "nasal", "inferior")]
_BY_QUADRANT = [_QUADRANTS[round(angle / 90) % 4] for angle in _ANGLES]
_BY_HOUR = [f"rnfl_clock{(round(angle / 30) + 8) % 12 + 1}" for angle in _ANGLES]
_BY_SECTOR = [f"rnfl6_{SECTORS[sector]}" for sector in sector_of(_ANGLES)]


class Variant(NamedTuple):
    fields: int
    oct: bool = False
    clinical: bool = False

    @property
    def name(self) -> str:
        return f"V{self.fields if self.fields > 1 else ''}{'O' * self.oct}{'C' * self.clinical}"


VARIANTS = (
    *(Variant(1), Variant(1, clinical=True), Variant(1, oct=True), Variant(1, True, True)),
    *(Variant(2), Variant(2, True, True), Variant(3), Variant(3, True, True)),
)


class Cohort(NamedTuple):
    patients: NDArray[np.str_]
    fields: Floats  # (eyes, 3, 12, 12) total deviation
    indices: Floats  # (eyes, 3, 3): MD, PSD and years; after the first field, their change from the last
    reliability: Floats  # (eyes, 4) of the first field
    scans: Floats  # (eyes, 2, 12, 12) RNFL thickness
    oct: Floats
    clinical: Floats
    slope: Floats  # (eyes,) of MD over all tests: the paper's label
    later_slope: Floats  # (eyes, 3) over the tests after the first one, two and three; NaN under three

    def examples(self, variant: Variant, training: NDArray[np.bool_]) -> Batch:
        values = [self.indices[:, : variant.fields].reshape(len(training), -1), self.reliability]
        values += [self.oct] * variant.oct + [self.clinical] * variant.clinical
        return (
            tensor(self.fields[:, : variant.fields] / 10),
            tensor(np.nan_to_num(self.scans[:, : 2 * variant.oct] / 40 - 2)),
            tensor(standardised(np.hstack(values), training)),
            tensor(self.slope < RAPID_DB_A_YEAR),
        )


def _reliable(exam: Exam) -> bool:
    most_false_negatives = 50 if exam.values.get("md", 0) < SEVERE_MD else 25
    return (
        exam.values.get("false_positive_pct", 0) < MAX_FALSE_POSITIVES_PCT
        and exam.values.get("false_negative_pct", 0) < most_false_negatives
    )


@cache
def _cell_distances(pattern: Pattern) -> Floats:
    """Cells beyond the field are first drawn in to its edge, along their radius."""
    cells = _CELLS * np.minimum(1, _EDGE_DEG / np.hypot(*_CELLS.T))[:, None]
    return distances(cells, np.array(GRIDS[pattern], float))


def field_image(pattern: Pattern, td: Floats) -> Floats:
    """(12, 12): each cell takes the nearest measured point of its hemifield."""
    nearest = np.where(np.isnan(td), np.inf, _cell_distances(pattern)).argmin(axis=1)
    image: Floats = td[nearest].reshape(SIDE, SIDE)
    return image


def scan_image(values: dict[str, float]) -> Floats:
    """(2, 12, 12): by quadrant and by clock hour. Where a scan lacks one, its other divisions stand in."""
    images = []
    for divisions in (_BY_QUADRANT, _BY_SECTOR, _BY_HOUR), (_BY_HOUR, _BY_SECTOR, _BY_QUADRANT):
        complete = (names for names in divisions if values.keys() >= set(names))
        names = next(complete, ["rnfl_mean"] * len(_CELLS))
        images.append([values.get(name) for name in names])
    return np.array(images, float).reshape(2, SIDE, SIDE)


def _values_near(history: History, day: date) -> dict[str, float]:
    """The OCT and clinical values of one visit, the nearest in time last so that they win."""
    exams = sorted(select(history).others, key=lambda exam: -abs(exam.day - day))
    near = [exam for exam in exams if abs(exam.day - day).days <= _SAME_VISIT_DAYS]
    return {name: value for exam in near for name, value in exam.values.items()}


def cohort_of(eyes: Sequence[Followed]) -> Cohort:
    rows = []
    for _, history, series, years, age in eyes:
        found, visit = series.indices, _values_near(history, series.exams[0].day)
        after = np.arange(len(years))[:, None] >= np.arange(MOST_FIELDS + 1)
        slopes = fit_lines(years, np.where(after, found.md[:, None], np.nan)).slope
        male = None if history.sex is None else history.sex is Sex.MALE
        rows.append(
            (
                [field_image(series.pattern, td) for td in found.td[:MOST_FIELDS]],
                np.diff(np.column_stack([found.md, found.psd, years])[:MOST_FIELDS], axis=0, prepend=0),
                [series.exams[0].values.get(name) for name in _RELIABILITY],
                scan_image(visit),
                [visit.get(name) for name in _OCT],
                [age, male, visit.get("acuity_logmar"), visit.get("iop")],
                slopes[0],
                slopes[1:],
            )
        )
    columns = (np.array(column, float) for column in zip(*rows, strict=True))
    return Cohort(np.array([eye.patient for eye in eyes]), *columns)


def humphrey_eyes(patients: Iterable[Patient]) -> list[Followed]:
    return [eye for eye in followed(patients, FEWEST_TESTS, _reliable) if eye.series.pattern is Pattern.P24_2]


def scanned_eyes(patients: Iterable[Patient]) -> list[Followed]:
    """As in the paper, each series starts at the visit of the eye's first reliable scan."""
    found = []
    for patient, history in patients:
        for scan, _ in select(history).scans[:1]:
            exams = tuple(exam for exam in history.exams if (scan.day - exam.day).days <= _SAME_VISIT_DAYS)
            eyes = followed([(patient, replace(history, exams=exams))], FEWEST_TESTS, _reliable)
            found += [eye for eye in eyes if (eye.series.exams[0].day - scan.day).days <= _SAME_VISIT_DAYS]
    return found
