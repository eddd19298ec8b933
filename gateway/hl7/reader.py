"""From the bytes of a message to facts about patients."""

from functools import lru_cache
from typing import NamedTuple

import structlog
from msgspec import Struct

from gateway.findings import Unreadable
from gateway.hl7 import files
from gateway.hl7.content import Content, unread
from gateway.hl7.errors import Error, Fault
from gateway.hl7.framing import END, START, unframe
from gateway.hl7.mapping import Mapping, Sender
from gateway.hl7.message import Message, parse
from gateway.hl7.orders import Orders
from gateway.hl7.patients import Patients
from gateway.hl7.senders import Hl7Settings, load_mappings, matches
from gateway.messages import Problem, Reading
from gateway.settings import Settings

log = structlog.get_logger()

_MOST_PROBLEMS = 20
_OWN_LAYOUT = Mapping(sender=Sender())


class Dialect(NamedTuple):
    """How one sender is read."""

    name: str  # of its mapping file
    mapping: Mapping
    orders: Orders
    patients: Patients
    admitted: bool


class Outcome(Struct):
    """A reading, and what an ACK needs besides."""

    reading: Reading
    message: Message | None = None
    mapping: Mapping = _OWN_LAYOUT
    rejection: Problem | None = None  # the message is refused for what it is, not for what is in it


class Reader:
    def __init__(self, settings: Settings, options: Hl7Settings | None = None) -> None:
        self._settings = settings
        self.options = options or Hl7Settings()
        named = [(path.name, found) for path, found in load_mappings(settings.mappings_dir).items()]
        self._mappings = [(name, found, Orders(found)) for name, found in (*named, ("", _OWN_LAYOUT))]
        self._known_dialect = lru_cache(maxsize=256)(self._dialect)

    def _dialect(self, application: str, facility: str) -> Dialect:
        name, mapping, reader = next(m for m in self._mappings if matches(m[1].sender, application, facility))
        identities = Patients(mapping.patient, self._settings, facility)
        return Dialect(name, mapping, reader, identities, self.options.admits(application, facility))

    def read(self, body: bytes) -> Reading:
        return self.outcome(body).reading

    def outcome(self, body: bytes) -> Outcome:
        outcome = Outcome(Reading())
        try:
            self._frame(outcome, body)
        except Fault as fault:
            outcome.reading.problems.append(fault.problem)
        except Exception:
            log.exception("hl7_reader_failed")
            cause = "Isopter failed on this message; it is held, and can be replayed"
            outcome.reading.problems.append(Problem("", cause, Error.APPLICATION_INTERNAL_ERROR))
        del outcome.reading.problems[_MOST_PROBLEMS:]
        if outcome.message is None and outcome.reading.problems:
            outcome.rejection = outcome.reading.problems[0]
        return outcome

    def _frame(self, outcome: Outcome, body: bytes) -> None:
        if not body.startswith(b"MSH"):
            body = unframe(body).lstrip(b"\r\n\t ")
        broken = None
        if body.startswith(START):
            broken = f"the message was cut off, or is over {self._settings.max_message_bytes:,} bytes"
        elif body.endswith(END):
            broken = "the message came without the start byte of an MLLP frame, 0x0B"
        if broken:
            body, outcome.rejection = (
                body.removeprefix(START),
                Problem("", broken, Error.SEGMENT_SEQUENCE_ERROR),
            )
            outcome.reading.problems.append(outcome.rejection)
            self._message(outcome, *self._parse(body.removesuffix(END)))
            # What is left shows whose exam is missing, and no more.
            outcome.reading.facts = unread(outcome.reading.facts)
            del outcome.reading.problems[1:]
            return
        if not body.startswith((b"FHS", b"BHS")):
            message, dialect = self._parse(body)
            if not any(segment.fields[0] == "MSH" for segment in message.segments[1:]):
                self._message(outcome, message, dialect)
                return
        try:
            for each in files.messages([body], len(body)):
                self._message(outcome, *self._parse(each))
        except Unreadable as cause:
            raise cause if isinstance(cause, Fault) else Fault("BTS^1^1", cause) from None

    def dialect_of(self, message: Message) -> Dialect:
        header = message.segments[0]
        return self._known_dialect(header.text(3) or header.text(3, 2), header.text(4) or header.text(4, 2))

    def _parse(self, body: bytes) -> tuple[Message, Dialect]:
        message = parse(body)
        dialect = self.dialect_of(message)
        return (parse(body, dialect.mapping.charset) if dialect.mapping.charset else message), dialect

    def _message(self, outcome: Outcome, message: Message, dialect: Dialect) -> None:
        header, reading = message.segments[0], outcome.reading
        kind, event = header.text(9).upper(), header.text(9, 2).upper()
        if outcome.message is None:
            outcome.message, outcome.mapping = message, dialect.mapping
            reading.sender = f"{header.text(3)}|{header.text(4)}".strip("|")
            reading.control_id, reading.type = header.text(10), f"{kind}^{event}" if event else kind
        if not dialect.admitted:
            raise _rejection(outcome, "MSH^1^3", "this sender is not allowed", Error.UNKNOWN_KEY_IDENTIFIER)
        if not kind:
            raise _rejection(outcome, "MSH^1^9", "the message has no type", Error.UNSUPPORTED_MESSAGE_TYPE)
        if message.fault and message.fault.code is Error.VALUE_TOO_LONG:
            raise _rejection(outcome, "", str(message.fault), message.fault.code)

        content = Content(
            message, dialect.orders, dialect.patients, dialect.mapping.timezone or self._settings.timezone
        )
        content.read(kind, event)
        if not (content.facts or content.problems):
            reading.skipped = content.skipped or f"{kind[:20]} messages hold no eye exams"
            return
        mode, modes = (
            header.text(11).upper(),
            dialect.mapping.processing_ids or self.options.hl7_processing_ids,
        )
        if mode not in modes:
            taken = " or ".join(sorted(modes))
            cause = f"the processing id is {mode[:20] or 'missing'}, and only {taken} is taken"
            if not mode:
                raise _rejection(outcome, "MSH^1^11", cause, Error.UNSUPPORTED_PROCESSING_ID)
            reading.skipped = cause
            if unread(content.facts):
                outcome.rejection = Problem("MSH^1^11", cause, Error.UNSUPPORTED_PROCESSING_ID)
            return
        if not header.text(12).startswith("2."):
            cause = f"the version is {header.text(12)[:20] or 'missing'}, not 2.x"
            content.distrust(_rejection(outcome, "MSH^1^12", cause, Error.UNSUPPORTED_VERSION_ID))
        if message.fault:
            content.distrust(message.fault)
        reading.facts += content.facts
        reading.problems += content.problems


def _rejection(outcome: Outcome, where: str, cause: str, code: Error) -> Fault:
    fault = Fault(where, cause, code)
    outcome.rejection = outcome.rejection or fault.problem
    return fault
