"""MLLP framing, with no sockets: bytes in, frames out.

Whatever is not a whole frame comes out too, with the framing bytes that it did have, so that it can be
stored and so that a replay can still tell that it was broken.
"""

import re
from tempfile import SpooledTemporaryFile
from typing import IO

from msgspec import Struct

from gateway.formats.hl7.message import LARGE

START, END = b"\x0b", b"\x1c\r"
# A start byte alone may be a word processor's line break inside a note.
_RESTART = START + b"MSH"
_CONTENT = re.compile(rb"[^\0\t\n\r \x1a]")
_PARTIAL_MARKS = (b"\x1c", b"\x0b", b"\x0bM", b"\x0bMS")


def frame(message: bytes) -> bytes:
    return START + message + END


def unframe(raw: bytes) -> bytes:
    return raw[1:-2] if raw.startswith(START) and raw.endswith(END) else raw


def _find(data: bytes, mark: bytes, start: int, stop: int) -> int:
    """As `data.find`, which finds one byte ten times as fast as two."""
    first = data.find(mark[0], start, stop)
    return first if first < 0 else data.find(mark, first, stop)


class Frame(Struct):
    raw: bytes | IO[bytes]  # a file if the frame is large
    size: int
    awaited: bool = True  # whether its sender may be waiting for an answer
    oversize: bool = False  # if so, `raw` is only its beginning

    def body(self) -> bytes:
        if isinstance(self.raw, bytes):
            return unframe(self.raw)
        with self.raw as file:
            file.seek(-len(END), 2)
            ended = file.read() == END
            file.seek(0)
            if ended and file.read(1) == START:
                return file.read(self.size - len(START + END))
            file.seek(0)
            return file.read()


class Framer:
    """A frame that is still arriving waits in an unnamed file, so a stalled sender holds little memory."""

    def __init__(self, limit: int) -> None:
        self._limit = limit + len(START + END)
        self._data = b""
        self._position = 0
        self._spool: IO[bytes] | None = None
        self._discarding = False

    @property
    def within_frame(self) -> bool:
        return self._spool is not None or self._discarding or self._position < len(self._data)

    def receive(self, data: bytes) -> None:
        self._data = self._data[self._position :] + data
        self._position = 0

    def next_frame(self) -> Frame | None:
        while (start := self._position) < len(data := self._data):
            opening = self._spool is None and not self._discarding
            if opening and data[start] != START[0]:
                content = _CONTENT.search(data, start)
                if content is None:
                    break
                start = content.start()
            end = _find(data, END, start, len(data))
            stop = len(data) if end < 0 else end + len(END)
            restart = _find(data, _RESTART, start + opening, stop)
            if restart >= 0:
                stop = restart
            elif end < 0:
                stop -= next((len(mark) for mark in _PARTIAL_MARKS if data.endswith(mark)), 0)
                self._data, self._position = data[stop:], 0
                return self._keep(data[start:stop]) if stop > start else None
            self._position = stop
            if opening and stop - start <= min(LARGE, self._limit):
                return Frame(data[start:stop], stop - start, restart < 0)
            refused = self._keep(data[start:stop])
            whole = self._close(restart < 0)
            if found := refused or whole:
                return found
        self._data, self._position = b"", 0
        return None

    def abandon(self) -> Frame | None:
        """The unfinished frame, once no more of it will come."""
        rest, self._data, self._position = self._data[self._position :], b"", 0
        refused = self._keep(rest) if rest and self._spool else None
        return self._close(True) or refused

    def _keep(self, piece: bytes) -> Frame | None:
        """Returns a frame as soon as it passes the limit, and drops the rest of it."""
        if self._discarding:
            return None
        spool = self._spool = self._spool or SpooledTemporaryFile(LARGE)  # noqa: SIM115
        spool.write(piece)
        if spool.tell() <= self._limit:
            return None
        with spool:
            self._spool, self._discarding = None, True
            spool.seek(0)
            beginning = spool.read(min(LARGE, self._limit - len(END)))
        return Frame(beginning, len(beginning), oversize=True)

    def _close(self, awaited: bool) -> Frame | None:
        spool, self._spool, self._discarding = self._spool, None, False
        if spool is None:
            return None
        if (size := spool.tell()) > LARGE:
            return Frame(spool, size, awaited)
        with spool:
            spool.seek(0)
            return Frame(spool.read(), size, awaited)
