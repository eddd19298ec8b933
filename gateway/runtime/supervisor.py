"""Keeping a child process running for as long as the gateway runs."""

import asyncio
import contextlib
import json
import sys
import time
from asyncio.subprocess import PIPE, Process
from typing import Any, Self

import structlog

log = structlog.get_logger()

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_HEALTHY_SECONDS = 60  # a child that ran for this long is restarted after the shortest pause


class Supervisor:
    """Runs `python -m module`, and starts it again whenever it exits.

    The child's settings are the first line of its stdin, since other users can read a command line. The
    child must exit when its stdin closes, so that it cannot outlive a gateway that was killed.
    """

    name: str  # the log events are NAME_cannot_start and NAME_exited
    exit_log_level: int
    grace_seconds: float  # from the closing of its stdin until it is killed

    def __init__(self, module: str, settings: object, **subprocess_options: Any) -> None:
        # -P keeps the working folder, which may hold anything, off the import path.
        self._command, self._options = (sys.executable, "-P", "-m", module), subprocess_options
        self._settings = json.dumps(settings, default=str).encode() + b"\n"

    async def __aenter__(self) -> Self:
        self._restarting = asyncio.create_task(self._keep_running())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._restarting.cancel()
        await asyncio.wait([self._restarting])

    async def attend(self, child: Process) -> None:
        """Talk to one child until it exits."""
        raise NotImplementedError

    async def _keep_running(self) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while True:
            start, code = time.monotonic(), None
            try:
                code = await self._run_child()
            except OSError:  # no memory or files to spare just now
                log.exception(f"{self.name}_cannot_start")
            log.log(self.exit_log_level, f"{self.name}_exited", code=code)
            healthy = time.monotonic() - start > _HEALTHY_SECONDS
            pause = _SHORTEST_PAUSE_SECONDS if healthy else min(pause * 2, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)

    async def _run_child(self) -> int | None:
        child = await asyncio.create_subprocess_exec(*self._command, stdin=PIPE, **self._options)
        assert child.stdin
        try:
            if not child.stdin.is_closing():
                child.stdin.write(self._settings)
            await self.attend(child)
        finally:
            child.stdin.close()
            try:
                await asyncio.wait_for(child.wait(), self.grace_seconds)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
                await child.wait()
        return child.returncode


def settings_from_parent() -> Any:
    """In the child: what its Supervisor was given."""
    return json.loads(sys.stdin.buffer.readline())
