"""What every picture shares."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from markupsafe import Markup, escape

Point = tuple[float, float]


class Scale(NamedTuple):
    """Maps low..high onto start..end."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) * (self.end - self.start) / (self.high - self.low)

    def ticks(self, most: int) -> list[int]:
        step = next((s for s in (1, 2, 5, 10, 20, 25, 50) if (self.high - self.low) / s <= most), 100)
        return list(range(math.ceil(self.low / step) * step, math.floor(self.high) + 1, step))


def picture(kind: str, box: str, label: str, parts: Iterable[str]) -> Markup:
    """`parts` are markup already: text from outside goes through `text` or `titled`."""
    body = "".join(parts)
    return Markup(f'<svg class="{kind}" viewBox="{box}" role="img" aria-label="{escape(label)}">{body}</svg>')


def path(kind: str, steps: str) -> str:
    return f'<path class="{kind}" d="{steps}"/>' if steps else ""


def through(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)


def text(x: float, y: float, words: object, kind: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}">{escape(words)}</text>'


def titled(part: str, title: str) -> str:
    return f"<g><title>{escape(title)}</title>{part}</g>"
