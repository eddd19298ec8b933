"""The worker as a child of the gateway, woken through its stdin. It ends when that pipe closes.

It is a process of its own because a busy thread beside the listener slows ACKs seventyfold.
"""

import asyncio
import logging
import os
import signal
import sys

import structlog

from gateway.runtime import logs
from gateway.runtime.supervisor import Supervisor, settings_from_parent
from gateway.settings import Settings
from ml.errors import IsopterError

log = structlog.get_logger()


class EmbeddedWorker(Supervisor):
    name, exit_log_level, grace_seconds = "worker", logging.ERROR, 30

    def __init__(self, settings: Settings) -> None:
        super().__init__(__name__, settings.given)
        self._loop = asyncio.get_running_loop()
        self._stdin: asyncio.StreamWriter | None = None

    async def attend(self, child: asyncio.subprocess.Process) -> None:
        self._stdin = child.stdin
        await child.wait()

    def wake(self) -> None:
        """Safe from any thread, and never blocks."""
        self._loop.call_soon_threadsafe(self._write_wake_up)

    def _write_wake_up(self) -> None:
        # A full pipe means that the child has wake-ups enough.
        if self._stdin and not self._stdin.is_closing() and not self._stdin.transport.get_write_buffer_size():
            self._stdin.write(b".")


def main() -> None:
    # Ctrl-C and a service manager signal the whole group. The gateway drains first, then closes the pipe.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    settings = Settings(**settings_from_parent())
    logs.configure(settings)
    logs.log_crashes()
    from workers.worker import Worker

    try:
        worker = Worker(settings)
    except IsopterError as error:
        log.error("worker_cannot_start", cause=str(error))
        sys.exit(1)
    with worker:
        while os.read(0, 65536):
            worker.assess.wake()


if __name__ == "__main__":
    main()
