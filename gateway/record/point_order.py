"""Whether points that came as a list, with no places, were listed in the order that Isopter took them in.

A left eye's printout has its rows the other way round, and some tables put a 24-2C's extra points last.
Either moves the blind spot to the nasal side.
"""

import math
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from itertools import combinations

from ml.clinical.exams import Points
from ml.clinical.grids import GRIDS, Pattern

_SEEING_DB, _HOLE_DB, _STEP_DB = 20, 10, 12
# The blind spot's upper and lower points, and where those of a left eye land. A 24-2's rows are lopsided.
_SPOTS = {
    pattern: [GRIDS[pattern].index((x, y)) for x in (15, nasal) for y in (3, -3)]
    for pattern, nasal in ((Pattern.P24_2, -21), (Pattern.P24_2C, -21), (Pattern.P30_2, -15))
}


class Side(Enum):
    """Where a field has its blind spot."""

    TEMPORAL = auto()
    PERHAPS_NASAL = auto()  # or it is a nasal step, in an eye whose blind spot lies between the points
    NASAL = auto()


def blind_spot_side(pattern: Pattern, points: Points, sensitivities: bool = True) -> Side | None:
    if pattern not in _SPOTS:
        return None
    upper, lower, nasal_upper, nasal_lower = _SPOTS[pattern]
    spot, hole = points[lower], points[nasal_lower]
    if spot is None:
        return None if hole is None else Side.TEMPORAL
    if hole is None:
        left_out = points[nasal_upper] is None and points[upper] is not None and points.count(None) == 2
        return Side.NASAL if left_out else None
    if not sensitivities:
        return None
    if spot < _SEEING_DB or hole > _HOLE_DB or spot - hole < _STEP_DB:
        return Side.TEMPORAL if hole - spot >= _STEP_DB else None
    around = min(points[nasal_lower - 1] or 0, points[nasal_lower + 1] or 0)
    return Side.NASAL if around - hole >= _STEP_DB else Side.PERHAPS_NASAL


def mostly_nasal(sides: Iterable[Side | None]) -> bool:
    """Whether fields that were listed alike are all in the wrong order, though only some can show it."""
    shown = [side for side in sides if side]
    # Nasal steps are common, and now and then one is a lone hole.
    return shown.count(Side.TEMPORAL) * 3 < len(shown) <= shown.count(Side.NASAL) * 10


def cause(pattern: Pattern) -> str:
    extras = " or with the ten extra points last" if pattern is Pattern.P24_2C else ""
    return (
        f"the blind spot is on the nasal side, so the points seem to be in the other eye's order{extras}."
        " If their order is right, state blind_spot_x"
    )


def fault(pattern: Pattern, points: Points, sensitivities: bool) -> str | None:
    if blind_spot_side(pattern, points, sensitivities) is Side.NASAL:
        return cause(pattern)
    if pattern is Pattern.P24_2C and _smoother_with_extras_last(points):
        return "the 24-2C's ten extra points seem to come last; list them among the rows, by their height"
    return None


def _smoother_with_extras_last(points: Points) -> bool:
    own, other = (
        [abs(a - b) for i, j in pairs if (a := points[i]) is not None and (b := points[j]) is not None]
        for pairs in _neighbours()
    )
    if not (own and other):
        return False
    as_read, otherwise = sum(own) / len(own), sum(other) / len(other)
    return otherwise < min(0.7 * as_read, as_read - 1.5)


@cache
def _neighbours() -> list[list[tuple[int, int]]]:
    """The places in a 24-2C's list that lie side by side: in Isopter's order, and with the extras last."""
    own = GRIDS[Pattern.P24_2C]
    extras_last = sorted(own, key=lambda place: place not in GRIDS[Pattern.P24_2])
    return [
        [(i, j) for (i, a), (j, b) in combinations(enumerate(order), 2) if math.dist(a, b) <= 6]
        for order in (own, extras_last)
    ]
