"""A table as messages, one for each row. A first pass learns what no single row can tell."""

import codecs
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from gateway.formats.tables import cells
from gateway.formats.tables.cells import AmbiguousDate, DateOrder
from gateway.formats.tables.columns import TableError
from gateway.formats.tables.reader import Row, encode
from gateway.formats.tables.rows import ONE_CELL_OVER, UWHVF, Notify, rows
from gateway.formats.tables.sheets import Cells, sheets
from gateway.record import field_scales, point_order
from gateway.record.findings import DEFAULT_PATTERN, Layer, Unreadable
from gateway.record.identity import birth_from_age
from gateway.settings import Settings
from gateway.terminology import synonyms
from ml.clinical.exams import DAYS_PER_YEAR, MEASURES, Eye, Kind
from ml.clinical.grids import GRIDS, Pattern

_PERCENTAGES = [name for name, measure in MEASURES.items() if measure.unit == "%"]
_UWHVF_START = date(2000, 1, 3)
_eyes = lru_cache(maxsize=256)(synonyms.eyes)
Sheets = Callable[[], Iterable[tuple[str, Cells | None]]]


class Percentages(StrEnum):
    FRACTIONS = "fractions"  # 0.03 is 3%
    POINTS = "points"  # 0.03 is 0.03%


class Spelling(Struct, frozen=True):
    """What the user says of a table, where the table itself does not."""

    encoding: str = "utf-8-sig"
    date_order: DateOrder | None = None
    percentages: Percentages | None = None
    authority: str | None = None

    @classmethod
    def of(
        cls, encoding: str, date_order: str | None, percentages: str | None, authority: str | None = None
    ) -> "Spelling":
        try:
            name = codecs.lookup(encoding).name
            return cls(
                "utf-8-sig" if name == "utf-8" else name,
                DateOrder(date_order) if date_order else None,
                Percentages(percentages) if percentages else None,
                authority,
            )
        except LookupError:
            raise TableError(f"{encoding!r} is not an encoding, such as cp1252 or utf-16") from None


def split(path: Path, settings: Settings, spelling: Spelling, notify: Notify) -> Iterator[tuple[str, bytes]]:
    """Where each row is, and its body. Raises TableError before the first row if the table is ambiguous."""
    return split_sheets(lambda: sheets(path, spelling.encoding), settings, spelling, notify)


def split_sheets(
    read: Sheets, settings: Settings, spelling: Spelling, notify: Notify
) -> Iterator[tuple[str, bytes]]:
    survey = _Survey(spelling)
    for where, row in rows(read(), notify):
        survey.add(where, row)
    survey.settle(notify)
    authority = spelling.authority or settings.default_authority
    for number, (where, row) in enumerate(rows(read(), lambda notice: None)):
        survey.complete(number, row)
        row.cells["authority"] = row.cells.get("authority") or authority
        yield where, encode(row)


def _patient(row: Row) -> tuple[str, str]:
    return row.cells.get("authority", "").upper(), row.cells.get("patient_id", "").removesuffix(".0")


class _Survey:
    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._order = spelling.date_order
        self._dates: dict[str, dict[str, str]] = {"date": {}, "birth_date": {}}  # each, and where first met
        self._visits: list[tuple[tuple[str, str], str, str, int, int]] = []
        self._fractions: dict[str, str] = {}  # percentage columns, and a value of each that looks like one
        self._whole: set[str] = set()  # percentage columns with a value above 1
        self._sexes: set[str] = set()
        # One row may not show its order of points or its sign, where the table as a whole does.
        self._sides: dict[tuple[Pattern, tuple[Eye, ...]], list[point_order.Side | None]] = defaultdict(list)
        self._disordered: set[tuple[Pattern, tuple[Eye, ...]]] = set()
        self._octopus_mds: list[float] = []
        self._unsigned = False
        self._turned_mds: list[float] = []
        self._births: dict[tuple[str, str], date] = {}
        self._first_ages: dict[tuple[str, str], float] = {}
        self._repeats: set[int] = set()
        self._all_over = True  # some exports end every row with a separator, but not the header

    def add(self, where: str, row: Row) -> None:
        self._all_over &= row.fault == ONE_CELL_OVER
        said = row.cells if row.fault in ("", ONE_CELL_OVER) else {}
        for column, met in self._dates.items():
            if text := said.get(column):
                met.setdefault(text, where)
        if text := said.get("sex"):
            self._sexes.add(text)
        if said:
            with suppress(Unreadable):
                self._add_field(row)
        for name in _PERCENTAGES:
            if name in said and name not in self._whole and (value := cells.decimal(said[name])):
                if value > 1:
                    self._whole.add(name)
                elif value < 1 or name == "vfi":
                    self._fractions.setdefault(name, f"{where}, column {name}: {said[name]}")
        content = hash((*map(tuple, row.points.values()), *(said.get(n) for n in said if n in MEASURES)))
        test = _test(row.kind(), row.cells["eye"], said.get("time"), said.get("pattern"))
        self._visits.append((_patient(row), said.get("date", ""), said.get("age", ""), test, content))

    def _add_field(self, row: Row) -> None:
        pattern, md = row.pattern(), row.cells.get("md")
        if md and row.defect:
            self._turned_mds.append(cells.measure("md", md, "") or 0.0)
        elif md and field_scales.is_octopus(pattern, row.cells.get("device")):
            self._octopus_mds.append(cells.measure("md", md, "") or 0.0)
        texts = row.points.get(Layer.SENSITIVITY, [])
        if pattern and len(texts) >= len(GRIDS[pattern]) and not row.cells.get("blind_spot_x"):
            points = tuple(map(cells.point, texts[: len(GRIDS[pattern])]))
            self._sides[pattern, _eyes(row.cells["eye"])].append(point_order.blind_spot_side(pattern, points))

    def settle(self, notify: Notify) -> None:
        if not self._visits:
            raise TableError("the table has a header and no rows")
        self._all_over &= len(self._visits) > 1
        if field_scales.look_like_defects(self._turned_mds):
            raise TableError(
                f"a mean defect is positive for loss, and these go down to {-max(self._turned_mds):g} dB."
                " If they are negative for loss, title the column md"
            )
        self._settle_dates()
        self._settle_percentages()
        self._settle_visits(notify)
        if unknown := sorted(text for text in self._sexes if synonyms.sex(text) is None):
            notify(f"column sex: not known, and read as not stated: {', '.join(unknown[:10])}")
        self._disordered = {group for group, sides in self._sides.items() if point_order.mostly_nasal(sides)}
        self._unsigned = field_scales.look_like_defects(self._octopus_mds)

    def complete(self, number: int, row: Row) -> None:
        patient = _patient(row)
        if self._all_over:
            row.fault = ""
        if "date" not in row.cells:
            with suppress(Unreadable, KeyError):
                row.cells["date"] = str(self._day(patient, "", row.cells["age"]))
        if self._disordered and not row.fault and any(row.points.get(Layer.SENSITIVITY, ())):
            pattern = row.pattern()
            vouched = row.cells.get("blind_spot_x")
            if pattern and not vouched and (pattern, _eyes(row.cells["eye"])) in self._disordered:
                row.fault = f"in most such fields of this table, {point_order.cause(pattern)}"
                row.late_id = False
        row.unsigned = self._unsigned
        row.date_order = self._order
        row.estimated_birth = None if row.cells.get("birth_date") else self._births.get(patient)
        row.repeat = number in self._repeats
        if self._fractions:
            row.units = row.units | dict.fromkeys(self._fractions, "fraction")

    def _settle_dates(self) -> None:
        if self._order:
            return
        met = self._dates["date"] | self._dates["birth_date"]
        shown = {order for text in met if (order := cells.order_shown(text))}
        # A date that must be day first settles the others, unless another must be month first.
        if len(shown) == 1:
            (self._order,) = shown
            self._refuse_half_converted()
        for texts in self._dates.values():
            doubts = [(where, doubt) for text, where in texts.items() if (doubt := self._doubt(text))]
            # A few such rows fail alone. If most are so, the whole table waits for the option.
            if doubts and len(doubts) * 2 >= len(texts):
                raise TableError("{}: {}".format(*doubts[0]))

    def _doubt(self, text: str) -> AmbiguousDate | None:
        try:
            cells.moment(text, self._order)
        except Unreadable as error:
            return error if isinstance(error, AmbiguousDate) else None
        return None

    def _refuse_half_converted(self) -> None:
        """A spreadsheet set to the other order swaps the dates that it can, and leaves the rest as text."""
        texts = self._dates["date"]
        left = [text for text in texts if cells.order_shown(text)]
        swappable = [text for text in texts if text[4:5] == "-" and text[8:10] <= "12"]
        if left and len(swappable) > 2 and len(left) + len(swappable) == len(texts):
            raise TableError(
                f"{texts[swappable[0]]}: a spreadsheet may have swapped day and month in {swappable[0]},"
                f" since it left {left[0]} as text. If the dates are right, give --date-order {self._order}"
            )

    def _settle_percentages(self) -> None:
        for name in self._whole:
            self._fractions.pop(name, None)
        if self._spelling.percentages is Percentages.POINTS:
            self._fractions.clear()
        elif self._fractions and self._spelling.percentages is None:
            raise TableError(
                f"{next(iter(self._fractions.values()))} may be a fraction, as in a cell formatted as a"
                " percentage. Give --percentages fractions if 0.05 is 5%, or --percentages points if not"
            )

    def _settle_visits(self, notify: Notify) -> None:
        for patient, day_text, age, *_ in self._visits:
            if not day_text:
                with suppress(Unreadable):
                    self._first_ages[patient] = min(cells.age(age), self._first_ages.get(patient, 999))
        earliest: dict[tuple[str, str], date] = {}
        contents: dict[int, int] = {}
        repeated = set()
        tests: list[int | None] = []
        for patient, day_text, age, test, content in self._visits:
            tests.append(None)
            with suppress(Unreadable):
                day = self._day(patient, day_text, age)
                moment = cells.moment(day_text, self._order) if day_text else day
                tests[-1] = name = hash((patient, moment, test))
                if contents.setdefault(name, content) != content:
                    repeated.add(name)
                if age and day < earliest.get(patient, date.max):
                    self._births[patient] = birth_from_age(day, cells.age(age))
                    earliest[patient] = day
        self._repeats = {number for number, name in enumerate(tests) if name in repeated}
        self._visits.clear()
        if repeated:
            notify(
                f"{len(self._repeats)} rows share their eye and date with a different test. All are kept;"
                " add a time column, so that a later import can correct them"
            )

    def _day(self, patient: tuple[str, str], text: str, age: str) -> date:
        if text or patient[0] != UWHVF:
            return cells.moment(text, self._order).date()
        return _UWHVF_START + timedelta(round((cells.age(age) - self._first_ages[patient]) * DAYS_PER_YEAR))


def _test(kind: Kind | None, eye: str, time: str | None, pattern: str | None) -> int:
    """What tells a row from the patient's others of that date."""
    clock = grid = None
    with suppress(Unreadable):
        clock = cells.clock(time) if time else None
    with suppress(Unreadable):
        grid = cells.pattern(pattern) if pattern and kind is Kind.FIELD else DEFAULT_PATTERN
    return hash((_eyes(eye), clock, kind, grid))
