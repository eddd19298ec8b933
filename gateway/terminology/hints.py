"""What a local code's name suggests. A hint holds a message or drafts a mapping; it never reads a value."""

import re
from functools import lru_cache

from gateway.record.findings import DEFAULT_PATTERN, Findings, NamedTest, Unreadable
from gateway.terminology import synonyms
from gateway.terminology.synonyms import plain
from ml.clinical.exams import MEASURES, OFF_SCALE, QUADRANTS, Exam, Kind

_RNFL = r"(?=.*\b(?:c?p?rnfl|nerve fib(?:er|re) layer)\b).*"
_GANGLION = r"(?=.*\b(?:gcipl|gcl|gcc|ganglion cell)\b).*"
# (meaning, phrases that only an eye exam has, phrases that mean it within an eye exam). The first match wins.
_HINTS = [
    (
        "ignore",
        "",
        r"pattern dev\w*|probability|p value|p|percentile|significance|symmetry|comments?|report|pdf|slope",
    ),
    ("psd", r"pattern (?:standard|std) dev\w*|pattern sd", r"psd"),
    ("total_deviation", r"total deviations?", r"td ?\d*"),
    ("md", r"mean (?:deviation|defect)", r"md"),
    ("vfi", r"visual field index", r"vfi"),
    ("fovea", r"foveal (?:sensitivity|threshold)", r"^fovea$"),
    ("false_positive_pct", "", r"false pos\w*|fp"),
    ("false_negative_pct", "", r"false neg\w*|fn"),
    ("fixation_loss_pct", r"fixation loss\w*", r"fl|fix loss\w*"),
    ("duration_s", "", r"duration"),
    ("stimulus_size", "", r"stimulus size|^stimulus$"),
    ("max_luminance", "", r"max(?:imum)? (?:stimulus )?(?:luminance|intensity)"),
    ("ignore", "", rf"{_RNFL}(?:clock|hour|sector|super\w+ (?:nas|temp)\w+|infer\w+ (?:nas|temp)\w+)"),
    *((f"rnfl_{quadrant}", rf"{_RNFL}\b(?:{quadrant}|{quadrant[:3]})", "") for quadrant in QUADRANTS),
    ("rnfl_mean", rf"{_RNFL}\b(?:mean|average|avg|global)", r"^rnfl(?: thickness)?$"),
    ("gcipl_min", rf"{_GANGLION}\bmin(?:imum)?", ""),
    ("gcipl_mean", rf"{_GANGLION}\b(?:mean|average|avg)", ""),
    ("cup_disc_ratio", r"vertical (?:cup (?:to )?dis[ck]|c ?d) ratio", r"vcdr"),
    ("rim_area", r"rim area", ""),
    ("disc_area", "", r"dis[ck] area$"),
    ("cup_volume", "", r"cup volume"),
    ("oct_signal", "", r"signal(?: strength| quality)?|scan quality"),
    ("iop", r"intra ?ocular pressure", r"iop"),
    ("cct", r"corneal thickness", r"cct|pachymetry"),
    ("acuity_logmar", "", r"(?:visual )?acuity|bcva|va"),
    ("strategy", "", r"strategy|algorithm"),
    ("pattern", "", r"test pattern|^pattern$|^program(?:me)?$|^grid$|field size"),
    ("sensitivity", "", r"(?<!mean )(?:sensitivity|sensitivities|thresholds?)"),
    ("eye", "", r"laterality|^eye$|^side$|eye tested|tested eye"),
    ("device", "", r"^(?:device|instrument)(?: model| name)?$"),
]
# Measures whose initials mean other things too. With an eye as the body site, they show an eye exam.
AMBIGUOUS_INITIALS = ("md", "psd", "vfi", "iop", "cct")


def _compiled(phrases: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{phrases})\b" if phrases else "(?!)")


_PATTERNS = [(meaning, _compiled(telling), _compiled(weak)) for meaning, telling, weak in _HINTS]
_STUDIES = {
    Kind.FIELD: re.compile(r"\b(?:visual fields?|perimetry|hvf|humphrey (?:field|vf)|vf (?:24|10|30) 2c?)\b"),
    Kind.OCT: re.compile(
        r"\b(?:c?p?rnfl|nerve fib(?:er|re) layer|ganglion cell analysis|oct (?:optic|disc))\b"
    ),
}


def meaning(code: str, name: str) -> tuple[str | None, bool]:
    """What an OBX may measure, or "ignore"; and whether its name alone shows an eye exam."""
    for text in plain(name[:100]), plain(code[:100]):
        for found, telling, weak in _PATTERNS:
            if (sure := telling.search(text)) or weak.search(text):
                return found, bool(sure)
    return None, False


_REMARK = re.compile(
    r"\b(?:comments?|notes?|remarks?|impression|interpretation|conclusion|plan|next|previous|history|reason"
    r"|indication|treatment|diagnosis|recommend\w*|follow ?up|file\w*|path|url|id|date|\w+ (?:by|at))\b"
)
_DESCRIBING = re.compile(r"\b(?:test|exam|protocol|method|mode|stim\w*|target|size|^type$|^colou?r$)\b")
# As a word of its own: 24.2 is a number, and 2010-2-3 a date.
_A_PATTERN = re.compile(r"(?<![0-9./:])(?<![0-9]-)(?:10|24|30)-2(?![0-9]|[-./:][0-9])")
_A_STIMULUS = re.compile(r"\b(?:swap|blue (?:on )?yellow|fdt|frequency doubling|(?:size|goldmann) [iv]+)\b")
_UNRELIABLE = re.compile(r"\b(?:unreliable|not reliable|low|poor|bad|excessive|no|false)\b")
_RELIABILITY = ("false_positive_pct", "false_negative_pct", "fixation_loss_pct")
_LONGEST_NAME = 80  # a longer text is a remark


@lru_cache(maxsize=1024)
def _role(title: str) -> str | None:
    """What a title may hold. None is a remark, and an empty role is anything else."""
    said = plain(re.sub("(?<=[a-z])(?=[A-Z])", " ", title))
    hint = meaning("", said)[0]
    if hint == "ignore" or _REMARK.search(said):
        return None
    if hint in ("pattern", "strategy", "stimulus_size", "max_luminance", "eye", *_RELIABILITY):
        return hint
    return "reliability" if "reliab" in said else "test" if _DESCRIBING.search(said) else ""


def names_a_defect(title: str) -> bool:
    """An Octopus's word for a deviation with the opposite sign."""
    said = plain(title)
    return "defect" in said and "deviation" not in said


def is_remark(title: str) -> bool:
    return _role(title) is None


@lru_cache(maxsize=4096)
def may_matter(title: str, text: str) -> bool:
    """Whether a value that is not read may change what a field is. `check_unread` says if it does."""
    role = _role(title)
    if role is None or not text:
        return False
    if role == "test":
        return any(_named(role, text))
    return bool(role) or any(_named(role, text))


def _named(role: str, text: str) -> NamedTest:
    written = bool(_A_PATTERN.search(text))
    if len(text) > _LONGEST_NAME or not (role or written or _A_STIMULUS.search(plain(text))):
        return NamedTest()
    named = synonyms.named_test(text)
    if role == "test" and plain(text) in synonyms.SIZES:
        named = named._replace(size=synonyms.SIZES[plain(text)])
    return named if written or role == "pattern" else named._replace(pattern=None)


def check_unread(field: Exam | Findings, title: str, text: str) -> None:
    """Hold a field if a column, OBX or component that is not read says what the rest does not."""
    role = _role(title)
    if role is None or field.kind is not Kind.FIELD or not may_matter(title, text):
        return
    named, size = _named(role, text), field.values.get("stimulus_size", 3)
    if role == "stimulus_size":
        named = named._replace(size=named.size or synonyms.SIZES.get(plain(text).rpartition(" ")[2]))
    left_out = field.strategy in OFF_SCALE or size != 3
    if role == "eye":
        what = "eye" if field.eye and synonyms.eyes(text) == (field.eye.fellow,) else ""
    elif role == "reliability":
        unread = "false_positive_pct" not in field.values and _UNRELIABLE.search(plain(text))
        what = role if unread else ""
    elif role in (*_RELIABILITY, "max_luminance"):
        what = MEASURES[role].label.lower() if role not in field.values and re.search("[0-9]", text) else ""
    elif named.pattern not in (None, field.pattern or DEFAULT_PATTERN):
        what = "pattern"
    elif not left_out and (named.strategy in OFF_SCALE or named.size not in (None, 3)):
        what = "strategy" if named.strategy in OFF_SCALE else "stimulus size"
    else:
        # Its title says what it holds, and neither its words nor the rest of the exam say which.
        known = {"strategy": field.strategy, "stimulus_size": field.values.get("stimulus_size")}
        usual = any(named) or known.get(role) or plain(text) in ("3", "iii white", "sita", "threshold")
        what = role.replace("_", " ") if role in ("pattern", *known) and not usual else ""
    if what:
        raise Unreadable(f"{title[:40]!r} is not read, but its {text[:40]!r} may be the field's {what}")


def study(name: str) -> Kind | None:
    text = plain(name)
    return next((kind for kind, phrase in _STUDIES.items() if phrase.search(text)), None)
