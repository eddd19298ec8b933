"""Which column holds what: the header row, however it is spelt."""

import re
import unicodedata
from collections.abc import Sequence

from msgspec import Struct

from gateway.record.findings import Layer
from gateway.terminology import hints
from ml.clinical.exams import MEASURES
from ml.errors import IsopterError

DETAILS = (
    *("patient_id", "authority", "family_name", "given_name", "birth_date", "age", "sex"),
    *("eye", "date", "time", "pattern", "strategy", "device", "exam_status"),
)
PREFIXES = {Layer.SENSITIVITY: "s", Layer.TOTAL_DEVIATION: "td"}
_SYNONYMS = {
    "patient_id": "patid mrn patientnumber patientno patientmrn hospitalnumber medicalrecordnumber",
    "family_name": "lastname surname",
    "given_name": "firstname forename",
    "birth_date": "dob dateofbirth",
    "age": "ageyears",
    "sex": "gender",
    "eye": "laterality",
    "date": "examdate testdate visitdate datetime",
    "time": "examtime testtime",
    "pattern": "testpattern fieldsize",
    "strategy": "teststrategy",
    "md": "meandeviation meandefect",
    "psd": "patternstandarddeviation",
    "vfi": "visualfieldindex",
    "duration_s": "duration testduration",
    "false_positive_pct": "falsepositive falsepositives falsepos falseposrate fp fpr",
    "false_negative_pct": "falsenegative falsenegatives falseneg falsenegrate fn fnr",
    "fixation_loss_pct": "fixationloss fixationlosses fl",
    "acuity_logmar": "logmar",
    "stimulus_size": "stimulus",
}
_NAMES = {name.replace("_", ""): name for name in (*DETAILS, *MEASURES)}
_OTHER_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
# These give way to any other title of the same column. Beside a rate, "false pos" is a count.
_RANKS = {
    **dict.fromkeys(("fieldsize", "meandefect", "falseposrate", "falsenegrate", "fpr", "fnr"), 2),
    **dict.fromkeys(("falsepos", "falseneg"), 3),
}
_POINT = re.compile(r"(s|sens|sensitivity|td)([0-9]{1,3})")
_UNIT = re.compile(r"(.+?)[(\[](.*)[)\]]\W*", re.DOTALL)
# The release's own deviations rest on other norms than Isopter's, so only its sensitivities are read.
_UWHVF_MARK = "timefrombaseline"
_UWHVF_COLUMNS = re.compile(r"patid|gender|eye|age|sens[0-9]+")


class TableError(IsopterError):
    """A table cannot be read at all."""


class Header(Struct):
    widths: range  # from the last named column to the last of all
    uwhvf: bool
    places: dict[str, int] = {}  # of the details and measures
    points: dict[Layer, list[int | None]] = {}  # where point 1, point 2... are
    units: dict[str, str] = {}
    ignored: list[str] = []
    unread: dict[str, int] = {}  # the places of those among them that are not remarks
    defects: bool = False  # its MD is a mean defect

    def missing(self) -> list[str]:
        needed = ("patient_id", "eye", "age" if self.uwhvf else "date")
        measured = self.points or self.places.keys() & MEASURES.keys()
        absent = [name for name in needed if name not in self.places]
        return absent if measured else [*absent, "a measurement such as md or s1"]


def read_header(cells: Sequence[str]) -> Header | None:
    """The header, if this row names at least two of the columns that Isopter reads."""
    titles = [unicodedata.normalize("NFKC", cell).strip() for cell in cells]
    uwhvf = {_UWHVF_MARK, "patid"} <= set(map(_squashed, titles))
    claims: dict[str, list[tuple[int, int, str]]] = {}
    for place, title in enumerate(titles):
        if (meaning := _meaning(title)) and (not uwhvf or _UWHVF_COLUMNS.fullmatch(_squashed(title))):
            name, unit, rank = meaning
            claims.setdefault(name, []).append((rank, place, unit))
    if len(claims) < 2:
        return None

    named = max(number for number, title in enumerate(titles, 1) if title)
    header = Header(widths=range(named, len(titles) + 1), uwhvf=uwhvf)
    used = set()
    for name, rivals in claims.items():
        (rank, place, unit), *others = sorted(rivals)
        if others and others[0][0] == rank:
            raise TableError(
                f"two columns hold {name}, {titles[place]!r} and {titles[others[0][1]]!r}: rename one"
            )
        used.add(place)
        if unit:
            header.units[name] = unit
        if point := _POINT.fullmatch(name):
            _place_point(header, point[1], int(point[2]), place)
        else:
            header.places[name] = place
    header.ignored = [title for place, title in enumerate(titles) if title and place not in used]
    if not uwhvf:
        rest = ((title, place) for place, title in enumerate(titles) if title and place not in used)
        header.unread = {title: place for title, place in rest if not hints.is_remark(title)}
    header.defects = "md" in header.places and "defect" in titles[header.places["md"]].lower()
    return header


def _squashed(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.lower())


def _meaning(title: str) -> tuple[str, str, int] | None:
    """The column's name, the unit in its title, and its rank among titles: 0 for the name itself."""
    readings = [(title, "")]
    if bracketed := _UNIT.fullmatch(title):
        readings.append((bracketed[1], bracketed[2].strip()))
    if suffixed := re.fullmatch(r"(.+)[ _](db|um|μm|mm ?hg)", title, re.IGNORECASE):
        readings.append((suffixed[1], suffixed[2]))
    for text, unit in readings:
        word = _squashed(text)
        if point := _POINT.fullmatch(word):
            return f"{'td' if point[1] == 'td' else 's'}{int(point[2])}", unit, 0
        if name := _NAMES.get(word) or _OTHER_NAMES.get(word):
            return name, unit, 0 if word in _NAMES else _RANKS.get(word, 1)
    return None


def _place_point(header: Header, prefix: str, number: int, place: int) -> None:
    if number == 0:
        raise TableError(f"there is a column {prefix}0, but points are numbered from 1")
    layer = next(layer for layer, known in PREFIXES.items() if known == prefix)
    places = header.points.setdefault(layer, [])
    places += [None] * (number - len(places))
    places[number - 1] = place
