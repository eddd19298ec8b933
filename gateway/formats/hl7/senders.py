"""Which senders are let in, and which mapping each one's messages are read by."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from gateway.formats.hl7 import mapping
from gateway.formats.hl7.mapping import BadMapping, Mapping, Sender
from gateway.settings import Section

_Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: [name.strip() for name in v.split(",")] if isinstance(v, str) else v),
]


class Hl7Settings(Section):
    hl7_senders: _Names = ()  # APPLICATION or APPLICATION|FACILITY; with none, every sender is let in
    hl7_processing_ids: _Names = ("P",)
    hl7_stall_seconds: float = 60  # of silence in the middle of a message

    def admits(self, application: str, facility: str) -> bool:
        allowed = (name.partition("|") for name in self.hl7_senders)
        return not self.hl7_senders or any(
            matches(Sender(application=name, facility=site or "*"), application, facility)
            for name, _, site in allowed
        )


def matches(sender: Sender, application: str, facility: str) -> bool:
    return fnmatchcase(application.upper(), sender.application.upper()) and fnmatchcase(
        facility.upper(), sender.facility.upper()
    )


def load_mappings(source: Path | None) -> dict[Path, Mapping]:
    """Those of a folder, or of one file. The first that matches a sender is the most specific."""
    if source is None:
        return {}
    if not source.exists():
        raise BadMapping(f"{source}: there is no such folder of mappings")
    paths = [source] if source.is_file() else sorted(source.glob("*.[yY]*[mM][lL]"))
    claimed: dict[tuple[str, str], Path] = {}
    mappings = {}
    for path in paths:
        found = mappings[path] = mapping.load(path)
        name = found.sender.application.upper(), found.sender.facility.upper()
        if claimed.setdefault(name, path) != path:
            raise BadMapping(f"{path} and {claimed[name]} are both for the sender {'|'.join(name)}")
    by_detail = sorted(claimed, key=lambda name: ("".join(name).count("*"), -len("".join(name))))
    return {claimed[name]: mappings[claimed[name]] for name in by_detail}
