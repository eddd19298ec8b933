"""Loading files into the store, behind live traffic. Whatever is stored already is passed over."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from msgspec import Struct, field

from gateway.formats.registry import FORMATS, Readers
from gateway.ingest.revised_rows import Revisions, mends, row_report
from gateway.record.messages import Arrival, Format, State
from gateway.runtime.batches import batches
from gateway.store import charts, messages, parked, record
from gateway.store.database import Database
from ml.errors import IsopterError

# Each batch is one transaction that live ACKs may have to wait for.
_BATCH = 200
_BATCH_BYTES = 4 * 2**20


class Tally(Struct):
    """Counts of messages. A table's row is a message."""

    seen: int = 0
    read: int = 0
    known: int = 0
    held: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by cause
    revised: int = 0  # of those read, rows that take an earlier row's place
    mended: int = 0  # rows held by earlier imports, which this one has put right
    unnamed: bool = False  # some patients fell to a default authority that nobody chose


class Import:
    """`unchosen` is the default authority if the user has not set one, and otherwise None."""

    def __init__(self, db: Database, readers: Readers, unchosen: str | None = None) -> None:
        self.tally = Tally()
        self._unchosen = unchosen
        self._db = db
        self._reader = readers.of(Format.TABLE)
        self._held_rows = messages.held_rows(db)
        self._mended: set[int] = set()
        self._held_again: set[int] = set()

    def run(self, arrivals: Iterable[Arrival]) -> Iterator[Tally]:
        """Yields after each commit."""
        for batch in batches(arrivals, _BATCH, _BATCH_BYTES, lambda arrival: len(arrival.body)):
            if self._unchosen and not self.tally.unnamed:
                self._check_authority(batch)
            self._store(batch)
            yield self.tally
        if mended := self._mended - self._held_again:
            self.tally.mended = parked.dismiss(self._db, parked.Work.MESSAGE, list(map(str, mended)))

    def _check_authority(self, batch: list[Arrival]) -> None:
        """Exams filed under an authority that no feed uses would give their patients a second chart."""
        self.tally.unnamed = any(
            fact.patient.authority == self._unchosen
            for arrival in batch
            if not FORMATS[arrival.format].names_authority
            for fact in arrival.reading.facts
        )
        known = charts.authorities(self._db) if self.tally.unnamed else []
        if known and self._unchosen not in known:
            raise IsopterError(
                f"These files do not say whose patient numbers they hold, and the store's are those of"
                f" {', '.join(known[:5])}. Say which, as with ISOPTER_DEFAULT_AUTHORITY={known[0]} or,"
                f" for tables, --authority {known[0]}. Choose {self._unchosen} to keep them apart."
            )

    def _store(self, batch: list[Arrival]) -> None:
        keys = {report.key for arrival in batch if (report := row_report(arrival))}
        revisions = Revisions(self._reader, datetime.now(UTC), messages.reports(self._db, keys))
        admitted = [revisions.admit(arrival) for arrival in batch]
        receipts = iter(record.commit(self._db, list(filter(None, admitted)), backlog=True))
        tally = self.tally
        tally.seen += len(batch)
        tally.revised += revisions.revised
        for arrival, stored in zip(batch, admitted, strict=True):
            receipt = next(receipts) if stored else None
            new = receipt is not None and not receipt.duplicate
            if receipt and arrival.reading.state is State.HELD:
                tally.held += 1
                self._held_again.add(receipt.message_id)
            elif arrival.reading.state is State.SKIPPED:
                tally.skipped[arrival.reading.skipped] += 1
            else:
                tally.read += new
                tally.known += not new
            if self._held_rows and (report := row_report(arrival)):
                for message_id, body in self._held_rows.get(report.patient.id, {}).items():
                    if mends(arrival, Arrival(Format.TABLE, body, self._reader.read(body)), new):
                        self._mended.add(message_id)
