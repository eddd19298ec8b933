"""From the bytes of a message to facts about patients."""

from contextlib import suppress
from datetime import tzinfo
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import structlog
from msgspec import Struct

from gateway.formats.hl7 import files
from gateway.formats.hl7.errors import Error, Fault
from gateway.formats.hl7.events import EventReader, unread
from gateway.formats.hl7.framing import END, START, unframe
from gateway.formats.hl7.mapping import Hl7Settings, Mapping, Sender, load_mappings, matches
from gateway.formats.hl7.message import Message, component, parse
from gateway.formats.hl7.orders import OrderReader
from gateway.formats.hl7.patients import Patients
from gateway.record.findings import Unreadable
from gateway.record.messages import Problem, Reading
from gateway.settings import Settings

log = structlog.get_logger()

_MOST_PROBLEMS = 20
_LARGEST_BATCH = 1000
_DIALECT_FIELDS = itemgetter(3, 4, 9, 11, 12)
_NO_MAPPING = Mapping(sender=Sender())


class Dialect(NamedTuple):
    """How the messages with one sender, type, processing id and version are read."""

    name: str  # of its mapping file
    mapping: Mapping
    orders: OrderReader
    patients: Patients
    zone: tzinfo | None
    application: str
    sender: str
    kind: str
    trigger: str
    barred: Problem | None  # why such a message is refused, whatever it holds
    unsupported: Problem | None  # why it is refused if it holds anything that Isopter keeps
    rehearsal: bool  # it says that it is not production data


class Parsed(Struct):
    """A reading, and what an ACK needs besides."""

    reading: Reading
    message: Message | None = None
    mapping: Mapping = _NO_MAPPING
    rejection: Problem | None = None  # the message is refused for what it is, not for what is in it


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.options = settings.section(Hl7Settings)
        named = [(path.name, found) for path, found in load_mappings(settings.mappings_dir).items()]
        self._mappings = [(name, found, OrderReader(found)) for name, found in (*named, ("", _NO_MAPPING))]
        self._cached_dialect = lru_cache(maxsize=256)(self._dialect)

    def dialect_of(self, message: Message) -> Dialect:
        header = message.segments[0]
        return self._cached_dialect(_DIALECT_FIELDS(header.fields), header.codec)

    def _dialect(self, fields: tuple[str, ...], codec: str) -> Dialect:
        application, facility = (component(raw, 1, codec) or component(raw, 2, codec) for raw in fields[:2])
        kind, mode, version = (component(raw).upper()[:20] for raw in fields[2:])
        name, mapping, orders = next(m for m in self._mappings if matches(m[1].sender, application, facility))
        barred = unsupported = None
        if not self.options.admits(application, facility):
            barred = Problem("MSH^1^3", "this sender is not allowed", Error.UNKNOWN_KEY_IDENTIFIER)
        elif not kind:
            barred = Problem("MSH^1^9", "the message has no type", Error.UNSUPPORTED_MESSAGE_TYPE)
        modes = sorted(mapping.processing_ids or self.options.hl7_processing_ids)
        if mode not in modes:
            cause = f"the processing id is {mode or 'missing'}, and only {' or '.join(modes)} is taken"
            unsupported = Problem("MSH^1^11", cause, Error.UNSUPPORTED_PROCESSING_ID)
        elif not version.startswith("2."):
            cause = f"the version is {version or 'missing'}, not 2.x"
            unsupported = Problem("MSH^1^12", cause, Error.UNSUPPORTED_VERSION_ID)
        return Dialect(
            name=name,
            mapping=mapping,
            orders=orders,
            patients=Patients(mapping.patient, self._settings, facility),
            zone=mapping.timezone or self._settings.timezone,
            application=application,
            sender=f"{application}|{facility}".strip("|"),
            kind=kind,
            trigger=component(fields[2], 2).upper()[:20],
            barred=barred,
            unsupported=unsupported,
            rehearsal=bool(mode) and mode not in modes,
        )

    def read(self, body: bytes) -> Reading:
        return self.parse(body).reading

    def parse(self, body: bytes) -> Parsed:
        parsed = Parsed(Reading())
        try:
            self._frame(parsed, body)
        except Fault as fault:
            parsed.reading.problems.append(fault.problem)
        except Exception:
            log.exception("hl7_reader_failed")
            cause = "Isopter failed on this message; it is held, and can be replayed"
            parsed.reading.problems.append(Problem("", cause, Error.APPLICATION_INTERNAL_ERROR))
        del parsed.reading.problems[_MOST_PROBLEMS:]
        if parsed.message is None and parsed.reading.problems:
            parsed.rejection = parsed.reading.problems[0]
        return parsed

    def _frame(self, parsed: Parsed, body: bytes) -> None:
        if not body.startswith(b"MSH"):
            body = unframe(body).lstrip(b"\r\n\t ")
        if body.startswith(START):
            cause = f"the message was cut off, or is over {self._settings.max_message_bytes:,} bytes"
            self._broken(parsed, body[1:], cause)
        elif body.endswith(END):
            self._broken(parsed, body[:-2], "the message came without the start byte of an MLLP frame, 0x0B")
        elif body.startswith((b"FHS", b"BHS")) or (message := parse(body)).batch:
            self._batch(parsed, body)
        else:
            self._message(parsed, body, message)

    def _broken(self, parsed: Parsed, rest: bytes, cause: str) -> None:
        """The rest of a broken frame is read only to mark whose exam is missing."""
        with suppress(Fault):
            self._message(parsed, rest, parse(rest))
        parsed.rejection = Problem("", cause, Error.SEGMENT_SEQUENCE_ERROR)
        parsed.reading.problems = [parsed.rejection]
        parsed.reading.facts = unread(parsed.reading.facts)

    def _batch(self, parsed: Parsed, body: bytes) -> None:
        """Several messages in one frame are stored and answered as one, under the first one's header."""
        try:
            for count, each in enumerate(files.messages([body], len(body))):
                if count == _LARGEST_BATCH:
                    excess = f"only the first {count:,} messages of the frame were read; use isopter import"
                    raise Fault("", excess, Error.VALUE_TOO_LONG)
                self._message(parsed, each, parse(each))
        except Unreadable as cause:
            raise cause if isinstance(cause, Fault) else Fault("BTS^1^1", cause) from None

    def _message(self, parsed: Parsed, body: bytes, message: Message) -> None:
        dialect, reading = self.dialect_of(message), parsed.reading
        if dialect.mapping.charset:
            message = parse(body, dialect.mapping.charset)
        if parsed.message is None:
            parsed.message, parsed.mapping = message, dialect.mapping
            reading.sender, reading.control_id = dialect.sender, message.segments[0].text(10)
            reading.type = f"{dialect.kind}^{dialect.trigger}" if dialect.trigger else dialect.kind
        too_large = message.fault and message.fault.code is Error.VALUE_TOO_LONG and message.fault.problem
        if dialect.barred:
            parsed.rejection = dialect.barred
            reading.problems.append(dialect.barred)
            return
        event = EventReader(message, dialect.orders, dialect.patients, dialect.zone, dialect.application)
        event.read(dialect.kind, dialect.trigger)
        if not (event.facts or event.problems or too_large):
            reading.skipped = event.skipped or f"{dialect.kind} messages hold no eye exams"
        elif dialect.rehearsal and dialect.unsupported:
            reading.skipped = dialect.unsupported.cause
            # Only the sender of an eye exam needs telling: the rest of a test feed is none of our business.
            parsed.rejection = parsed.rejection or (dialect.unsupported if unread(event.facts) else None)
        elif doubt := dialect.unsupported or (message.fault and message.fault.problem):
            parsed.rejection = parsed.rejection or dialect.unsupported or too_large or None
            reading.facts += unread(event.facts)
            reading.problems.append(doubt)
        else:
            reading.facts += event.facts
            reading.problems += event.problems
