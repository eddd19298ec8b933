"""An assessment in a clinician's words: the conclusion, what drove it, and when to test next."""

from collections.abc import Sequence, Set

from ml.clinical.grids import Pattern
from ml.models.predictor import DRIVERS
from ml.results import FlagCode, Interval, Level
from ml.selection import Selection
from ml.verdict.estimates import Estimates, percent, rate_text

NOTABLE_PUSH = 0.25  # on the log odds
_CANNOT_REASSURE = frozenset(
    {
        FlagCode.TOO_FEW_TESTS,
        FlagCode.LOW_CONFIDENCE,
        FlagCode.SUDDEN_CHANGE,
        FlagCode.AT_FLOOR,
        FlagCode.POSSIBLY_NEUROLOGICAL,
        FlagCode.ACCELERATION,
    }
)
# The first flag that the eye has sets the months to its next test. Four months gives six tests in two
# years, which is what it takes to find a loss of 2 dB a year (Chauhan 2008).
_MONTHS = {
    FlagCode.POSSIBLY_NEUROLOGICAL: 1,
    FlagCode.SUDDEN_CHANGE: 2,
    FlagCode.ACCELERATION: 3,
    FlagCode.RAPID_WORSENING: 3,
    FlagCode.UNRELIABLE_TEST: 4,
    FlagCode.PROGRESSION: 4,
    FlagCode.RNFL_THINNING: 4,
    FlagCode.CENTRAL_LOSS: 6,
    FlagCode.AT_FLOOR: 6,
    FlagCode.LOW_CONFIDENCE: 6,
}


def can_reassure(chosen: Selection, codes: Set[FlagCode]) -> bool:
    return codes.isdisjoint(_CANNOT_REASSURE) and not chosen.only_unreliable


def level(probability: float, limits: tuple[float, float], high: bool, reassuring: bool) -> Level:
    """`limits` are where low ends and moderate begins. Between them the tests have not decided."""
    if high:
        return Level.HIGH
    if probability >= limits[1]:
        return Level.MODERATE
    return Level.LOW if reassuring and probability < limits[0] else Level.INDETERMINATE


def next_test_months(chosen: Selection, codes: Set[FlagCode], levels: Sequence[Level]) -> int:
    if not chosen.fields:
        return 0  # a field is due now
    months = next((months for code, months in _MONTHS.items() if code in codes), 12)
    if FlagCode.TOO_FEW_TESTS in codes:
        return min(months, 4 if chosen.years < 2 else 6)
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
        return "Likely worsening rapidly" if found.rapid > 0.5 else "Likely worsening, perhaps rapidly"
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
    fields, rapid = chosen.fields, f"the chance of rapid worsening is {percent(found.rapid)}"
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


def drivers(
    chosen: Selection, found: Estimates, pushes: Sequence[float], sectors: dict[str, Interval] | None
) -> list[str]:
    """The inputs that moved the risk most, against a usual eye's; then where the loss is."""
    ranked = sorted(zip(DRIVERS, pushes, strict=True), key=lambda driver: -abs(driver[1]))
    sentences = [
        f"{subject} {_verb(push)} the risk of rapid worsening."
        for driver, push in ranked
        if abs(push) >= NOTABLE_PUSH and (subject := _subject(driver, chosen, found))
    ][:3]
    if not sentences and (chosen.fields or chosen.others):
        sentences = ["No input moved the risk of rapid worsening far from a usual eye's."]
    if sectors:
        name, rate = min(sectors.items(), key=lambda sector: sector[1].estimate)
        sentences.append(
            f"Loss is fastest in the field that the {name} disc serves: {rate.estimate:+.1f} dB a year."
        )
    return sentences
