"""What the gateway needs of every format. Each format's folder has an `adapter.py` that provides it.

Every adapter is imported at start, so an adapter imports its heavy modules inside its methods: a CSV file
should not wait for the FHIR models or pydicom.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
from markupsafe import Markup, escape

from gateway.record.messages import Reading
from gateway.settings import Settings

Messages = Iterator[tuple[str, bytes, Reading]]  # where each is in its file, its body, and how it reads


class Reader(Protocol):
    def read(self, body: bytes) -> Reading: ...


class FileContext(NamedTuple):
    settings: Settings
    reader: Reader
    spelling: Any  # what the user says of how a table is written
    notify: Callable[[str], None]  # hears of what was left aside

    def read(self, bodies: Iterable[tuple[str, bytes]]) -> Messages:
        return ((where, body, self.reader.read(body)) for where, body in bodies)


class Mention(NamedTuple):
    """A patient as a raw message names them: by a number, or by the address of a FHIR Patient."""

    number: str | None = None
    authorities: Sequence[str] = ()  # every name given for the number's issuer
    address: str | None = None


@dataclass(frozen=True, kw_only=True)
class Adapter(ABC):
    label: str
    suffixes: Sequence[str]
    opening: bytes | None  # a regular expression, for files whose names do not tell
    download_suffix: str
    names_authority: bool  # whether its files as a rule say who issued their patient numbers

    @abstractmethod
    def reader(self, settings: Settings) -> Reader: ...

    @abstractmethod
    def read_file(self, path: Path, context: FileContext) -> Messages: ...

    @abstractmethod
    def mentions(self, body: bytes) -> Iterable[Mention]:
        """For erasure, so it must work on a message that the reader refuses."""

    @abstractmethod
    def text(self, sent: bytes, most_bytes: int) -> str:
        """For the console. It never raises, since the page of a held message must open."""

    def as_sent(self, body: bytes) -> bytes:
        return body

    def marked(self, lines: list[str], cause: str) -> Iterable[Markup]:
        """The lines of `text` as HTML, which may mark the places that a held message's `cause` names."""
        return map(escape, lines)

    def explain(self, settings: Settings, body: bytes) -> tuple[str, Sequence[object]] | None:
        """A heading, and how each field is read today. None if the format has no such view."""
        return None

    @property
    def explains(self) -> bool:
        return type(self).explain is not Adapter.explain


def json_text(sent: bytes) -> str:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.format(sent, indent=1).decode()
    return sent.decode(errors="replace")


def quoted(broken_json: bytes) -> Iterator[Mention]:
    """Where JSON cannot be decoded, any quoted text may be a patient's number."""
    return (Mention(text.decode(errors="replace")) for text in set(broken_json.split(b'"')[1:-1]))
