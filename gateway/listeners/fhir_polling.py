"""Polling the hospital's FHIR server for what has changed, and for a new patient's earlier exams.

- Each resource type has a cursor in the database, which moves only after a page is stored.
- Each search starts a little before its cursor, and a version that is already stored is passed over. So
  repeating a poll is harmless.
- A cursor never passes the time at which its search began, by the server's clock where the server states it.
- A deletion is believed only if reading the resource confirms it.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import msgspec
import structlog

from gateway.fhir_client.client import Refused
from gateway.fhir_client.hospital import FOLLOWED, Hospital, from_server
from gateway.formats.fhir.incoming.envelope import ResolvedResource
from gateway.formats.fhir.incoming.parsing import Fault, Resource
from gateway.formats.fhir.incoming.references import located
from gateway.formats.fhir.terms import Json, identifiers_of, path_of, search_token
from gateway.ingest.fhir_receiver import Received, Receiver
from gateway.runtime.outbound import Unavailable
from gateway.store import notes, resources
from gateway.store.database import Database

log = structlog.get_logger()

# A write shows in searches only when its transaction commits, which may be well after its lastUpdated.
_OVERLAP = timedelta(minutes=2)
HISTORY_PAGE = "500"


class Poller:
    """Each method yields, after every page, how many new messages it stored."""

    def __init__(self, db: Database, receiver: Receiver, hospital: Hospital, since: datetime) -> None:
        self._db, self._receiver, self._hospital = db, receiver, hospital
        self._since = since

    def start(self) -> None:
        """Set the first cursors, even if the server cannot be reached yet."""
        for kind in FOLLOWED:
            # What was deleted before now was never fetched.
            for name, since in (kind, self._since), (f"{kind}/_history", datetime.now(UTC)):
                if notes.get(self._db, self._note(name)) is None:
                    self._advance(name, since)

    def changes(self, kind: str) -> Iterator[int]:
        cursor = self._cursor(kind)
        params = {
            "_lastUpdated": f"ge{_instant(cursor - _OVERLAP)}",
            "_sort": "_lastUpdated",
            "_count": _page_size(kind),
        }
        began = None
        for found, page in self._hospital.pages(kind, FOLLOWED[kind] | params):
            began = began or _updated(page)
            stored = self._take(found, backlog=False)
            newest = max(filter(None, map(_updated, found)), default=cursor)
            # What changes during the search may be on no page of it.
            cursor = max(cursor, min(newest, began or newest))
            self._advance(kind, cursor)
            yield stored
        self._advance(kind, max(cursor, began or cursor))

    def deletions(self, kind: str) -> Iterator[int]:
        """No search shows a deleted resource, but the history does."""
        name = f"{kind}/_history"
        cursor, began = self._cursor(name), None
        params = {"_since": _instant(cursor - _OVERLAP), "_count": HISTORY_PAGE, "_elements": "id"}
        for page in self._hospital.client.search(name, params):
            began = began or _updated(page) or datetime.now(UTC)
            requests = [entry.get("request", {}) for entry in page.get("entry", [])]
            places = [located(asked.get("url", "")) for asked in requests if asked.get("method") == "DELETE"]
            deleted = [self._hospital.base + place[1] for place in places if place]
            known = resources.last_written(self._db, deleted)
            paths = [address.removeprefix(self._hospital.base) for address in known]
            gone = [
                self._receiver.take(from_server(self._hospital, "DELETE", path), b"", "poll")
                for path in paths
                if self._is_gone(path)
            ]
            yield self._receiver.store(gone, backlog=False)
        self._advance(name, began or cursor)

    def earlier_exams(self, system: str, number: str) -> Iterator[int]:
        token = search_token(system, number)
        try:
            found, _ = next(self._hospital.pages("Patient", {"identifier": token, "_count": "10"}))
        except Refused as refusal:
            log.warning("backfill_skipped", cause=f"the server answered {refusal.status}")
            return
        # A server that ignores the parameter answers with everyone.
        matches = [patient for patient in found if (system, number) in identifiers_of(patient)]
        if len(matches) > 1:
            log.warning("backfill_skipped", cause="several Patients have the identifier")
        if len(matches) != 1:
            return
        yield self._take(matches, backlog=True)
        for kind, params in FOLLOWED.items():
            if kind != "Patient":
                about = {"patient": f"Patient/{matches[0]['id']}", "_count": _page_size(kind)}
                pages = self._hospital.pages(kind, params | about)
                steps = (self._take(some, backlog=True) for some, _ in pages)
                yield from unless_refused(f"{kind} backfill", steps)

    def _take(self, found: list[Json], backlog: bool) -> int:
        known = resources.last_written(self._db, list(map(self._hospital.address, found)))
        fetched: dict[str, ResolvedResource | None] = {}
        batch: list[Received] = []
        for resource in found:
            original = msgspec.json.encode(resource)
            if not _is_known(original, known.get(self._hospital.address(resource))):
                request = from_server(self._hospital, "PUT", path_of(resource))
                batch.append(self._receiver.take(request, original, "poll", fetched))
        return self._receiver.store(batch, backlog)

    def _is_gone(self, path: str) -> bool:
        """It may have been created again since."""
        try:
            self._hospital.client.read(path)
        except Refused as refusal:
            return refusal.status in (404, 410)
        return False

    def _note(self, name: str) -> str:
        return f"follow:{self._hospital.base}{name}"

    def _cursor(self, name: str) -> datetime:
        stored = notes.get(self._db, self._note(name))
        return datetime.fromisoformat(stored) if stored else self._since

    def _advance(self, name: str, cursor: datetime) -> None:
        notes.put(self._db, self._note(name), cursor.isoformat())


def unless_refused(what: str, steps: Iterator[int], also: int = 501) -> Iterator[int]:
    """Many servers have no Subscriptions or no history, or grant only some types. The rest must go on.

    `also` is a further status to pass over, for a step that will be tried again anyway.
    """
    try:
        yield from steps
    except (Refused, Unavailable) as refusal:
        if isinstance(refusal, Unavailable) and refusal.status not in (403, 501, also):
            raise
        log.warning("follow_refused", what=what, status=refusal.status)


def _page_size(kind: str) -> str:
    # A report may carry a PDF of many megabytes.
    return "10" if kind == "DiagnosticReport" else "100"


def _is_known(original: bytes, written: datetime | None) -> bool:
    try:
        updated = written and Resource(original).last_updated
    except Fault:
        return False
    return bool(written and updated and updated <= written)


def _updated(resource: Json) -> datetime | None:
    stated = resource.get("meta", {}).get("lastUpdated") or resource.get("timestamp")
    return datetime.fromisoformat(stated) if stated else None


def _instant(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
