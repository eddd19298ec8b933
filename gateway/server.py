"""The gateway's process: its listeners around one intake. It never loads torch."""

import asyncio
import contextlib
import gc
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

import structlog
import uvicorn

from gateway.delivery import destinations
from gateway.ingest import replay
from gateway.ingest.intake import Intake
from gateway.listeners import mllp
from gateway.monitoring import metrics
from gateway.record.messages import Arrival, Receipt, State
from gateway.runtime.security import Security
from gateway.settings import Settings
from gateway.store import tokens
from gateway.store.database import Database
from gateway.store.retention import Retention
from gateway.web.app import create_app
from gateway.web.auth.issuers import IssuerSettings
from gateway.web.context import Gateway
from ml.errors import IsopterError

log = structlog.get_logger()


class Ports(NamedTuple):
    mllp: int
    http: int
    dicom: int | None


@contextlib.asynccontextmanager
async def running(settings: Settings, db: Database, wake: Callable[[], None]) -> AsyncIterator[Ports]:
    """Listen until the block ends, then answer everything in flight."""
    # The listener must not wait Python's usual 5 ms behind a thread that draws a page.
    sys.setswitchinterval(0.0005)

    def committed(stored: list[tuple[Arrival, Receipt]]) -> None:
        wake()
        metrics.count_arrivals(stored)
        log.info("stored", message_ids=[receipt.message_id for _, receipt in stored])
        if held := [receipt.message_id for arrival, receipt in stored if arrival.reading.state is State.HELD]:
            log.warning("held", message_ids=held)

    settings.section(Security).check(settings.host)
    # A wrong setting must stop the start, and not the first request or sweep that reads it.
    settings.section(IssuerSettings), settings.section(Retention), destinations.configured(db, settings)
    tokens.ensure_admin(db, settings)
    async with contextlib.AsyncExitStack() as stack:
        intake = await stack.enter_async_context(Intake(db, committed))
        with _binding("MLLP", settings.mllp_port):
            mllp_port = await stack.enter_async_context(mllp.listen(settings, intake))
        dicom_port = None
        if settings.dicom_port is not None:
            # pydicom takes a quarter of a second to load, and most gateways never need it.
            from gateway.listeners import cstore

            with _binding("DICOM", settings.dicom_port):
                dicom_port = await stack.enter_async_context(cstore.listen(settings, intake))
        with _binding("HTTP", settings.http_port):
            http_port = await stack.enter_async_context(_http(Gateway(settings, db, intake, wake)))
        replay.note_settings(db, settings)
        gc.freeze()
        gc.set_threshold(20_000)
        log.info("listening", host=settings.host, mllp=mllp_port, http=http_port, dicom=dicom_port)
        yield Ports(mllp_port, http_port, dicom_port)
    log.info("stopped")


@contextlib.contextmanager
def _binding(protocol: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IsopterError(
            f"Cannot listen for {protocol} on port {port}: {error.strerror}. "
            f"Choose another with --{protocol.lower()}-port."
        ) from None


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        # The gateway stops its listeners itself, in order.
        return contextlib.nullcontext()


@contextlib.asynccontextmanager
async def _http(gateway: Gateway) -> AsyncIterator[int]:
    settings = gateway.settings
    config = uvicorn.Config(
        create_app(gateway),
        log_config=None,
        access_log=False,  # URLs hold patients' numbers
        server_header=False,
        proxy_headers=False,
        lifespan="on",
        ws="none",
        limit_concurrency=settings.max_connections,
        timeout_graceful_shutdown=10,
    )
    config.load()
    config.ssl = settings.section(Security).context(http=True)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    with socket.create_server((settings.host, settings.http_port), family=family) as listening:
        # Inherited by each connection: a peer that vanished must not hold its place for ever.
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        server = _Uvicorn(config)
        serving = asyncio.create_task(server.serve([listening]))
        try:
            yield listening.getsockname()[1]
        finally:
            server.should_exit = True
            await serving
