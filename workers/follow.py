"""Following the hospital's FHIR server, and taking up FHIR messages that waited for a reference."""

import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime

import structlog

from gateway.fhir_client.hospital import FOLLOWED, POLL_REQUEST, FollowSettings, Hospital
from gateway.ingest.fhir_receiver import Receiver
from gateway.listeners.fhir_polling import Poller, unless_refused
from gateway.record.identity import Authorities
from gateway.runtime.outbound import Unavailable
from gateway.settings import Settings
from gateway.store import notes, resources
from gateway.store.database import Database
from ml.errors import IsopterError

log = structlog.get_logger()

_LEASE_SECONDS = 20.0
_WORK_SECONDS = 1.0  # in one call, so that a worker can stop promptly
_SUBSCRIPTION_CHECK_SECONDS = 600.0
_OUTAGE_SECONDS = 10.0


class Follower:
    """Every worker has one. Whichever holds the lease talks to the server; doing a step twice is harmless."""

    def __init__(self, db: Database, settings: Settings) -> None:
        self._db, self._authorities = db, Authorities(settings)
        self._options = settings.section(FollowSettings)
        options, hospital = self._options, Hospital.configured(settings)
        if options.fhir_follow and hospital is None:
            raise IsopterError("ISOPTER_FHIR_FOLLOW needs ISOPTER_FHIR_URL")
        if options.fhir_hook_url and not (options.fhir_follow and options.fhir_hook_token):
            raise IsopterError("ISOPTER_FHIR_HOOK_URL needs ISOPTER_FHIR_FOLLOW and ISOPTER_FHIR_HOOK_TOKEN")
        self._receiver = Receiver(db, settings, hospital)
        self._steps: Iterator[int | None] | None = None
        self._name = uuid.uuid4().hex
        self._renew_at = self._subscribe_at = self._poll_at = 0.0
        self._poll_request: float | None = None

    def run(self) -> int:
        """Do what is due. Returns how many resources were taken."""
        until, taken = time.monotonic() + _WORK_SECONDS, 0
        while time.monotonic() < until and self._receiver.read_again():
            taken += 1
        hospital, until = self._receiver.hospital, time.monotonic() + _WORK_SECONDS
        while hospital and self._options.fhir_follow and time.monotonic() < until and self._has_lease():
            # If a step raises, its generator is spent, and the next call begins again from the cursors.
            steps, self._steps = self._steps or self._follow(hospital), None
            try:
                step = next(steps)
            except Unavailable as outage:
                log.warning("follow_paused", cause=str(outage))
                self._poll_at = 0
                pause = outage.retry_after or min(_OUTAGE_SECONDS, self._options.fhir_poll_seconds)
                self._steps = _idle(pause)
                break
            except StopIteration:
                continue
            self._steps = steps
            if step is None:
                break
            taken += step
        return taken

    def _has_lease(self) -> bool:
        if time.monotonic() >= self._renew_at:
            if not resources.lease(self._db, "follower", self._name, _LEASE_SECONDS):
                self._steps = None
                return False
            self._renew_at = time.monotonic() + _LEASE_SECONDS / 3
        return True

    def _follow(self, hospital: Hospital) -> Iterator[int | None]:
        """Yields how many messages each page stored, and None whenever nothing is due."""
        day = self._options.fhir_follow_since
        since = datetime(day.year, day.month, day.day, tzinfo=UTC) if day else datetime.now(UTC)
        poller = Poller(self._db, self._receiver, hospital, since)
        poller.start()
        while True:
            if time.monotonic() >= self._subscribe_at:
                yield from unless_refused("subscription", self._subscribe(hospital), also=500)
                self._subscribe_at = time.monotonic() + _SUBSCRIPTION_CHECK_SECONDS
            requested = notes.get(self._db, POLL_REQUEST)
            if time.monotonic() >= self._poll_at or requested != self._poll_request:
                self._poll_request = requested
                for kind in FOLLOWED:
                    yield from unless_refused(f"{kind} search", poller.changes(kind), also=500)
                    if kind != "Patient":
                        yield from unless_refused(f"{kind} history", poller.deletions(kind), also=500)
                self._poll_at = time.monotonic() + self._options.fhir_poll_seconds
            if waiting := self._options.fhir_backfill and resources.next_to_backfill(self._db):
                patient_id, patient = waiting
                yield from poller.earlier_exams(self._authorities.system(patient.authority), patient.number)
                resources.backfilled(self._db, patient_id)
            yield 0 if waiting else None

    def _subscribe(self, hospital: Hospital) -> Iterator[int]:
        if (url := self._options.fhir_hook_url) and (token := self._options.fhir_hook_token):
            hospital.subscribe(str(url), token.get_secret_value())
            yield 0


def _idle(seconds: float) -> Iterator[None]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield None
