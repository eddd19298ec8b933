"""A stored FHIR message: a line of JSON with all that was looked up for it, then the bytes as sent."""

from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from typing import Protocol, cast

import msgspec
from msgspec import Raw, Struct

from gateway.formats.fhir.incoming.parsing import decode
from gateway.record.facts import ExamReport, Procedure

FILES = "file:"
# Before a resource's address, this asks for the report or panel that lists it.
GROUP_OF = "group of "
_START = b'{"isopter":1,'

# For each exam or operation that a resource filed, the fact that would withdraw it.
Withdrawals = list[ExamReport | Procedure]


class Route(StrEnum):
    DIRECT = "direct"
    SERVER = "server"  # from the hospital's server, whose ids and times hold
    FILE = "file"


class Request(Struct, frozen=True, omit_defaults=True):
    route: Route = Route.FILE
    base: str = FILES  # the ids of each source are kept apart: "", "file:" or a server's URL and a slash
    sender: str = ""
    method: str = ""
    url: str = ""  # "Observation/1", "Observation?identifier=x"; empty for a Bundle
    ndjson: bool = False
    site: str = ""  # Isopter's base URL as the sender knows it, for absolute references to what it sent


class ResolvedResource(Struct, omit_defaults=True):
    resource: Raw = Raw(b"null")
    address: str = ""  # empty if it has been deleted
    written: datetime | None = None  # None if it was only ever created


class Write(Struct, omit_defaults=True):
    """Where a create, update or delete stands among the versions of its resource."""

    written: datetime | None = None
    replaces: Withdrawals = []
    stale: bool = False


class Sources(Protocol):
    """What lies outside the message."""

    def find(self, address: str) -> ResolvedResource | None: ...

    def write(self, address: str, digest: bytes, stated: datetime | None) -> Write: ...


class Header(Struct, omit_defaults=True):
    """What `Sources` answered at first, for replays. It is stored, so its fields keep their names."""

    isopter: int  # the version of this format
    request: Request
    found: dict[str, ResolvedResource] = {}
    writes: dict[str, Write] = {}

    def find(self, address: str) -> ResolvedResource | None:
        return self.found.get(address)

    def write(self, address: str, digest: bytes, stated: datetime | None) -> Write:
        return self.writes.get(address) or Write(stated)


def first_line(header: Header) -> bytes:
    # In JSON a line break can only be white space.
    return msgspec.json.encode(header).replace(b"\n", b" ") + b"\n"


def pack(line: bytes, original: bytes) -> bytes:
    """A large upload is a bytearray, which becomes the message itself, so that it is never held twice."""
    if isinstance(upload := cast(object, original), bytearray):
        with suppress(BufferError):  # a fault's traceback still has a view of it
            upload[:0] = line
            return original
    return line + original


def unpack(body: bytes) -> tuple[Header, bytes]:
    if not body.startswith(_START):
        return Header(1, Request()), body
    line, _, original = body.partition(b"\n")
    return decode(line, Header), original
