"""What a local code's name suggests. A hint holds a message or drafts a mapping; it never reads a value."""

import re

from gateway.terminology.synonyms import plain
from ml.clinical.exams import QUADRANTS, Kind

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
    ("pattern", "", r"test pattern|^pattern$|^program(?:me)?$|^grid$"),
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


def study(name: str) -> Kind | None:
    text = plain(name)
    return next((kind for kind, phrase in _STUDIES.items() if phrase.search(text)), None)
