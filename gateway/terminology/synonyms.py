"""The everyday words for eyes, sex, test patterns, strategies and eye surgery. None means not stated."""

import re
from functools import lru_cache
from typing import TypeVar

from gateway.record.findings import NamedTest, Unreadable
from gateway.terminology import codes
from ml.clinical.exams import Eye, Operation, Sex, Strategy
from ml.clinical.grids import Pattern

T = TypeVar("T")


def _phrases(table: dict[T, str]) -> dict[T, re.Pattern[str]]:
    return {meaning: re.compile(rf"\b(?:{phrases})\b") for meaning, phrases in table.items()}


def _coloured(colour: str) -> str:
    """A stimulus of that colour, and not a clinic or a room."""
    before, after = r"stim\w*|target|2c?|i+|i?v|threshold|sita", r"stim\w*|target|on|size|[123]\d"
    place = "clinic|team|room|suite|site|zone|wing|pathway"
    return f"^{colour}$|(?:{before}) {colour}(?! (?:{place}))|{colour} (?:{after})"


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
        Strategy.SWAP: "(?:sita)?swap|ssw|sita (?:sw|by$)|blue (?:on )?yellow|short wave(?:length)?|b y|"
        + _coloured("blue"),
        Strategy.OTHER_STIMULUS: "other stimulus|fd[tp]|frequency doubl(?:ing|ed)|matrix|pulsar|flicker|fdf"
        r"|^(?!.*\bstatic).*\bkinetic"
        "|cff|scotopic|mesopic|microperimetry|low vision (?:test|strategy)|^low vision$|lvs|"
        + _coloured("(?:red|green)"),
        Strategy.SCREENING: "supra ?threshold|(?:two|three|[23]) zone|quantify defects|[12] ?lt"
        # Beside SITA or a drug's name, screening is why the test was done.
        r"|^(?!.*(?:sita|plaquenil|hcq|chloroquine|toxicity)).*\bscreening(?! clinic)"
        "|esterman|class strategy|^class$",
        Strategy.SITA_FASTER: "sita ?(?:faster|fr)|^faster$|^sfr$|opvts101",
        Strategy.SITA_FAST: "sita ?(?:fast|fst|f)|^fast$|^sf$",
        Strategy.SITA_STANDARD: "sita ?(?:standard|stand|std|s)|^standard$|^ss$",
        Strategy.FULL_THRESHOLD: "full ?thr(?:esh(?:old)?)?|full from prior|^ft$",
        Strategy.FASTPAC: "fast ?pac",
        Strategy.DYNAMIC: "dynamic|dynamisch|dynamique|^dyn$",
        Strategy.TOP: "top(?! (?:lid|eyelid|floor|rows?|half))|tendency oriented",
        Strategy.OTHER_THRESHOLD: "other threshold|^normal$|normal (?:test )?strategy|gate ?i?|optima|zest"
        "|zippy|zata|clip|fast threshold|spark|aize",
    }
)
_SIZE = re.compile(r"\b(?:size|stim|stimulus|goldmann) ?(i{1,3}|iv|vi?|[1-6])\b|\b2c? (v)\b(?! [0-9]\b)")
SIZES = {name: float(size) for size, name in enumerate(("i", "ii", "iii", "iv", "v", "vi"), 1)}
# These leave the strategy open, but rule out any that is off the scale.
_ANY_THRESHOLD = re.compile(
    r"thr|thresh(?:old(?:ing)?)?|white|w|on|test|sap|central|static|hfa|humphrey|size|iii|strategy|algorithm"
    r"|standard|std|fast(?:er)?|full|normal|sstd|ss|sfr?|f[tp]|staircase|bracketing|swedish|interactive"
    r"|unk(?:nown)?|none|unspecified|not|stated|recorded|specified|known|available|n|a|na|repeat|retest"
)
_GRID_OR_STEPS = re.compile(r"\b(?:c?(?:10|24|30) 2 ?c?|4 2(?: 1)?)\b")
# Alone, SLT is also speech and language therapy.
_SIDE = "(?:right|left|both|bilateral|eyes?|o[dsu]|[rl]t|laser)"
_OPERATIONS = _phrases(
    {
        Operation.GLAUCOMA: r"\w*trabecul(?:ectomy|otomy|oplasty)|trab|trabectome|goniotomy|canaloplasty"
        r"|viscocanalostomy|deep sclerectomy|(?:tube|aqueous) shunt|ahmed|baerveldt|molteno|xen|preserflo"
        r"|istent|hydrus|migs"
        rf"|slt (?:(?:to|of|on|in|the|[0-9]+|degrees) )*{_SIDE}|{_SIDE} slt"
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


@lru_cache(maxsize=1024)
def named_test(text: str) -> NamedTest:
    """All that a name such as "24-2 SITA-SWAP" or "10-2 size V" says. Remarks in it are passed over."""
    match = _SIZE.search(plain(text))
    size = match and (SIZES.get(word := match[1] or match[2]) or float(word))
    return NamedTest(pattern(text), strategy(text), None if size == 3 else size)


def one_test(text: str) -> NamedTest:
    """As `named_test`, of a value that states what was done. An order's title may list several tests."""
    said = plain(text)
    grids = (Pattern.P24_2, Pattern.P10_2, Pattern.P30_2)
    if sum(bool(_PATTERNS[grid].search(said)) for grid in grids) > 1:
        raise Unreadable(f"{text[:40]!r} names more than one pattern")
    return named_test(text)


def is_threshold(text: str) -> bool:
    """Of a strategy that is not off the scale: whether it is white threshold perimetry, or not stated."""
    words = _GRID_OR_STEPS.sub("", plain(text)).split()
    return "sita" in words or all(map(_ANY_THRESHOLD.fullmatch, words))


def stated_strategy(text: str) -> NamedTest:
    """Of a value that is given as the strategy. One that is not known may not belong in a trend."""
    named = one_test(text)
    if not (named.strategy or named.size or is_threshold(text)):
        raise Unreadable(f"{text[:40]!r} is not a known test strategy; try {', '.join(Strategy)}")
    return named


def operation(text: str) -> Operation | None:
    return _first(_OPERATIONS, text)


def operation_coded(code: codes.Code) -> Operation | None:
    """By CPT or SNOMED CT code. Their numbers differ in length, so a code may name no system."""
    system = code.system.upper()
    fitting = _CPT_NAMES if len(code.code) == 5 else _SNOMED_NAMES
    return _OPERATION_CODES.get(code.code) if not system or fitting.fullmatch(system) else None


_CPT_NAMES = re.compile(r"C[45]|CPT.*|HCPCS|HPC|.*AMA-ASSN\.ORG/GO/CPT|URN:OID:2\.16\.840\.1\.113883\.6\.12")
_SNOMED_NAMES = re.compile(r"SCT|SNM.?|.*SNOMED.*|URN:OID:2\.16\.840\.1\.113883\.6\.96")
_OPERATION_CODES = {
    **dict.fromkeys(
        ("65820", "65855", "66170", "66172", "66174", "66175", "66179", "66180"), Operation.GLAUCOMA
    ),
    **dict.fromkeys(("66183", "66710", "66711", "66987", "66988", "66989", "66991"), Operation.GLAUCOMA),
    **dict.fromkeys(("66982", "66983", "66984", "110473004", "54885007"), Operation.CATARACT),
}
