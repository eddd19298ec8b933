"""Perimeters' own conventions for signs, decibels, stimuli and strategies, turned into Isopter's."""

import math
import re
from statistics import fmean

from gateway.record.findings import Findings, Layer, Unreadable
from ml.clinical.exams import Points, Strategy
from ml.clinical.grids import Pattern

_SIZE_III_DEG2, _SIZE_III_MM2 = 0.146, 4.0  # each Goldmann size has four times the area of the one before
_OCTOPUS = re.compile("octopus|haag|interzeag", re.IGNORECASE)
_HUMPHREY_CD_M2, _OCTOPUS_CD_M2 = 10_000 / math.pi, 4_000 / math.pi  # the stimulus of 0 dB
_OCTOPUS_NORMAL_DB = 27.0


def leading_strategy(named: list[Strategy | None]) -> Strategy | None:
    """Of several that one test names. A blue Full Threshold test is SWAP, and must stay out of the trend."""
    unusual = [strategy for strategy in (Strategy.SCREENING, Strategy.SWAP) if strategy in named]
    return next(filter(None, unusual + named), None)


def unusual_stimulus_size(area: float | None) -> float | None:
    """The Goldmann size, unless it is the usual III."""
    if not area:
        return None
    # DICOM asks for square degrees. Goldmann's own mm² fall between those sizes, so both can be told.
    for size_iii in _SIZE_III_DEG2, _SIZE_III_MM2:
        for size in range(1, 7):
            if 0.8 < area / size_iii / 4 ** (size - 3) < 1.25:
                return None if size == 3 else float(size)
    raise Unreadable(f"a stimulus of {area:g} square degrees is not a Goldmann size")


def is_octopus(findings: Findings) -> bool:
    return findings.pattern is Pattern.G1 or bool(_OCTOPUS.search(findings.device or ""))


def convert_octopus(
    findings: Findings, indices: dict[str, float | None], zero_db_cd_m2: float | None
) -> None:
    """Changes the sensitivities and `indices` in place. Defects are positive, and loss variance is no PSD."""
    places, sensitivities = findings.points[Layer.SENSITIVITY]
    indices |= {"md": _mean_deviation(indices["md"], sensitivities), "psd": None}
    # Isopter keeps the G pattern on the Octopus's scale, and every other pattern on the Humphrey's.
    if (zero_db_cd_m2 or _OCTOPUS_CD_M2) > 0.9 * _HUMPHREY_CD_M2 or findings.exam().pattern is Pattern.G1:
        return
    del findings.points[Layer.SENSITIVITY]
    findings.add_points(Layer.SENSITIVITY, places, list(map(_on_humphrey_scale, sensitivities)))
    indices["fovea"] = _on_humphrey_scale(indices["fovea"])


def _mean_deviation(defect: float | None, sensitivities: Points) -> float | None:
    """From a mean defect, unless the sensitivities show that its sign has been turned round already."""
    measured = [max(value, 0) for value in sensitivities if value is not None]
    if defect is None or not measured:
        return None
    turned = defect < -3 and fmean(measured) < _OCTOPUS_NORMAL_DB
    return defect if turned else -defect + 0.0


def _on_humphrey_scale(value: float | None) -> float | None:
    if value is None or value < 0:
        return value
    return round(value + 10 * math.log10(_HUMPHREY_CD_M2 / _OCTOPUS_CD_M2), 2)
