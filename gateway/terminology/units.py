"""Values as sources write them, turned into each measure's own unit. What does not fit is refused."""

import math
import re
from collections.abc import Callable
from functools import lru_cache

from gateway.record.findings import UNSEEN, Unreadable
from gateway.terminology import synonyms
from gateway.terminology.codes import DCM, EYECARE, MEASURE_CODES, OURS, Code
from ml.clinical.exams import LOGMAR, MEASURES, NOT_SEEN, OFF_SCALE

_DIGITS = r"(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)"
_NUMBER = re.compile(rf"[+-]?{_DIGITS}")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_QUANTITY = re.compile(rf"([+-]?{_DIGITS})\s*((?![eE][-+]?[0-9])[^0-9.,+\-/:\s_].*)?", re.DOTALL)
_FRACTION = re.compile(rf"({_DIGITS})\s*(?:/|of)\s*({_DIGITS})")
# Letters missed or gained on the line, as in 20/40-2, are left aside.
_SNELLEN = re.compile(rf"({_DIGITS})\s*/\s*({_DIGITS})(?:\s*[+-][0-9]?)*")
_CLOCK = re.compile(r"(?:([0-9]{1,2}):)?([0-9]{1,3}):([0-5][0-9])")
_UNSEEN = re.compile(r"<\s*0(?:[.,]0*)?(?:\s*db)?|not seen")
_ABSENT = frozenset({"", "-", "--", "n/a", "na", "nan", "null", "off", "not done", "not measured"})
# Counting fingers and hand motion after Schulze-Bonsel et al. (IOVS 2006); the rest after Michael Bach.
# The first match wins, and a distance after the words is left aside.
_LOW_VISION = {
    logmar: re.compile(
        rf"(?:{words})(?: (?:cf|hm|n?lp|n?pl|only|finding|at|face|[0-9]+ ?(?:ft|feet|foot|c?m)?))*"
    )
    for logmar, words in (
        (3.0, "nlp|npl|no (?:light perception|perception of light)"),
        (2.7, "lp|pl|light perception|(?:perception of|perceives) light"),
        (2.3, "hm|hand (?:motions?|movements?)"),
        (1.9, "cf(?:[0-9]+(?:ft|m)?)?|fc|count(?:s|ing)? fingers?|fingers? counting"),
    )
}
# LOINC's and SNOMED CT's. No acuity could be taken for one.
LOW_VISION_CODES = {"LA24679-5": "cf", "260295004": "hm", "260296003": "lp", "63063006": "nlp"}


def _spellings(*rows: tuple[float, str]) -> dict[str, float]:
    return {spelling: factor for factor, spellings in rows for spelling in spellings.split()}


# A measure's own unit -> each spelling that fits it, in lower case, and the factor that converts it.
_FACTORS = {
    "dB": _spellings((1, "db decibel decibels")),
    "%": _spellings((1, "% percent pct"), (100, "ratio fraction 1")),
    "{ratio}": _spellings((1, "ratio fraction 1"), (0.01, "% percent pct")),
    "s": _spellings(
        (1, "s sec secs second seconds mm:ss min:sec hh:mm:ss"),
        (60, "min mins minute minutes"),
        (0.001, "ms"),
    ),
    "um": _spellings(
        (1, "um micron microns micrometer micrometers micrometre micrometres mcm"), (1000, "mm")
    ),
    "mm2": _spellings((1, "mm2 sqmm"), (1e-6, "um2")),
    "mm3": _spellings((1, "mm3 cumm ul")),
    "mm[Hg]": _spellings((1, "mmhg torr"), (7.50062, "kpa")),
    "deg": _spellings((1, "deg degree degrees °")),
    "{asb}": _spellings((1, "asb apostilb apostilbs"), (math.pi, "cd/m2")),
    LOGMAR: _spellings((1, "logmar")),
    "1": _spellings((1, "1 score db /10 goldmann")),
}
if _unspelt := [name for name, measure in MEASURES.items() if measure.unit not in _FACTORS]:
    raise LookupError(f"the units of these measures have no spellings in _FACTORS: {', '.join(_unspelt)}")
_PLAIN = str.maketrans({"µ": "u", "μ": "u", "²": "2", "³": "3", **dict.fromkeys("{}[]()^_. ")})
_RATIO_CODES = {Code(DCM, code) for code in ("131250", "131252", "131254")} | {
    Code(EYECARE, code) for code in ("400204", "400205", "400206")
}
UNSTATED = "unstated"


class WrongUnit(Unreadable):
    """The unit does not fit the measure."""


def implied_unit(code: Code) -> str:
    """The unit of a bare number under a measure's code. An acuity of 0.5 could be decimal or logMAR."""
    if MEASURES[MEASURE_CODES[code][0]].unit == LOGMAR and code.system != OURS:
        return UNSTATED
    return "{ratio}" if code in _RATIO_CODES else ""


def number(text: str) -> float:
    """A plain decimal, with a point or a comma. `float` alone would also take nan, 1e3 and 1_0."""
    plain = text.strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(plain):
        raise Unreadable(f"{text[:40]!r} is not a number")
    if _THOUSANDS.fullmatch(plain):
        raise Unreadable(f"the comma in {plain} could mark decimals or thousands")
    return float(plain.replace(",", "."))


@lru_cache(maxsize=1024)
def converter(name: str, unit: str) -> Callable[[float], float]:
    """From `unit` to the own unit of the measure `name`. No unit means its own."""
    measure = MEASURES[name]
    spelling = unit.translate(_PLAIN).lower()
    factor = _FACTORS[measure.unit].get(spelling) if spelling else 1
    if factor == 1:
        return float
    if factor is not None:
        return lambda value: round(value * factor, 6)
    if measure.unit == LOGMAR and spelling in ("decimal", "snellendecimal", "ratio"):
        return _logmar
    if measure.unit == LOGMAR and spelling in ("letters", "etdrs", "etdrsletters"):
        return lambda letters: round((85 - letters) / 50, 2)
    if unit == UNSTATED:
        raise WrongUnit(f"{measure.label} needs a unit: logMAR, decimal or letters")
    raise WrongUnit(f"{measure.label} is measured in {measure.unit}, not {unit[:40]!r}")


def convert(name: str, value: float, unit: str = "") -> float:
    return converter(name, unit)(value)


def require_decibels(unit: str) -> None:
    """Points of a field come in dB or with no unit."""
    if unit and unit.translate(_PLAIN).lower() not in _FACTORS["dB"]:
        raise WrongUnit(f"the points of a field are measured in dB, not {unit[:40]!r}")


def ratio(name: str, numerator: float, denominator: float) -> float | None:
    """Catch trials as a percentage (None where there were none), a Snellen fraction, or a signal of 8/10."""
    if MEASURES[name].unit == LOGMAR and denominator > 0:
        return _logmar(numerator / denominator)
    if name == "oct_signal":
        return numerator
    if MEASURES[name].unit != "%" or not 0 <= numerator <= denominator:
        raise Unreadable(f"{MEASURES[name].label} cannot be {numerator:g}/{denominator:g}")
    return round(100 * numerator / denominator, 2) if denominator else None


def parse(name: str, text: str, unit: str = "") -> float | None:
    """A measure written as text: -4.1, 12%, 2/15, 06:32, 20/40, CF, III, <0. None was not measured."""
    measure, plain = MEASURES[name], text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if measure.unit == LOGMAR:
        plain = LOW_VISION_CODES.get(plain.upper(), plain)
    if plain in _ABSENT:
        return None
    if match := _QUANTITY.fullmatch(plain):
        if not match[2]:
            return convert(name, number(match[1]), unit)
        if not _FRACTION.fullmatch(plain):
            return convert(name, number(match[1]), match[2])
    if match := (_SNELLEN if measure.unit == LOGMAR else _FRACTION).fullmatch(plain):
        return ratio(name, number(match[1]), number(match[2]))
    if measure.unit == "s" and (match := _CLOCK.fullmatch(plain)):
        seconds = int(match[1] or 0) * 3600.0 + int(match[2]) * 60 + int(match[3])
        # A spreadsheet takes 5:32 for hours and minutes, and writes 05:32:00. No test lasts that long.
        return seconds / 60 if seconds > measure.high and match[1] and match[3] == "00" else seconds
    if measure.unit == LOGMAR:
        words = synonyms.plain(plain).removeprefix("visual acuity ").removeprefix("sees ")
        for logmar, phrase in _LOW_VISION.items():
            if phrase.fullmatch(words):
                return logmar
    if measure.threshold and _UNSEEN.fullmatch(plain):
        return NOT_SEEN
    if name == "stimulus_size":
        size = next(filter(None, map(synonyms.SIZES.get, re.findall(r"\w+", plain))), None)
        if size == 3 and synonyms.strategy(plain) in OFF_SCALE:
            raise Unreadable(f"{text[:40]!r} is not a white stimulus; say so in the strategy instead")
        if size:
            return size
    raise Unreadable(f"{text[:40]!r} is not a value of {measure.label.lower()}")


def point(text: str) -> float | None:
    """A point of a field: a number, `<0` for UNSEEN, or nothing for not measured."""
    plain = text.strip().lower()
    if plain in _ABSENT:
        return None
    return UNSEEN if _UNSEEN.fullmatch(plain) else number(plain.removesuffix("db"))


def _logmar(decimal: float) -> float:
    if not decimal > 0:
        raise Unreadable(f"a decimal acuity of {decimal:g} has no logMAR")
    return round(-math.log10(decimal), 2) + 0.0  # never -0.0
