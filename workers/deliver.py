"""The job that empties the outbox: it claims a batch, sends it and records the outcome."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import structlog

from gateway.delivery import destinations
from gateway.delivery.sender import Due, Sender
from gateway.record.identity import stable_id
from gateway.runtime.outbound import Unavailable
from gateway.settings import Settings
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


class Deliverer:
    def __init__(self, db: Database, settings: Settings) -> None:
        senders = destinations.configured(db, settings)
        self.routes = [Route(db, sender) for sender in senders]
        self.destinations = [sender.destination for sender in senders]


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
        self._doubts: dict[str, int] = {}  # an eye -> the count of successes when it last failed

    def run(self) -> int:
        """Deliver one batch. Returns how many eyes were handled."""
        self._catch_up()
        outage = notes.get(self._db, self._outage_note)
        if time.time() < max(outage["until"] if outage else 0, self._rest_until):
            return 0
        most = self._batch * self._sender.connections
        lease = self._queue.claim(self._db, most)
        if not lease.rows:
            return 0
        began = time.monotonic()
        outcomes, trouble = self._send(lease)
        sent = sum(isinstance(outcome, Delivered) and outcome.sent for outcome in outcomes.values())
        self._successes += sent
        outcomes = {eye_id: self._judged(eye_id, outcome) for eye_id, outcome in outcomes.items()}
        doubts = [o for o in outcomes.values() if isinstance(o, Failed) and o.remedy is Remedy.WAIT]
        if len(doubts) == most:  # a server that fails every write is not hammered with the whole backlog
            self._rest_until = time.time() + LONGEST_PAUSE / 4

        not_before = time.time() + LONGEST_PAUSE
        if trouble:
            not_before = self._hold_off(trouble, outage["failures"] + 1 if outage and not sent else 1)
        elif outage:
            notes.remove(self._db, self._outage_note)
            log.info("delivery_resumed", destination=self.destination)
        outbox.settle(self._db, self.destination, lease, outcomes, not_before)
        self._report(lease, outcomes)
        slow = trouble or time.monotonic() - began > LEASE_SECONDS / 4
        self._batch = max(self._batch // 2, 1) if slow else min(self._batch * 2, LARGEST_BATCH)
        return len(outcomes)

    def _send(self, lease: Lease) -> tuple[dict[str, Attempt], Unavailable | None]:
        # Sorted, so that a patient's two eyes mostly share a request.
        due = [Due(key, row.remote, row.revision - row.delivered) for key, row in sorted(lease.rows.items())]
        outcomes: dict[str, Attempt] = {}

        def send(batch: Sequence[Due]) -> Unavailable | None:
            try:
                for eye_id, outcome in self._sender.send(batch):
                    outcomes[eye_id] = outcome  # noqa: PERF403 - what was settled outlives an outage
            except Unavailable as trouble:
                return trouble
            except StoreUnavailable:
                return Unavailable("the database is unavailable")
            except Exception as error:
                # A fault of ours, or an answer that is not what FHIR says. Alone, the eye behind it shows.
                left = [one for one in batch if one.eye_id not in outcomes]
                if len(batch) > 1:
                    return next(filter(None, (send([one]) for one in left)), None)
                log.exception("delivery_crashed", destination=self.destination)
                cause = f"Isopter could not send this ({type(error).__name__})."
                outcomes.update({one.eye_id: Failed(cause, Remedy.WAIT) for one in left})
            return None

        batches = [due[start : start + self._batch] for start in range(0, len(due), self._batch)]
        troubles = [trouble for trouble in self._threads.map(send, batches) if trouble]
        return outcomes, max(troubles, key=lambda trouble: trouble.retry_after or 0, default=None)

    def _judged(self, eye_id: str, outcome: Attempt) -> Attempt:
        """A doubtful failure counts against an eye only if others got through since it last failed."""
        before = self._doubts.pop(eye_id, self._successes)
        if not (isinstance(outcome, Failed) and outcome.remedy is Remedy.WAIT):
            return outcome
        self._doubts[eye_id] = self._successes
        return Failed(outcome.cause, Remedy.RETRY) if self._successes > before else outcome

    def _hold_off(self, trouble: Unavailable, failures: int) -> float:
        """Returns when to retry the eyes in hand: after others, in case these are the cause."""
        backoff = min(0.5 * 2.0 ** min(failures - 1, 10), LONGEST_PAUSE)
        pause = max(backoff, min(trouble.retry_after or 0, LONGEST_RETRY_AFTER))
        until = time.time() + pause
        notes.put(self._db, self._outage_note, {"until": until, "failures": failures, "cause": str(trouble)})
        log.warning("delivery_paused", destination=self.destination, cause=str(trouble), seconds=pause)
        return until + backoff / 2

    def _catch_up(self) -> None:
        """Queue the results that were stored while this destination was not set, or was set differently."""
        if self._caught_up is not None and time.monotonic() - self._caught_up < CATCH_UP_SECONDS:
            return
        began, last = time.time(), notes.get(self._db, self._target_note)
        # Only at the start, or two workers with different settings would resend for ever.
        if last is None or (last["target"] != self._target and self._caught_up is None):
            outbox.queue_all(self._db, self.destination)
            notes.remove(self._db, self._outage_note)
        else:
            since = datetime.fromtimestamp(last["checked"] - CATCH_UP_SECONDS, UTC)
            outbox.queue_missed(self._db, self.destination, since)
        notes.put(self._db, self._target_note, {"target": self._target, "checked": began})
        self._caught_up = time.monotonic()

    def _report(self, lease: Lease, outcomes: dict[str, Attempt]) -> None:
        for event, kind in ("delivered", Delivered), ("delivery_failed", Failed):
            rows = [lease.rows[eye_id] for eye_id, outcome in outcomes.items() if isinstance(outcome, kind)]
            if rows:
                messages = sorted({row.message_id for row in rows if row.message_id})
                log.info(event, destination=self.destination, eyes=len(rows), message_ids=messages)
