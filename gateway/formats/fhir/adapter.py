"""FHIR in the table of formats."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec

from gateway.formats.adapter import Adapter, FileContext, Mention, Messages, Reader, json_text, quoted
from gateway.formats.fhir.incoming.envelope import unpack
from gateway.formats.fhir.incoming.references import located
from gateway.settings import Settings


class FhirAdapter(Adapter):
    def reader(self, settings: Settings) -> Reader:
        from gateway.formats.fhir import reader

        return reader.Reader(settings)

    def read_file(self, path: Path, context: FileContext) -> Messages:
        from gateway.formats.fhir.files import read

        return read(path, context.settings)

    def mentions(self, body: bytes) -> Iterator[Mention]:
        header, original = unpack(body)
        for text in original, *(bytes(found.resource) for found in header.found.values()):
            yield from _in_document(text, header.request.base)

    def text(self, sent: bytes, most_bytes: int) -> str:
        return json_text(sent[:most_bytes])

    def as_sent(self, body: bytes) -> bytes:
        return unpack(body)[1]


def _in_document(text: bytes, base: str) -> Iterator[Mention]:
    try:
        yield from _in_json(msgspec.json.decode(text), "", base)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        if len(lines := text.splitlines()) > 1:
            for line in lines:
                yield from _in_document(line, base)
        else:
            yield from quoted(text)


def _in_json(node: object, key: str, base: str) -> Iterator[Mention]:
    match node:
        case list():
            for item in node:
                yield from _in_json(item, key, base)
        case dict():
            if node.get("resourceType") == "Patient" or key in ("subject", "patient"):
                given = node.get("identifier")
                for one in given if isinstance(given, list) else [given]:
                    if isinstance(one, dict):
                        yield Mention(str(one.get("value")), [str(one.get("system"))])
            for name, value in node.items():
                yield from _in_json(value, name, base)
        case str() if key == "patient_id":  # a table that was saved as JSON is held as FHIR
            yield Mention(node.strip())
        case str() if key in ("reference", "url"):
            if search := re.search(r"Patient\?identifier=(?:([^|]*)\|)?([^&]+)", unquote(node)):
                yield Mention(search[2], [search[1] or ""])
            elif place := located(node, base):
                yield Mention(address="".join(place))
