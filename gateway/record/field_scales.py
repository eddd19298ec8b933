"""A field's decibels and signs: put on Isopter's scale, and checked against each other.

Isopter's deviations are negative for loss. An Octopus's defects are positive, and senders pass them on with
either sign, so there the points decide. No age is known here, and the margins allow for that.
"""

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from statistics import StatisticsError, correlation

from ml.clinical.exams import NOT_SEEN, TOTAL_DEVIATION, Points
from ml.clinical.grids import BLIND_SPOT, Pattern

HUMPHREY_ASB, OCTOPUS_ASB = 10_000.0, 4_000.0  # the stimulus of 0 dB
# Stands for a deviation where nothing was seen, until its place is known. No real one is this deep.
UNSEEN_DEVIATION = float(TOTAL_DEVIATION.low)
# Healthy eyes seldom lie further above normal, so a higher mean from an Octopus is likely a defect.
BEST_LIKELY_DB = 3.0
# Age, weighting and other normal values part an MD from its points by up to 5.6 dB in UWHVF.
_WIDEST_GAP_DB = 10.0
_OCTOPUS = re.compile("octopus|haag|interzeag|eyesuite", re.IGNORECASE)
_OTHER_STIMULUS = re.compile(r"\b(?:matrix|fdt|frequency.doubling|pulsar)\b", re.IGNORECASE)


@lru_cache(maxsize=256)
def is_octopus(pattern: Pattern | None, device: str | None) -> bool:
    return pattern is Pattern.G1 or bool(_OCTOPUS.search(device or ""))


@lru_cache(maxsize=256)
def has_other_stimulus(device: str) -> bool:
    """A frequency-doubling perimeter has a 24-2 too, whose decibels are of contrast."""
    return bool(_OTHER_STIMULUS.search(device))


def shift(pattern: Pattern, luminance_asb: float) -> float:
    """Isopter keeps the G pattern on the Octopus's scale, and every other on the Humphrey's."""
    decibels = 10 * math.log10((OCTOPUS_ASB if pattern is Pattern.G1 else HUMPHREY_ASB) / luminance_asb)
    return decibels if abs(decibels) > 0.1 else 0.0


def shifted(sensitivity: float, decibels: float) -> float:
    moved = round(sensitivity + decibels, 2)
    return NOT_SEEN if sensitivity < 0 or moved < 0 else moved + 0.0


@cache
def _normal(pattern: Pattern) -> Points:
    from ml.clinical.norms import norms  # the commit process has no use for numpy

    return tuple(None if math.isnan(value) else value for value in norms(pattern).mean.tolist())


@cache
def _normal_mean(pattern: Pattern) -> float:
    normal = [value for value in _normal(pattern) if value is not None]
    return sum(normal) / len(normal)


def whole_deviations(pattern: Pattern, deviations: Points) -> Points | None:
    """A point that was not seen has lost all of its normal value. The blind spot has none to lose."""
    grid = list(deviations)
    for index in BLIND_SPOT[pattern]:
        grid[index] = None
    if UNSEEN_DEVIATION in grid:
        for index, normal in enumerate(_normal(pattern)):
            if normal and grid[index] == UNSEEN_DEVIATION:
                grid[index] = float(-round(normal))
    return tuple(grid) if grid.count(None) < len(grid) else None


def mean(points: Points | None) -> float | None:
    """None where too few points were measured to stand for the field."""
    if not points:
        return None
    try:
        return sum(points) / len(points)  # type: ignore[arg-type]
    except TypeError:
        measured = [value for value in points if value is not None]
        return sum(measured) / len(measured) if len(measured) >= 0.9 * len(points) else None


def rough_md(pattern: Pattern, sensitivity: Points | None) -> float | None:
    level = mean(sensitivity)
    if sensitivity is None or level is None:
        return None
    # The blind spot lowers the mean of a seeing field by about a decibel.
    spots = [value for index in BLIND_SPOT[pattern] if (value := sensitivity[index]) is not None]
    level += (level * len(spots) - sum(spots)) / (len(sensitivity) - len(spots))
    return max(level, 0) - _normal_mean(pattern)


def deviation_sign(pattern: Pattern, sensitivity: Points | None, deviations: Points) -> int | None:
    """1 if the deviations fall where the sensitivities do, -1 if they rise there, or else None."""
    triples = zip(sensitivity or (), _normal(pattern), deviations, strict=False)
    pairs = [
        (value - normal, sent)
        for value, normal, sent in triples
        if value is not None and normal is not None and sent not in (None, UNSEEN_DEVIATION)
    ]
    try:
        fit = correlation([ours for ours, _ in pairs], [sent or 0.0 for _, sent in pairs])
    except StatisticsError:
        return None
    return None if len(pairs) < 20 or abs(fit) < 0.7 else 1 if fit > 0 else -1


def turned(deviations: Points) -> Points:
    return tuple(value if value in (None, UNSEEN_DEVIATION) else 0.0 - (value or 0.0) for value in deviations)


def signed_md(md: float, rough: float | None, exact: float | None, slack: float) -> float | None:
    """An Octopus's MD with the sign that its points show, or None if they show none.

    `rough` is from its sensitivities, and may be too low by `slack`. `exact` is from its own deviations.
    """
    if exact is not None and abs(abs(md) - abs(exact)) <= min(abs(exact), 1.0):
        return math.copysign(md, exact) + 0.0
    if rough is not None and abs(md) >= 2 and not -2 < rough + slack * (rough < 0) < BEST_LIKELY_DB:
        return math.copysign(md, rough)
    return None


def look_like_defects(mds: Sequence[float]) -> bool:
    """Whether a sender's MDs reach further above normal than eyes do, and further than below it."""
    return bool(mds) and max(mds) > max(BEST_LIKELY_DB, -min(mds))


def contradiction(md: float, from_points: float, slack: float = 0.0) -> str | None:
    """Why an MD cannot be that of these points, if so."""
    if md >= BEST_LIKELY_DB and from_points + slack <= -BEST_LIKELY_DB:
        hint = "A mean defect must have its sign changed"
    elif not -_WIDEST_GAP_DB <= md - from_points <= _WIDEST_GAP_DB + slack:
        hint = "Check that they are of one test, and that the points are in dB"
    else:
        return None
    return f"the MD is {md:+g} dB, but the points give about {from_points:+.0f}. {hint}"
