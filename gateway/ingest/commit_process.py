"""The commit process: a child that commits while the gateway reads the next messages.

A thread would compete with the listener for the GIL, and leave a second core idle.

- Groups go down its stdin, and one line of receipts for each comes back, in order, once it is on disk.
- Nothing depends on it. On any fault it exits, and the gateway commits the unanswered groups itself.
- A group may then be committed twice, which is harmless: a body that is already stored is not stored again.
"""

import asyncio
import logging
import select
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, islice
from multiprocessing.connection import Connection

import msgspec
import structlog

from gateway.record.messages import Arrival, Receipt
from gateway.runtime.supervisor import Supervisor, settings_from_parent
from gateway.store import record
from gateway.store.database import Database
from gateway.store.message_rows import MessageRows, rows_of

log = structlog.get_logger()

_MOST_BYTES = 1_000_000  # a larger group is not worth holding in two processes
_MOST_GROUPS = 64
_encode = msgspec.msgpack.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines
_decode_receipts = msgspec.json.Decoder(list[Receipt]).decode
Done = Callable[[list[Receipt] | None], None]


class CommitProcess(Supervisor):
    # Sites' log alerts know it as "clerk". It needs no grace, since the intake has drained by then.
    name, exit_log_level, grace_seconds = "clerk", logging.WARNING, 0

    def __init__(self, db: Database) -> None:
        # Its tracebacks may quote a patient's data. Its own session keeps Ctrl-C from reaching it.
        super().__init__(__name__, db.secret_url, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
        self.stdin: asyncio.StreamWriter | None = None  # while a child is ready for groups
        self.unanswered: deque[Done] = deque()

    def take(self, arrivals: Sequence[Arrival], done: Done) -> bool:
        """Whether it took the group. `done` gets the receipts, or None if the commit may have failed."""
        if self.stdin is None or sum([len(arrival.body) for arrival in arrivals]) > _MOST_BYTES:
            return False
        try:
            group = _encode([rows_of(arrival) for arrival in arrivals])
            self.stdin.write(len(group).to_bytes(4) + group)  # as `Connection.recv_bytes` expects
        except Exception:  # the gateway's own commit reports it, and finds the message at fault
            return False
        self.unanswered.append(done)
        return True

    async def attend(self, child: Process) -> None:
        assert child.stdout
        try:
            if await child.stdout.readline():
                self.stdin = child.stdin
                log.info("clerk_started")
            while (line := await child.stdout.readline()).endswith(b"\n"):
                receipts = _decode_receipts(line)
                self.unanswered.popleft()(receipts)
        finally:
            self.stdin = None
            while self.unanswered:  # newest first, so that each can go back to the head of the queue
                self.unanswered.pop()(None)


def main() -> None:
    db = Database(settings_from_parent())
    decode = msgspec.msgpack.Decoder(list[MessageRows]).decode
    requests = Connection(0, writable=False)
    print(flush=True)  # ready
    while True:
        # Whatever came during the last commit is committed together.
        groups = [decode(requests.recv_bytes())]
        while len(groups) < _MOST_GROUPS and select.select([requests], [], [], 0)[0]:
            groups.append(decode(requests.recv_bytes()))
        receipts = iter(record.commit_rows(db, list(chain(*groups))))
        sys.stdout.buffer.write(_encode_lines([list(islice(receipts, len(group))) for group in groups]))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
