"""An assessment in a clinician's words: the conclusion, what drove it, and when to test next."""

from collections.abc import Sequence, Set

from ml.clinical.grids import Pattern
from ml.models.estimates import Estimates
from ml.models.predictor import DRIVERS
from ml.results import FlagCode, Interval, Level
from ml.selection import Selection

NOTABLE_PUSH = 0.25  # on the log odds


def percent(probability: float) -> str:
    """No model here can tell 99% from certainty."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def rate_text(rate: Interval) -> str:
    return f"{rate.estimate:+.2f} dB a year (90% interval {rate.low:+.2f} to {rate.high:+.2f})"


def next_test_months(chosen: Selection, codes: Set[FlagCode], levels: Sequence[Level]) -> int:
    if not chosen.fields:
        return 0  # a field is due now
    months = min([code.spec.months for code in codes], default=12)
    if chosen.years < 2:
        return min(months, 4)
    return months if all(level is Level.LOW for level in levels) else min(months, 6)


def _verdict(found: Estimates, codes: Set[FlagCode], levels: Sequence[Level]) -> str:
    if FlagCode.POSSIBLY_NEUROLOGICAL in codes:
        return "Possibly neurological loss"
    if FlagCode.ACCELERATION in codes:
        return "Worsening faster than before"
    if FlagCode.PROGRESSION in codes:
        if FlagCode.RAPID_WORSENING not in codes:
            return "Likely worsening"
        # The flag is raised long before rapid worsening is likely.
        return (
            "Likely worsening rapidly" if found.rapid_worsening > 0.5 else "Likely worsening, perhaps rapidly"
        )
    if FlagCode.RAPID_WORSENING in codes:
        return "At high risk of rapid worsening"
    if FlagCode.SUDDEN_CHANGE in codes:
        return "A sudden change that needs confirming"
    if found.centre_worsening:
        return "The measured 10-2s are worsening"
    if FlagCode.RNFL_THINNING in codes:
        return "The RNFL is thinning"
    if FlagCode.AT_FLOOR in codes:
        return "Too advanced to rule out worsening"
    if Level.MODERATE in levels:
        return "Possibly worsening" if FlagCode.TOO_FEW_TESTS not in codes else "At some risk of worsening"
    if Level.INDETERMINATE in levels:
        return "Too early to tell" if FlagCode.TOO_FEW_TESTS in codes else "Too uncertain to call stable"
    return "No sign of worsening"


def summary(chosen: Selection, found: Estimates, codes: Set[FlagCode], levels: Sequence[Level]) -> str:
    fields, rapid = chosen.fields, f"the chance of rapid worsening is {percent(found.rapid_worsening)}"
    if not fields:
        if not chosen.others:
            return "No test of this eye could be used, so nothing can be said of it."
        thinning = "The RNFL is thinning, and no" if FlagCode.RNFL_THINNING in codes else "No"
        return f"{thinning} field can be used yet; from age, OCT and clinical values alone, {rapid}."
    name = "MD" if chosen.scale is Pattern.P24_2 else f"{chosen.scale} MD"
    verdict = _verdict(found, codes, levels)
    if len(fields) == 1:
        return f"{verdict}: one field, with {name} {found.md.estimate:+.1f} dB, shows no trend; {rapid}."
    steeper = FlagCode.ACCELERATION in codes or found.recent_rate.estimate <= found.rate.estimate - 0.5
    lately = f", and lately by {found.recent_rate.estimate:+.2f}" if steeper else ""
    return (
        f"{verdict}: {name} is changing by {rate_text(found.rate)} over {len(fields)} fields "
        f"in {chosen.years:.1f} years{lately}; {rapid}."
    )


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


def drivers(chosen: Selection, found: Estimates, codes: Set[FlagCode]) -> list[str]:
    """The inputs that moved the risk most, against a usual eye's; then where the loss is."""
    ranked = sorted(zip(DRIVERS, found.drivers, strict=True), key=lambda driver: -abs(driver[1]))
    sentences = [
        f"{subject} {_verb(push)} the risk of rapid worsening."
        for driver, push in ranked
        if abs(push) >= NOTABLE_PUSH and (subject := _subject(driver, chosen, found))
    ][:3]
    if not sentences and (chosen.fields or chosen.others):
        sentences = ["No input moved the risk of rapid worsening far from a usual eye's."]
    if found.sector_rates and FlagCode.PROGRESSION in codes:
        name, rate = min(found.sector_rates.items(), key=lambda sector: sector[1].estimate)
        sentences.append(
            f"Loss is fastest in the field that the {name} disc serves: {rate.estimate:+.1f} dB a year."
        )
    return sentences
