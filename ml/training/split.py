"""Which share a patient belongs to. It follows from the id alone, so it is the same in every file and run."""

from enum import StrEnum
from hashlib import sha256

FOLDS = 5


class Share(StrEnum):
    TRAIN = "train"  # 70%
    VALIDATION = "validation"  # 15%: calibration and thresholds
    TEST = "test"  # 15%: never fitted to or tuned on


def _number(patient_id: str) -> int:
    return int.from_bytes(sha256(patient_id.encode()).digest()[:8])


def share(patient_id: str) -> Share:
    percentile = _number(patient_id) % 100
    return Share.TRAIN if percentile < 70 else Share.VALIDATION if percentile < 85 else Share.TEST


def fold(patient_id: str) -> int:
    """The patient's fold in cross-validation, independent of the share."""
    return _number(patient_id) // 100 % FOLDS
