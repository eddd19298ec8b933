"""Numbers, dates and codes in the words that the pages use."""

import math
import re
from datetime import UTC, date, datetime

from gateway.record.identity import Person
from ml.results import FlagCode, Interval, Level

NOTHING = "\N{EN DASH}"


def number(value: float | None, places: int = 1, plus: bool = False) -> str:
    if value is None or math.isnan(value):
        return NOTHING
    return format(value, f"{'+' if plus else ''}z.{places}f").replace("-", "\N{MINUS SIGN}")


def signed(value: float | None, places: int = 1) -> str:
    return number(value, places, plus=value is not None and round(value, places) > 0)


def span(interval: Interval, places: int = 1) -> str:
    return f"{signed(interval.low, places)} to {signed(interval.high, places)}"


def percent(probability: float | None) -> str:
    """No model is sure enough to say 0% or 100%."""
    if probability is None:
        return NOTHING
    return "<1%" if probability < 0.01 else ">99%" if probability > 0.99 else f"{probability:.0%}"


def level(value: Level) -> str:
    return "uncertain" if value is Level.INDETERMINATE else value.value


def flag(code: FlagCode) -> str:
    return code.spec.label


def day(value: date | None) -> str:
    """The month is spelt, so that no country misreads it."""
    return NOTHING if value is None else f"{value.day} {value:%b %Y}"


def moment(value: datetime) -> str:
    """On the gateway's own clock."""
    local = value.astimezone()
    return f"{day(local)}, {local:%H:%M:%S %Z}"


def prose(sentence: str) -> str:
    """The models write plain ASCII, for HL7. A page has real minus signs, and dates like its others."""
    sentence = re.sub(r"\b\d{4}-\d\d-\d\d\b", lambda found: day(date.fromisoformat(found[0])), sentence)
    sentence = re.sub(r"(?<![\w.])-(?=\d)", "\N{MINUS SIGN}", sentence).replace(" um ", " µm ")
    return sentence[:1].upper() + sentence[1:]


def count(how_many: float, noun: str) -> str:
    return f"{how_many:,.10g} {noun}{'' if how_many == 1 else 's'}"


def duration(seconds: float) -> str:
    units = (
        (365.25 * 86400, "year"),
        (30.44 * 86400, "month"),
        (86400, "day"),
        (3600, "hour"),
        (60, "minute"),
    )
    size, unit = next((u for u in units if seconds >= 2 * u[0]), (1, "second"))
    return count(max(round(seconds / size), 0), unit)


def since(value: datetime) -> str:
    return duration((datetime.now(UTC) - value).total_seconds())


def name(person: Person, number: str = "") -> str:
    return ", ".join(filter(None, (person.family, person.given))) or f"Patient {number}"


def age(person: Person) -> int | None:
    born, today = person.birth_date, date.today()
    if born is None or person.deceased or person.birth_date_estimated:
        return None
    return today.year - born.year - ((today.month, today.day) < (born.month, born.day))


def unit(ucum: str) -> str:
    return {"um": "µm", "mm[Hg]": "mmHg", "mm2": "mm²", "mm3": "mm³", "1": "", "{ratio}": ""}.get(
        ucum, ucum.strip("{}")
    )
