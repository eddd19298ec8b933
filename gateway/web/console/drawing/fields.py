"""Visual fields as a printout shows them. Values come in right-eye orientation; a left eye is mirrored."""

import math
import struct
import zlib
from base64 import b64encode
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from gateway.web.console.drawing.svg import path, picture
from gateway.web.console.wording import number
from ml.clinical.anatomy import sectors
from ml.clinical.events import OUT_OF_RANGE
from ml.clinical.exams import Eye
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from ml.clinical.indices import Levels
from ml.clinical.norms import OCTOPUS_TO_HUMPHREY_DB
from ml.clinical.surface import Floats
from ml.clinical.trends import Pointwise
from ml.results import PointIntervals

Values = Sequence[float | None] | NDArray[Any]

_UNMEASURED = -9  # a level that has no symbol
_STEP = 6  # between neighbouring points, in the picture's units
_PIXELS = 60  # a greyscale's width
# The grey of each whole dB. As on a printout, a healthy field is nearly white.
_GREYS = np.interp(np.arange(37), (0, 10, 20, 25, 30, 36), (0, 66, 152, 196, 228, 248)).astype(np.uint8)
# The slowest loss, in dB a year, that earns each shade of a rate map.
_RATE_SHADES = (-0.25, -0.5, -1.0, -2.0)


class _Layout(NamedTuple):
    places: list[tuple[float, float]]  # y runs down
    sizes: list[float]  # the room that each point has
    box: str
    frame: str


def _half_height(pattern: Pattern) -> int:
    return 24 if pattern in (Pattern.P24_2, Pattern.P24_2C) else 30


def _places(pattern: Pattern, eye: Eye) -> NDArray[np.float64]:
    zoom = 3 if pattern is Pattern.P10_2 else 1
    return np.array([(x * zoom * (1 if eye is Eye.OD else -1), -y * zoom) for x, y in GRIDS[pattern]], float)


def _gaps(places: NDArray[np.float64]) -> NDArray[np.float64]:
    apart = np.abs(places[:, None] - places).max(axis=-1)
    gaps: NDArray[np.float64] = np.sort(apart)[:, 1].clip(max=_STEP)
    return gaps


@cache
def _layout(pattern: Pattern, eye: Eye, true_to_scale: bool = False) -> _Layout:
    places, half = _places(pattern, eye), _half_height(pattern)
    blind_x = 15.0
    if pattern in (Pattern.P24_2C, Pattern.G1) and not true_to_scale:
        # Their central points are too close to label, so the centre is enlarged.
        places *= (np.hypot(*places.T).clip(min=1)[:, None] / 27) ** -0.35
        blind_x *= (blind_x / 27) ** -0.35
    frame = f'<path class="axes" d="M-30 0H30M0 -{half}V{half}"/>'
    if pattern is not Pattern.P10_2:
        x = blind_x if eye is Eye.OD else -blind_x
        frame += f'<ellipse class="blind-spot" cx="{x:.1f}" cy="1.2" rx="1.7" ry="2.5"/>'
    return _Layout(
        [(x, y) for x, y in places.round(1).tolist()],
        _gaps(places).round(1).tolist(),
        f"-31 -{half + 1} 62 {2 * half + 2}",
        frame,
    )


def _field(kind: str, layout: _Layout, eye: Eye, label: str, under: str = "", over: str = "") -> Markup:
    return picture(f"field {kind}", layout.box, f"{label}, {eye.side} eye", (under, layout.frame, over))


def _present(pattern: Pattern, values: Values, blind_spot: bool = False) -> list[tuple[int, float]]:
    skipped = () if blind_spot else BLIND_SPOT[pattern]
    listed = values.tolist() if isinstance(values, np.ndarray) else values
    return [(i, v) for i, v in enumerate(listed) if v is not None and not math.isnan(v) and i not in skipped]


@cache
def _blend(pattern: Pattern, eye: Eye) -> tuple[NDArray[np.float32], NDArray[np.bool_], NDArray[np.intp]]:
    """Each point's weight in each pixel, the pixels outside the field, and each pixel's nearest point."""
    places, half = _places(pattern, eye), _half_height(pattern)
    y, x = (axis.reshape(-1, 1) + 0.5 for axis in np.mgrid[-half:half, -_PIXELS // 2 : _PIXELS // 2])
    dx, dy = np.abs(x - places[:, 0]), np.abs(y - places[:, 1])
    distance = np.hypot(dx, dy)
    reach = 0.4 * (_gaps(places) if pattern is not Pattern.G1 else 2.5 + np.hypot(*places.T) / 4)
    # Nerve fibres stop at the horizontal midline, so a nasal step stays a step.
    weights = (np.exp(-((distance / reach) ** 2) / 2) + 1e-20) * (y * places[:, 1] >= 0)
    outside = np.hypot(x, y)[:, 0] > 30 if pattern is Pattern.G1 else np.maximum(dx, dy).min(axis=1) > 3
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32), outside, distance.argmin(axis=1)


def _png(greys: NDArray[np.uint8]) -> str:
    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    height, width = greys.shape
    rows = np.zeros((height, width + 1), np.uint8)  # each starts with its filter: none
    rows[:, 1:] = greys
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows.tobytes(), 1), b"IEND"))
    return b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()


def greyscale(pattern: Pattern, eye: Eye, sensitivity: Values, label: str = "Greyscale") -> Markup:
    """Black is 0 dB. The region of a point that was not measured stays blank."""
    weights, outside, nearest = _blend(pattern, eye)
    values = np.array(sensitivity, np.float32)
    if pattern is Pattern.G1:  # the same grey must mean the same sight on either maker's scale
        values[values > 0] += OCTOPUS_TO_HUMPHREY_DB
    missing = np.isnan(values)
    decibels = weights @ np.where(missing, np.float32(0), values.clip(min=0))
    if missing.any():
        decibels /= np.maximum(weights @ (~missing).astype(np.float32), 1e-30)
        missing[list(BLIND_SPOT[pattern])] = False
        outside = outside | missing[nearest]
    greys = _GREYS.take(np.rint(decibels).astype(np.intp), mode="clip")
    greys[outside] = 255
    half = _half_height(pattern)
    image = (
        f'<image x="-30" y="-{half}" width="60" height="{2 * half}" '
        f'href="data:image/png;base64,{_png(greys.reshape(-1, _PIXELS))}"/>'
    )
    return _field("greyscale", _layout(pattern, eye, True), eye, label, image)


def _square(x: float, y: float, side: float) -> str:
    return f"M{x - side / 2:.3g} {y - side / 2:.3g}h{side:.2g}v{side:.2g}h-{side:.2g}z"


def _triangle(x: float, y: float, side: float, right: float = 0.5) -> str:
    return f"M{x:.3g} {y - side / 2:.3g}l{right * side:.2g} {side:.2g}H{x - side / 2:.3g}z"


def _cross(x: float, y: float, side: float) -> str:
    return (
        f"M{x - side / 2:.3g} {y - side / 2:.3g}l{side:.2g} {side:.2g}m0 -{side:.2g}l-{side:.2g} {side:.2g}"
    )


# A symbol is (class, shape, share of the point's room) for each of its layers.
_DOT = (("dot", _square, 0.1),)
_PROBABILITY = {0: _DOT} | {
    level: ((f"p{level}", _square, share),) for level, share in enumerate((0.4, 0.54, 0.68, 0.8), 1)
}
_CHANGE = {
    OUT_OF_RANGE: (("out", _cross, 0.4),),
    0: _DOT,
    1: (("open", _triangle, 0.7),),
    2: (("open", _triangle, 0.7), ("filled", lambda x, y, side: _triangle(x, y, side, 0), 0.7)),
    3: (("filled", _triangle, 0.7),),
}
_SYMBOLS: dict[str, dict[int, Any]] = {"probability": _PROBABILITY, "change": _CHANGE}


@cache
def _stamps(kind: str, pattern: Pattern, eye: Eye) -> dict[int, list[tuple[str, list[str]]]]:
    layout = _layout(pattern, eye)
    spots = list(zip(layout.places, layout.sizes, strict=True))
    return {
        level: [
            (name, [shape(x, y, size * share) for (x, y), size in spots]) for name, shape, share in layers
        ]
        for level, layers in _SYMBOLS[kind].items()
    }


def symbols(kind: str, pattern: Pattern, eye: Eye, levels: Levels, measured: Floats, label: str) -> Markup:
    """`kind` is "probability" or "change" (GPA-style marks). NaN in `measured` is a gap."""
    shown = np.where(np.isnan(measured), _UNMEASURED, levels)
    stamps = _stamps(kind, pattern, eye)
    parts = [
        path(name, "".join(compress(steps, (shown == level).tolist())))
        for level in sorted(stamps.keys() & set(shown.tolist()))
        for name, steps in stamps[level]
    ]
    marked = np.count_nonzero(shown > 0)
    return _field(kind, _layout(pattern, eye), eye, f"{label}: {marked} points marked", over="".join(parts))


def symbol_key(kind: str, level: int) -> Markup:
    parts = [path(name, shape(0, 0, _STEP * share)) for name, shape, share in _SYMBOLS[kind][level]]
    return picture("field key", "-3 -3 6 6", "symbol", parts)


def _labels(layout: _Layout, labels: Iterable[tuple[int, str, str]], share: float) -> str:
    return "".join(
        f'<text x="{x:g}" y="{y + size * 0.36:.3g}" font-size="{size:.2g}" class="{kind}">{words}</text>'
        for point, words, kind in labels
        for (x, y), size in [(layout.places[point], layout.sizes[point] * share)]
    )


def _cells(layout: _Layout, kinds: Iterable[tuple[int, str]]) -> str:
    steps: dict[str, str] = {}
    for point, kind in kinds:
        steps[kind] = steps.get(kind, "") + _square(*layout.places[point], layout.sizes[point] * 0.95)
    return "".join(path(kind, cells) for kind, cells in steps.items())


def sensitivities(pattern: Pattern, eye: Eye, values: Values, label: str = "Sensitivity") -> Markup:
    """The numbers, each on its grey."""
    layout, present = _layout(pattern, eye), _present(pattern, values)
    cells = _cells(layout, ((point, f"g{min(max(round(v) + 4, 0) // 5, 7)}") for point, v in present))
    labels = [(p, "&lt;0" if v < 0 else f"{v:.0f}", "light" if round(v) <= 15 else "") for p, v in present]
    # A measured blind spot is how a printout shows that the eye was the right one, and was fixating.
    labels += [
        (point, "&lt;0" if value < 0 else f"{value:.0f}", "blind")
        for point, value in _present(pattern, values, blind_spot=True)
        if point in BLIND_SPOT[pattern]
    ]
    return _field("numbers", layout, eye, f"{label} in dB", cells, _labels(layout, labels, 0.52))


def deviations(pattern: Pattern, eye: Eye, values: Values, label: str) -> Markup:
    layout = _layout(pattern, eye)
    labels = [(point, number(value, 0), "") for point, value in _present(pattern, values)]
    return _field("numbers", layout, eye, f"{label} in dB", over=_labels(layout, labels, 0.5))


def rates(
    pattern: Pattern, eye: Eye, values: Values, certain: Iterable[int], label: str, labelled: bool = True
) -> Markup:
    """dB a year, shaded by speed. The points in `certain` are boxed."""
    layout, present = _layout(pattern, eye), _present(pattern, values)
    shades = [(point, sum(round(rate, 1) <= edge for edge in _RATE_SHADES)) for point, rate in present]
    cells = _cells(layout, ((point, f"r{shade}") for point, shade in shades))
    over = path("certain", "".join(_square(*layout.places[p], layout.sizes[p] * 0.9) for p in certain))
    if labelled:
        labels = [
            (point, number(rate, 1 if abs(rate) < 9.95 else 0), "light" * (shade == len(_RATE_SHADES)))
            for (point, rate), (_, shade) in zip(present, shades, strict=True)
        ]
        over += _labels(layout, labels, 0.41)
    return _field("numbers", layout, eye, f"{label} in dB a year", cells, over)


def regression(eye: Eye, fitted: Pointwise) -> Markup:
    pattern = fitted.series.pattern
    certain = [point for point, change in _present(pattern, fitted.change) if change < 0]
    return rates(pattern, eye, fitted.rate, certain, "Pointwise regression")


def by_sector(pattern: Pattern, eye: Eye, total_deviation: Values) -> Markup:
    """Each point on the tint of the disc sector that serves it."""
    layout, present, sector = _layout(pattern, eye), _present(pattern, total_deviation), sectors(pattern)
    cells = _cells(layout, ((point, f"s{sector[point]}") for point, _ in present))
    labels = _labels(layout, ((point, number(value, 0), "") for point, value in present), 0.47)
    return _field("numbers", layout, eye, "Total deviation by disc sector", cells, labels)


def usual_width(points: PointIntervals) -> float:
    return float(np.nanmedian(np.array(points.high, float) - np.array(points.low, float)))
