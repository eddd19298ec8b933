"""Reading stored messages again, as after a mapping has been fixed."""

from collections.abc import Iterator
from hashlib import sha256

import msgspec
from msgspec import Struct

from gateway.messages import Reading, State
from gateway.readers import Readers
from gateway.store import charts, messages, notes, record
from gateway.store.database import Database
from gateway.store.messages import Message, Selection

# Each batch is one transaction that live ACKs may have to wait for.
_BATCH = 200
_BATCH_BYTES = 32 * 2**20


class Change(Struct):
    message: Message  # as it was
    state: State  # as it is now
    cause: str
    facts_added: int
    facts_removed: int

    @property
    def outcome(self) -> str:
        before = self.message.state
        return (
            f"still {before}, but differently" if before is self.state else f"from {before} to {self.state}"
        )

    def __str__(self) -> str:
        facts = f"{self.facts_added} facts added, {self.facts_removed} removed"
        name = f"message {self.message.id} ({self.message.sender})"
        return f"{name}: {self.outcome}; {facts}. {self.cause}".strip()


class Step(Struct):
    """What one batch did, or would do."""

    messages: int
    expired: int  # their bodies are gone, so they stay as they were read
    changes: list[Change]


class Replay:
    """Iterate to run it. A replay of the same selection that was interrupted is taken up where it stopped."""

    def __init__(
        self,
        db: Database,
        readers: Readers,
        selection: Selection,
        dry_run: bool = False,
        restart: bool = False,
    ) -> None:
        self._db, self._readers, self._selection, self._dry_run = db, readers, selection, dry_run
        self._note = "replay:" + sha256(msgspec.json.encode(selection)).hexdigest()[:16]
        self.resumes_after: int = 0 if dry_run or restart else notes.get(db, self._note) or 0
        # Messages that arrive from now on were read by today's mappings already.
        self.total, self._last = messages.extent(db, selection, self.resumes_after)

    def __iter__(self) -> Iterator[Step]:
        done = self.resumes_after
        while batch := self._batch(done):
            done = batch[-1].id
            step = self._replay(batch)
            if not self._dry_run:
                notes.put(self._db, self._note, done)
            yield step
        if not self._dry_run:
            notes.remove(self._db, self._note)

    def _batch(self, after: int) -> list[Message]:
        batch: list[Message] = []
        size = 0
        for message in messages.find(self._db, self._selection, _BATCH, after):
            size += message.size or 0
            if message.id > self._last or (batch and size > _BATCH_BYTES):
                break
            batch.append(message)
        return batch

    def _replay(self, batch: list[Message]) -> Step:
        ids = [message.id for message in batch]
        bodies, stored = messages.bodies(self._db, ids), messages.stored_facts(self._db, ids)
        readings: dict[int, Reading] = {}
        changes = []
        for message in batch:
            if message.id not in bodies:
                continue
            reading = self._readers.read(message.format, bodies[message.id])
            if message.state is State.DISMISSED and reading.state is State.HELD:
                continue
            old, new = stored[message.id], {record.encode_fact(fact) for fact in reading.facts}
            cause = record.outcome(reading)["cause"]
            if (old, message.state, message.cause) != (new, reading.state, cause):
                readings[message.id] = reading
                changes.append(Change(message, reading.state, cause, len(new - old), len(old - new)))
        if readings and not self._dry_run:
            record.replace(self._db, readings, backlog=self.total > _BATCH)
        return Step(len(batch), len(batch) - len(bodies), changes)


def reassess(db: Database, patient: str | None = None, dry_run: bool = False) -> Iterator[int]:
    """Queue one patient's eyes, or everyone's behind live work. Yields how many patients each step took."""
    for ids in [messages.patient_ids(db, patient)] if patient else charts.patient_ids(db):
        if not dry_run:
            with db.write() as connection:
                record.touch(connection, ids, backlog=patient is None)
        yield len(ids)
