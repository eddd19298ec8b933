"""Taking a live message: what to store, what to keep for later messages, and what became of each entry."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from gateway.fhir_client.hospital import Hospital
from gateway.formats.fhir.incoming import observations
from gateway.formats.fhir.incoming.entries import Entry
from gateway.formats.fhir.incoming.envelope import (
    GROUP_OF,
    Request,
    ResolvedResource,
    Route,
    Write,
    pack,
    unpack,
)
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
    """It holds no view of the original, which may be large."""

    arrival: Arrival | None  # None for what the hospital's server has that is none of Isopter's business
    bundle: str
    outcomes: list[EntryResult]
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
        """Stores nothing. It may wait for the database and for the hospital's server."""
        fetched = {} if fetched is None else fetched
        lookups = Lookups(
            self._db, self._authorities, self.hospital, fetched, request.site, first_writes or {}
        )
        taken = self._read(
            IncomingMessage(self._settings, request, original, lookups), lookups, origin, first_writes
        )
        if taken.arrival:
            taken.arrival.body = pack(taken.arrival.body, original)
        return taken

    def _read(
        self, message: IncomingMessage, lookups: Lookups, origin: str, first_writes: dict[str, Write] | None
    ) -> Received:
        """The arrival's body is only its first line, until the message has let go of the original."""
        reading = message.reading()
        addresses = _addresses(message.entries)
        kept: list[StoredResource] = []
        outcomes = []
        for entry in message.entries:
            outcome, rows = _settle(entry, message, lookups, addresses)
            outcomes.append(outcome)
            kept += rows
        if message.request.route is Route.SERVER and not first_writes:
            if self._about_strangers(message):
                return Received(None, message.bundle, outcomes)
            if reading.state is State.SKIPPED:
                return Received(None, message.bundle, outcomes, tuple(kept))
        awaits = tuple(lookups.missed) if reading.problems else ()
        arrival = Arrival(Format.FHIR, message.first_line(), reading, origin, kept=tuple(kept), awaits=awaits)
        return Received(arrival, message.bundle, outcomes, unreachable=lookups.unreachable)

    def store(self, batch: Sequence[Received], backlog: bool = False) -> int:
        """Commit without the intake. Returns how many messages were new."""
        receipts = record.commit(self._db, [taken.arrival for taken in batch if taken.arrival], backlog)
        resources.keep(self._db, [row for taken in batch for row in taken.kept], {})
        return sum(not receipt.duplicate for receipt in receipts)

    def read_again(self) -> bool:
        """Take up a held message whose references may resolve by now. False if none is due."""
        waiting = resources.next_waiting(self._db, lease_seconds=_OUTAGE_RETRY_SECONDS)
        if waiting is None:
            return False
        header, original = unpack(waiting.body)
        taken = self.take(header.request, original, first_writes=header.writes)
        arrival, number = taken.arrival, waiting.message_id
        kept: tuple[StoredResource, ...] = ()
        # An unchanged body that reads well was repacked by a worker that stopped just afterwards.
        news = arrival and (arrival.body != waiting.body or not arrival.reading.problems)
        if arrival and news and resources.repack(self._db, number, arrival.body):
            record.replace(self._db, {number: arrival.reading}, backlog=False)
            kept = arrival.kept
        # The pause doubles, since the hospital's server never says when it has what was missing.
        age = (datetime.now(UTC) - waiting.received).total_seconds()
        pause = min(age, _OUTAGE_RETRY_SECONDS) if taken.unreachable else age
        awaits = {number: arrival.awaits if arrival else ()}
        resources.keep(self._db, kept, awaits, max(pause, resources.FIRST_RETRY_SECONDS))
        return True

    def _about_strangers(self, message: IncomingMessage) -> bool:
        """Most of a hospital's patients have never been to the eye clinic."""
        if any(entry.kind != "Patient" or entry.method == "DELETE" for entry in message.entries):
            return False
        ids = {entry.patient.id for entry in message.entries if entry.patient}
        merges = [fact for entry in message.entries for fact in entry.facts if isinstance(fact, Merge)]
        ids |= {patient.id for merge in merges for patient in (merge.patient, merge.into)}
        return not resources.known_patients(self._db, ids)


def _settle(
    entry: Entry, message: IncomingMessage, lookups: Lookups, addresses: dict[bytes, bytes]
) -> tuple[EntryResult, list[StoredResource]]:
    address = entry.address
    outcome = EntryResult(entry.problem, entry.skipped if not entry.facts else "")
    if address is None or (entry.skipped and not entry.facts and entry.kind != "Observation"):
        return outcome, []
    earlier, write = lookups.kept(address), message.writes.get(address)
    row = StoredResource(
        address,
        entry.patient.id if entry.patient else None,
        (write and write.written) or UNDATED,
        message.digests.get(address, b""),
        msgspec.json.encode(entry.filed),
        b"",
    )
    if entry.problem or message.refused:
        return outcome, _refused(entry, row, earlier, addresses, message.refused)
    if entry.skipped:
        row.content = PASSED_OVER if entry.kind == "Observation" else None
        return outcome, [row]
    if entry.resource is None:
        # It stays theirs, so that erasing the patient finds it.
        row.patient_id = row.patient_id or (earlier.patient_id if earlier else None)
        return outcome, [row] if earlier else []
    row.content = _content(entry.resource, address, addresses)
    outcome.address, outcome.created = address, not (earlier and earlier.content)
    if earlier and earlier.written > row.written:
        # A create that comes again, after an update or a delete.
        outcome.created, outcome.since = False, "updated" if earlier.content else "deleted"
        return outcome, []
    outcome.content = row.content
    return outcome, [] if row == earlier else [row, *_memberships(row)]


def _refused(
    entry: Entry,
    row: StoredResource,
    earlier: StoredResource | None,
    addresses: dict[bytes, bytes],
    in_transaction: bool,
) -> list[StoredResource]:
    """The earlier version stands, but a resend must find this one's place again."""
    row.filed, row.content = (earlier.filed, earlier.content) if earlier else (_NOTHING_FILED, None)
    row.patient_id = (earlier and earlier.patient_id) or row.patient_id
    waits = entry.problem and entry.problem.code in ("required", "not-found") and not in_transaction
    if not (waits and entry.resource and entry.kind in observations.RESULTS and not row.content):
        return [row]
    # A report and its members may each need the other, and one of them has to come first.
    row.content = _content(entry.resource, row.reference, addresses)
    return [row, *_memberships(row)]


def _addresses(entries: list[Entry]) -> dict[bytes, bytes]:
    """Where each thing that the message names in its own terms can be found from now on."""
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
                address = GROUP_OF + "".join(member)
                now = datetime.now(UTC)
                yield StoredResource(
                    address, group.patient_id, now, b"", _NOTHING_FILED, group.reference.encode()
                )
