"""A job that is run until it finds nothing to do: when it is woken, and on a short poll."""

import threading
import time
from collections.abc import Callable

import structlog

from gateway.store.database import StoreUnavailable

log = structlog.get_logger()


class Job:
    """The poll is what makes the broker dispensable: it finds the work whose wake-up was lost."""

    def __init__(self, name: str, step: Callable[[], int], poll_seconds: float) -> None:
        self.name = name
        self.after_step: Callable[[], None] = lambda: None
        self._step, self._poll_seconds = step, poll_seconds
        self._running = threading.Lock()
        self._woken = threading.Event()
        self._stopping = False
        self._worked = time.monotonic()
        self._poller = threading.Thread(target=self._poll, name=name, daemon=True)

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._running.locked() else time.monotonic() - self._worked

    def start(self) -> None:
        self._poller.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Take no more batches. `join` waits for the one in hand."""
        self._stopping = True
        self.wake()

    def join(self) -> None:
        self._poller.join()
        with self._running:
            pass

    def drain(self) -> None:
        if not self._running.acquire(blocking=False):
            # Whoever is running may have just looked, so have the poller look once more.
            self.wake()
            return
        try:
            self._run()
        finally:
            self._running.release()

    def _poll(self) -> None:
        while not self._stopping:
            with self._running:
                self._woken.clear()
                self._run()
            self._woken.wait(self._poll_seconds)

    def _run(self) -> None:
        try:
            while not self._stopping and self._step():
                self._worked = time.monotonic()
                self.after_step()
        except StoreUnavailable as outage:
            log.warning("store_unavailable", job=self.name, cause=str(outage))
        except Exception:
            log.exception("job_failed", job=self.name)
