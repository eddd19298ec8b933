"""The everyday words for eyes, sex, test patterns, strategies and eye surgery. None means not stated."""

import re
from typing import TypeVar

from gateway.record.findings import Unreadable
from ml.clinical.exams import Eye, Operation, Sex, Strategy
from ml.clinical.grids import Pattern

T = TypeVar("T")


def _phrases(table: dict[T, str]) -> dict[T, re.Pattern[str]]:
    return {meaning: re.compile(rf"\b(?:{phrases})\b") for meaning, phrases in table.items()}


_EYES = _phrases({Eye.OD: "od|o d|right|rt|dexter", Eye.OS: "os|o s|left|lt|sinister"})
_BOTH = re.compile(r"\b(?:ou|o u|both|bilateral|bilat|bil|binocular)\b")
# Too short to trust inside a phrase, where "RE" may begin "re-test".
_EYE_INITIALS = {"r": Eye.OD, "re": Eye.OD, "r eye": Eye.OD, "l": Eye.OS, "le": Eye.OS, "l eye": Eye.OS}
_SEXES = {
    **dict.fromkeys(("f", "female", "woman"), Sex.FEMALE),
    **dict.fromkeys(("m", "male", "man"), Sex.MALE),
    **dict.fromkeys(("o", "other", "a", "x"), Sex.OTHER),
}
# In these tables the first match wins: SITA SWAP is SWAP, and a combined operation is glaucoma surgery.
_PATTERNS = _phrases(
    {
        Pattern.P24_2C: "24 2 ?c|opvtp128",
        Pattern.P24_2: "(?:c ?)?24 2",
        Pattern.P10_2: "(?:c ?)?10 2",
        Pattern.P30_2: "(?:c ?)?30 2",
        Pattern.G1: "g1|g2|^g$|octopus g|g pattern|pattern g|program g",
    }
)
_STRATEGIES = _phrases(
    {
        Strategy.SWAP: "swap|blue (?:on )?yellow",
        Strategy.SCREENING: "screening|supra ?threshold|(?:two|three) zone|quantify defects",
        Strategy.SITA_FASTER: "sita ?faster|^faster$|^sfr$|opvts101",
        Strategy.SITA_FAST: "sita ?fast|^fast$|^sf$",
        Strategy.SITA_STANDARD: "sita ?(?:standard|std)|^standard$|^ss$",
        Strategy.FULL_THRESHOLD: "full ?threshold|^ft$",
        Strategy.FASTPAC: "fast ?pac",
        Strategy.DYNAMIC: "dynamic",
        Strategy.TOP: "top|tendency oriented",
    }
)
_OPERATIONS = _phrases(
    {
        Operation.GLAUCOMA: r"\w*trabecul(?:ectomy|otomy|oplasty)|trab|trabectome|goniotomy|canaloplasty"
        r"|viscocanalostomy|deep sclerectomy|(?:tube|aqueous) shunt|ahmed|baerveldt|molteno|xen|preserflo"
        r"|istent|hydrus|migs|slt(?= (?:right|left|both|o[dsu]))"
        r"|cyclo ?(?:photocoagulation|diode|destruction|ablation)"
        r"|glaucoma (?:surgery|operation|drainage|implant|filtering|filtration)",
        Operation.CATARACT: r"phaco\w*|cataract (?:surgery|extraction|removal|operation)|lensectomy"
        r"|(?:extraction|removal) of (?:cataract|lens)|lens extraction|ecce",
    }
)


def plain(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text[:500].lower()))


def _first(table: dict[T, re.Pattern[str]], text: str) -> T | None:
    said = plain(text)
    return next((meaning for meaning, phrase in table.items() if phrase.search(said)), None)


def eyes(text: str) -> tuple[Eye, ...]:
    """The eyes that a word or phrase names: none, one, or both for "OU" and "right and left"."""
    said = plain(text)
    if said in _EYE_INITIALS:
        return (_EYE_INITIALS[said],)
    if said in ("b", "be") or _BOTH.search(said):
        return tuple(Eye)
    return tuple(eye for eye, phrase in _EYES.items() if phrase.search(said))


def eye(text: str) -> Eye | None:
    """The one eye that a word or phrase names."""
    named = eyes(text)
    if len(named) > 1:
        raise Unreadable(f"{text[:40]!r} names both eyes, and an exam is of one")
    return named[0] if named else None


def sex(text: str) -> Sex | None:
    return _SEXES.get(text.strip().lower())


def pattern(text: str) -> Pattern | None:
    return _first(_PATTERNS, text)


def strategy(text: str) -> Strategy | None:
    return _first(_STRATEGIES, text)


def operation(text: str) -> Operation | None:
    return _first(_OPERATIONS, text)


def operation_coded(code: str) -> Operation | None:
    """By CPT or SNOMED CT code. Their numbers differ in length, so the system need not be named."""
    return _OPERATION_CODES.get(code)


_OPERATION_CODES = {
    **dict.fromkeys(
        ("65820", "65855", "66170", "66172", "66174", "66175", "66179", "66180"), Operation.GLAUCOMA
    ),
    **dict.fromkeys(("66183", "66710", "66711", "66987", "66988", "66989", "66991"), Operation.GLAUCOMA),
    **dict.fromkeys(("66982", "66983", "66984", "110473004", "54885007"), Operation.CATARACT),
}
