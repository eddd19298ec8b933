"""The gateway's intake, with its commit process, inside the tests' own process."""

import asyncio
import contextlib

from anyio.from_thread import start_blocking_portal

from gateway.ingest.intake import Intake


@contextlib.asynccontextmanager
async def ready_intake(db):
    """Until its commit process has started, an intake would commit on a thread."""
    async with Intake(db, lambda stored: None) as intake:
        async with asyncio.timeout(60):
            while not intake.process.stdin:
                await asyncio.sleep(0.01)
        yield intake


@contextlib.contextmanager
def serving(listen, settings, db):
    """Runs a listener on uvloop in a thread, as `isopter serve` wires it. Gives its port and its intake."""
    with (
        start_blocking_portal(backend_options={"use_uvloop": True}) as portal,
        portal.wrap_async_context_manager(ready_intake(db)) as intake,
        portal.wrap_async_context_manager(listen(settings, intake)) as port,
    ):
        yield port, intake


@contextlib.contextmanager
def outage(db):
    """No process can store a message meanwhile."""
    with db.write() as connection:
        connection.exec_driver_sql("ALTER TABLE messages RENAME TO away")
    yield
    with db.write() as connection:
        connection.exec_driver_sql("ALTER TABLE away RENAME TO messages")
