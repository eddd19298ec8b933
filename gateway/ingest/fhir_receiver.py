"""Receiving a live FHIR message: its arrival, the resources kept for later messages, and each entry's result.

- An arrival's body holds the original and every resource that was looked up for it, so that a replay needs
  neither the database nor the hospital's server.
- The last version of each resource is kept, in the same commit as its message. No older one replaces it.
- A refused entry leaves the earlier version standing.
- A message that is held for a missing reference is read again when that resource arrives, and at growing
  intervals. It keeps its first place in the order of writes.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from gateway.fhir_client.hospital import Hospital
from gateway.formats.fhir.incoming import envelope, observations
from gateway.formats.fhir.incoming.entries import Entry
from gateway.formats.fhir.incoming.envelope import GROUP_OF, Request, ResolvedResource, Route, Write
from gateway.formats.fhir.incoming.parsing import Fault, Resource
from gateway.formats.fhir.incoming.references import located
from gateway.formats.fhir.reader import IncomingMessage
from gateway.ingest.fhir_lookups import Lookups
from gateway.record.facts import UNDATED, Merge
from gateway.record.identity import Authorities
from gateway.record.messages import Arrival, Format, Problem, State, StoredResource
from gateway.settings import Settings
from gateway.store import record, resources
from gateway.store.database import Database

# All that is kept of an Observation that is not about eyes, so that a report may list it.
PASSED_OVER = b'{"resourceType":"Observation","code":{"text":"passed over"}}'
_REFERENCE = re.compile(rb'("reference"\s*:\s*")([^"\\]{1,500})"')
_NOTHING_FILED = msgspec.json.encode([])
_OUTAGE_RETRY_SECONDS = 15.0


@dataclass
class EntryResult:
    """What became of one entry."""

    problem: Problem | None = None
    skipped: str = ""
    address: str | None = None
    created: bool = False
    content: bytes | None = None  # only ever what was sent, since a sender may have no right to read
    since: str = ""  # what has happened to it since it was first created


@dataclass
class Received:
    """A message once it is read. It keeps no reference to the original bytes, which may be large."""

    arrival: Arrival | None  # None for what the hospital's server has that is none of Isopter's business
    bundle: str
    entries: list[EntryResult]
    kept: tuple[StoredResource, ...] = ()  # where there is no arrival to carry them
    unreachable: bool = False


class Receiver:
    def __init__(self, db: Database, settings: Settings, hospital: Hospital | None) -> None:
        self._db, self._settings, self.hospital = db, settings, hospital
        self._authorities = Authorities(settings)

    def take(
        self,
        request: Request,
        original: bytes,
        origin: str = "",
        fetched: dict[str, ResolvedResource | None] | None = None,
        first_writes: dict[str, Write] | None = None,
    ) -> Received:
        """Read a message, and store nothing. It may wait for the database and for the hospital's server."""
        lookups = Lookups(
            db=self._db,
            authorities=self._authorities,
            hospital=self.hospital,
            fetched={} if fetched is None else fetched,
            site=request.site,
            first_writes=first_writes or {},
        )
        received = self._read(IncomingMessage(self._settings, request, original, lookups), lookups, origin)
        if received.arrival:
            received.arrival.body = envelope.pack(received.arrival.body, original)
        return received

    def _read(self, message: IncomingMessage, lookups: Lookups, origin: str) -> Received:
        """The arrival's body is only its header line: `take` appends the original once `message` is freed."""
        reading = message.reading()
        addresses = _addresses(message.entries)
        kept: list[StoredResource] = []
        entries = []
        for entry in message.entries:
            result, rows = _entry_result(entry, message, lookups, addresses)
            entries.append(result)
            kept += rows
        if message.request.route is Route.SERVER and not lookups.first_writes:
            if self._about_unknown_patients(message):
                return Received(None, message.bundle, entries)
            if reading.state is State.SKIPPED:
                return Received(None, message.bundle, entries, kept=tuple(kept))
        awaits = tuple(lookups.missed) if reading.problems else ()
        arrival = Arrival(Format.FHIR, message.first_line(), reading, origin, kept=tuple(kept), awaits=awaits)
        return Received(arrival, message.bundle, entries, unreachable=lookups.unreachable)

    def store(self, batch: Sequence[Received], backlog: bool = False) -> int:
        """Commit without the intake. Returns how many messages were new."""
        arrivals = [received.arrival for received in batch if received.arrival]
        receipts = record.commit(self._db, arrivals, backlog)
        resources.keep(self._db, [row for received in batch for row in received.kept], {})
        return sum(not receipt.duplicate for receipt in receipts)

    def read_again(self) -> bool:
        """Take up a held message whose references may resolve by now. False if none is due."""
        waiting = resources.next_waiting(self._db, lease_seconds=_OUTAGE_RETRY_SECONDS)
        if waiting is None:
            return False
        header, original = envelope.unpack(waiting.body)
        received = self.take(header.request, original, first_writes=header.writes)
        arrival, number = received.arrival, waiting.message_id
        kept: tuple[StoredResource, ...] = ()
        # An unchanged body that reads well was repacked by a worker that stopped just afterwards.
        news = arrival and (arrival.body != waiting.body or not arrival.reading.problems)
        if arrival and news and resources.repack(self._db, number, arrival.body):
            record.replace(self._db, {number: arrival.reading}, backlog=False)
            kept = arrival.kept
        # The pause doubles, since the hospital's server never says when it has what was missing.
        age = (datetime.now(UTC) - waiting.received).total_seconds()
        pause = min(age, _OUTAGE_RETRY_SECONDS) if received.unreachable else age
        awaits = {number: arrival.awaits if arrival else ()}
        resources.keep(self._db, kept, awaits, max(pause, resources.FIRST_RETRY_SECONDS))
        return True

    def _about_unknown_patients(self, message: IncomingMessage) -> bool:
        """Most of a hospital's patients have never been to the eye clinic."""
        if any(entry.kind != "Patient" or entry.method == "DELETE" for entry in message.entries):
            return False
        ids = {entry.patient.id for entry in message.entries if entry.patient}
        merges = [fact for entry in message.entries for fact in entry.facts if isinstance(fact, Merge)]
        ids |= {patient.id for merge in merges for patient in (merge.patient, merge.into)}
        return not resources.known_patients(self._db, ids)


def _entry_result(
    entry: Entry, message: IncomingMessage, lookups: Lookups, addresses: dict[bytes, bytes]
) -> tuple[EntryResult, list[StoredResource]]:
    address = entry.address
    result = EntryResult(entry.problem, entry.skipped if not entry.facts else "")
    if address is None or (entry.skipped and not entry.facts and entry.kind != "Observation"):
        return result, []
    earlier, write = lookups.kept(address), message.writes.get(address)
    row = StoredResource(
        reference=address,
        patient_id=entry.patient.id if entry.patient else None,
        written=(write and write.written) or UNDATED,
        digest=message.digests.get(address, b""),
        filed=msgspec.json.encode(entry.filed),
        content=b"",
    )
    if entry.problem or message.refused:
        return result, _refused(entry, row, earlier, addresses, message.refused)
    if entry.skipped:
        row.content = PASSED_OVER if entry.kind == "Observation" else None
        return result, [row]
    if entry.resource is None:
        # A deleted resource keeps its patient, so that erasing the patient finds it.
        row.patient_id = row.patient_id or (earlier.patient_id if earlier else None)
        return result, [row] if earlier else []
    row.content = _content(entry.resource, address, addresses)
    result.address, result.created = address, not (earlier and earlier.content)
    if earlier and earlier.written > row.written:
        # A create that comes again, after an update or a delete.
        result.created, result.since = False, "updated" if earlier.content else "deleted"
        return result, []
    result.content = row.content
    return result, [] if row == earlier else [row, *_memberships(row)]


def _refused(
    entry: Entry,
    row: StoredResource,
    earlier: StoredResource | None,
    addresses: dict[bytes, bytes],
    in_transaction: bool,
) -> list[StoredResource]:
    """The earlier version stands. The refused one's time and digest are kept, so that a resend is known."""
    row.filed, row.content = (earlier.filed, earlier.content) if earlier else (_NOTHING_FILED, None)
    row.patient_id = (earlier and earlier.patient_id) or row.patient_id
    waits = entry.problem and entry.problem.code in ("required", "not-found") and not in_transaction
    if not (waits and entry.resource and entry.kind in observations.RESULTS and not row.content):
        return [row]
    # A report and its members may each need the other, and one of them has to come first.
    row.content = _content(entry.resource, row.reference, addresses)
    return [row, *_memberships(row)]


def _addresses(entries: list[Entry]) -> dict[bytes, bytes]:
    """The stored address for each fullUrl or temporary id in the message."""
    addresses: dict[bytes, bytes] = {}
    for entry in entries:
        if entry.address and entry.resource and entry.resource.name is None:
            local = entry.full_url, entry.resource.id and f"{entry.kind}/{entry.resource.id}"
            addresses |= {name.encode(): entry.address.encode() for name in local if name}
        elif entry.address and entry.full_url:
            addresses[entry.full_url.encode()] = entry.address.encode()
    return addresses


def _content(resource: Resource, address: str, addresses: dict[bytes, bytes]) -> bytes:
    rest = resource.without("id")
    content = b'{"id":"%s",%s' % (address.rpartition("/")[2].encode(), rest[1:])
    if len(addresses) < 2:
        return content
    return _REFERENCE.sub(lambda match: b'%s%s"' % (match[1], addresses.get(match[2], match[2])), content)


def _memberships(group: StoredResource) -> Iterator[StoredResource]:
    """Rows that lead from each member to its report or panel."""
    content = group.content or b""
    if b'"result"' not in content and b'"hasMember"' not in content:
        return
    base, _ = located(group.reference) or ("", "")
    with suppress(Fault):
        for reference in observations.member_references(Resource(content)):
            if member := located(reference, base):
                yield StoredResource(
                    reference=GROUP_OF + "".join(member),
                    patient_id=group.patient_id,
                    written=datetime.now(UTC),
                    digest=b"",
                    filed=_NOTHING_FILED,
                    content=group.reference.encode(),
                )
