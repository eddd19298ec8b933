"""The job that empties the outbox: it claims a batch of eyes, sends them, and records each attempt.

- An outage counts against no eye. It pauses the destination for every worker, for longer each time.
- A failure that could be either the eye's or an outage counts against the eye only if other eyes got through.
- An eye that was sent before an outage began is recorded as sent.
- When a destination is new, or its address or options change, every stored result is queued for it.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import structlog

from gateway.delivery.sender import Due, Sender
from gateway.record.identity import stable_id
from gateway.runtime.outbound import Unavailable
from gateway.store import notes, outbox
from gateway.store.database import Database, StoreUnavailable
from gateway.store.outbox import Attempt, Delivered, Failed, Remedy
from gateway.store.queue import LEASE_SECONDS, Lease

log = structlog.get_logger()

# Eyes in one request. It starts small and grows while the far side answers well within a lease.
FIRST_BATCH, LARGEST_BATCH = 4, 32
LONGEST_PAUSE = 8.0
LONGEST_RETRY_AFTER = 3600.0
CATCH_UP_SECONDS = 60.0


class Route:
    """The way to one destination. An outage is noted in the database, so that every worker holds off."""

    def __init__(self, db: Database, sender: Sender) -> None:
        self._db, self._sender = db, sender
        self.destination = sender.destination
        self._queue = outbox.queue_for(sender.destination)
        self._threads = ThreadPoolExecutor(sender.connections, f"deliver-{sender.destination}")
        self._outage_note, self._target_note = f"outage:{self.destination}", f"target:{self.destination}"
        self._target = stable_id(sender.target)
        self._batch = FIRST_BATCH
        self._caught_up: float | None = None
        self._rest_until = 0.0
        self._successes = 0
        self._successes_at_failure: dict[str, int] = {}  # by eye, for failures that may have been outages

    def run(self) -> int:
        """Deliver one batch. Returns how many eyes were handled."""
        self._catch_up()
        paused = notes.get(self._db, self._outage_note)
        if time.time() < max(paused["until"] if paused else 0, self._rest_until):
            return 0
        most = self._batch * self._sender.connections
        lease = self._queue.claim(self._db, most)
        if not lease.rows:
            return 0
        began = time.monotonic()
        attempts, outage = self._send(lease)
        sent = sum(isinstance(attempt, Delivered) and attempt.sent for attempt in attempts.values())
        self._successes += sent
        attempts = {eye_id: self._blame(eye_id, attempt) for eye_id, attempt in attempts.items()}
        doubtful = [o for o in attempts.values() if isinstance(o, Failed) and o.remedy is Remedy.WAIT]
        if len(doubtful) == most:  # a server that fails every write is not hammered with the whole backlog
            self._rest_until = time.time() + LONGEST_PAUSE / 4

        not_before = time.time() + LONGEST_PAUSE
        if outage:
            not_before = self._hold_off(outage, paused["failures"] + 1 if paused and not sent else 1)
        elif paused:
            notes.remove(self._db, self._outage_note)
            log.info("delivery_resumed", destination=self.destination)
        outbox.settle(self._db, self.destination, lease, attempts, not_before)
        self._report(lease, attempts)
        slow = outage or time.monotonic() - began > LEASE_SECONDS / 4
        self._batch = max(self._batch // 2, 1) if slow else min(self._batch * 2, LARGEST_BATCH)
        return len(attempts)

    def _send(self, lease: Lease) -> tuple[dict[str, Attempt], Unavailable | None]:
        # Sorted, so that a patient's two eyes mostly share a request.
        due = [Due(key, row.remote, row.revision - row.delivered) for key, row in sorted(lease.rows.items())]
        attempts: dict[str, Attempt] = {}

        def send(batch: Sequence[Due]) -> Unavailable | None:
            try:
                for eye_id, attempt in self._sender.send(batch):
                    attempts[eye_id] = attempt  # noqa: PERF403 - an outage must not lose these
            except Unavailable as outage:
                return outage
            except StoreUnavailable:
                return Unavailable("the database is unavailable")
            except Exception as error:
                # A bug of ours, or an answer that breaks FHIR. Sending each eye alone finds the cause.
                left = [one for one in batch if one.eye_id not in attempts]
                if len(batch) > 1:
                    return next(filter(None, (send([one]) for one in left)), None)
                log.exception("delivery_crashed", destination=self.destination)
                cause = f"Isopter could not send this ({type(error).__name__})."
                attempts.update({one.eye_id: Failed(cause, Remedy.WAIT) for one in left})
            return None

        batches = [due[start : start + self._batch] for start in range(0, len(due), self._batch)]
        outages = [outage for outage in self._threads.map(send, batches) if outage]
        return attempts, max(outages, key=lambda outage: outage.retry_after or 0, default=None)

    def _blame(self, eye_id: str, attempt: Attempt) -> Attempt:
        """A doubtful failure counts against an eye only if others got through since it last failed."""
        before = self._successes_at_failure.pop(eye_id, self._successes)
        if not (isinstance(attempt, Failed) and attempt.remedy is Remedy.WAIT):
            return attempt
        self._successes_at_failure[eye_id] = self._successes
        return Failed(attempt.cause, Remedy.RETRY) if self._successes > before else attempt

    def _hold_off(self, outage: Unavailable, failures: int) -> float:
        """Pause the destination. Returns when to retry this batch: last, since it may be the cause."""
        backoff = min(0.5 * 2.0 ** min(failures - 1, 10), LONGEST_PAUSE)
        pause = max(backoff, min(outage.retry_after or 0, LONGEST_RETRY_AFTER))
        until = time.time() + pause
        notes.put(self._db, self._outage_note, {"until": until, "failures": failures, "cause": str(outage)})
        log.warning("delivery_paused", destination=self.destination, cause=str(outage), seconds=pause)
        return until + backoff / 2

    def _catch_up(self) -> None:
        """Queue the results that were stored while this destination was not set, or was set differently."""
        if self._caught_up is not None and time.monotonic() - self._caught_up < CATCH_UP_SECONDS:
            return
        began, last = time.time(), notes.get(self._db, self._target_note)
        # A changed target counts only at a worker's start, or two that differ would resend for ever.
        if last is None or (last["target"] != self._target and self._caught_up is None):
            outbox.queue_all(self._db, self.destination)
            notes.remove(self._db, self._outage_note)
        else:
            since = datetime.fromtimestamp(last["checked"] - CATCH_UP_SECONDS, UTC)
            outbox.queue_missed(self._db, self.destination, since)
        notes.put(self._db, self._target_note, {"target": self._target, "checked": began})
        self._caught_up = time.monotonic()

    def _report(self, lease: Lease, attempts: dict[str, Attempt]) -> None:
        for event, kind in ("delivered", Delivered), ("delivery_failed", Failed):
            rows = [lease.rows[eye_id] for eye_id, attempt in attempts.items() if isinstance(attempt, kind)]
            if rows:
                messages = sorted({row.message_id for row in rows if row.message_id})
                log.info(event, destination=self.destination, eyes=len(rows), message_ids=messages)
