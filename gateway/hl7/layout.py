"""What each OBX of an order means, worked out from everything but its value.

A sender repeats a few layouts all day, so a layout is worked out once and only the values are read each time.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date
from itertools import zip_longest
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from gateway import codes, units, words
from gateway.findings import Layer, TestedPlace, Unreadable
from gateway.hl7 import hints
from gateway.hl7.errors import Error
from gateway.hl7.mapping import IGNORE, Grouping, Mapping, Meaning, place
from gateway.hl7.message import MAX_FIELD, component
from gateway.hl7.vocabulary import Coded, Term, Vocabulary
from ml.clinical.exams import MEASURES, Eye, Kind, Strategy

# OBX-11, table 0085.
CORRECTING = frozenset("CAB")
PROVISIONAL = frozenset("PRS")
CONFIRMING = frozenset("UV")
DELETING = frozenset("DWX")
_NO_RESULT = frozenset("INO")
_STATUSES = CORRECTING | PROVISIONAL | CONFIRMING | DELETING | _NO_RESULT | {"F", ""}
# Fewer unknown OBXs of one family than this are extras; more are a field's points.
_A_GRID = 40


class Shape(NamedTuple):
    """The columns of an order's OBXs that say what the values are. A column that none has is empty."""

    code: tuple[str, ...]
    sub_id: tuple[str, ...]
    unit: tuple[str, ...]
    status: tuple[str, ...]
    method: tuple[str, ...]
    device: tuple[str, ...]
    site: tuple[str, ...]
    mapped_site: tuple[str, ...]  # the OBX field in which the mapping finds the eye


class Row(Struct):
    index: int
    meaning: Meaning
    status: str
    sub_id: str
    unit: str
    eye: Eye | None = None
    place: TestedPlace | None = None  # as sent
    number: int | None = None
    device: str = ""
    strategy: Strategy | None = None

    @property
    def kind(self) -> Kind | None:
        name = self.meaning.name
        return MEASURES[name].kind if name in MEASURES else Kind.FIELD if name in tuple(Layer) else None


class Misfit(Unreadable):
    """An Unreadable at one OBX of an order, counted from 0."""

    def __init__(self, index: int, field: int, cause: object, code: Error = Error.DATA_TYPE_ERROR) -> None:
        super().__init__(str(cause))
        self.index, self.field, self.code = index, field, code


class Series(Struct):
    """Points of one layer that are sent one to an OBX, all by place or all by number."""

    layer: Layer
    scale: float
    rows: list[Row]
    pick: Callable[[Sequence[str]], tuple[str, ...]]
    places: tuple[TestedPlace, ...]


class Part:
    """The rows that make one exam."""

    def __init__(self, eye: Eye | None, day: date | None, rows: list[Row]) -> None:
        self.eye, self.day, self.rows = eye, day, rows
        measured = [row for row in rows if row.kind]
        self.worded = [row for row in rows if not row.kind and row.meaning.name != "eye"]
        self.measures = [row for row in measured if row.meaning.name in MEASURES]
        points = [row for row in measured if row.meaning.name not in MEASURES]
        self.lists = [row for row in points if row.place is None and row.number is None]
        series: dict[tuple[str, float, bool], list[Row]] = {}
        for row in points:
            if row.place or row.number is not None:
                series.setdefault((row.meaning.name, row.meaning.scale, not row.place), []).append(row)
        self.series = [_series(alike) for alike in series.values()]
        self.is_field = any(row.kind is Kind.FIELD for row in measured)
        self.statuses = frozenset(row.status for row in rows)
        self.gone = [row for row in rows if row.status in DELETING]
        # One deleted value is a correction. The eye, or a whole grid, takes the exam with it.
        self.all_gone = bool(self.gone) and all(row.status in DELETING for row in measured)
        self.withdrawn = any(row.meaning.name == "eye" and row.status in "DW" for row in self.gone) or (
            self.all_gone and ("W" in self.statuses or bool(self.lists) or len(points) >= _A_GRID)
        )
        self.device = next((row.device for row in rows if row.device), None)
        self.strategy = next((row.strategy for row in rows if row.strategy), None)


def _series(rows: list[Row]) -> Series:
    first = rows[0]
    # A slice, since an itemgetter of one index gives no tuple.
    indices = [row.index for row in rows] if len(rows) > 1 else [slice(first.index, first.index + 1)]
    places = tuple(row.place for row in rows if row.place)
    return Series(Layer(first.meaning.name), first.meaning.scale, rows, itemgetter(*indices), places)


class Layout:
    def __init__(self, shape: Shape, mapping: Mapping, vocabulary: Vocabulary) -> None:
        self._mapping, self._vocabulary = mapping, vocabulary
        self.rows: list[Row] = []
        self.ignored: dict[int, str] = {}
        self.unknown: list[int] = []  # ignored, with nothing to show that they are harmless
        self.misfit: Misfit | None = None  # matters only if the order is about eyes
        self.about_eyes = False
        families: Counter[str] = Counter()
        terms: dict[str, tuple[Coded, Term | None]] = {}
        for index, cells in enumerate(zip_longest(*shape, fillvalue="")):
            code = cells[0][:MAX_FIELD]
            if code not in terms:
                coded = Coded.of(code)
                terms[code] = coded, vocabulary.term(coded)
            coded, term = terms[code]
            try:
                if term is None:
                    self._unknown(index, coded, cells[1], families)
                elif term.meaning.name == IGNORE:
                    self.ignored[index] = "the mapping ignores this code"
                else:
                    self._add(index, coded, term, *(cell[:MAX_FIELD] for cell in cells[1:]))
            except Misfit as misfit:
                self.misfit = self.misfit or misfit
        self.eye_rows = [row for row in self.rows if row.meaning.name == "eye"]
        self._parts: dict[tuple[object, ...], list[Part]] = {}

    def _unknown(self, index: int, coded: Coded, sub_id: str, families: Counter[str]) -> None:
        self.ignored[index] = "the code is neither standard nor in the mapping"
        code = coded.texts[0] if coded.texts else ""
        hint, telling = hints.meaning(code, " ".join(coded.names))
        self.about_eyes |= telling
        if hint in (IGNORE, "device"):
            return
        self.unknown.append(index)
        if hint:
            cause = f"the code {code[:40]!r} is not mapped, and may be {hint}; map it or ignore it"
            raise Misfit(index, 3, cause, Error.TABLE_VALUE_NOT_FOUND)
        family = code.rstrip("0123456789+-_,. ")
        families[family] += family != code or bool(place(sub_id))
        if families[family] == _A_GRID:
            cause = (
                f"the code {code[:40]!r} and its like are not mapped, and may be points; map or ignore them"
            )
            raise Misfit(index, 3, cause, Error.TABLE_VALUE_NOT_FOUND)

    def _add(self, index: int, coded: Coded, term: Term, *cells: str) -> None:
        sub_id, unit, status, method, device, site, mapped_site = cells
        meaning = term.meaning
        unit = component(unit) or component(unit, 2) or meaning.unit
        row = Row(index, meaning, status.strip().upper(), component(sub_id), unit)
        self.about_eyes |= row.kind is not None and meaning.name != "duration_s"
        if row.status in _NO_RESULT:
            self.ignored[index] = "it has no result yet"
            return
        if row.status not in _STATUSES:
            raise Misfit(index, 11, f"{status[:40]!r} is not a result status", Error.TABLE_VALUE_NOT_FOUND)
        if meaning.name != "eye":
            row.eye = self._eye(
                index, meaning, {3: "^".join(["", *coded.names]), 4: sub_id, 20: site}, mapped_site
            )
        row.device = " ".join(filter(None, (component(device), component(device, 2))))[:200]
        if method and row.kind is Kind.FIELD:
            named = Coded.of(method)
            known = [*map(codes.STRATEGIES.get, named.codes), *map(words.strategy, named.texts)]
            row.strategy = next(filter(None, known), None)
        if meaning.name in tuple(Layer):
            self._locate(row, term)
        self.rows.append(row)

    def _eye(self, index: int, meaning: Meaning, fields: dict[int, str], mapped_site: str) -> Eye | None:
        eye = meaning.eye
        for field, raw in (*fields.items(), (0, mapped_site)):
            try:
                named = self._vocabulary.eyes(raw, mapped=field in (0, 20)) if raw else ()
            except Unreadable as cause:
                raise Misfit(index, field or 3, cause) from None
            if len(named) > 1 or (named and eye not in (None, named[0])):
                raise Misfit(index, field or 3, "the OBX names both the right and the left eye")
            eye = named[0] if named else eye
        return eye

    def _locate(self, row: Row, term: Term) -> None:
        try:
            units.require_decibels(row.unit if abs(row.meaning.scale) == 1 else "")
        except Unreadable as cause:
            raise Misfit(row.index, 6, cause) from None
        row.place, row.number = term.place or place(row.sub_id), term.number
        grouped = self._mapping.eye.grouping is Grouping.SUB_ID
        if not (row.place or grouped or row.number is not None) and row.sub_id.isdecimal():
            row.number = int(row.sub_id[:9]) if self._mapping.points.order else None
        if row.number is not None and self._mapping.points.order is None:
            raise Misfit(row.index, 3, "the points are numbered, and the mapping gives no points.order")

    def parts(
        self, order_eyes: tuple[Eye, ...], stated: tuple[tuple[Eye, ...], ...], days: tuple[date | None, ...]
    ) -> list[Part]:
        """The order's exams, given the eyes that it names, those of `eye_rows`, and each OBX's day."""
        known = self._parts.get((order_eyes, stated, days))
        if known is None:
            known = self._divide(order_eyes, stated, days)
            if not days and len(stated) <= 2:  # so there are few to keep
                self._parts[order_eyes, stated, days] = known
        return known

    def _divide(
        self, order_eyes: tuple[Eye, ...], stated: tuple[tuple[Eye, ...], ...], days: tuple[date | None, ...]
    ) -> list[Part]:
        eyes = self._eye_of_each_row(order_eyes, stated)
        sides = {kind: {eyes[row.index] for row in self.rows if row.kind is kind} - {None} for kind in Kind}
        both = len(order_eyes) > 1 or any(len(named) > 1 for named in stated)
        exams: dict[tuple[Eye | None, date | None], list[Row]] = {}
        for row in self.rows:
            if row.kind is None:
                continue
            eye = eyes[row.index]
            # A signal strength belongs with the RNFL beside it, but an MD not with a pressure.
            if eye is None and len(sides[row.kind]) == 1 and row.kind is Kind.OCT and not both:
                (eye,) = sides[row.kind]
            if eye is None and (both or any(sides.values())):
                raise Misfit(
                    row.index, 3, "the OBX does not say which eye it is of", Error.REQUIRED_FIELD_MISSING
                )
            exams.setdefault((eye, days[row.index] if days else None), []).append(row)
        if not exams:
            named = {eyes[row.index] for row in self.rows} or {
                order_eyes[0] if len(order_eyes) == 1 else None
            }
            exams = {(eye, None): [] for eye in sorted(named - {None}, key=str) or [None]}
        shared = [row for row in self.rows if row.kind is None]
        for (eye, _), rows in exams.items():
            # A pattern that is named once must not make a field of the other eye's pressure.
            field = len(exams) == 1 or not rows or any(row.kind is Kind.FIELD for row in rows)
            rows += [
                row
                for row in shared
                if eyes[row.index] in (None, eye) and (field or row.meaning.name in ("eye", "device"))
            ]
        return [Part(eye, day, rows) for (eye, day), rows in exams.items()]

    def _eye_of_each_row(
        self, order_eyes: tuple[Eye, ...], stated: tuple[tuple[Eye, ...], ...]
    ) -> dict[int, Eye | None]:
        grouping = self._mapping.eye.grouping
        said = {
            row.index: named[0] for row, named in zip(self.eye_rows, stated, strict=True) if len(named) == 1
        }
        groups, section = {}, ""
        for row in self.rows:
            section = str(row.index) if row.meaning.name == "eye" else section
            groups[row.index] = {Grouping.SECTIONS: section, Grouping.SUB_ID: row.sub_id}.get(grouping, "")
        by_group: dict[str, set[Eye]] = {}
        for index, eye in said.items():
            by_group.setdefault(groups[index], set()).add(eye)
        eyes = {}
        for row in self.rows:
            named = {*by_group.get(groups[row.index], ()), *(order_eyes if len(order_eyes) == 1 else ())}
            named |= {row.eye} if row.eye else set()
            if len(named) > 1:
                field = 5 if row.meaning.name == "eye" else 3
                raise Misfit(row.index, field, "the exam names both the right and the left eye")
            eyes[row.index] = named.pop() if named else None
        return eyes
