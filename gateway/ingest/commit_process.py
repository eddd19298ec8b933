"""The clerk: a child process that commits while the gateway reads the next messages.

A thread would take turns with the listener for the interpreter, and leave a second core idle.
Nothing depends on the clerk. On any fault it exits, and the gateway commits that group itself.
"""

import asyncio
import contextlib
import gc
import select
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import Self

import msgspec
import sqlalchemy as sa
import structlog

from gateway.record.messages import Arrival, Receipt
from gateway.store import record
from gateway.store.database import Database
from gateway.store.message_rows import MessageRows, rows_of

log = structlog.get_logger()

_MOST_BYTES = 1_000_000  # a larger group is not worth holding in two processes
_MOST_GROUPS = 64
_RESTART_SECONDS = 2
_encode = msgspec.msgpack.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines
_decode_receipts = msgspec.json.Decoder(list[Receipt]).decode
Done = Callable[[list[Receipt] | None], None]


class CommitProcess:
    def __init__(self, db: Database) -> None:
        self._url = db.engine.url.render_as_string(hide_password=False)
        self._pipe: asyncio.StreamWriter | None = None
        self._taken: deque[Done] = deque()

    async def __aenter__(self) -> Self:
        self._keeper = asyncio.create_task(self._keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])

    def take(self, arrivals: Sequence[Arrival], done: Done) -> bool:
        """Whether it took the group. `done` gets the receipts, or None if the commit may have failed."""
        if self._pipe is None or sum([len(arrival.body) for arrival in arrivals]) > _MOST_BYTES:
            return False
        try:
            _send(self._pipe, [rows_of(arrival) for arrival in arrivals])
        except Exception:  # the gateway's own commit reports it, and finds the message at fault
            return False
        self._taken.append(done)
        return True

    async def _keep(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # no memory or files to spare just now
                await self._run_child()
            log.warning("clerk_exited")
            await asyncio.sleep(_RESTART_SECONDS)

    async def _run_child(self) -> None:
        # -P keeps the working folder off the import path. A traceback may quote a patient's data.
        # Ctrl-C is for the gateway, which ends the clerk once it has drained.
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        assert child.stdin
        assert child.stdout
        try:
            _send(child.stdin, self._url)  # not as an argument, where other users could read its password
            if await child.stdout.readline():
                self._pipe = child.stdin
                log.info("clerk_started")
            while (line := await child.stdout.readline()).endswith(b"\n"):
                receipts = _decode_receipts(line)
                self._taken.popleft()(receipts)
        finally:
            self._pipe = None
            while self._taken:  # newest first, so that each can go back to the head of the line
                self._taken.pop()(None)
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()


def _send(pipe: asyncio.StreamWriter, value: object) -> None:
    """Framed as `Connection.recv_bytes` expects."""
    request = _encode(value)
    pipe.write(len(request).to_bytes(4) + request)


def main() -> None:
    decode = msgspec.msgpack.Decoder(list[MessageRows]).decode
    requests = Connection(0, writable=False)
    db = Database(sa.make_url(msgspec.msgpack.decode(requests.recv_bytes())))
    gc.freeze()
    print(flush=True)  # ready
    while True:
        # Whatever came during the last commit is committed together.
        groups = [decode(requests.recv_bytes())]
        while len(groups) < _MOST_GROUPS and select.select([requests], [], [], 0)[0]:
            groups.append(decode(requests.recv_bytes()))
        receipts = iter(record.file(db, list(chain(*groups))))
        sys.stdout.buffer.write(_encode_lines([list(islice(receipts, len(group))) for group in groups]))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
