"""The worker as a child of the gateway, woken through its stdin. It ends when that pipe closes.

It is a process of its own because a busy thread beside the listener slows ACKs seventyfold.
"""

import asyncio
import contextlib
import os
import signal
import sys
import time
from typing import Self

import structlog

from gateway.runtime import logs
from gateway.settings import Settings
from ml.errors import IsopterError

log = structlog.get_logger()

_LONGEST_PAUSE_SECONDS = 10.0
_GRACE_SECONDS = 30.0


class Supervisor:
    """Keeps the child running. Calling it wakes the child."""

    async def __aenter__(self) -> Self:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._open = True
        self._keeper = asyncio.create_task(self._keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        os.close(self._write)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._keeper, _GRACE_SECONDS)
        os.close(self._read)

    def __call__(self) -> None:
        # A full pipe means that the child has wake-ups enough.
        with contextlib.suppress(BlockingIOError):
            if self._open:
                os.write(self._write, b".")

    async def _keep(self) -> None:
        pause = 0.1
        while self._open:
            start = time.monotonic()
            try:
                code = await self._run_child()
            except OSError:  # no memory or files to spare just now
                log.exception("worker_cannot_start")
                code = None
            if self._open:
                log.error("worker_exited", code=code)
                pause = 0.1 if time.monotonic() - start > 60 else min(pause * 2, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause)

    async def _run_child(self) -> int:
        # -P keeps the working folder, which may hold anything, off the import path.
        child = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=self._read)
        try:
            return await child.wait()
        except asyncio.CancelledError:
            child.kill()
            raise


def main() -> None:
    # Ctrl-C and a service manager signal the whole group. The gateway drains first, then closes the pipe.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logs.configure()
    logs.log_crashes()
    os.set_blocking(0, True)
    from workers.worker import Worker

    try:
        worker = Worker(Settings())
    except IsopterError as error:
        log.error("worker_cannot_start", cause=str(error))
        sys.exit(1)
    with worker:
        while os.read(0, 65536):
            worker.assess.wake()


if __name__ == "__main__":
    main()
