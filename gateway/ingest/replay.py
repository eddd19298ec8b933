"""Reading stored messages again, as after a mapping has been fixed."""

from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version

import msgspec
from msgspec import Struct

from gateway.formats.dicom.settings import DicomSettings
from gateway.formats.hl7.mapping import Hl7Settings, load_mappings
from gateway.formats.registry import Readers
from gateway.record.facts import Unread
from gateway.record.messages import Reading, State
from gateway.runtime.batches import batches
from gateway.settings import Settings
from gateway.store import charts, message_rows, messages, notes, record
from gateway.store.database import Database
from gateway.store.messages import Message, Selection
from ml.errors import IsopterError

# Each batch is one transaction that live ACKs may have to wait for.
_BATCH = 200
_BATCH_BYTES = 32 * 2**20
_GATEWAYS_SETTINGS = "reading-settings"


class Change(Struct):
    message: Message  # as it was
    state: State  # as it is now
    cause: str
    facts_added: int
    facts_removed: int

    @property
    def transition(self) -> str:
        before = self.message.state
        return (
            f"still {before}, but differently" if before is self.state else f"from {before} to {self.state}"
        )

    def __str__(self) -> str:
        facts = f"{self.facts_added} facts added, {self.facts_removed} removed"
        name = f"message {self.message.id} ({self.message.sender})"
        return f"{name}: {self.transition}; {facts}. {self.cause}".strip()


class Step(Struct):
    """What one batch did, or would do."""

    messages: int
    expired: int  # their bodies are gone, so they stay as they were read
    changes: list[Change]


class Replay:
    """Iterate to run it. One that was interrupted resumes, if it would still read messages the same way."""

    def __init__(
        self,
        db: Database,
        settings: Settings,
        selection: Selection,
        dry_run: bool = False,
        restart: bool = False,
    ) -> None:
        check_settings(db, settings)
        self._db, self._readers, self._selection, self._dry_run = db, Readers(settings), selection, dry_run
        self._note = "replay:" + sha256(msgspec.json.encode(selection)).hexdigest()[:16]
        self._rules = _rules(settings)
        rules, done = notes.get(db, self._note) or (None, 0)
        self.resumes_after: int = done if rules == self._rules and not (dry_run or restart) else 0
        # Messages that arrive from now on were read by today's mappings already.
        self.total, self._last = messages.extent(db, selection, self.resumes_after)

    def __iter__(self) -> Iterator[Step]:
        done = self.resumes_after
        while batch := self._batch(done):
            done = batch[-1].id
            step = self._replay(batch)
            if not self._dry_run:
                notes.put(self._db, self._note, [self._rules, done])
            yield step
        if not self._dry_run:
            notes.remove(self._db, self._note)

    def _batch(self, after: int) -> list[Message]:
        found = messages.find(self._db, self._selection, _BATCH, after)
        due = [message for message in found if message.id <= self._last]
        return next(batches(due, _BATCH, _BATCH_BYTES, lambda message: message.size or 0), [])

    def _replay(self, batch: list[Message]) -> Step:
        ids = [message.id for message in batch]
        bodies, stored = messages.bodies(self._db, ids), messages.stored_facts(self._db, ids)
        readings: dict[int, Reading] = {}
        changes = []
        for message in batch:
            if message.id not in bodies:
                continue
            reading = self._readers.read(message.format, bodies[message.id])
            old, new = stored[message.id], {message_rows.encode_fact(fact) for fact in reading.facts}
            if message.state is State.DISMISSED and reading.state is State.HELD:
                # It stays dismissed, unless the part that can be read now says something else.
                marks = {message_rows.encode_fact(fact) for fact in reading.facts if isinstance(fact, Unread)}
                if old == new - marks:
                    continue
            cause = message_rows.reading_columns(reading)["cause"]
            if (old, message.state, message.cause) != (new, reading.state, cause):
                readings[message.id] = reading
                added, removed = len(new - old), len(old - new)
                changes.append(
                    Change(message, reading.state, cause, facts_added=added, facts_removed=removed)
                )
        if readings and not self._dry_run:
            record.replace(self._db, readings, backlog=self.total > _BATCH)
        return Step(len(batch), len(batch) - len(bodies), changes)


def note_settings(db: Database, settings: Settings) -> None:
    """Record which of the readers' settings this gateway has, for `check_settings`."""
    notes.put(db, _GATEWAYS_SETTINGS, sorted(_reading_settings(settings)))


def check_settings(db: Database, settings: Settings) -> None:
    """A command in a shell that lacks the gateway's settings would lose exams, or misfile them."""
    if missing := set(notes.get(db, _GATEWAYS_SETTINGS) or ()) - _reading_settings(settings).keys():
        names = ", ".join(f"ISOPTER_{name.upper()}" for name in sorted(missing))
        raise IsopterError(
            f"The gateway reads messages with {names}, which this command lacks. "
            "Give it the same settings, or first restart the gateway with these."
        )


def _reading_settings(settings: Settings) -> dict[str, object]:
    """The settings that change how a message is read, where they are not at their defaults."""
    shared = {"mappings_dir", "timezone", "authorities", "default_authority"}
    sections = (
        (settings, shared),
        (settings.section(Hl7Settings), {"hl7_processing_ids"}),
        (settings.section(DicomSettings), {"dicom_issuers"}),
    )
    return {
        name: value
        for section, names in sections
        for name, value in section.model_dump(include=names, exclude_defaults=True).items()
    }


def _rules(settings: Settings) -> str:
    """A digest of all that decides how a message is read."""
    mappings = [file.read_bytes() for file in load_mappings(settings.mappings_dir)]
    senders = settings.section(Hl7Settings).hl7_senders
    rules = version("isopter"), _reading_settings(settings), senders, mappings
    return sha256(msgspec.json.encode(rules, enc_hook=str, order="deterministic")).hexdigest()


def reassess(db: Database, patient_ids: list[str] | None = None, dry_run: bool = False) -> Iterator[int]:
    """Queue these patients' eyes, or everyone's behind live work. Yields how many patients each step took."""
    for ids in charts.patient_ids(db) if patient_ids is None else [patient_ids]:
        if not dry_run:
            with db.write() as connection:
                record.touch(connection, ids, backlog=patient_ids is None)
        yield len(ids)
