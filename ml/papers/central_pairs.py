"""The 10-2 paper's examples: real pairs where there are enough, else real 24-2s with a simulated 10-2."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.norms import normal_at
from ml.clinical.series import point_series
from ml.clinical.surface import Floats
from ml.models.places import WIDE, central_normal, distances, resample
from ml.papers.central_network import FEATURES
from ml.papers.cohort import Followed, Patient, followed, usable
from ml.simulate.cohort import ten_twos
from ml.training.central_cases import PAIR_WITHIN_DAYS

_MOST_PCT = {"fixation_loss_pct": 33, "false_negative_pct": 20, "false_positive_pct": 20}
# Round figures for healthy eyes. The device's own probabilities are not stored, so these rebuild them.
_MD_SD_DB, _FOVEA_SD_DB = 1.2, 2.0


class Pairs(NamedTuple):
    patients: NDArray[np.str_]
    wide: Floats  # (pairs, 52) total deviation
    features: Floats  # (pairs, FEATURES), NaN where not recorded
    central: Floats  # (pairs, 68) total deviation

    def feature(self, name: str) -> Floats:
        return self.features[:, FEATURES.index(name)]


Row = tuple[str, Floats, list[float], Floats]


def _reliable(exam: Exam) -> bool:
    return all(exam.values.get(name, 0) <= most for name, most in _MOST_PCT.items())


def _wide(pattern: Pattern, td: Floats) -> Floats:
    """The 52 inputs. One that was not measured takes the nearest that was."""
    wide = resample(pattern, td, central=False)
    gaps = np.isnan(wide)
    if gaps.any():
        wide[gaps] = wide[np.where(gaps, np.inf, distances(WIDE[gaps], WIDE)).argmin(axis=1)]
    return wide


def _row(eye: Followed, test: int, days_apart: int, central: Floats) -> Row:
    found, values, age = eye.series.indices, eye.series.exams[test].values, eye.age + eye.years[test]
    md, fovea = found.md[test], values.get("fovea", np.nan)
    fovea_p = np.nan if np.isnan(fovea) else ndtr((fovea - normal_at(0, 0, age)) / _FOVEA_SD_DB)
    features = [md, found.psd[test], ndtr(md / _MD_SD_DB), fovea, fovea_p, values.get("duration_s", np.nan)]
    features += [days_apart, age, eye.history.eye is Eye.OS]
    return eye.patient, _wide(eye.series.pattern, found.td[test]), features, central


def _pairs(rows: Iterable[Row]) -> Pairs | None:
    complete = [row for row in rows if not np.isnan(row[1]).any()]
    return Pairs(*map(np.array, zip(*complete, strict=True))) if complete else None


def eyes_with_fields(patients: Sequence[Patient], pattern: Pattern) -> list[Followed]:
    return [eye for eye in followed(patients, 1, _reliable) if eye.series.pattern is pattern]


def real_pairs(eyes: Sequence[Followed]) -> Pairs | None:
    rows = []
    for eye in eyes:
        exams = [exam for exam in usable(eye.history, _reliable) if exam.pattern is Pattern.P10_2]
        for series in point_series(eye.history, exams)[:1]:
            for exam, td in zip(series.exams, series.indices.td, strict=True):
                apart = [abs(exam.day - wide.day).days for wide in eye.series.exams]
                if min(apart) <= PAIR_WITHIN_DAYS and not np.isnan(td).any():
                    rows.append(_row(eye, int(np.argmin(apart)), min(apart), td))
    return _pairs(rows)


def simulated_pairs(eyes: Sequence[Followed], seed: int) -> Pairs | None:
    pairs = _pairs(_row(eye, test, 0, np.empty(0)) for eye in eyes for test in range(len(eye.years)))
    if pairs is None:
        return None
    read = ten_twos(np.random.default_rng(seed), pairs.wide, pairs.feature("Age"))
    return pairs._replace(central=read - central_normal(pairs.feature("Age")))


def octopus_pairs(eyes: Sequence[Followed]) -> Pairs | None:
    """A G1 field's points nearest the 24-2's go in; its other points that lie on the 10-2 are the answer."""
    numbers = np.arange(len(GRIDS[Pattern.G1]), dtype=float)
    unseen = ~np.isin(numbers, resample(Pattern.G1, numbers, central=False))
    return _pairs(
        _row(eye, test, 0, resample(Pattern.G1, np.where(unseen, td, np.nan), central=True))
        for eye in eyes
        for test, td in enumerate(eye.series.indices.td)
    )
