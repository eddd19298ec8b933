"""The cells of a CSV file, a workbook, a DataFrame or a list of dicts, as text, a row at a time."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from zipfile import BadZipFile
from zlib import error as ZlibError

import python_calamine as calamine

from gateway.formats.tables import WORKBOOKS, extent
from gateway.formats.tables.columns import PREFIXES, TableError, read_header

HEADER_WITHIN_ROWS = 50
_LONGEST_LINE = 2**20
Cells = Iterator[tuple[str, list[str]]]  # where each row is, and its cells


def sheets(path: Path, encoding: str) -> Iterator[tuple[str, Cells | None]]:
    """Each sheet's name and its rows, which are None for a hidden sheet. A CSV file is one nameless sheet."""
    if path.suffix.lower() not in WORKBOOKS:
        yield "", _csv_rows(path, encoding)
        return
    try:
        extent.check(path)
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.typ != calamine.SheetTypeEnum.WorkSheet:  # such as a chart, which has no cells
                    continue
                if sheet.visible == calamine.SheetVisibleEnum.Visible:
                    merges = path.suffix.lower() != ".ods"
                    loaded = workbook.get_sheet_by_name(sheet.name, load_merged_cells=merges)
                    yield sheet.name, _sheet_rows(loaded, loaded.merged_cell_ranges if merges else [])
                else:
                    yield sheet.name, None
    except (calamine.CalamineError, BadZipFile, ZlibError) as error:
        raise TableError(f"the workbook cannot be opened: {error}") from None


def as_text(value: object) -> str:
    """A typed cell, of a workbook or a DataFrame, as a CSV file would hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return _decimal(value)
    if isinstance(value, calamine.CellError):
        return value.value
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.0f} s"
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value)


@lru_cache(maxsize=2**14)
def _decimal(value: float) -> str:
    # A number past 15 digits has lost its last ones, which matters if it names a patient.
    return f"{value:e}" if abs(value) >= 1e15 else repr(float(value)).removesuffix(".0")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    # A byte that does not decode spoils only its own cell, which is refused if it is one that is read.
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise TableError("a line is longer than 1 MB, so this is not a table")
            yield line


def _csv_rows(path: Path, encoding: str) -> Cells:
    top = list(islice(_lines(path, encoding), HEADER_WITHIN_ROWS))
    if top and "\0" in top[0][:8]:
        raise TableError("the text is not UTF-8. For Excel's 'Unicode Text', give --encoding utf-16")
    separator = max(",;\t|", key=lambda separator: _columns_named(top, separator))
    rows = csv.reader(_lines(path, encoding), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in rows:
            # Otherwise one stray quote would swallow every later row into a single cell.
            if rows.line_num > line and any(_holds_rows(cell, separator, len(row)) for cell in row):
                raise csv.Error("a quotation mark opens and is not closed")
            yield f"line {line}", row
            line = rows.line_num + 1
    except csv.Error as error:
        raise TableError(f"line {line}: {error}") from None


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    return any(line.count(separator) >= max(width - 1, 3) for line in cell.splitlines()[1:])


def _columns_named(lines: list[str], separator: str) -> int:
    headers = (read_header(line.split(separator)) for line in lines if separator in line)
    return next((len(header.places) for header in headers if header), 0)


def _sheet_rows(
    sheet: calamine.CalamineSheet, merges: list[tuple[tuple[int, int], tuple[int, int]]]
) -> Cells:
    if sheet.start is None:
        return
    # A cell merged down over several rows, such as a patient number, holds for each of them.
    from_above: dict[int, list[int]] = {}
    for (top, column), (bottom, _) in merges:
        for index in range(top + 1, min(bottom, sheet.total_height) + 1):
            from_above.setdefault(index, []).append(column - sheet.start[1])
    above: list[str] = []
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for index, values in enumerate(rows):
        row = list(map(as_text, values))
        for column in from_above.get(index, ()):
            if 0 <= column < len(above):
                row[column] = above[column]
        yield f"sheet {sheet.name}, row {index + 1}", row
        above = row


_LISTS = {layer.value: prefix for layer, prefix in PREFIXES.items()}


@runtime_checkable
class Frame(Protocol):
    """A pandas DataFrame, which Isopter reads without depending on pandas."""

    def itertuples(self, index: bool, name: Any) -> Iterable[tuple[Any, ...]]: ...


Records = Frame | Sequence[Mapping[str, object]]


def cells(records: Records) -> Cells:
    return _of_frame(records) if isinstance(records, Frame) else _of_dicts(records)


def _of_frame(frame: Any) -> Cells:
    labels = frame.index
    # The patient, eye or date may have been made the index.
    if any(name is not None and name not in frame.columns for name in labels.names):
        frame = frame.reset_index(allow_duplicates=True)
    yield "columns", list(map(str, frame.columns))
    for label, values in zip(labels, frame.itertuples(index=False, name=None), strict=True):
        yield f"row {label}", list(map(as_text, values))


def _of_dicts(records: Sequence[Mapping[str, object]]) -> Cells:
    flat = list(map(_flat, records))
    titles = list({title: None for record in flat for title in record})
    yield "keys", list(map(str, titles))
    for index, record in enumerate(flat):
        yield f"item {index}", [as_text(record.get(title)) for title in titles]


def _flat(record: object) -> dict[str, object]:
    if not isinstance(record, Mapping):
        raise TableError(
            f"each exam must be a dict of the table format's columns, not {type(record).__name__}"
        )
    flat = dict(record)
    for name, prefix in _LISTS.items():
        points = flat.pop(name, None)
        if isinstance(points, Iterable) and not isinstance(points, str | Mapping):
            flat |= {f"{prefix}{number}": value for number, value in enumerate(points, 1)}
        elif points is not None:
            raise TableError(f"{name} must be a list, with a value for each point")
    return flat
