"""The jobs that every worker runs, under Celery or in the gateway's child process."""

import contextlib
import gc
import os
import socket
import sys
from typing import Self

import structlog
import torch
from pydantic import PositiveInt

from gateway.delivery import destinations
from gateway.monitoring import quality
from gateway.record.limits import site_limits
from gateway.settings import Section, Settings
from gateway.store import limits, retention, status
from gateway.store.database import Database, StoreUnavailable
from workers.assess import Assessor
from workers.deliver import Route
from workers.follow import Follower
from workers.job import Job

log = structlog.get_logger()


class WorkerSettings(Section):
    # The networks are small, so more workers gain more than more threads in one.
    worker_threads: PositiveInt = 1


def tune_process() -> None:
    """For a process that does little but assess. Call it once the models are loaded."""
    # Torch's objects live for ever, and walking them would slow every collection.
    gc.freeze()
    gc.set_threshold(200_000)  # more than a batch makes, and all of that goes when the batch ends
    # glibc then keeps twice this much between batches, and does not fault it in again (mallopt(3)).
    torch.empty(31 * 2**20, dtype=torch.uint8)
    # Each torch call lets go of the interpreter, and would wait 5 ms to get it back from another job.
    sys.setswitchinterval(0.0002)


class Worker:
    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(settings.section(WorkerSettings).worker_threads)
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._db = Database.open(settings)
        routes = [Route(self._db, sender) for sender in destinations.configured(self._db, settings)]
        own = site_limits(settings)
        # Only at the start, or two workers with different settings would reassess everyone for ever.
        if queued := limits.adopt(self._db, own):
            log.info("limits_changed", patients=queued)
        self._assessor = Assessor(self._db, [route.destination for route in routes], own)
        self.assess = Job("assess", self._assess, poll_seconds=0.5)
        # A job each, so that a destination that hangs does not hold up the other.
        self.deliveries = [Job(f"deliver {route.destination}", route.run, 1) for route in routes]
        self.assess.after_step = self.wake_deliveries
        follow = Job("follow", Follower(self._db, settings).run, poll_seconds=1)
        follow.after_step = self.assess.wake
        self._jobs = [
            self.assess,
            *self.deliveries,
            follow,
            Job("heartbeat", self._beat, status.HEARTBEAT_SECONDS),
            Job("expire", lambda: retention.expire(self._db, settings), poll_seconds=3600),
            Job("score", self._score, poll_seconds=5),
        ]
        self._scoring = quality.refresh(self._db)

    def __enter__(self) -> Self:
        tune_process()
        for job in self._jobs:
            job.start()
        log.info("worker_started", worker=self._name, device=str(self._assessor.bundle.device))
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        for job in self._jobs:
            job.join()
        with contextlib.suppress(StoreUnavailable):  # its heartbeat lapses soon enough
            status.sign_off(self._db, self._name)
        log.info("worker_stopped", worker=self._name)

    def stop(self) -> None:
        for job in self._jobs:
            job.stop()

    def _assess(self) -> int:
        patients = self._assessor.run()
        if not patients:
            # Only this job loads bundles, so no batch can be assessed by the old one while the new one loads.
            self._assessor.follow_active_bundle()
        return patients

    def wake_deliveries(self) -> None:
        for job in self.deliveries:
            job.wake()

    def _score(self) -> int:
        """One short step of scoring earlier predictions, when there is nothing to assess."""
        if self.assess.idle_seconds < 1:
            return 0
        for _ in self._scoring:
            return 1
        self._scoring = quality.refresh(self._db)
        return 0

    def _beat(self) -> int:
        bundle = self._assessor.bundle
        status.beat(self._db, self._name, str(bundle.device), bundle.version)
        return 0
