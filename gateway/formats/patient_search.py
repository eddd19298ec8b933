"""Whether a raw message names a patient, for messages that were skipped or that no reader could read.

Only the places that hold a patient's number count: a short number is also a threshold or an order number.
"""

import re
from collections.abc import Collection, Iterator
from urllib.parse import unquote

import msgspec

from gateway.formats.fhir.incoming.envelope import unpack
from gateway.formats.fhir.incoming.references import located
from gateway.record.identity import Authorities, PatientId
from gateway.record.messages import Format

_HL7_SEGMENT = re.compile(r"(?:^|[\r\n\x0b])\s*(PID|MRG)(\W)([^\r\n]*)")
_HL7_FIELDS = {"PID": slice(1, 4), "MRG": slice(0, 4)}
_HL7_DELIMITERS = re.compile(r"MSH\W(\W)(\W)\W(\W)")
# The tag (0010,0020) in either byte order, then four bytes of type and length.
_DICOM_NUMBER = re.compile(
    rb"(?:\x10\x00\x20\x00|\x00\x10\x00\x20)(?:LO|(?=..\0\0))(.)(.)(?:\0\0)?", re.DOTALL
)
Named = tuple[list[str], str]  # the names given for an authority, and a number


class PatientSearch:
    def __init__(
        self,
        patients: Collection[PatientId],
        references: Collection[str],
        known: Collection[str],
        names: Authorities,
    ) -> None:
        """`references` are the addresses of their FHIR Patients. `known` are all the authorities in use."""
        self.patients, self._references, self._known, self._names = patients, references, set(known), names

    def needles(self) -> set[bytes]:
        """A message that has none of these in it is about someone else."""
        texts = [p.number for p in self.patients] + [r.rpartition("/")[2] for r in self._references]
        return {text.encode() for text in texts}

    def found(self, format: Format, body: bytes) -> bool:
        if format is Format.HL7:
            return any(map(self._is_theirs, _hl7(body.decode(errors="replace"))))
        if format is Format.DICOM:
            return any(map(self._is_theirs, _dicom(body)))
        header, original = unpack(body)
        looked_up = (bytes(found.resource) for found in header.found.values())
        return any(self._in_document(text, header.request.base) for text in (original, *looked_up))

    def _in_document(self, text: bytes, base: str) -> bool:
        try:
            return self._in_json(msgspec.json.decode(text), "", base)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if len(lines := text.splitlines()) > 1:
                return any(self._in_document(line, base) for line in lines if line.strip())
            return any(b'"%s"' % patient.number.encode() in text for patient in self.patients)

    def _is_theirs(self, named: Named) -> bool:
        # An authority that Isopter has never stored may be a sender's own name for the patient's.
        authorities = self._known.intersection(map(self._names.name, named[0]))
        return any(
            p.number == named[1] and (not authorities or p.authority in authorities) for p in self.patients
        )

    def _in_json(self, node: object, key: str, base: str) -> bool:
        if isinstance(node, list):
            return any(self._in_json(item, key, base) for item in node)
        if isinstance(node, str):
            return self._in_text(node, key, base)
        if not isinstance(node, dict):
            return False
        if node.get("resourceType") == "Patient" or key in ("subject", "patient"):
            given = node.get("identifier")
            for one in given if isinstance(given, list) else [given]:
                if isinstance(one, dict) and self._is_theirs(
                    ([str(one.get("system"))], str(one.get("value")))
                ):
                    return True
        return any(self._in_json(value, name, base) for name, value in node.items())

    def _in_text(self, text: str, key: str, base: str) -> bool:
        if key == "patient_id":  # a table's cell
            return self._is_theirs(([], text.strip()))
        if key not in ("reference", "url"):
            return False
        if search := re.search(r"Patient\?identifier=(?:([^|]*)\|)?([^&]+)", unquote(text)):
            return self._is_theirs(([search[1] or ""], search[2]))
        return "".join(located(text, base) or ()) in self._references


def _hl7(text: str) -> Iterator[Named]:
    declared = _HL7_DELIMITERS.search(text)
    component, repeat, part = declared.groups() if declared else ("^", "~", "&")
    for name, separator, fields in _HL7_SEGMENT.findall(text):
        for identifier in repeat.join(fields.split(separator)[_HL7_FIELDS[name]]).split(repeat):
            number, _, _, authority = (identifier + component * 3).split(component)[:4]
            yield authority.split(part), number.strip()


def _dicom(body: bytes) -> Iterator[Named]:
    for tag in _DICOM_NUMBER.finditer(body):
        length = max(tag[1][0], tag[2][0])  # a number has at most 64 characters
        yield [], body[tag.end() : tag.end() + length].decode(errors="replace").strip(" \0")
