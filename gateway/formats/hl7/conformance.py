"""The standard's own field names and rules, from hl7apy. It is far too slow for the listener."""

import tempfile
from contextlib import suppress
from pathlib import Path

import hl7apy
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.exceptions import HL7apyException, ValidationError
from hl7apy.parser import parse_message, parse_segment

from gateway.formats.hl7.message import Message

_USUAL_VERSION = "2.5.1"


def field_name(version: str, segment: str, field: int) -> str:
    library = hl7apy.load_library(version if version in hl7apy.SUPPORTED_LIBRARIES else _USUAL_VERSION)
    definition = library.FIELDS.get(f"{segment}_{field}")
    return str(definition[3]).replace("_", " ").capitalize() if definition else ""


def violations(message: Message) -> list[str]:
    """Where a message departs from the standard of its own version. Isopter reads many that do."""
    segments = list(message.every_segment())
    lines = ["|".join(segment.fields) for segment in segments]
    lines[0] = lines[0].replace("MSH|||", "MSH|", 1).rstrip("|")
    version = segments[0].text(12)
    if version not in hl7apy.SUPPORTED_LIBRARIES:
        return [f"MSH^1^12: {version[:20]!r} is not a version that can be checked"]
    found = []
    # hl7apy reports a bad value by whatever error its own conversion happens to raise.
    for segment, line in zip(segments, lines, strict=True):
        try:
            parse_segment(line, version, validation_level=VALIDATION_LEVEL.STRICT)
        except Exception as error:
            found.append(f"{segment.name}^{segment.occurrence}: {str(error)[:200]}")
    try:
        return found + _structure("\r".join(line for line in lines if not line.startswith("Z")))
    except (HL7apyException, ValueError, LookupError, TypeError, AttributeError) as error:
        return [*found, f"its structure cannot be checked: {str(error)[:200]}"]


def _structure(text: str) -> list[str]:
    message = parse_message(text)
    if message.name is None:  # hl7apy has no definition of it, as of an ACK before v2.3.1
        return []
    # Only the report file has every error; the exception has the first.
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        with suppress(ValidationError):
            message.validate(report_file=str(report))
        lines = report.read_text().splitlines() if report.exists() else []
    return list(dict.fromkeys(line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")))
