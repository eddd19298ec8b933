"""How far a workbook's sheets reach.

calamine allocates every cell up to the farthest filled one, and aborts the process if it cannot. It limits
.ods itself, and an .xls sheet cannot span as many. A sheet's declared size also counts cells that are only
formatted, which cost nothing, so a large one is measured.
"""

import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, is_zipfile

from gateway.formats.tables.columns import TableError

_MOST_CELLS = 25_000_000
_MOST_TEXT = 128 * 2**20  # of shared strings, which are all loaded before any sheet
_DECLARED = re.compile(rb'dimension ref="(?:\w+:)?([A-Z]{1,3})([0-9]{1,7})"')
_FILLED = re.compile(rb'[<:]c r="([A-Z]{1,3})([0-9]{1,7})"[^<>]*(?<!/)>')
# The records of [MS-XLSB] 2.3: BrtRowHdr, BrtWsDim, and the cells from BrtCellRk to BrtFmlaError.
_ROW, _DIMENSIONS, _FILLED_CELLS = 0, 148, range(2, 12)


def check(path: Path) -> None:
    if not is_zipfile(path):  # calamine says why, as when it has a password
        return
    with ZipFile(path) as archive:
        for name in archive.namelist():
            if "sharedstrings" in name.lower() and archive.getinfo(name).file_size > _MOST_TEXT:
                raise TableError(f"the workbook holds over {_MOST_TEXT >> 20} MiB of text; save it as CSV")
            if sheet := re.search(r"worksheets/[^/]+\.(xml|bin)$", name):
                with archive.open(name) as part:
                    columns, rows = (_of_xml if sheet[1] == "xml" else _of_binary)(part)
                if columns * rows > _MOST_CELLS:
                    raise TableError(
                        f"a sheet is filled as far as column {_letters(columns)} and row {rows}, which"
                        f" spans over {_MOST_CELLS:,} cells. Clear any stray cell, or save it as CSV"
                    )


def _of_xml(xml: IO[bytes]) -> tuple[int, int]:
    text = xml.read(4096)
    if declared := _DECLARED.search(text):
        width, height = _column(declared[1]), int(declared[2])
        if width * height <= _MOST_CELLS:
            return width, height
    column, row = b"A", b"1"
    while text:
        columns, rows = zip((column, row), *_FILLED.findall(text), strict=True)
        column, row = (max(set(parts), key=lambda part: (len(part), part)) for parts in (columns, rows))
        text = (more := xml.read(2**20)) and text[-200:] + more
    return _column(column), int(row)


def _of_binary(part: IO[bytes]) -> tuple[int, int]:
    width = height = row = 0
    for kind, content in _records(part):
        if kind == _DIMENSIONS:
            last_row, last_column = _integer(content, 4), _integer(content, 12)
            if (last_column + 1) * (last_row + 1) <= _MOST_CELLS:
                return last_column + 1, last_row + 1
        elif kind == _ROW:
            row = _integer(content)
        elif kind in _FILLED_CELLS:
            width, height = max(width, _integer(content) + 1), max(height, row + 1)
    return width, height


def _records(part: Any) -> Iterator[tuple[int, bytes]]:
    file = BufferedReader(part)

    def number(most_bytes: int) -> int:
        """Seven bits a byte, lowest first. The eighth says that another follows."""
        value = 0
        for place in range(most_bytes):
            byte = int.from_bytes(file.read(1))
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        return value

    while file.peek(1):
        yield number(2), file.read(number(4))


def _integer(content: bytes, start: int = 0) -> int:
    return int.from_bytes(content[start : start + 4], "little")


def _column(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))


def _letters(column: int) -> str:
    return _letters((column - 1) // 26) + chr(ord("A") + (column - 1) % 26) if column else ""
