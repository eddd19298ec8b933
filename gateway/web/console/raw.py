"""A stored message as lines that a person can read."""

import re
from collections.abc import Sequence

from markupsafe import Markup

from gateway.formats.registry import FORMATS
from gateway.record.messages import Format
from gateway.settings import Settings

_MOST_BYTES = 400_000
_MOST_LINES, _LONGEST_LINE = 1000, 2000
# Unicode has a visible sign for each control character.
_CONTROLS = {code: 0x2400 + code for code in range(32)}


def readable(format: Format, body: bytes, cause: str = "") -> list[Markup]:
    """A long message, or a long line such as an embedded PDF, is cut short, and says so."""
    adapter = FORMATS[format]
    lines = re.split(r"\r\n?|\n", adapter.text(adapter.as_sent(body), _MOST_BYTES).rstrip("\r\n"))
    shown = [
        (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}… [cut short]").translate(_CONTROLS)
        for line in lines[:_MOST_LINES]
    ]
    marked = list(adapter.marked(shown, cause))
    cut = len(lines) > _MOST_LINES or len(body) > _MOST_BYTES
    return [*marked, Markup("… [cut short: download the message for the rest]")] if cut else marked


def explained(format: Format, settings: Settings, body: bytes) -> tuple[str, Sequence[object]] | None:
    """What `isopter inspect` shows of a message, under today's mappings."""
    found = FORMATS[format].explain(settings, body)
    return found and (found[0], found[1][:_MOST_LINES])
