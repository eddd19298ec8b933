"""Small charts: a sender's days, a thickness against its norm, and how well probabilities held."""

from collections.abc import Sequence

from markupsafe import Markup

from gateway.monitoring.quality import Bin
from gateway.web.console.drawing.svg import Scale, path, picture, text, titled
from ml.results import NormalRange


def daily(counts: Sequence[int]) -> Markup:
    height = Scale(0, max(*counts, 1), 1, 28)
    parts = [
        titled(path("bar" if count else "grid", f"M{10 * day} 29h8v-{height(count):.1f}h-8z"), f"{count:,}")
        for day, count in enumerate(counts)
    ]
    return picture("plot daily", f"0 0 {10 * len(counts)} 30", "Messages a day, oldest first", parts)


def against_normal(um: float, normal: NormalRange) -> Markup:
    width = normal.high - normal.low
    x = Scale(normal.low - width, normal.high + width / 2, 3, 77)
    parts = [
        path("baseline", "M0 5H80"),
        path("fan", f"M{x(normal.low):.1f} 1H{x(normal.high):.1f}v8H{x(normal.low):.1f}z"),
        f'<circle class="test" cx="{min(max(x(um), x.start), x.end):.1f}" cy="5" r="3.2"/>',
    ]
    label = f"{um:.0f} µm, where {normal.low:.0f} to {normal.high:.0f} is normal"
    return picture("plot norm", "0 0 80 10", label, parts)


def calibration(bins: Sequence[Bin], label: str) -> Markup:
    x, y = Scale(0, 100, 44, 312), Scale(0, 100, 212, 10)
    ticks = range(0, 101, 25)
    parts = [
        path("panel", f"M{x.start} {y.start}H{x.end}V{y.end}H{x.start}z"),
        path("grid", "".join(f"M{x(t)} {y.start}V{y.end}M{x.start} {y(t)}H{x.end}" for t in ticks)),
        path("baseline", f"M{x.start} {y.start}L{x.end} {y.end}"),
        *(
            text(x(t), y.start + 16, f"{t}%", "middle") + text(x.start - 6, y(t) + 4, f"{t}%", "end")
            for t in ticks
        ),
        text(x(50), y.start + 34, "Predicted", "middle heading"),
        text(x.start + 6, y.end + 15, "Observed", "heading"),
    ]
    for group in bins:
        at, (low, high) = x(100 * group.predicted), group.limits
        parts.append(path("regression", f"M{at:.1f} {y(100 * low):.1f}V{y(100 * high):.1f}"))
        parts.append(f'<circle class="test" cx="{at:.1f}" cy="{y(100 * group.observed):.1f}" r="4"/>')
    return picture("plot calibration", "0 0 330 252", label, parts)
