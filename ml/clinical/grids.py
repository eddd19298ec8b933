"""Test patterns: where each point lies, in degrees, for a right eye. Negative x is nasal."""

from enum import StrEnum

Place = tuple[int, int]


class Pattern(StrEnum):
    P24_2 = "24-2"
    P24_2C = "24-2C"
    P30_2 = "30-2"
    P10_2 = "10-2"
    G1 = "G1"


def _by_row(places: list[Place]) -> tuple[Place, ...]:
    return tuple(sorted(places, key=lambda place: (-place[1], place[0])))


_SIX_DEGREES = [(x, y) for x in range(-27, 28, 6) for y in range(-27, 28, 6)]
_24_2 = [(x, y) for x, y in _SIX_DEGREES if x * x + y * y <= 530 or (x == -27 and abs(y) == 3)]
_24_2C_EXTRA = [(5, 7), (-1, 5), (1, 5), (7, 5), (-5, 1), (-7, -1), (-7, -5), (-1, -5), (5, -7), (1, -9)]
# Nominal places, good to about a degree, spiralling out from the fovea.
_G1 = (
    (0, 0), (2, -2), (-2, -2), (-2, 2), (2, 2), (4, -4), (-4, -4), (-4, 4), (4, 4),
    (8, -2), (8, -8), (3, -9), (-3, -9), (-8, -8), (-8, -2), (-8, 2), (-8, 8), (-2, 8), (2, 8), (8, 8),
    (8, 2), (15, -2), (12, -12), (4, -14), (-4, -14), (-12, -12), (-14, -4), (-14, 4), (-12, 12),
    (-4, 14), (4, 14), (12, 12), (16, 2), (22, -4), (20, -12), (20, -20), (12, -20), (4, -20), (-4, -20),
    (-12, -20), (-20, -20), (-20, -12), (-20, -4), (-20, 4), (-20, 12), (-20, 20), (-12, 20), (-4, 20),
    (4, 20), (12, 20), (20, 20), (20, 12), (22, 4), (26, -8), (8, -26), (-8, -26), (-26, -4), (-26, 4),
    (-8, 26), (8, 26), (26, 8),
)  # fmt: skip

GRIDS: dict[Pattern, tuple[Place, ...]] = {
    Pattern.P24_2: _by_row(_24_2),
    Pattern.P24_2C: _by_row(_24_2 + _24_2C_EXTRA),
    Pattern.P30_2: _by_row([(x, y) for x, y in _SIX_DEGREES if x * x + y * y <= 810]),
    Pattern.P10_2: _by_row(
        [(x, y) for x in range(-9, 10, 2) for y in range(-9, 10, 2) if x * x + y * y <= 82]
    ),
    Pattern.G1: _G1,
}

# Indices into GRIDS[pattern].
BLIND_SPOT: dict[Pattern, tuple[int, ...]] = {
    pattern: tuple(i for i, (x, y) in enumerate(grid) if x in (15, 16) and abs(y) <= 3)
    for pattern, grid in GRIDS.items()
}
