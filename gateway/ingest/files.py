"""Files and folders in any input format, read as the gateway reads messages."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

import msgspec

from gateway.formats.adapter import FileContext, Messages
from gateway.formats.registry import FORMATS, Readers, format_of
from gateway.formats.tables import files as tables
from gateway.formats.tables.files import Spelling
from gateway.formats.tables.sheets import Records, cells
from gateway.ingest.revised_rows import Revisions
from gateway.record.chart import Chart, fold
from gateway.record.facts import Fact
from gateway.record.messages import Arrival, Format
from gateway.settings import Settings
from ml.clinical.exams import History
from ml.errors import IsopterError

Tell = Callable[[str], None]


class UnreadInput(IsopterError):
    """A file, or a part of one, could not be read."""


def refuse(failure: str) -> NoReturn:
    raise UnreadInput(failure)


def ignore(notice: str) -> None:
    pass


class Files:
    """`fail` hears of each file or message that cannot be read, and `notify` of what was left aside."""

    def __init__(
        self, settings: Settings, spelling: Spelling | None = None, fail: Tell = refuse, notify: Tell = ignore
    ) -> None:
        self.readers = Readers(settings)
        self._settings = settings
        self._spelling = spelling or Spelling()
        self._fail = fail
        self._notify = notify

    def find(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Format]]:
        """The files named, and those in the folders named, in order of name."""
        for path in paths:
            yield from self._find(path, named=True)

    def _find(self, path: Path, named: bool) -> Iterator[tuple[Path, Format]]:
        try:
            if path.is_dir() and (named or not path.is_symlink()):
                # Hidden files, Excel's lock files and a DICOM disc's index hold no exams.
                for entry in sorted(path.iterdir(), key=lambda entry: entry.name):
                    if not entry.name.startswith((".", "~$", "DICOMDIR")):
                        yield from self._find(entry, named=False)
            elif path.exists() and not path.is_file():
                self._fail(f"{path}: this is a pipe, a device or a link to a folder; name a file or folder")
            elif format := format_of(path):
                yield path, format
            elif named or path.suffix.lower() == ".txt":
                yield path, Format.TABLE
            else:
                labels = ", ".join(adapter.label for adapter in FORMATS.values())
                self._notify(f"{path}: not read: it is not {labels}")
        except OSError as error:
            self._fail(f"{path}: {error.strerror}")

    def arrivals(self, path: Path, format: Format) -> Iterator[Arrival]:
        """The file's messages, held ones included."""
        context = self._context(format, lambda notice: self._notify(f"{path}: {notice}"))
        return self._arrivals(str(path), format, FORMATS[format].read_file(path, context))

    def _context(self, format: Format, notify: Tell) -> FileContext:
        reader = self.readers.of(format)
        return FileContext(settings=self._settings, reader=reader, spelling=self._spelling, notify=notify)

    def _arrivals(self, name: str, format: Format, messages: Messages) -> Iterator[Arrival]:
        for where, body, reading in self._until_fault(name, messages):
            arrival = Arrival(format, body, reading, origin=", ".join(filter(None, (name, where))))
            if reading.problems:
                self._fail(f"{arrival.origin}: {'; '.join(map(str, reading.problems))}")
            yield arrival

    def _until_fault(self, name: str, messages: Messages) -> Messages:
        fault = "the file holds no message"
        try:
            for message in messages:
                fault = ""
                yield message
        except (OSError, IsopterError) as error:
            fault = str(getattr(error, "strerror", None) or error)
        if fault:
            self._fail(f"{name}: {fault}")

    def charts(self, paths: Iterable[Path]) -> list[Chart]:
        """The charts that importing these files, in this order, would make."""
        return self._fold(arrival for found in self.find(paths) for arrival in self.arrivals(*found))

    def charts_of(self, table: Records) -> list[Chart]:
        """The charts of a table that is in memory."""
        bodies = tables.split_sheets(
            lambda: [("", cells(table))], self._settings, self._spelling, self._notify
        )
        messages = self._context(Format.TABLE, self._notify).read(bodies)
        return self._fold(self._arrivals("exams", Format.TABLE, messages))

    def _fold(self, arrivals: Iterable[Arrival]) -> list[Chart]:
        revisions = Revisions(self.readers.of(Format.TABLE), datetime.now(UTC))
        facts: list[Fact] = []
        skipped: dict[str, list[str]] = {}
        for number, arrival in enumerate(arrivals):
            if arrival.reading.skipped and not arrival.reading.facts:
                skipped.setdefault(arrival.reading.skipped, []).append(arrival.origin)
            if revised := revisions.admit(arrival):
                facts += [msgspec.structs.replace(fact, message=number) for fact in revised.reading.facts]
        if revisions.revised:
            self._notify(f"{revisions.revised:,} rows replace an earlier row of the same eye and date")
        for cause, origins in skipped.items():
            others = f" and {len(origins) - 1} more" if len(origins) > 1 else ""
            self._notify(f"{origins[0]}{others}: skipped: {cause}")
        charts = [chart for chart in fold(facts).values() if chart.exams]
        if len({chart.patient.number for chart in charts}) < len(charts):
            names = ", ".join(sorted({chart.patient.authority for chart in charts}))
            self._notify(f"a number under two authorities ({names}) is two patients; see --authority")
        return charts


def read_histories(paths: Iterable[Path | str], settings: Settings) -> list[tuple[str, History]]:
    """Each eye's history with its patient's number. Anything unreadable is an error."""
    charts = Files(settings).charts(map(Path, paths))
    return [(chart.patient.number, history) for chart in charts for history in chart.histories()]
