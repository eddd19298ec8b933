"""Acknowledgements: which ones a message is owed, and their text."""

import itertools
import secrets
import time
from collections.abc import Sequence
from operator import itemgetter

from gateway.formats.hl7.errors import Error
from gateway.formats.hl7.framing import frame
from gateway.formats.hl7.message import HEADER_FIELDS, Message, Segment
from gateway.formats.hl7.reader import Parsed
from gateway.formats.hl7.text import STANDARD, escape, recode
from gateway.record.messages import Problem

APPLICATION = "ISOPTER"
_CONDITIONS = ("AL", "NE", "ER", "SU")  # table 0155
_OUTAGE = Problem("", "the message could not be stored; send it again", Error.APPLICATION_INTERNAL_ERROR)
_NO_HEADER = Message([Segment(["MSH", *[""] * HEADER_FIELDS])])
_ECHOED = itemgetter(3, 4, 5, 6, 9, 10, 11, 12, 18)
_LONGEST_ECHO = 227  # an HD, the longest field that an ACK repeats
# MSH-10 holds 20 characters before v2.7.
_RUN, _SERIAL = secrets.token_hex(4), itertools.count(1)


def answers(parsed: Parsed) -> list[bytes]:
    """What to send once the message is stored: nothing, one ACK, or a commit and an application ACK."""
    problems, rule = parsed.reading.problems, parsed.mapping.acknowledge
    if parsed.rejection:
        code, problems = "R", problems or [parsed.rejection]
    elif problems and rule.held == "error":
        code = "E"
    else:
        code, problems = "A", []
    commit, application = _conditions(parsed)
    applied = _wanted(application, code)
    if commit == "NE":
        return [ack(parsed.message, "A" + code, problems)] if applied else []
    # The message is safe, so an error waits for the application ACK, if there is to be one.
    committed = "A" if code == "E" and applied else code
    replies = []
    if _wanted(commit, committed):
        replies.append(ack(parsed.message, "C" + committed, [] if committed == "A" else problems))
    if applied and not (replies and code == "R"):
        replies.append(ack(parsed.message, "A" + code, problems))
    return replies


def outage(parsed: Parsed) -> bytes | None:
    """The answer when nothing could be stored. None means that only closing the connection can say so."""
    commit, application = _conditions(parsed)
    rule = parsed.mapping.acknowledge.outage
    if rule != "close" and _wanted(commit, "E"):
        return ack(parsed.message, "CE", [_OUTAGE])
    if rule != "close" and _wanted(application, "E"):
        return ack(parsed.message, "AR" if rule == "reject" else "AE", [_OUTAGE])
    return None


def framed(replies: Sequence[bytes]) -> bytes:
    return b"".join(map(frame, replies))


def _conditions(parsed: Parsed) -> tuple[str, str]:
    """When the sender wants a commit ACK, and when an application ACK. Original mode is (never, always)."""
    if parsed.reading.type.startswith("ACK"):
        return "NE", "NE"
    fields = (parsed.message or _NO_HEADER).segments[0].fields
    if not (fields[15] or fields[16]) or parsed.mapping.acknowledge.mode == "original":
        return "NE", "AL"
    commit, application = (said if said in _CONDITIONS else "" for said in fields[15:17])
    if not commit:
        return ("AL", "NE") if application == "NE" else ("NE", application or "AL")
    return commit, application or "NE"


def _wanted(condition: str, code: str) -> bool:
    return condition == "AL" or condition == ("SU" if code == "A" else "ER")


def ack(message: Message | None, code: str, problems: Sequence[Problem] = ()) -> bytes:
    """In the message's own version, delimiters and character set."""
    message = message or _NO_HEADER
    header = message.segments[0]
    sender, site, receiver, facility, kind, answered, mode, version, charset = [
        field if field.isprintable() and len(field) <= _LONGEST_ECHO else ""
        for field in _ECHOED(header.fields)
    ]
    version = version if version.startswith("2.") else "2.5.1"
    event = (kind + "^").split("^")[1]
    structure = "^ACK" if version >= "2.3.1" else ""
    text = (
        f"MSH|^~\\&|{receiver or APPLICATION}|{facility}|{sender}|{site}|{time.strftime('%Y%m%d%H%M%S%z')}"
        f"||ACK^{event}{structure}|{_RUN}{next(_SERIAL)}|{mode or 'P'}|{version}"
        f"{charset and '||||||' + charset}\rMSA|{code}|{answered}"
    )
    text += _errors(problems, version) if problems else "\r"
    if not message.delimiters.startswith(STANDARD) and len(message.delimiters) >= len(STANDARD):
        text = recode(text, STANDARD, message.delimiters[: len(STANDARD)])
    return text.encode(header.codec, "replace")


def _errors(problems: Sequence[Problem], version: str) -> str:
    def coded(problem: Problem, separator: str) -> str:
        name = Error(problem.code).name.replace("_", " ").capitalize()
        return separator.join((problem.code, name, "HL70357"))

    def located(problem: Problem) -> str:
        return "^".join([*problem.where.split("^"), "", ""][:3])

    # MSA-3 was withdrawn in v2.7.
    summary = f"|{escape(problems[0].cause[:80])}\r" if version < "2.7" else "\r"
    if version < "2.5":
        # Before v2.5 there is only ERR-1, so the cause takes the place of the code's name.
        errors = (f"{located(p)}^{p.code}&{escape(p.cause)}&HL70357" for p in problems)
        return f"{summary}ERR|{'~'.join(errors)}\r"
    return summary + "".join(f"ERR||{p.where}|{coded(p, '^')}|E||||{escape(p.cause)}\r" for p in problems)
