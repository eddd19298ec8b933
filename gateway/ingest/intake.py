"""The one way in: arrivals from every listener are committed in groups, and answered only afterwards."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

import structlog

from gateway.ingest.commit_process import CommitProcess
from gateway.record.messages import Arrival, Receipt
from gateway.store import record
from gateway.store.database import Database, StoreUnavailable

log = structlog.get_logger()

_LARGEST_GROUP = 500
_WORTH_STARTING = 8  # these can be stored while the rest of what has arrived is read
_REPORT_SECONDS = 0.02
_Group = list[tuple[Arrival, asyncio.Future[Receipt]]]
OnCommit = Callable[[list[tuple[Arrival, Receipt]]], None]


class Intake:
    """A group is whatever arrived during the last commit, so a lone message never waits for company.

    `on_commit` hears of a lone commit at once, and of a stream of them fifty times a second.
    """

    def __init__(
        self, db: Database, on_commit: OnCommit = lambda stored: None, clerk: CommitProcess | None = None
    ) -> None:
        self._db, self._on_commit, self._clerk = db, on_commit, clerk
        self._waiting: _Group = []
        self._with_clerk = 0  # groups
        self._in_thread = False
        self._unreported: list[tuple[Arrival, Receipt]] = []
        self._reporting: asyncio.Handle | None = None
        self._thread = ThreadPoolExecutor(1, "intake")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._waiting or self._with_clerk or self._in_thread or self._unreported:
            await asyncio.sleep(0.001)
        self._thread.shutdown()

    def submit(self, arrival: Arrival) -> asyncio.Future[Receipt]:
        """Resolves once the arrival is on disk, or fails with StoreUnavailable."""
        loop = asyncio.get_running_loop()
        stored = loop.create_future()
        self._waiting.append((arrival, stored))
        if len(self._waiting) == 1:
            loop.call_soon(self._start)
        elif len(self._waiting) == _WORTH_STARTING:
            self._start()
        return stored

    def _start(self) -> None:
        while self._waiting and not self._in_thread:
            group, self._waiting = self._waiting[:_LARGEST_GROUP], self._waiting[_LARGEST_GROUP:]
            arrivals = [arrival for arrival, _ in group]
            if self._clerk and self._clerk.take(arrivals, partial(self._from_clerk, group)):
                self._with_clerk += 1
            else:
                self._in_thread = True
                committing = asyncio.get_running_loop().run_in_executor(self._thread, self._commit, arrivals)
                committing.add_done_callback(partial(self._from_thread, group))

    def _from_clerk(self, group: _Group, receipts: list[Receipt] | None) -> None:
        self._with_clerk -= 1
        if receipts:
            self._answer(group, receipts)
        else:
            self._waiting[:0] = group
            asyncio.get_running_loop().call_soon(self._start)

    def _from_thread(
        self, group: _Group, committed: asyncio.Future[list[Receipt | StoreUnavailable]]
    ) -> None:
        self._in_thread = False
        self._answer(group, committed.result())
        self._start()

    def _answer(self, group: _Group, outcomes: Sequence[Receipt | StoreUnavailable]) -> None:
        for (arrival, future), outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, Receipt):
                self._unreported.append((arrival, outcome))
            if future.cancelled():
                continue
            if isinstance(outcome, Receipt):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)
        self._reporting = self._reporting or asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        stored, self._unreported, self._reporting = self._unreported, [], None
        if stored:
            self._reporting = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
            self._on_commit(stored)

    def _commit(self, arrivals: list[Arrival], retry: bool = True) -> list[Receipt | StoreUnavailable]:
        try:
            return list(record.commit(self._db, arrivals))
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
