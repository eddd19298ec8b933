"""FHIR files as messages: a resource, a Bundle, a list of resources, or NDJSON."""

from collections.abc import Iterator
from pathlib import Path

from gateway.formats.fhir.incoming.envelope import Request, pack
from gateway.formats.fhir.incoming.folders import Siblings, parts
from gateway.formats.fhir.incoming.message import Message
from gateway.record.messages import Reading
from gateway.settings import Settings


def read(path: Path, settings: Settings) -> Iterator[tuple[str, bytes, Reading]]:
    """What a message refers to is sought in its own file, then in the folder's others, and packed in."""
    siblings = Siblings(path, settings.max_message_bytes)
    for where, original in parts(path, settings.max_message_bytes):
        message = Message(settings, Request(), original, siblings)
        yield where, pack(message.first_line(), original), message.reading()
