"""The MLLP listener.

- A message is answered only once it is committed. If it cannot be, the sender gets AR or CE, or is hung up
  on where it asked for no ACK.
- A connection's ACKs go out in the order in which its messages came.
- Memory is bounded. A connection with too much in flight is not read, and large frames wait in files.
- When a connection ends, every whole frame that has come is still stored and answered.
"""

import asyncio
import re
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

import structlog

from gateway.formats.hl7 import acks
from gateway.formats.hl7.errors import Error
from gateway.formats.hl7.framing import Frame, Framer
from gateway.formats.hl7.reader import Parsed, Reader
from gateway.ingest.intake import Intake
from gateway.record.messages import Arrival, Format, Problem, Receipt
from gateway.runtime.security import Security
from gateway.settings import Settings

log = structlog.get_logger()

# What one connection may have between its socket and the disk, before its socket is left unread.
_MOST_IN_FLIGHT = 128
_MOST_BYTES_IN_FLIGHT = 256 * 1024
_LARGE_AT_ONCE = 1  # across all connections; the others wait in their files
_GRACE_SECONDS = 10  # for a peer to finish a TLS handshake, or to take its last answers at shutdown
# A web page can make a browser post a frame to a port on its own machine.
_HTTP = re.compile(rb"[A-Z]{3,7} \S+ HTTP/")


class _Answer(NamedTuple):
    parsed: Parsed
    reply: bytes
    stored: asyncio.Future[Receipt]
    size: int


class _Listener:
    def __init__(self, settings: Settings, intake: Intake) -> None:
        self.settings, self.intake, self.reader = settings, intake, Reader(settings)
        self.security = settings.section(Security)
        self.connections: set[_Connection] = set()
        self.large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self.stopping = False

    async def watch(self) -> None:
        """One timer for every connection, since a timer for each read would cost more than the read."""
        idle, stall = self.settings.idle_seconds, self.reader.options.hl7_stall_seconds
        tick = min(idle, stall, 20) / 4
        while True:
            await asyncio.sleep(tick)
            for connection in list(self.connections):
                connection.check_silence(tick, idle, stall)


class _Connection(asyncio.Protocol):
    def __init__(self, listener: _Listener) -> None:
        self._listener = listener
        self._framer = Framer(listener.settings.max_message_bytes)
        self._answers: deque[_Answer] = deque()
        self._bytes = 0
        self._large: asyncio.Task[None] | None = None
        self._silent = 0.0
        self._first = True
        self._paused = self._unread_answers = self._ended = self._lost = False
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = str((transport.get_extra_info("peername") or ("",))[0])
        listener = self._listener
        crowded = len(listener.connections) >= listener.settings.max_connections
        if crowded or listener.stopping or not listener.security.admits(self._peer):
            log.warning(
                "mllp_refused", peer=self._peer, cause="too many connections" if crowded else "not allowed"
            )
            self._ended = True
            self._transport.abort()
        else:
            listener.connections.add(self)

    def data_received(self, data: bytes) -> None:
        if self._ended:
            return
        if self._first and _HTTP.match(data):
            log.warning("mllp_refused", peer=self._peer, cause="it speaks HTTP")
            self.end()
            return
        self._first, self._silent = False, 0
        self._framer.receive(data)
        self._advance()

    def eof_received(self) -> bool:
        # A sender may close its half and still wait for answers. TLS has no half-closed state.
        self.end()
        return self._transport.get_extra_info("sslcontext") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._unread_answers = False
        self.end()

    def pause_writing(self) -> None:
        self._unread_answers = True

    def resume_writing(self) -> None:
        self._unread_answers, self._silent = False, 0
        self._advance()

    def check_silence(self, seconds: float, idle: float, stall: float) -> None:
        if self._answers or self._large:
            return
        self._silent += seconds
        stalled = self._framer.within_frame or self._unread_answers or self._ended
        if self._silent > (min(stall, idle) if stalled else idle):
            log.info("mllp_timed_out", peer=self._peer, stalled=stalled)
            self._silent = 0
            if self._unread_answers or self._ended:
                self.abort()
            else:
                self.end()

    def end(self) -> None:
        """Take no more bytes; store and answer those that have come, and then close."""
        self._ended = True
        self._advance()

    def abort(self) -> None:
        self._transport.abort()

    def _advance(self) -> None:
        try:
            while not (blocked := self._blocked()):
                frame = self._framer.next_frame()
                # At shutdown, an unfinished frame is no fault of its sender's, who will send it again.
                if frame is None and self._ended and (frame := self._framer.abandon()):
                    frame = None if self._listener.stopping else frame
                if frame is None:
                    break
                if not isinstance(frame.raw, bytes):
                    self._large = asyncio.create_task(self._take_large(frame))
                elif body := frame.body():
                    self._submit(frame, body, self._listener.reader.parse(body))
        except OSError:
            self._spool_failed()
            return
        if self._ended and not blocked and not self._answers:
            self._transport.close()
            if self._lost and not self.done.done():
                self._listener.connections.discard(self)
                self.done.set_result(None)
        elif (blocked or self._ended) != self._paused and not self._transport.is_closing():
            self._paused = not self._paused
            self._transport.pause_reading() if self._paused else self._transport.resume_reading()

    def _blocked(self) -> bool:
        full = len(self._answers) >= _MOST_IN_FLIGHT or self._bytes >= _MOST_BYTES_IN_FLIGHT
        return full or self._unread_answers or self._large is not None

    def _spool_failed(self) -> None:
        log.exception("mllp_spool_failed")
        self._framer = Framer(0)
        self.end()

    async def _take_large(self, frame: Frame) -> None:
        def read() -> tuple[bytes, Parsed]:
            body = frame.body()
            return body, self._listener.reader.parse(body)

        try:
            async with self._listener.large:
                await asyncio.wait([self._submit(frame, *await asyncio.to_thread(read))])
        except OSError:
            self._spool_failed()
        self._large = None
        self._advance()

    def _submit(self, frame: Frame, body: bytes, parsed: Parsed) -> asyncio.Future[Receipt]:
        if frame.oversize:
            limit = self._listener.settings.max_message_bytes
            parsed.rejection = Problem("", f"the message is over {limit:,} bytes", Error.VALUE_TOO_LONG)
            parsed.reading.problems = [parsed.rejection]
        replies = acks.answers(parsed) if frame.awaited else []
        arrival = Arrival(
            Format.HL7, body, parsed.reading, origin=self._peer, reply=b"".join(replies) or None
        )
        stored = self._listener.intake.submit(arrival)
        self._answers.append(
            _Answer(parsed=parsed, reply=acks.framed(replies), stored=stored, size=frame.size)
        )
        self._bytes += frame.size
        stored.add_done_callback(self._answer)
        return stored

    def _answer(self, _: object) -> None:
        replies = []
        hang_up = False
        while self._answers and self._answers[0].stored.done():
            parsed, reply, stored, size = self._answers.popleft()
            self._bytes -= size
            if stored.exception():
                refusal = acks.outage(parsed)
                hang_up |= refusal is None
                reply = acks.framed([refusal] if refusal else [])
            elif parsed.reading.problems:
                _alert(parsed, stored.result())
            if not hang_up:
                replies.append(reply)
        if any(replies) and not self._transport.is_closing():
            self._transport.write(b"".join(replies))
        if hang_up:
            self._transport.close()
        self._advance()


def _alert(parsed: Parsed, receipt: Receipt) -> None:
    """Log an error for a held message that was answered AA, since its sender will never know."""
    if parsed.mapping.acknowledge.held == "accept" and not parsed.rejection:
        problem = parsed.reading.problems[0]
        log.error("held_but_accepted", message_id=receipt.message_id, where=problem.where, code=problem.code)


@asynccontextmanager
async def listen(settings: Settings, intake: Intake) -> AsyncIterator[int]:
    """Yields the port. On the way out it stops reading, answers all that is in flight, and closes."""
    listener = _Listener(settings, intake)
    ssl = listener.security.context()
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(listener),
        settings.host,
        settings.mllp_port,
        ssl=ssl,
        ssl_handshake_timeout=_GRACE_SECONDS if ssl else None,
        backlog=settings.max_connections,
    )
    for sock in server.sockets:
        # Inherited by each connection: a peer that vanished must not hold its place for a day.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    watcher = asyncio.create_task(listener.watch())
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        listener.stopping = True
        server.close()
        watcher.cancel()
        for connection in list(listener.connections):
            connection.end()
        if listener.connections:
            await asyncio.wait(
                [connection.done for connection in listener.connections], timeout=_GRACE_SECONDS
            )
        for connection in list(listener.connections):
            connection.abort()
        if listener.connections:
            await asyncio.wait([connection.done for connection in listener.connections])
