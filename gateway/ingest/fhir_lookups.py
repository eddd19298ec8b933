"""Resolving a live message's references: from earlier messages, Isopter's patients or the FHIR server."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec
from msgspec import Raw

from gateway.fhir_client.hospital import Hospital
from gateway.formats.fhir.incoming.envelope import GROUP_OF, ResolvedResource, Withdrawals, Write
from gateway.formats.fhir.incoming.references import Unresolved
from gateway.formats.fhir.reader import OWN_ID
from gateway.formats.fhir.resources import patient_identifier
from gateway.record.facts import UNDATED
from gateway.record.identity import Authorities
from gateway.record.messages import StoredResource
from gateway.store import resources
from gateway.store.database import Database

_decode_filed = msgspec.json.Decoder(Withdrawals).decode


@dataclass(kw_only=True)
class Lookups:
    db: Database
    authorities: Authorities
    hospital: Hospital | None
    fetched: dict[str, ResolvedResource | None]  # from the hospital's server, shared by one page's messages
    site: str  # Isopter's own base URL, as the sender knows it
    first_writes: dict[str, Write]  # a held message keeps its place when it is read again
    missed: set[str] = field(default_factory=set)
    unreachable: bool = False
    _kept: dict[str, StoredResource | None] = field(default_factory=dict)

    def kept(self, address: str) -> StoredResource | None:
        if address not in self._kept:
            self._kept[address] = resources.get(self.db, address)
        return self._kept[address]

    def find(self, address: str) -> ResolvedResource | None:
        address = address.replace(self.site, "", 1) if self.site else address
        self.missed.add(address)
        hospital, resource = self.hospital, address.removeprefix(GROUP_OF)
        if hospital and resource.startswith(hospital.base):
            found = self._fetch(hospital, address.replace(hospital.base, "", 1))
        else:
            found = self._sent_earlier(address) or self._own_patient(address)
            if found is None and hospital and ":" not in address and address == resource:
                found = self._fetch(hospital, address)
        if found and found.address:
            self.missed.discard(address)
        return found

    def write(self, address: str, digest: bytes, stated: datetime | None) -> Write:
        earlier = self.kept(address)
        last = earlier.written if earlier else UNDATED
        first = self.first_writes.get(address)
        resent = last if earlier and earlier.digest == digest and last != UNDATED else None
        # Never before the last write, even if the clock has been put back.
        now = max(datetime.now(UTC), last + timedelta(microseconds=1))
        written = (first and first.written) or stated or resent or now
        if written < last:
            return Write(written, stale=True)
        return Write(written, _decode_filed(earlier.filed) if earlier else [])

    def _sent_earlier(self, address: str) -> ResolvedResource | None:
        kept = self.kept(address)
        if kept is None or kept.content is None:
            return None
        if address.startswith(GROUP_OF):
            return self._sent_earlier(kept.content.decode())
        if not kept.content:
            return ResolvedResource()
        return ResolvedResource(Raw(kept.content), address, None if kept.written == UNDATED else kept.written)

    def _own_patient(self, address: str) -> ResolvedResource | None:
        own = re.fullmatch(f"Patient/({OWN_ID})", address)
        for patient in resources.known_patients(self.db, [own[1]]) if own else ():
            number = patient_identifier(patient, self.authorities)
            resource = msgspec.json.encode({"resourceType": "Patient", "identifier": [number]})
            return ResolvedResource(Raw(resource), address)
        return None

    def _fetch(self, hospital: Hospital, path: str) -> ResolvedResource | None:
        if path not in self.fetched:
            try:
                self.fetched[path] = hospital.find(path)
            except Unresolved:
                self.unreachable = True
                raise
        return self.fetched[path]
