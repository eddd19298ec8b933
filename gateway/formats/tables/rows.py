"""From a sheet's cells to its rows of exams: finding the header, and leaving out what is not data."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice

from gateway.formats.tables import cells
from gateway.formats.tables.columns import Header, TableError, read_header
from gateway.formats.tables.reader import Row
from gateway.formats.tables.sheets import HEADER_WITHIN_ROWS, Cells
from gateway.record.findings import Unreadable
from gateway.terminology import hints, synonyms, units
from ml.clinical.exams import MEASURES

Notify = Callable[[str], None]
UWHVF = "UWHVF"
ONE_CELL_OVER = "the row has one cell more than the header has columns"
_TOTAL = re.compile(r"(?:grand |sub ?)?totals?|sum|mean|average|median|count", re.IGNORECASE)
_plain = lru_cache(maxsize=2**15)(cells.plain)


def rows(sheets: Iterable[tuple[str, Cells | None]], notify: Notify) -> Iterator[tuple[str, Row]]:
    lacking: list[Header] = []
    found = False
    for name, lines in sheets:
        header = lines and _find_header(lines, lacking)
        if lines and header:
            found = True
            yield from _data(header, lines, notify)
        elif name:
            notify(f"sheet {name} is not read: it " + ("has no header of exams" if lines else "is hidden"))
    if not found:
        if not lacking:
            raise TableError("no header row was found with the columns patient_id, eye and date")
        nearest = min(lacking, key=lambda header: len(header.missing()))
        unknown = f". Not known: {_list(nearest.ignored)}" if nearest.ignored else ""
        raise TableError(f"the header has no column for {', '.join(nearest.missing())}{unknown}")


def _find_header(lines: Cells, lacking: list[Header]) -> Header | None:
    for _, texts in islice(lines, HEADER_WITHIN_ROWS):
        if header := read_header(texts):
            if not header.missing():
                return header
            lacking.append(header)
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
            first, *others = filter(None, texts)
            if _TOTAL.fullmatch(first) and not any(map(_is_eye, others)):
                notify(f"{where} is not read: it is a row of totals")
                continue
            if _is_remark(texts) or (below_header and _take_units(header, texts)):
                continue
        below_header = False
        yield where, _row(header, texts)


def _describe(header: Header, notify: Notify) -> None:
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


def _is_eye(text: str) -> bool:
    return len(synonyms.eyes(text)) == 1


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


def _negated(text: str) -> str:
    if not re.match(r"[+-]?[0.,]*[1-9]", text):
        return text
    return text[1:] if text[0] == "-" else "-" + text.removeprefix("+")


def _row(header: Header, texts: list[str]) -> Row:
    fault = ""
    # Every cell after a lost or stray separator sits under the wrong title.
    if len(texts) == header.widths.stop and not texts[-1]:
        fault = ONE_CELL_OVER
    elif len(texts) not in header.widths:
        fault = f"the row has {len(texts)} cells, but the header has {header.widths[-1]} columns"
        texts = texts + [""] * header.widths.start
    row = Row({name: texts[place] for name, place in header.places.items()}, units=header.units, fault=fault)
    row.points = {
        layer: ["" if place is None else texts[place] for place in places]
        for layer, places in header.points.items()
    }
    if header.defects:
        row.cells["md"], row.defect = _negated(row.cells["md"]), True
    row.unread = {t: texts[place] for t, place in header.unread.items() if hints.may_matter(t, texts[place])}
    if fault:
        row.late_id = header.places["patient_id"] > min(header.places["eye"], header.places.get("date", 99))
    if header.uwhvf:
        row.cells["authority"] = UWHVF
    return row
