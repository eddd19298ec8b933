"""One row of a table, from its stored form to facts."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from typing import TypeVar

import msgspec
from msgspec import Struct

from gateway.formats.tables import cells
from gateway.formats.tables.cells import DateOrder
from gateway.formats.tables.columns import DETAILS, PREFIXES
from gateway.record.facts import UNDATED, ExamReport, Status, Unread
from gateway.record.findings import (
    DEFAULT_PATTERN,
    EARLIEST_EXAM,
    PATTERN_BY_SIZE,
    Findings,
    Layer,
    Unreadable,
    as_tested,
    is_possible_exam_day,
    kind_of,
)
from gateway.record.identity import Authorities, Person, stable_id
from gateway.record.messages import Problem, Reading
from gateway.settings import Settings
from gateway.terminology import hints, synonyms, units
from ml.clinical.exams import MEASURES, Exam, Eye, Kind
from ml.clinical.grids import Pattern

T = TypeVar("T")

SENDER = "table"
_WITHDRAWN = {"final": False, "corrected": False, "withdrawn": True}


class Row(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A row's stored form: its cells as text, and what only the whole table could tell about them."""

    cells: dict[str, str]
    points: dict[Layer, list[str]] = {}
    units: dict[str, str] = {}
    date_order: DateOrder | None = None
    estimated_birth: date | None = None  # one for each patient, from the age at their earliest row
    repeat: bool = False  # the table has another test of this eye at the same time
    revised: datetime | None = None  # when it was imported in place of an earlier row
    partial: bool = False  # it lacks columns that the earlier row had, whose values stand
    fault: str = ""  # why its cells may be under the wrong titles
    late_id: bool = False  # its patient number comes after its eye or date, so it may have shifted unseen
    unread: dict[str, str] = {}  # by title, the cells of other columns that may change what a field is
    unsigned: bool = False  # the table's Octopus MDs look like mean defects
    defect: bool = False  # its MD was sent as a mean defect, and has had its sign changed

    def kind(self) -> Kind | None:
        if any(map(any, self.points.values())):
            return Kind.FIELD
        return kind_of(name for name, text in self.cells.items() if text and name in MEASURES)

    def values(self) -> dict[str, float | str]:
        """The filled cells by column, the same however their numbers are spelt."""
        texts = self.cells | {
            f"{PREFIXES[layer]}{number}": text
            for layer, texts in self.points.items()
            for number, text in enumerate(texts, 1)
        }
        return {name: _value(text) for name, text in texts.items() if text}

    def pattern(self) -> Pattern | None:
        """As far as it is plain to see. The reader says what is wrong with it."""
        with suppress(Unreadable):
            if text := self.cells.get("pattern"):
                return cells.pattern(text)
            return next((PATTERN_BY_SIZE.get(len(texts)) for texts in self.points.values()), None)
        return None

    def measurements(self) -> list[tuple[str, float | str]]:
        return sorted(item for item in self.values().items() if item[0] not in DETAILS)


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Row).decode


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._authorities = Authorities(settings)
        self._zone = settings.timezone

    def read(self, body: bytes) -> Reading:
        try:
            row = decode(body)
        except (msgspec.MsgspecError, UnicodeError) as error:
            return Reading(SENDER, type="row", problems=[Problem("", f"this is not a stored row: {error}")])
        reader = _RowReader(row)
        findings = Findings(reader.need("eye", _eye))
        clock = self._date(reader, findings)
        number = reader.need("patient_id", cells.patient_number)
        reader.measures(findings)
        person = reader.person(findings.day)
        withdrawn = reader.take("exam_status", _withdrawn)
        problems = [Problem("", row.fault)] if row.fault else reader.problems
        reading = Reading(SENDER, type="row", problems=problems)
        # A footnote has words where the patient number goes, and a shifted row may have anything there.
        if number and (findings.eye or findings.day) and not (row.fault and row.late_id):
            patient = self._authorities.identify(row.cells.get("authority"), number)
            test = findings.pattern or row.kind()
            name = findings.eye, findings.day, clock, test, row.repeat and row.measurements()
            key = f"TABLE|{stable_id(patient.id, *name)}"
            at = row.revised or UNDATED
            if not problems and (exam := reader.exam(findings)):
                whole = not (withdrawn or row.partial)
                report = ExamReport(
                    patient=patient,
                    person=person,
                    at=at,
                    reported=row.revised,
                    key=key,
                    exact_key=True,
                    status=Status.WITHDRAWN if withdrawn else Status.FINAL,
                    exam=exam if whole else None,
                    patch=None if whole else findings,
                )
                reading.facts = [report]
            else:
                reading.facts = [Unread(patient=patient, at=at, key=key, eye=findings.eye, day=findings.day)]
        return reading

    def _date(self, reader: "_RowReader", findings: Findings) -> time | None:
        """Date the findings. The time of day tells two tests apart even where its zone is unknown."""
        moment = reader.need("date", lambda text: cells.moment(text, reader.row.date_order))
        clock = reader.take("time", cells.clock)
        if moment is None:
            return None
        if clock is not None:
            moment = datetime.combine(moment, clock)
        if not is_possible_exam_day(moment.date()):
            reader.refuse("date", f"{moment.date()} is in the future or before {EARLIEST_EXAM.year}")
            return None
        findings.day = moment.date()
        # Spreadsheets and databases write a bare date as midnight.
        if moment.time() == time():
            return None
        if self._zone:
            moment = moment.astimezone(self._zone) if moment.tzinfo else moment.replace(tzinfo=self._zone)
            findings.day = moment.date()
        if moment.tzinfo:
            findings.time = datetime.fromisoformat(moment.isoformat())
        return moment.time()


class _RowReader:
    """A row being read. Every cell is tried, so that one run lists all that is wrong with it."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.problems: list[Problem] = []

    def refuse(self, column: str, cause: object) -> None:
        self.problems.append(Problem(f"column {column}", str(cause)))

    def take(self, column: str, read: Callable[[str], T]) -> T | None:
        if not (text := self.row.cells.get(column)):
            return None
        try:
            if "\N{REPLACEMENT CHARACTER}" in text:
                raise Unreadable("the text is not UTF-8; give its encoding, such as --encoding cp1252")
            return read(text)
        except Unreadable as error:
            self.refuse(column, error)
            return None

    def need(self, column: str, read: Callable[[str], T]) -> T | None:
        if not self.row.cells.get(column):
            self.refuse(column, "it is empty")
        return self.take(column, read)

    def exam(self, findings: Findings) -> Exam | None:
        try:
            exam = findings.exam()
        except Unreadable as error:
            self.problems.append(Problem("", str(error)))
            return None
        for title, text in self.row.unread.items():
            try:
                hints.check_unread(findings, title, text, bool(self.row.cells.get("pattern")))
            except Unreadable as error:
                self.refuse(title, f"{error}; give the column a title that Isopter reads, or remove it")
        return None if self.problems else exam

    def person(self, day: date | None) -> Person:
        order = self.row.date_order
        born = day and self.take("birth_date", lambda text: cells.birth_date(text, order, day.year))
        estimate = None
        if not born:
            self.take("age", cells.age)
            estimate = self.row.estimated_birth
        return Person(
            family=self.take("family_name", str),
            given=self.take("given_name", str),
            birth_date=born or estimate,
            birth_date_estimated=estimate is not None,
            sex=self.take("sex", synonyms.sex),
        )

    def measures(self, findings: Findings) -> None:
        row = self.row
        findings.device = self.take("device", str)
        for name, text in row.cells.items():
            if text and name in MEASURES:
                try:
                    if (value := cells.measure(name, text, row.units.get(name, ""))) is not None:
                        findings.state(name, value)
                except Unreadable as error:
                    self.refuse(name, error)
        # A pattern that was filled down a whole column does not make a field of an OCT row.
        if row.kind() is not Kind.FIELD:
            return
        findings.listed, findings.unsigned = any(map(any, row.points.values())), row.unsigned
        findings.pattern = self.take("pattern", cells.pattern)
        if row.cells.get("pattern") and findings.pattern is None:
            return
        self.take(
            "pattern", lambda text: findings.state_test(synonyms.named_test(text)._replace(pattern=None))
        )
        self.take("strategy", lambda text: findings.state_test(synonyms.stated_strategy(text)))
        for layer, texts in row.points.items():
            if any(texts):
                self._points(findings, layer, texts)
        findings.pattern = findings.pattern or DEFAULT_PATTERN

    def _points(self, findings: Findings, layer: Layer, texts: list[str]) -> None:
        prefix = PREFIXES[layer]
        try:
            pattern = findings.pattern = findings.pattern or _pattern_by_size(texts)
            places = as_tested(pattern, findings.eye or Eye.OD)
            if len(texts) < len(places) or any(texts[len(places) :]):
                raise Unreadable(
                    f"a {pattern} runs from {prefix}1 to {prefix}{len(places)}, the blind spot included,"
                    f" but here the points end at {prefix}{_last(texts)}"
                )
        except Unreadable as error:
            self.refuse("pattern", error)
            return
        texts = texts[: len(places)]
        try:
            units.require_decibels(self.row.units.get(f"{prefix}1", ""))
            findings.add_points(layer, places, list(map(cells.point, texts)))
        except Unreadable as error:
            self.refuse(f"{prefix}{_first_bad(layer, texts)}", error)


def _value(text: str) -> float | str:
    value = cells.decimal(text)
    return text if value is None else value


def _eye(text: str) -> Eye:
    if eye := synonyms.eye(text):
        return eye
    raise Unreadable(f"{text[:40]!r} is not an eye; write OD or OS, right or left")


def _withdrawn(text: str) -> bool:
    if text.lower() not in _WITHDRAWN:
        raise Unreadable(f"{text[:40]!r} is not final, corrected or withdrawn")
    return _WITHDRAWN[text.lower()]


def _last(texts: list[str]) -> int:
    return next(number for number in range(len(texts), 0, -1) if texts[number - 1])


def _pattern_by_size(texts: list[str]) -> Pattern:
    if len(texts) not in PATTERN_BY_SIZE:
        raise Unreadable(f"no pattern has {len(texts)} points; a 24-2 has 54, the blind spot included")
    if not texts[-1] and any(_last(texts) <= size < len(texts) for size in PATTERN_BY_SIZE):
        raise Unreadable("the points could be of more than one pattern; add a pattern column")
    return PATTERN_BY_SIZE[len(texts)]


def _first_bad(layer: Layer, texts: list[str]) -> int:
    for number, text in enumerate(texts, 1):
        try:
            Findings().add_points(layer, [(0, 0)], [cells.point(text)])
        except Unreadable:
            return number
    return 1
