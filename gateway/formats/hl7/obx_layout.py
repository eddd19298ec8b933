"""An order's layout: what each of its OBXs means, worked out from their FIELDS and never from a value."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from msgspec import Struct

from gateway.formats.hl7.errors import Error, ObxFault
from gateway.formats.hl7.mapping import IGNORE, LAYERS, Grouping, Mapping, Meaning, place
from gateway.formats.hl7.message import component
from gateway.formats.hl7.vocabulary import Coded, Entry, Term, Vocabulary
from gateway.record.findings import Layer, NamedTest, TestedPlace, Unreadable
from gateway.terminology import hints, units
from ml.clinical.exams import MEASURES, Eye, Kind

# The fields of an OBX that say what its value is: code, sub-id, unit, status, method, device and site.
FIELDS = (3, 4, 6, 11, 17, 18, 20)
# OBX-11, table 0085.
CORRECTING = frozenset("CAB")
PROVISIONAL = frozenset("PRS")
CONFIRMING = frozenset("UV")
DELETING = frozenset("DWX")
_NO_RESULT = frozenset("INO")
_STATUSES = CORRECTING | PROVISIONAL | CONFIRMING | DELETING | _NO_RESULT | {"F", ""}
FEWEST_GRID_POINTS = 40  # this many OBXs of one family are a field's points
_LONGEST_CELL = 1000


class Obx(Struct):
    index: int
    meaning: Meaning
    kind: Kind | None  # None where it is no measurement
    status: str
    sub_id: str
    unit: str
    eye: Eye | None = None
    place: TestedPlace | None = None  # as sent
    number: int | None = None
    device: str = ""
    method: NamedTest = NamedTest()  # what OBX-17 says of the test
    unsigned: bool = False  # a deviation under a local code, which the mapping gives no scale


class ObxLayout:
    """`columns` are those of FIELDS, and then that in which the mapping finds the eye, if there is one."""

    def __init__(self, columns: Sequence[Sequence[str]], mapping: Mapping, vocabulary: Vocabulary) -> None:
        self._mapping, self._vocabulary = mapping, vocabulary
        self.rows: list[Obx] = []
        self.ignored: dict[int, str] = {}
        self.unknown: list[int] = []  # ignored, with nothing to show that they are harmless
        self.titles: dict[int, str] = {}  # of those among them that are not remarks
        self.fault: ObxFault | None = None  # matters only if the order is about eyes
        self.about_eyes = self.awaited = False
        self._families: Counter[str] = Counter()
        for index, cells in enumerate(zip_longest(*columns, fillvalue="")):
            entry = vocabulary.entry(cells[0][:_LONGEST_CELL])
            try:
                if entry.term is None:
                    self._unknown(index, entry, cells[1])
                elif entry.term.meaning.name == IGNORE:
                    self.ignored[index] = "the mapping ignores this code"
                else:
                    self._add(index, entry.coded, entry.term, *(cell[:_LONGEST_CELL] for cell in cells[1:]))
            except ObxFault as fault:
                self.fault = self.fault or fault.with_traceback(None)
        self.descriptors = [row.index for row in self.rows if row.kind is None]

    def _unknown(self, index: int, entry: Entry, sub_id: str) -> None:
        self.ignored[index] = "the code is neither standard nor in the mapping"
        self.about_eyes |= entry.telling
        if entry.hint in (IGNORE, "device"):
            return
        self.unknown.append(index)
        code = entry.coded.texts[0] if entry.coded.texts else ""
        if not hints.is_remark(title := " ".join(entry.coded.names) or code):
            self.titles[index] = title
        family = code.rstrip("0123456789+-_,. ")
        self._families[family] += (family != code and bool(family)) or bool(place(sub_id))
        # A luminance holds the exam only if it is not the usual one, which its value will show.
        harmful = entry.hint and not (entry.hint == "max_luminance" and index in self.titles)
        if harmful or self._families[family] == FEWEST_GRID_POINTS:
            guess = entry.hint or "a point"
            cause = f"the code {code[:40]!r} is not mapped, and may be {guess}; map or ignore it"
            raise ObxFault(index, 3, cause, Error.TABLE_VALUE_NOT_FOUND)

    def _add(self, index: int, coded: Coded, term: Term, *cells: str) -> None:
        sub_id, unit, status, method, device, site, *mapped = cells
        meaning, name = term.meaning, term.meaning.name
        kind = MEASURES[name].kind if name in MEASURES else Kind.FIELD if name in LAYERS else None
        unit = component(unit) or component(unit, 2) or meaning.unit
        row = Obx(index, meaning, kind, status=status.strip().upper(), sub_id=component(sub_id), unit=unit)
        self.about_eyes |= name in LAYERS or (name in MEASURES and not MEASURES[name].generic)
        if row.status in _NO_RESULT:
            self.ignored[index], self.awaited = "it has no result yet", True
            return
        if row.status not in _STATUSES:
            raise ObxFault(index, 11, f"{status[:40]!r} is not a result status", Error.TABLE_VALUE_NOT_FOUND)
        if name != "eye":
            row.eye = meaning.eye
            usual = (3, "^" + " ".join(coded.names)), (4, sub_id), (20, site)
            for field, raw in *usual, *((0, text) for text in mapped):
                self._read_eye(row, field, raw)
        if device:
            row.device = " ".join(filter(None, (component(device), component(device, 2))))[:200]
        if method and kind is Kind.FIELD:
            row.method = self._vocabulary.method(method)
        if name in ("md", Layer.TOTAL_DEVIATION) and "scale" not in meaning.model_fields_set:
            if hints.names_a_defect(" ".join(coded.names)):
                cause = "a defect is positive for loss; map this code with a scale of -1, or 1 if it is not"
                raise ObxFault(index, 3, cause)
            row.unsigned = not self._vocabulary.is_standard(coded)
        if name in LAYERS:
            self._locate(row, term)
        self.rows.append(row)

    def _read_eye(self, row: Obx, field: int, raw: str) -> None:
        """Take the eye that one field names. Field 0 stands for a field that the mapping lists."""
        try:
            named = self._vocabulary.eyes(raw, field in (0, 20)) if raw else ()
        except Unreadable as cause:
            raise ObxFault(row.index, field or 3, cause) from None
        if len(named) > 1 or (named and row.eye not in (None, named[0])):
            raise ObxFault(row.index, field or 3, "the OBX names both the right and the left eye")
        row.eye = named[0] if named else row.eye

    def _locate(self, row: Obx, term: Term) -> None:
        try:
            units.require_decibels(row.unit if abs(row.meaning.scale) == 1 else "")
        except Unreadable as cause:
            raise ObxFault(row.index, 6, cause) from None
        row.place, row.number = term.place or place(row.sub_id), term.number
        grouped = self._mapping.eye.grouping is Grouping.SUB_ID
        if not (row.place or grouped or row.number is not None) and row.sub_id.isdecimal():
            row.number = int(row.sub_id[:9]) if self._mapping.points.order else None
        if row.number is not None and self._mapping.points.order is None:
            raise ObxFault(row.index, 3, "the points are numbered, and the mapping gives no points.order")
