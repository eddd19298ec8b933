"""FHIR R4 in JSON, from bytes to facts."""

from gateway.formats.fhir.incoming.envelope import unpack
from gateway.formats.fhir.incoming.message import IncomingMessage
from gateway.formats.fhir.incoming.parsing import Fault
from gateway.record.messages import Problem, Reading
from gateway.settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def read(self, body: bytes) -> Reading:
        """`body` is a stored message, or a resource or Bundle that refers to nothing outside itself."""
        try:
            header, original = unpack(body)
        except Fault as fault:
            return Reading(problems=[Problem("", str(fault), fault.code)])
        return IncomingMessage(self._settings, header.request, original, header).reading()
