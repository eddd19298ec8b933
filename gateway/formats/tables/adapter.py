"""Tables in the table of formats. A stored message is one row, as JSON."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from gateway.formats.adapter import Adapter, FileContext, Mention, Messages, Reader, json_text, quoted
from gateway.settings import Settings


class TableAdapter(Adapter):
    def reader(self, settings: Settings) -> Reader:
        from gateway.formats.tables import reader

        return reader.Reader(settings)

    def read_file(self, path: Path, context: FileContext) -> Messages:
        from gateway.formats.tables.files import split

        return context.read(split(path, context.settings, context.spelling, context.notify))

    def mentions(self, body: bytes) -> Iterator[Mention]:
        try:
            yield Mention(msgspec.json.decode(body)["cells"]["patient_id"].strip())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            yield from quoted(body)

    def text(self, sent: bytes, most_bytes: int) -> str:
        return json_text(sent[:most_bytes])
