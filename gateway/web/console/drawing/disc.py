"""The RNFL round the optic disc, as on an OCT printout: a right eye's temporal side is on the left."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from gateway.web.console.drawing.svg import path, picture, text
from gateway.web.console.eye import Sector
from ml.clinical.exams import Eye

# Degrees from the temporal side, through the superior, in the order of SECTORS.
_SECTORS = ((-50, 40), (40, 80), (80, 120), (120, 230), (230, 270), (270, 310))
_QUADRANTS = {"temporal": (-45, 45), "superior": (45, 135), "nasal": (135, 225), "inferior": (225, 315)}
_INNER, _OUTER = 9, 24


def disc(eye: Eye, sectors: Sequence[Sector]) -> Markup:
    side = -1 if eye is Eye.OD else 1

    def at(radius: float, degrees: float) -> tuple[float, float]:
        return side * radius * math.cos(math.radians(degrees)), -radius * math.sin(math.radians(degrees))

    def arc(radius: float, start: float, end: float) -> str:
        (x0, y0), (x1, y1), sweep = at(radius, start), at(radius, end), int((end > start) == (side < 0))
        return f"{x0:.2f} {y0:.2f}A{radius} {radius} 0 0 {sweep} {x1:.2f} {y1:.2f}"

    wedges = {}
    for index, sector in enumerate(sectors):
        angles = _QUADRANTS[sector.quadrant] if sector.quadrant else _SECTORS[index]
        # A quadrant that covers two sectors takes the tint of the temporal one, which serves more points.
        if angles not in wedges or sector.letters.endswith("T"):
            wedges[angles] = (
                index,
                sector.quadrant[0].upper() if sector.quadrant else sector.letters,
                sector.rnfl,
            )
    parts = []
    for (start, end), (index, letters, rnfl) in wedges.items():
        x, y = at((_INNER + _OUTER) / 2 + 0.5, (start + end) / 2)
        parts += [
            path(f"wedge s{index}", f"M{arc(_OUTER, start, end)}L{arc(_INNER, end, start)}z"),
            text(x, y - 1.4, letters, "letters"),
            text(x, y + 3, f"{rnfl:.0f}" if rnfl else "", "thickness"),
        ]
    return picture("field disc", "-31 -25 62 50", f"RNFL thickness by sector, {eye.side} eye", parts)
