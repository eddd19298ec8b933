"""From a sheet's cells to its rows of exams: finding the header, and leaving out what is not data."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice

from gateway import units, words
from gateway.findings import Unreadable
from gateway.tables import cells
from gateway.tables.columns import Header, TableError, read_header
from gateway.tables.reader import Row
from gateway.tables.sheets import HEADER_WITHIN_ROWS, Cells
from ml.clinical.exams import MEASURES

Notify = Callable[[str], None]
UWHVF = "UWHVF"
_plain = lru_cache(maxsize=2**15)(cells.plain)


def rows(sheets: Iterable[tuple[str, Cells | None]], notify: Notify) -> Iterator[tuple[str, Row]]:
    lacking: list[list[str]] = []
    found = False
    for name, lines in sheets:
        header = lines and _find_header(lines, lacking)
        if lines and header:
            found = True
            yield from _data(header, lines, notify)
        elif name:
            notify(f"sheet {name} is not read: it " + ("has no header of exams" if lines else "is hidden"))
    if not found:
        missing = min(lacking, key=len, default=["patient_id", "eye", "date"])
        raise TableError(f"no header row was found with a column for {', '.join(missing)}")


def _find_header(lines: Cells, lacking: list[list[str]]) -> Header | None:
    for _, texts in islice(lines, HEADER_WITHIN_ROWS):
        if header := read_header(texts):
            if not header.missing():
                return header
            lacking.append(header.missing())
    return None


def _data(header: Header, lines: Cells, notify: Notify) -> Iterator[tuple[str, Row]]:
    _describe(header, notify)
    below_header = True
    for where, raw in lines:
        texts = list(map(_plain, raw))
        if not any(texts):
            continue
        eye = header.places["eye"]
        if eye >= len(texts) or not _is_eye(texts[eye]):
            # Files that were joined end to end have a header each.
            if (another := read_header(raw)) and not another.missing():
                header, below_header = another, True
                _describe(header, notify)
                continue
            if _is_remark(texts) or (below_header and _take_units(header, texts)):
                continue
        below_header = False
        yield where, _row(header, texts)


def _describe(header: Header, notify: Notify) -> None:
    if not header.points and header.places.keys().isdisjoint(MEASURES):
        raise TableError(
            f"no column holds a measurement, such as md or s1. Not known: {_list(header.ignored)}"
        )
    if header.uwhvf:
        notify("UWHVF has no dates, so each patient's first test is put on 2000-01-03")
    elif not {"age", "birth_date"} & header.places.keys():
        notify("there is no age or birth_date column, so fields are not corrected for the patient's own age")
    if header.ignored:
        notify(f"columns not read: {_list(header.ignored)}")


def _list(titles: list[str]) -> str:
    """Numbered runs are shortened, as in PD_1 to PD_54."""
    runs: dict[str, list[str]] = {}
    for title in titles:
        runs.setdefault(title.rstrip("0123456789"), []).append(title)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs.values())


@lru_cache(maxsize=64)
def _is_eye(text: str) -> bool:
    return len(words.eyes(text)) == 1


def _is_remark(texts: list[str]) -> bool:
    return bool(re.match(r"# |```", texts[0])) and not any(texts[1:])


def _take_units(header: Header, texts: list[str]) -> bool:
    """Whether this is a row of units below the header. If so, the header takes them."""
    said = {name: texts[place] for name, place in header.places.items() if place < len(texts)}
    if said.get("patient_id") or any(cells.decimal(text) is not None for text in texts):
        return False
    for name, unit in said.items():
        if unit and name in MEASURES:
            try:
                units.converter(name, unit)
            except Unreadable as error:
                raise TableError(f"the row of units: {error}") from None
            header.units = header.units | {name: unit}
    return True


def _row(header: Header, texts: list[str]) -> Row:
    fault = ""
    if len(texts) < header.width or any(texts[header.width :]):
        # Every cell after a lost or stray separator sits under the wrong title.
        fault = f"the row has {len(texts)} cells, but the header has {header.width} columns"
        texts = texts + [""] * header.width
    row = Row({name: texts[place] for name, place in header.places.items()}, units=header.units, fault=fault)
    row.points = {
        layer: ["" if place is None else texts[place] for place in places]
        for layer, places in header.points.items()
    }
    if fault and header.places["patient_id"] > 0:
        row.cells["unsure_patient_id"] = row.cells.pop("patient_id")
    if header.uwhvf:
        row.cells["authority"] = UWHVF
    return row
