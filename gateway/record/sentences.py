"""A result's figures in plain ASCII, for the outputs that carry text."""

from ml.clinical.grids import Pattern
from ml.results import Assessment, Interval, Priority

UNPRIORITISED = (
    "Out of date: an earlier release made this result, and gave it no priority. "
    "Every eye is assessed again after an upgrade."
)


def advice(priority: Priority) -> str:
    return f"Priority: {priority}. {priority.action}"


def _rate(rate: Interval) -> str:
    return f"{rate.estimate:+z.2f} dB a year (90% interval {rate.low:+z.2f} to {rate.high:+z.2f})"


def figures(found: Assessment) -> str:
    """What was measured, then what the model makes of it. It is empty for an eye with no field."""
    name = "MD" if found.pattern in (None, Pattern.P24_2) else f"{found.pattern} MD"
    said = []
    if measured := found.measured:
        slope = f", with a slope of {_rate(measured.md_slope)}" if measured.md_slope else ""
        said.append(f"Measured {name} {measured.md:+z.1f} dB on {measured.date}{slope}.")
    if found.md:
        lately = "lately " if found.overall_md_rate else ""
        rate = f", {lately}changing by {_rate(found.shown_rate)}" if found.shown_rate else ""
        said.append(f"Modelled {name} {found.md.estimate:+z.1f} dB{rate}.")
    if measured and measured.note:
        said.append(measured.note)
    return " ".join(said)
