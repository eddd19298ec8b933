"""A job that is run until it finds nothing to do: when it is woken, and on a short poll."""

import threading
import time
from collections.abc import Callable

import structlog

from gateway.store.database import StoreUnavailable

log = structlog.get_logger()


class Job:
    """It runs on a thread of its own. The poll finds any work whose wake-up the broker lost."""

    def __init__(self, name: str, step: Callable[[], int], poll_seconds: float) -> None:
        self.name = name
        self.after_step: Callable[[], None] = lambda: None
        self._step, self._poll_seconds = step, poll_seconds
        self._busy = False
        self._woken = threading.Event()
        self._stopping = False
        self._worked = time.monotonic()
        self._poller = threading.Thread(target=self._poll, name=name, daemon=True)

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._busy else time.monotonic() - self._worked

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

    def _poll(self) -> None:
        while not self._stopping:
            self._busy = True
            self._run()
            self._busy = False
            self._woken.wait(self._poll_seconds)
            self._woken.clear()

    def _run(self) -> None:
        try:
            while not self._stopping and self._step():
                self._worked = time.monotonic()
                self.after_step()
        except StoreUnavailable as outage:
            log.warning("store_unavailable", job=self.name, cause=str(outage))
        except Exception:
            log.exception("job_failed", job=self.name)
