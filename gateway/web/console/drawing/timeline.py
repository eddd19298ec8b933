"""MD, VFI, pressure and RNFL on one time axis. Both eyes share their scales, so their slopes compare."""

import math
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from markupsafe import Markup

from gateway.web.console import wording
from gateway.web.console.drawing.svg import Point, Scale, path, picture, text, through, titled
from gateway.web.console.eye import EyeView
from ml.clinical.exams import DAYS_PER_YEAR, Eye
from ml.clinical.grids import Pattern
from ml.clinical.series import Source
from ml.clinical.trends import Trend
from ml.results import Interval
from ml.selection import Reason

WIDTH, LEFT, RIGHT, HEADING = 560, 36, 552, 26
_MARKS = {
    "round": "m-3.2 0a3.2 3.2 0 1 0 6.4 0a3.2 3.2 0 1 0-6.4 0",
    "diamond": "m0-4.2l4.2 4.2l-4.2 4.2l-4.2-4.2z",
    "square": "m-3-3h6v6h-6z",
    "cross": "m-3.2-3.2l6.4 6.4m0-6.4l-6.4 6.4",
}


class Panel(NamedTuple):
    measure: str
    title: str
    unit: str
    height: int
    usual: tuple[float, float]  # the axis covers at least this, so that noise never looks like loss
    limits: tuple[float, float]


PANELS = (
    Panel("md", "MD", "dB", 190, (-12, 2), (-45, 25)),
    Panel("vfi", "VFI", "%", 88, (60, 100), (-2, 103)),
    Panel("iop", "IOP", "mmHg", 56, (8, 24), (0, 99)),
    Panel("rnfl", "RNFL", "µm", 72, (60, 100), (0, 400)),
)


def _year(day: date) -> float:
    return 2000 + (day - date(2000, 1, 1)).days / DAYS_PER_YEAR


def _trends(view: EyeView, measure: str) -> list[Trend]:
    """The main series first."""
    if measure == "rnfl":
        return sorted(view.rnfl, key=lambda trend: trend.exams[-1].day, reverse=True)
    if measure == "iop":
        exams = view.pressures
        return (
            [Trend("iop", Source.DEVICE, "", exams, [e.values["iop"] for e in exams], None)] if exams else []
        )
    main = view.trend(measure)
    beside = (
        view.analysis.central_md[:1] if measure == "md" and view.selection.scale is not Pattern.P10_2 else []
    )
    return [main, *beside] if main else []


def _fan(view: EyeView, measure: str) -> list[tuple[float, Interval]]:
    found, trend = view.assessment, view.trend("vfi")
    # A result that is behind the exams may have followed another kind of MD than the one now drawn.
    if not (found and found.last_field and found.forecast and found.device_md == view.selection.device_md):
        return []
    start, ahead = found.last_field, sorted(found.forecast, key=lambda forecast: forecast.years)
    if measure == "md" and found.md:
        return [(_year(start), found.md), *((_year(start) + f.years, f.md) for f in ahead)]
    if measure == "vfi" and found.vfi_rate and trend:
        now, rate = trend.line.last if trend.line else trend.values[-1], found.vfi_rate
        return [
            (
                _year(start) + t,
                Interval(*(min(max(now + r * t, 0), 100) for r in (rate.estimate, rate.low, rate.high))),
            )
            for t in (0, *(forecast.years for forecast in ahead))
        ]
    return []


def _values(view: EyeView, measure: str) -> Iterator[float]:
    for trend in _trends(view, measure):
        yield from trend.values
        yield from (trend.line.first, trend.line.last) if trend.line else ()
    if measure != "iop":
        yield from (value for _, value, _ in view.off_trend(measure))
        yield from (edge for _, interval in _fan(view, measure) for edge in (interval.low, interval.high))


def _mark(kind: str, shape: str, x: float, y: float) -> str:
    return path(kind, f"M{x:.1f} {y:.1f}{_MARKS[shape]}")


def _heading(panel: Panel, trends: list[Trend], top: float) -> str:
    title, plain = f"{panel.title}, {panel.unit}", ""
    if not trends:
        plain = "none to follow"
    elif panel.measure == "iop":
        plain = f"latest {trends[0].values[-1]:.0f}, highest {max(trends[0].values):.0f}"
    else:
        main = trends[0]
        if main.instrument not in ("", Pattern.P24_2):
            title += f" ({main.instrument[:14]})"
        if line := main.line:
            interval = wording.span(Interval(line.rate, line.low, line.high))
            name = "regression" if line.established else "early estimate"
            plain = f"{name} {wording.signed(line.rate)} a year ({interval})"
    return text(LEFT, top - 7, title, "heading") + text(RIGHT, top - 7, plain, "end")


def _series(view: EyeView, panel: Panel, trends: list[Trend], x: Scale, y: Scale) -> Iterator[str]:
    if fan := _fan(view, panel.measure):
        edge = [(x(t), y(i.high)) for t, i in fan] + [(x(t), y(i.low)) for t, i in reversed(fan)]
        yield path("fan", through(edge) + "z")
        yield path("forecast", through((x(t), y(i.estimate)) for t, i in fan))
    if panel.measure != "iop":
        for day, value, why in view.off_trend(panel.measure):
            kind, shape = ("earlier", "round") if why == Reason.BEFORE_BASELINE else ("left-out", "cross")
            title = f"{wording.day(day)}: {wording.number(value)} {panel.unit}, {why}"
            yield titled(_mark(kind, shape, x(_year(day)), y(value)), title)
    for order, trend in reversed(list(enumerate(trends))):
        places = [(x(_year(day)), y(value)) for day, value in zip(trend.days, trend.values, strict=True)]
        if panel.measure == "iop":
            yield path("joined", through(places))
        if trend.line:
            ends = (places[0][0], y(trend.line.first)), (places[-1][0], y(trend.line.last))
            yield path("regression second" if order else "regression", through(ends))
        shape = ("round", "diamond", "square")[min(order, 2)]
        for place, day, value in zip(places, trend.days, trend.values, strict=True):
            title = f"{wording.day(day)}: {wording.number(value)} {panel.unit} {trend.instrument}"
            yield titled(_mark("test second" if order else "test", shape, *place), title)


def _events(view: EyeView, x: Scale, panels: list[Scale]) -> Iterator[str]:
    events = [
        (s.day, "surgery", f"{s.operation.capitalize()} surgery", s.name) for s in view.history.surgeries
    ]
    if view.history.baseline:
        events.append((view.history.baseline, "baseline", "New baseline", ""))
    for order, (day, kind, label, name) in enumerate(sorted(events)):
        at = x(_year(day))
        if LEFT <= at <= RIGHT:
            before = at > WIDTH * 0.3  # the past is emptier down here than the forecast is
            words = text(
                at + (-4 if before else 4),
                panels[0].start - 6 - 13 * (order % 4),
                label,
                "event end" * before or "event",
            )
            yield titled(
                path(kind, "".join(f"M{at:.1f} {y.end}V{y.start}" for y in panels)) + words,
                f"{name or label}, {wording.day(day)}",
            )


def _time_axis(view: EyeView, x: Scale, bottom: float) -> tuple[list[float], str]:
    """Where the ticks lie, and their labels: age, with the calendar year under it."""
    born = _year(view.history.birth_date) if view.history.birth_date else 0
    ticks = Scale(x.low - born, x.high - born, x.start, x.end).ticks(9)
    ticks = [tick for tick in ticks if LEFT + 14 <= x(tick + born) <= RIGHT - 8]
    labels = text(0, bottom + 16, "Age" if born else "Year", "heading")
    for tick in ticks:
        labels += text(x(tick + born), bottom + 16, tick, "middle age")
        labels += text(x(tick + born), bottom + 30, math.floor(tick + born), "middle") if born else ""
    return [x(tick + born) for tick in ticks], labels


def timelines(eyes: Sequence[EyeView], height: int = 510) -> dict[Eye, Markup]:
    """The panels that have values share `height`."""
    if not eyes:
        return {}
    years = [_year(exam.day) for view in eyes for exam in view.history.exams]
    years += [year for view in eyes for year, _ in _fan(view, "md")]
    years += [_year(s.day) for view in eyes for s in view.history.surgeries if _year(s.day) > min(years) - 1]
    margin = max((max(years) - min(years)) * 0.025, 1 - (max(years) - min(years)) / 2)
    x = Scale(min(years) - margin, max(years) + margin, LEFT, RIGHT)
    found = {panel: [value for view in eyes for value in _values(view, panel.measure)] for panel in PANELS}
    found = {panel: values for panel, values in found.items() if values}
    scales, bottom = {}, 0.0
    for panel, values in found.items():
        stretch = min((height - HEADING * len(found)) / sum(other.height for other in found), 1.4)
        low, high = min(*values, panel.usual[0]), max(*values, panel.usual[1])
        room = (high - low) * 8 / panel.height
        top, bottom = bottom + HEADING, bottom + HEADING + round(panel.height * stretch)
        scales[panel] = Scale(
            max(low - room, panel.limits[0]), min(high + room, panel.limits[1]), bottom, top
        )
    return {view.eye: _timeline(view, x, scales, bottom) for view in eyes} if scales else {}


def _timeline(view: EyeView, x: Scale, scales: dict[Panel, Scale], bottom: float) -> Markup:
    ticks, parts = _time_axis(view, x, bottom)
    for panel, y in scales.items():
        levels = y.ticks(max(round((y.start - y.end) / 24), 3))
        grid = "".join(f"M{LEFT} {y(level):.1f}H{RIGHT}" for level in levels)
        grid += "".join(f"M{tick:.1f} {y.end}V{y.start}" for tick in ticks)
        parts += path("panel", f"M{LEFT} {y.end}H{RIGHT}V{y.start}H{LEFT}z") + path("grid", grid)
        parts += "".join(text(LEFT - 6, y(level) + 4, wording.number(level, 0), "end") for level in levels)
        trends = _trends(view, panel.measure)
        parts += "".join(_series(view, panel, trends, x, y)) + _heading(panel, trends, y.end)
    parts += "".join(_events(view, x, list(scales.values())))
    shown = ", ".join(panel.title for panel in scales)
    return picture("plot", f"0 0 {WIDTH} {bottom + 34}", f"{shown} over time, {view.eye.side} eye", [parts])


def thumbnail(view: EyeView) -> Markup:
    """MD and two years of its forecast. Every one spans 12 dB or more, so a steep line is a steep loss."""
    trend = view.trend("md")
    if trend is None:
        return Markup()
    fan = _fan(view, "md")[:3]
    tests: list[Point] = [(_year(day), value) for day, value in zip(trend.days, trend.values, strict=True)]
    edge = [(t, i.high) for t, i in fan] + [(t, i.low) for t, i in reversed(fan)]
    times, values = zip(*tests, *edge, strict=True)
    middle, half = (max(values) + min(values)) / 2, max((max(values) - min(values)) / 2, 6)
    x = Scale(min(min(times), max(times) - 6), max(times), 4, 128)
    y = Scale(middle - half, middle + half, 46, 4)
    parts = [path("fan", through((x(t), y(v)) for t, v in edge) + "z")] if fan else []
    parts += [path("forecast", through((x(t), y(i.estimate)) for t, i in fan))] if fan else []
    parts.append(path("dots", "".join(f"M{x(t):.1f} {y(v):.1f}h0" for t, v in tests)))
    label = f"MD from {wording.number(trend.values[0])} to {wording.number(trend.values[-1])} dB"
    return picture("plot thumbnail", "0 0 132 50", label, parts)
