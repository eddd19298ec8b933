"""The one way in: arrivals from every listener are committed in groups, and answered only afterwards."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import structlog

from gateway.messages import Arrival, Receipt
from gateway.store import record
from gateway.store.database import Database, StoreUnavailable

log = structlog.get_logger()

_LARGEST_GROUP = 500
_HEAD_START_SECONDS = 0.003
OnCommit = Callable[[list[tuple[Arrival, Receipt]]], None]


class Intake:
    """A group is whatever arrived during the last commit, so a lone message never waits for company."""

    def __init__(self, db: Database, on_commit: OnCommit = lambda stored: None) -> None:
        self._db = db
        self._on_commit = on_commit
        self._waiting: list[tuple[Arrival, asyncio.Future[Receipt]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._written = threading.Event()
        self._thread = ThreadPoolExecutor(1, "intake")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._committing:
            await self._committing
        self._thread.shutdown()

    def submit(self, arrival: Arrival) -> asyncio.Future[Receipt]:
        """Resolves once the arrival is on disk, or fails with StoreUnavailable."""
        stored = asyncio.get_running_loop().create_future()
        self._waiting.append((arrival, stored))
        if self._committing is None:
            self._committing = asyncio.create_task(self._drain())
        return stored

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            group, self._waiting = self._waiting[:_LARGEST_GROUP], self._waiting[_LARGEST_GROUP:]
            self._written.clear()
            committing = loop.run_in_executor(self._thread, self._commit, [arrival for arrival, _ in group])
            if self._db.is_sqlite:
                # Let the thread have the interpreter until only the disk's part is left, which can then
                # run beside the reading of the next group instead of after it.
                self._written.wait(_HEAD_START_SECONDS)
            outcomes = await committing
            stored = []
            for (arrival, future), outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, Receipt):
                    stored.append((arrival, outcome))
                if future.cancelled():
                    continue
                if isinstance(outcome, Receipt):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)
            if stored:
                loop.call_soon(self._on_commit, stored)
        self._committing = None

    def _commit(self, arrivals: list[Arrival], retry: bool = True) -> list[Receipt | StoreUnavailable]:
        try:
            return list(record.commit(self._db, arrivals, written=self._written.set))
        except StoreUnavailable as outage:
            # After a restart of the database, the first attempt finds only a dead connection.
            if retry:
                return self._commit(arrivals, retry=False)
            if len(arrivals) > 1 and self._answers():
                return self._singly(arrivals)
            log.error("store_unavailable", messages=len(arrivals), cause=str(outage))
            return [outage] * len(arrivals)
        except Exception:
            if len(arrivals) > 1:
                return self._singly(arrivals)
            log.exception("store_failed")
            return [StoreUnavailable("The message could not be stored.")]

    def _singly(self, arrivals: list[Arrival]) -> list[Receipt | StoreUnavailable]:
        """One message that cannot be stored must not take its group with it."""
        return [outcome for arrival in arrivals for outcome in self._commit([arrival], retry=False)]

    def _answers(self) -> bool:
        try:
            self._db.ping()
        except StoreUnavailable:
            return False
        return True
