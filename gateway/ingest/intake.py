"""The one way in: the messages of every listener are committed in groups, and answered only afterwards.

- `submit` resolves only once the message, its facts and "this patient changed" are on disk.
- Groups go to the commit process without waiting for one another.
- A group that the commit process cannot take, or dies with, is committed on a thread. Later groups wait
  for that thread.
- Leaving the `async with` block waits for every message that was submitted.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from gateway.ingest.commit_process import CommitProcess
from gateway.record.messages import Arrival, Receipt
from gateway.store import record
from gateway.store.database import Database, StoreUnavailable
from gateway.store.group_commit import Group, GroupCommit

_EARLY_COMMIT_AT = (
    8  # once this many messages wait, their commit starts while later ones are still being read
)
_REPORT_SECONDS = 0.02


class Intake(GroupCommit[Arrival, Receipt]):
    """`on_commit` is told of a lone commit at once, and of a stream of commits fifty times a second."""

    def __init__(self, db: Database, on_commit: Callable[[list[tuple[Arrival, Receipt]]], None]) -> None:
        super().__init__(db, record.commit)
        self.process, self._on_commit = CommitProcess(db), on_commit
        self._unreported: list[tuple[Arrival, Receipt]] = []
        self._reporting: asyncio.Handle | None = None

    async def __aenter__(self) -> Self:
        await self.process.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._waiting or self.process.unanswered or self._in_thread or self._unreported:
            await asyncio.sleep(0.001)
        self._thread.shutdown()
        await self.process.__aexit__()

    def submit(self, item: Arrival) -> asyncio.Future[Receipt]:
        stored = super().submit(item)
        if len(self._waiting) == _EARLY_COMMIT_AT:
            self._start()
        return stored

    def _dispatch(self, group: Group[Arrival, Receipt]) -> None:
        if not self.process.take([arrival for arrival, _ in group], partial(self._process_finished, group)):
            super()._dispatch(group)

    def _process_finished(self, group: Group[Arrival, Receipt], receipts: list[Receipt] | None) -> None:
        if receipts:
            self._resolve(group, receipts)
        else:
            self._waiting[:0] = group
            asyncio.get_running_loop().call_soon(self._start)

    def _resolve(self, group: Group[Arrival, Receipt], results: Sequence[Receipt | StoreUnavailable]) -> None:
        super()._resolve(group, results)
        for (arrival, _), result in zip(group, results, strict=True):
            if isinstance(result, Receipt):
                self._unreported.append((arrival, result))
        self._reporting = self._reporting or asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        stored, self._unreported, self._reporting = self._unreported, [], None
        if stored:
            self._reporting = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
            self._on_commit(stored)
