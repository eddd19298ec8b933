"""The C-STORE listener. pynetdicom serves each association on threads; commits go through the intake."""

import asyncio
import socket
import socketserver
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog
from pydicom import Dataset
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.events import Event
from pynetdicom.transport import ThreadedAssociationServer

from gateway.formats.dicom.reader import Reader
from gateway.formats.dicom.settings import LARGEST_OBJECT, OPV, DicomSettings
from gateway.ingest.intake import Intake
from gateway.record.messages import Arrival, Format, Receipt
from gateway.runtime.security import Security
from gateway.settings import Settings
from gateway.store.database import StoreUnavailable

log = structlog.get_logger()

AE_TITLE = "ISOPTER"
_VERIFICATION = "1.2.840.10008.1.1"
_SYNTAXES = [ExplicitVRLittleEndian, ImplicitVRLittleEndian, ExplicitVRBigEndian]
# PS3.4 B.2.3. A warning tells the sender that the object is stored, and need not be sent again.
_SUCCESS, _STORED_BUT_UNREAD, _OUT_OF_RESOURCES = 0x0000, 0xB007, 0xA700
_LONGEST_COMMENT = 64
_HANDSHAKE_SECONDS = 10


@asynccontextmanager
async def listen(settings: Settings, intake: Intake) -> AsyncIterator[int]:
    """Take OPV objects until the block ends. Yields the port."""
    loop, reader = asyncio.get_running_loop(), Reader(settings)

    async def submit(arrival: Arrival) -> Receipt:
        return await intake.submit(arrival)

    def store(event: Event) -> Dataset:
        body = event.encoded_dataset()
        peer = event.assoc.requestor
        arrival = Arrival(Format.DICOM, body, reader.read(body), f"{peer.ae_title}@{peer.address}")
        try:
            asyncio.run_coroutine_threadsafe(submit(arrival), loop).result()
        except StoreUnavailable:
            return _status(_OUT_OF_RESOURCES, "Not stored. Send it again later.")
        problems = arrival.reading.problems
        return _status(_STORED_BUT_UNREAD, f"Held: {problems[0]}") if problems else _status(_SUCCESS)

    server = _Server(settings, store)
    threading.Thread(target=server.serve_forever, args=[0.1], name="dicom", daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        await asyncio.to_thread(server.stop)


def _status(code: int, comment: str = "") -> Dataset:
    status = Dataset()
    status.Status = code
    if comment:
        plain = "".join(letter if " " <= letter <= "~" and letter != "\\" else "?" for letter in comment)
        status.ErrorComment = plain[:_LONGEST_COMMENT]
    return status


class _Server(ThreadedAssociationServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, settings: Settings, store: Callable[[Event], Dataset]) -> None:
        dicom, security = settings.section(DicomSettings), settings.section(Security)
        ae = AE(AE_TITLE)
        # Other classes are refused, not dropped: a sender must never think that Isopter archived its PDF.
        for sop_class in _VERIFICATION, OPV:
            ae.add_supported_context(sop_class, _SYNTAXES)
        ae.require_calling_aet = list(dicom.dicom_callers)
        ae.maximum_associations = dicom.dicom_max_associations
        ae.network_timeout = dicom.dicom_idle_seconds
        ae.acse_timeout = self._handshake_seconds = min(_HANDSHAKE_SECONDS, dicom.dicom_idle_seconds)
        self._tls, self._admits = security.context(), security.admits
        self._largest = min(settings.max_message_bytes, LARGEST_OBJECT)
        self._handshaking: set[socket.socket] = set()
        handlers: list[Any] = [
            (evt.EVT_C_STORE, store),
            (evt.EVT_CONN_OPEN, self._limit),
            (evt.EVT_REJECTED, lambda event: _refused("association", event.assoc.requestor.address)),
        ]
        address = settings.host, settings.dicom_port or 0
        super().__init__(ae, address, AE_TITLE, ae.supported_contexts, evt_handlers=handlers)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        # The few over the limit get a proper rejection from pynetdicom. A flood does not get that far.
        crowded = len(self._handshaking) + len(self.active_associations) >= 2 * self.ae.maximum_associations
        if crowded or not self._admits(client_address[0]):
            _refused("too many connections" if crowded else "address", client_address[0])
            return False
        self._handshaking.add(request)
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        """On the connection's own thread: pynetdicom would let one slow handshake hold up every other."""
        try:
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request.settimeout(self._handshake_seconds)
            connection = self._tls.wrap_socket(request, server_side=True) if self._tls else request
            connection.settimeout(self.ae.network_timeout)
            super().finish_request(connection, client_address)
        finally:
            self._handshaking.discard(request)

    def service_actions(self) -> None:
        """pynetdicom would run a full collection every 60 polls, which stalls every listener's ACKs."""

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exception()
        _refused(error.reason if isinstance(error, ssl.SSLError) else type(error).__name__, client_address[0])

    def _limit(self, event: Event) -> None:
        """pynetdicom would hold a message of any size. This counts the bytes between replies."""
        connection: Any = event.assoc.dul.socket
        receive, left = connection.recv, self._largest

        def limited(size: int) -> Any:
            nonlocal left
            if (left := left - size) < 0:
                _refused("too large", event.assoc.requestor.address)
                raise ConnectionAbortedError
            return receive(size)

        def replied(_: Event) -> None:
            nonlocal left
            left = self._largest

        connection.recv = limited
        event.assoc.bind(evt.EVT_DIMSE_SENT, replied)

    def stop(self) -> None:
        """Close every connection. A sender resends an object that had no reply, which is harmless."""
        socketserver.TCPServer.shutdown(self)
        self.server_close()
        # Handshakes are listed before associations, since a connection passes from the one to the other.
        connections: list[socket.socket | None] = list(self._handshaking)
        associations = self.active_associations
        established = [association for association in associations if association.is_established]
        # Each socket is looked up once: an association that is ending drops its socket at any moment.
        connections += [wrapper.socket for one in associations if (wrapper := one.dul.socket)]
        for connection in filter(None, connections):
            # The TCP socket is shut down directly, since TLS is not safe to close from another thread.
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        # An object that is being read must reach the intake before that closes.
        for association in established:
            association.join(_HANDSHAKE_SECONDS)


def _refused(cause: str, peer: str) -> None:
    log.warning("dicom_refused", cause=cause, peer=peer)
