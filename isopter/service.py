"""Wiring the gateway to its workers."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable

from gateway import server
from gateway.record.limits import site_limits
from gateway.runtime.security import Security
from gateway.settings import Settings
from gateway.store.database import Database
from workers.embedded import EmbeddedWorker


@contextlib.asynccontextmanager
async def running(settings: Settings, db: Database, own_worker: bool = True) -> AsyncIterator[server.Ports]:
    site_limits(settings)  # a wrong limit stops the gateway, which would otherwise run on without a worker
    async with contextlib.AsyncExitStack() as stack:
        wake: Callable[[], None]
        if settings.broker_url:
            from gateway.runtime.broker import JobName, Waker, celery_app

            wake = Waker(celery_app(settings.broker_url.get_secret_value()), JobName.ASSESS)
        elif own_worker:
            wake = (await stack.enter_async_context(EmbeddedWorker(settings))).wake
        else:
            wake = _leave_to_the_poll
        yield await stack.enter_async_context(server.running(settings, db, wake))


def welcome(settings: Settings, ports: server.Ports) -> str:
    scheme = "https" if settings.section(Security).tls_cert else "http"
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    token = "ISOPTER_ADMIN_TOKEN" if settings.admin_token else settings.data_dir / "admin-token"
    return (
        f"Console: {scheme}://{host}:{ports.http}/  (sign in with the token in {token})\n"
        f"HL7:     MLLP on port {ports.mllp}\n"
        "Press Ctrl-C to stop."
    )


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def _leave_to_the_poll() -> None:
    pass
