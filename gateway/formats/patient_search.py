"""Whether a raw message names a patient, for messages that were skipped or that no reader could read.

Only the places that hold a patient's number count: a short number is also a threshold or an order number.
"""

from collections.abc import Collection

from gateway.formats.adapter import Mention
from gateway.formats.registry import FORMATS
from gateway.record.identity import Authorities, PatientId
from gateway.record.messages import Format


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
        return any(map(self._is_theirs, FORMATS[format].mentions(body)))

    def _is_theirs(self, mention: Mention) -> bool:
        # An authority that Isopter has never stored may be a sender's own name for the patient's.
        authorities = self._known.intersection(map(self._names.name, mention.authorities))
        return mention.address in self._references or any(
            p.number == mention.number and (not authorities or p.authority in authorities)
            for p in self.patients
        )
