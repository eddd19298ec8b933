"""Files of HL7 messages: one or many, batches in FHS and BHS, or captures that still have their frames."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from gateway.formats.hl7.framing import START
from gateway.formats.hl7.message import LARGE
from gateway.formats.hl7.text import signed_codec
from gateway.record.findings import Unreadable
from gateway.settings import Settings

_BOM = "\ufeff".encode()
_BOUNDARY = re.compile(rb"[\r\n\x0b\x1c](?=(?:\xef\xbb\xbf|[ \t]{0,16})(?:MSH|[FB][HT]S)[^\w ])")
_LOOKAHEAD = 24
_NOISE = b"\0\t\n\r \x1a\x0b\x1c"


def split(path: Path, settings: Settings) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as file:
        codec = signed_codec(file.peek(4))
        if codec in (None, "utf-8"):
            chunks: Iterable[bytes] = iter(partial(file.read, 2**20), b"")
            mark = _BOM if codec else b""
        else:
            chunks, mark = _transcoded(path, codec or ""), _BOM
        for number, body in enumerate(messages(chunks, settings.max_message_bytes), 1):
            # The file's own encoding outranks an MSH-18 that an editor left as it was.
            yield f"message {number}", body if body.isascii() or body.startswith(START) else mark + body


def everything(paths: Iterable[Path], settings: Settings) -> Iterator[tuple[str, bytes]]:
    """The messages of these files, and of every file in these folders, each with where it is from."""
    for named in paths:
        for path in sorted(named.rglob("[!.]*")) if named.is_dir() else [named]:
            try:
                for where, body in () if path.is_dir() else split(path, settings):
                    yield f"{path}, {where}", body
            except (OSError, Unreadable) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                raise Unreadable(f"{path}: {cause}") from None


def _transcoded(path: Path, codec: str) -> Iterator[bytes]:
    with path.open(encoding=codec, errors="replace", newline="") as file:
        while text := file.read(2**20):
            yield text.encode()


def messages(chunks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """Each message, its segments ended by CR. One that is cut off gets MLLP's start byte, so it is held."""
    in_batch = 0
    short = ""
    for piece, cut in _pieces(chunks, limit):
        body = piece.lstrip(_NOISE).removeprefix(_BOM).strip(_NOISE)
        if not body:
            continue
        if b"\n" in body:
            body = body.replace(b"\r\n", b"\r").replace(b"\n", b"\r")
        if body.startswith((b"FHS", b"BHS", b"BTS", b"FTS")):
            wrapper, _, strays = body.partition(b"\r")
            count = re.match(rb"BTS\W([0-9]{1,9})\b", wrapper)
            if count and int(count[1]) > in_batch:
                short = f"a batch's trailer counts {int(count[1])} messages, and the batch holds {in_batch}"
            if strays:
                yield strays + b"\r"
            in_batch = 0
        else:
            in_batch += 1
            yield START + body if cut else body + b"\r"
    if short:
        raise Unreadable(short)


def _pieces(chunks: Iterable[bytes], limit: int) -> Iterator[tuple[bytes, bool]]:
    """The bytes from one header or trailer to the next, and whether they were cut off."""
    piece = bytearray()
    pending = b""
    oversize = framed = False

    def grow(more: bytes) -> None:
        nonlocal oversize
        if not oversize:
            piece.extend(more)
            if oversize := len(piece) > limit + _LOOKAHEAD:
                del piece[min(LARGE, limit) :]

    for chunk in chunks:
        data, start = pending + chunk, 0
        for boundary in _BOUNDARY.finditer(data):
            grow(data[start : boundary.end()])
            opens = boundary[0] == START
            framed = framed and b"\x1c" not in piece[-_LOOKAHEAD * 10 :]
            yield bytes(piece), oversize or (framed and opens)
            piece.clear()
            start, oversize, framed = boundary.end(), False, framed or opens
        settled = max(start, len(data) - _LOOKAHEAD)
        grow(data[start:settled])
        pending = data[settled:]
    grow(pending)
    yield bytes(piece), oversize or (framed and b"\x1c" not in piece[-_LOOKAHEAD * 10 :])
