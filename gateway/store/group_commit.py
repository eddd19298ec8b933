"""Group commit: writes that arrive together share one transaction, and so one wait for the disk.

- A group is whatever was submitted during the last commit, so a lone write never waits for company.
- A write's future resolves only once the write is on disk. Otherwise it fails with StoreUnavailable.
- A write that cannot be stored fails alone: its group is committed again, one write at a time.
- Cancelling a future does not cancel its write.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

import structlog

from gateway.store.database import Database, StoreUnavailable

log = structlog.get_logger()

T = TypeVar("T")
R = TypeVar("R")
Group = list[tuple[T, asyncio.Future[R]]]

_LARGEST_GROUP = 500


class GroupCommit(Generic[T, R]):
    """Use it from the event loop. `commit` runs on a thread, and stores all of its items or none."""

    def __init__(self, db: Database, commit: Callable[[Database, list[T]], Sequence[R]]) -> None:
        self._db, self._commit = db, commit
        self._waiting: Group[T, R] = []
        self._in_thread = False
        self._thread = ThreadPoolExecutor(1, "commit")

    def submit(self, item: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        stored = loop.create_future()
        self._waiting.append((item, stored))
        if len(self._waiting) == 1:
            loop.call_soon(self._start)  # so that all that is ready in this turn of the loop joins the group
        return stored

    def _start(self) -> None:
        while self._waiting and not self._in_thread:
            group, self._waiting = self._waiting[:_LARGEST_GROUP], self._waiting[_LARGEST_GROUP:]
            self._dispatch(group)

    def _dispatch(self, group: Group[T, R]) -> None:
        self._in_thread = True
        items = [item for item, _ in group]
        committing = asyncio.get_running_loop().run_in_executor(self._thread, self._try, items)
        committing.add_done_callback(partial(self._thread_finished, group))

    def _thread_finished(self, group: Group[T, R], done: asyncio.Future[list[R | StoreUnavailable]]) -> None:
        self._in_thread = False
        self._resolve(group, done.result())
        self._start()

    def _resolve(self, group: Group[T, R], results: Sequence[R | StoreUnavailable]) -> None:
        for (_, future), result in zip(group, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, StoreUnavailable):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _try(self, items: list[T], retry: bool = True) -> list[R | StoreUnavailable]:
        try:
            return list(self._commit(self._db, items))
        except StoreUnavailable as outage:
            # After a restart of the database, the first attempt finds only a dead connection.
            if retry:
                return self._try(items, retry=False)
            if len(items) == 1 or not self._db.is_up():
                log.error("store_unavailable", messages=len(items), cause=str(outage))
                return [outage] * len(items)
        except Exception:
            if len(items) == 1:
                log.exception("store_failed")
                return [StoreUnavailable("The message could not be stored.")]
        return [result for item in items for result in self._try([item], retry=False)]
