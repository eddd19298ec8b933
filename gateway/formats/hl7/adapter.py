"""HL7 v2 in the table of formats."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from markupsafe import Markup, escape

from gateway.formats.adapter import Adapter, FileContext, Mention, Messages, Reader
from gateway.formats.hl7 import files
from gateway.formats.hl7.text import decode
from gateway.settings import Settings

_PATIENT_SEGMENT = re.compile(r"(?:^|[\r\n\x0b])\s*(PID|MRG)(\W)([^\r\n]*)")
_IDENTIFIER_FIELDS = {"PID": slice(1, 4), "MRG": slice(0, 4)}
_DELIMITERS = re.compile(r"MSH\W(\W)(\W)\W(\W)")
_PLACE = re.compile(r"^([A-Z][A-Z0-9]{2})\^([0-9]{1,6})(?:\^([0-9]{1,3}))?", re.MULTILINE)


class Hl7Adapter(Adapter):
    def reader(self, settings: Settings) -> Reader:
        from gateway.formats.hl7 import reader

        return reader.Reader(settings)

    def read_file(self, path: Path, context: FileContext) -> Messages:
        return context.read(files.split(path, context.settings))

    def mentions(self, body: bytes) -> Iterator[Mention]:
        text = body.decode(errors="replace")
        declared = _DELIMITERS.search(text)
        component, repeat, part = declared.groups() if declared else ("^", "~", "&")
        for name, separator, fields in _PATIENT_SEGMENT.findall(text):
            for identifier in repeat.join(fields.split(separator)[_IDENTIFIER_FIELDS[name]]).split(repeat):
                number, _, _, authority = (identifier + component * 3).split(component)[:4]
                yield Mention(number.strip(), authority.split(part))

    def text(self, sent: bytes, most_bytes: int) -> str:
        return decode(sent[:most_bytes])[0]

    def marked(self, lines: list[str], cause: str) -> Iterator[Markup]:
        """Each field names itself under the pointer, and those that `cause` blames are marked."""
        blamed = {(name, int(n), int(field or 0)) for name, n, field in _PLACE.findall(cause)}
        separator = lines[0][3] if lines[0].startswith("MSH") and lines[0][3:] else "|"
        seen: Counter[str] = Counter()
        for line in lines:
            fields = line.split(separator)
            name = fields[0][:3]
            seen[name] += 1
            parts = []
            for place, field in enumerate(fields):
                number = place + (name == "MSH" and place > 0)  # MSH-1 is the separator itself
                tag = "mark" if (name, seen[name], number) in blamed else "i"
                named = f'<{tag} title="{escape(name)}-{number}">{escape(field)}</{tag}>'
                parts.append(named if tag == "mark" or (field and place) else escape(field))
            yield Markup(str(escape(separator)).join(parts))

    def explain(self, settings: Settings, body: bytes) -> tuple[str, Sequence[object]]:
        from gateway.formats.hl7 import inspection, reader

        current = reader.Reader(settings)
        return inspection.explain(current, current.parse(body))
