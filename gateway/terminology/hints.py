"""What a local code's name suggests. A hint holds a message or drafts a mapping; it never reads a value."""

import re
from functools import lru_cache

from gateway.record import field_scales
from gateway.record.findings import DEFAULT_PATTERN, Findings, NamedTest, Unreadable, under_title
from gateway.terminology import synonyms, units
from gateway.terminology.synonyms import plain
from ml.clinical.exams import MEASURES, OFF_SCALE, QUADRANTS, Exam, Kind, Strategy
from ml.clinical.grids import Pattern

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
    r"|indication|treatment|diagnosis|recommend\w*|follow ?up|file\w*|path|url|id|date|\w+ (?:by|at)"
    r"|prior|prev|last|baseline|other tests?|fellow|referr\w+|findings?|outcome|action"
    r"|management|instructions?|room|ward|bed|hours|version|serial|iop|tonomet\w+|oct"
    r"|fixation (?:target|monitor|method))\b"
)
_ORDER = re.compile(r"\b(?:order(?:ed)?|request(?:ed)?|booked|scheduled)\b")
# A title made of these words alone is about the test. With any other, as in "Test site", it may not be.
_ABOUT_THE_TEST = re.compile(
    r"visual|fields?|h?vf|hfa|humphrey|zeiss|octopus|perimet\w+|threshold|test(?:ed)?|exam(?:ination)?"
    r"|protocol|method|mode|stim\w*|target|size|type|colou?r|goldmann|pattern|grid"
    r"|program(?:me)?|strategy|algorithm|eye|side|laterality|name|description|code|number|used|of|the"
    r"|[0-9]+"
)
_DESCRIBING = re.compile(r"\b(?:test|exam|protocol|method|mode|stim\w*|target|size|^type$|^colou?r$)\b")
_OF_THE_STIMULUS = re.compile(r"\b(?:stim\w*|target|size|goldmann)\b")
# As a word of its own: 24.2 is a number, and 2010-2-3 a date.
_A_PATTERN = re.compile(r"(?<![0-9./:])(?<![0-9]-)(?:10|24|30)-2(?![0-9]|[-./:][0-9])")
_A_STIMULUS = re.compile(r"\b(?:swap|blue (?:on )?yellow|fdt|frequency doubling|(?:size|goldmann) [iv]+)\b")
_PROSE = re.compile(
    r"\b(?:if|next|last|book|needs?|needed|try|consider|confirm|worse|stable|months?|[ap]m)\b"
)
_SIZE_III = re.compile(r"(?!.*\b(?:red|green|blue)\b)(?:.*\biii\b|(?:3|0 43|white)\b)")
_UNRELIABLE = re.compile(
    r"^(?:no|false)$|\b(?:unreliable|not reliable|(?<!no )excessive"
    r"|(?:low|poor|bad)(?! (?:false|fix\w*|f[pnl])\b))\b"
)
_A_WARNING = re.compile(r"\b(?:unreliab\w+|low|poor|issues?|problems?|concerns?|warning|flag)\b")
_NOT_A_RATE = re.compile(r"\b(?:trials?|limit|cut ?off|flag|excessive|high|code)\b")
_RELIABILITY = ("false_positive_pct", "false_negative_pct", "fixation_loss_pct")
_LONGEST_NAME = 80  # a longer text is a remark


def _words(title: str) -> str:
    return plain(re.sub("(?<=[a-z])(?=[A-Z])", " ", title))


@lru_cache(maxsize=1024)
def _role(title: str) -> str | None:
    """What a title may hold. None is a remark, and an empty role is anything else."""
    said = _words(title)
    hint = meaning("", said)[0]
    if hint == "ignore" or _REMARK.search(said):
        return None
    if _ORDER.search(said):
        return "order"
    if hint in _RELIABILITY:
        return None if _NOT_A_RATE.search(said) else hint
    if hint in ("stimulus_size", "max_luminance"):
        return hint
    if "reliab" in said:
        return "warning" if _A_WARNING.search(said) else "reliability"
    if not all(map(_ABOUT_THE_TEST.fullmatch, said.split())):
        return ""
    return hint if hint in ("pattern", "strategy", "eye") else "test" if _DESCRIBING.search(said) else ""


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
    return role not in ("", "test", "order") or any(_named(title, text))


def _named(title: str, text: str) -> NamedTest:
    role, said, written = _role(title), plain(text), bool(_A_PATTERN.search(text))
    loose = role in ("", "order")
    if len(text) > _LONGEST_NAME or (loose and not (written or _A_STIMULUS.search(said))):
        return NamedTest()
    if role == "" and _PROSE.search(said):
        return NamedTest()
    named = synonyms.named_test(text)
    if _OF_THE_STIMULUS.search(_words(title)):
        size = named.size or synonyms.SIZES.get(said.rpartition(" ")[2])
        named = named._replace(size=None if size == 3 else size)
    return named if written or role == "pattern" else named._replace(pattern=None)


def check_unread(field: Exam | Findings, title: str, text: str, pattern_stated: bool) -> None:
    """Hold a field if a column, OBX or component that is not read says what the rest does not."""
    role = _role(title)
    if role is None or field.kind is not Kind.FIELD or not may_matter(title, text):
        return
    shown = _shown_pattern(field, pattern_stated)
    if role == "eye":
        what = "eye" if field.eye and synonyms.eyes(text) == (field.eye.fellow,) else ""
    elif role in ("reliability", "warning"):
        said = plain(text)
        warned = role == "warning" and said in ("yes", "y", "true", "1", "x", "xx")
        denied = role == "warning" and said in ("no", "false")
        unreliable = warned or (not denied and _UNRELIABLE.search(said))
        what = "reliability" if unreliable and "false_positive_pct" not in field.values else ""
    elif role in (*_RELIABILITY, "max_luminance"):
        unread = role not in field.values and re.search("[0-9]", text)
        harmless = role == "max_luminance" and _on_our_scale(shown or DEFAULT_PATTERN, text)
        what = MEASURES[role].label.lower() if unread and not harmless else ""
    else:
        what = _other_test(field, shown, role, _named(title, text), text)
    if what:
        raise Unreadable(f"{title[:40]!r} is not read, but its {text[:40]!r} may be the field's {what}")


def _shown_pattern(field: Exam | Findings, stated: bool) -> Pattern | None:
    """None where it is only taken for a 24-2."""
    if isinstance(field, Findings):
        pattern, points = field.shown_pattern(), bool(field.points or field.printouts)
    else:
        pattern, points = field.pattern, bool(field.sensitivity or field.total_deviation)
    return pattern if stated or points or pattern is not DEFAULT_PATTERN else None


def _on_our_scale(pattern: Pattern, luminance: str) -> bool:
    try:
        stated = units.parse("max_luminance", luminance) or 0
    except Unreadable:
        return False
    return stated > 0 and not field_scales.shift(pattern, stated)


def _other_test(field: Exam | Findings, shown: Pattern | None, role: str, named: NamedTest, text: str) -> str:
    """The part of the test that a value contradicts, or may alone have given."""
    size = field.values.get("stimulus_size")
    pattern, strategy = shown or DEFAULT_PATTERN, named.strategy
    if role == "order":
        strategy = under_title(field.strategy, strategy)
    # A test is also done for screening, and a suprathreshold one has no MD.
    if strategy is Strategy.SCREENING and (field.strategy or "md" in field.values):
        strategy = None
    agrees = named.pattern in (None, pattern) or (named.pattern, pattern) == (Pattern.P24_2, Pattern.P24_2C)
    if not (agrees or (role == "order" and shown)):
        return "pattern"
    if field.strategy not in OFF_SCALE and size in (None, 3):
        if strategy in OFF_SCALE:
            return "strategy"
        if named.size:
            return "stimulus size"
    # Its title says what it holds, and neither its words nor the rest of the exam say which.
    known = {
        "pattern": shown,
        "strategy": field.strategy or synonyms.is_threshold(text),
        "stimulus_size": size or _SIZE_III.match(plain(text)),
    }
    return role.replace("_", " ") if role in known and not (known[role] or any(named)) else ""


def study(name: str) -> Kind | None:
    text = plain(name)
    return next((kind for kind, phrase in _STUDIES.items() if phrase.search(text)), None)
