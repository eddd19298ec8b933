"""The cells of a CSV file or a workbook, as text, a row at a time."""

import csv
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile
from zlib import error as ZlibError

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from gateway.formats.tables import WORKBOOKS, extent
from gateway.formats.tables.columns import TableError, read_header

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
        with CalamineWorkbook.from_path(path) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.typ != SheetTypeEnum.WorkSheet:  # such as a chart, which has no cells
                    continue
                if sheet.visible == SheetVisibleEnum.Visible:
                    merges = path.suffix.lower() != ".ods"
                    loaded = workbook.get_sheet_by_name(sheet.name, load_merged_cells=merges)
                    yield sheet.name, _sheet_rows(loaded, loaded.merged_cell_ranges if merges else [])
                else:
                    yield sheet.name, None
    except (CalamineError, BadZipFile, ZlibError) as error:
        raise TableError(f"the workbook cannot be opened: {error}") from None


def as_text(value: object) -> str:
    """A typed cell, of a workbook or a DataFrame, as a CSV file would hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return _decimal(value)
    if isinstance(value, CellError):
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


def _sheet_rows(sheet: CalamineSheet, merges: list[tuple[tuple[int, int], tuple[int, int]]]) -> Cells:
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
