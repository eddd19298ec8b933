"""An assessment in a clinician's words: the conclusion, and what drove it."""

from ml.clinical.grids import Pattern
from ml.models.estimates import Estimates
from ml.models.predictor import DRIVERS
from ml.results import Interval
from ml.selection import Selection

USUAL_RAPID_RISK = 0.06  # the share of UWHVF eyes that worsen rapidly
NOTABLE_PUSH = 0.25  # on the log odds


def percent(probability: float) -> str:
    """No model here can tell 99% from certainty."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def rate_text(rate: Interval) -> str:
    return f"{rate.estimate:+.2f} dB a year (90% interval {rate.low:+.2f} to {rate.high:+.2f})"


def summary(chosen: Selection, found: Estimates, headline: str) -> str:
    """What was measured comes first, and then what the models make of it."""
    fields, rapid = chosen.fields, f"the chance of rapid worsening is {percent(found.rapid_worsening)}"
    if not fields:
        if not chosen.others:
            return f"{headline}: no test of this eye could be used in a trend."
        risk = f"; from age and OCT alone, {rapid}" if chosen.scans else ""
        return f"{headline}: no field can be used yet{risk}."
    name = "MD" if chosen.scale is Pattern.P24_2 else f"{chosen.scale} MD"
    measured = f"{name} measures {found.newest:+z.1f} dB"
    if len(fields) == 1:
        return f"{headline}: {measured}, and one field shows no trend; {rapid}."
    series = f"over {len(fields)} fields in {chosen.years:.1f} years"
    if found.plain_slope:
        series = f"with a measured slope of {found.plain_slope.estimate:+z.2f} dB a year {series}"
    rate = f"the modelled rate is {'lately ' * found.accelerating}{rate_text(found.rate)}"
    return f"{headline}: {measured}, {series}; {rate}, and {rapid}."


def _subject(driver: str, chosen: Selection, found: Estimates) -> str | None:
    match driver:
        case "age":
            age = chosen.history.age(chosen.fields[-1].day)
            return None if age is None else f"The patient's age ({int(age)})"
        case "damage":
            return f"The extent and pattern of damage (MD {found.md.estimate:+.1f} dB)"
        case "trend":
            return f"The course of the {len(chosen.fields)} fields" if len(chosen.fields) > 1 else None
        case "fluctuation":
            return (
                f"The scatter between tests ({found.noise:.1f} dB in MD)" if len(chosen.fields) > 2 else None
            )
        case "scans":
            return f"The RNFL's trend ({found.rnfl_rate:+.1f} um a year)"
    return "The pressure, OCT and clinical values"


def _verb(push: float) -> str:
    return ("strongly " if abs(push) >= 1 else "") + ("raised" if push > 0 else "lowered")


def drivers(chosen: Selection, found: Estimates) -> list[str]:
    """The inputs that moved the risk most, against a usual eye's; then where the loss is."""
    if not (chosen.fields or chosen.scans):
        return []
    # Whatever else moved the risk, the first driver pushes the way that the risk lies from the usual.
    raised = found.rapid_worsening > USUAL_RAPID_RISK
    ranked = sorted(
        zip(DRIVERS, found.drivers, strict=True), key=lambda d: ((d[1] > 0) != raised, -abs(d[1]))
    )
    pushes = [
        (subject, push)
        for driver, push in ranked
        if abs(push) >= NOTABLE_PUSH and (subject := _subject(driver, chosen, found))
    ]
    if found.accelerating or found.fall:
        pushes = [(subject, push) for subject, push in pushes if push > 0]
        pushes.insert(0, ("The confirmed fall in the newest fields", 1.0 if raised else 0.5))
    sentences = [f"{subject} {_verb(push)} the risk of rapid worsening." for subject, push in pushes[:3]]
    if not pushes or (found.rapid_worsening >= 2 * USUAL_RAPID_RISK and pushes[0][1] < 0):
        sentences = ["No single input moved the risk of rapid worsening far from a usual eye's."]
    if found.sector_rates and found.confirmed:
        name, rate = min(found.sector_rates.items(), key=lambda sector: sector[1].estimate)
        sentences.append(
            f"Loss is fastest in the field that the {name} disc serves: {rate.estimate:+.1f} dB a year."
        )
    return sentences
