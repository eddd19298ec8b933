"""Acknowledgements: which ones a message is owed, and their text."""

import itertools
import secrets
import time
from collections.abc import Sequence

from gateway.hl7.errors import Error
from gateway.hl7.framing import frame
from gateway.hl7.message import Message, Segment
from gateway.hl7.reader import Outcome
from gateway.hl7.text import STANDARD, escape, recode
from gateway.hl7.times import stamp_of_second
from gateway.messages import Problem

APPLICATION = "ISOPTER"
_CONDITIONS = ("AL", "NE", "ER", "SU")  # table 0155
_OUTAGE = Problem("", "the message could not be stored; send it again", Error.APPLICATION_INTERNAL_ERROR)
_NO_HEADER = Message([Segment(["MSH"])])
_LONGEST_ECHO = 227  # an HD, the longest field that an ACK repeats
# MSH-10 holds 20 characters before v2.7.
_RUN, _SERIAL = secrets.token_hex(4), itertools.count(1)


def answers(outcome: Outcome) -> list[bytes]:
    """What to send once the message is stored: nothing, one ACK, or a commit and an application ACK."""
    problems, rule = outcome.reading.problems, outcome.mapping.acknowledge
    if outcome.rejection:
        code, problems = "R", problems or [outcome.rejection]
    elif problems and rule.held == "error":
        code = "E"
    else:
        code, problems = "A", []
    commit, application = _conditions(outcome)
    applied = _wanted(application, code)
    if commit == "NE":
        return [ack(outcome.message, "A" + code, problems)] if applied else []
    # The message is safe, so an error waits for the application ACK, if there is to be one.
    committed = "A" if code == "E" and applied else code
    replies = []
    if _wanted(commit, committed):
        replies.append(ack(outcome.message, "C" + committed, [] if committed == "A" else problems))
    if applied and not (replies and code == "R"):
        replies.append(ack(outcome.message, "A" + code, problems))
    return replies


def outage(outcome: Outcome) -> bytes | None:
    """The answer when nothing could be stored. None means that only closing the connection can say so."""
    commit, application = _conditions(outcome)
    rule = outcome.mapping.acknowledge.outage
    if rule != "close" and _wanted(commit, "E"):
        return ack(outcome.message, "CE", [_OUTAGE])
    if rule != "close" and _wanted(application, "E"):
        return ack(outcome.message, "AR" if rule == "reject" else "AE", [_OUTAGE])
    return None


def framed(replies: Sequence[bytes]) -> bytes:
    return b"".join(map(frame, replies))


def _conditions(outcome: Outcome) -> tuple[str, str]:
    """When the sender wants a commit ACK, and when an application ACK. Original mode is (never, always)."""
    if outcome.reading.type.startswith("ACK"):
        return "NE", "NE"
    fields = (outcome.message or _NO_HEADER).segments[0].fields
    if len(fields) <= 15 or outcome.mapping.acknowledge.mode == "original":
        return "NE", "AL"
    commit, application = (said if said in _CONDITIONS else "" for said in [*fields[15:17], ""][:2])
    if not commit:
        return ("AL", "NE") if application == "NE" else ("NE", application or "AL")
    return commit, application or "NE"


def _wanted(condition: str, code: str) -> bool:
    return condition == "AL" or condition == ("SU" if code == "A" else "ER")


def ack(message: Message | None, code: str, problems: Sequence[Problem] = ()) -> bytes:
    """In the message's own version, delimiters and character set."""
    message = message or _NO_HEADER
    header = message.segments[0]
    fields = header.fields[:19]
    if not "".join(fields).isprintable() or max(map(len, fields)) > _LONGEST_ECHO:
        fields = [field if field.isprintable() and len(field) <= _LONGEST_ECHO else "" for field in fields]
    fields += [""] * (19 - len(fields))
    version = fields[12] if fields[12].startswith("2.") else "2.5.1"
    event = (fields[9] + "^").split("^")[1]
    structure = "^ACK" if version >= "2.3.1" else ""
    text = (
        f"MSH|^~\\&|{fields[5] or APPLICATION}|{fields[6]}|{fields[3]}|{fields[4]}"
        f"|{stamp_of_second(int(time.time()))}||ACK^{event}{structure}|{_RUN}{next(_SERIAL)}"
        f"|{fields[11] or 'P'}|{version}{fields[18] and '||||||' + fields[18]}\rMSA|{code}|{fields[10]}"
    )
    text += _errors(problems, version) if problems else "\r"
    if len(message.delimiters) >= len(STANDARD) and not message.delimiters.startswith(STANDARD):
        text = recode(text, STANDARD, message.delimiters[: len(STANDARD)])
    return text.encode(header.codec, "replace")


def _errors(problems: Sequence[Problem], version: str) -> str:
    def coded(problem: Problem, separator: str) -> str:
        name = Error(problem.code).name.replace("_", " ").capitalize()
        return separator.join((problem.code, name, "HL70357"))

    def located(problem: Problem) -> str:
        return "^".join([*problem.where.split("^"), "", ""][:3])

    summary = f"|{escape(problems[0].cause[:80])}\r"
    if version < "2.5":
        # Before v2.5 there is only ERR-1, so the cause takes the place of the code's name.
        errors = (f"{located(p)}^{p.code}&{escape(p.cause)}&HL70357" for p in problems)
        return f"{summary}ERR|{'~'.join(errors)}\r"
    return summary + "".join(f"ERR||{p.where}|{coded(p, '^')}|E||||{escape(p.cause)}\r" for p in problems)
