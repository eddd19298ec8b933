import asyncio
import contextlib
import socket
import threading
from concurrent.futures import Future

import pytest
import sqlalchemy as sa
import uvloop

from gateway.formats.hl7.reader import Reader
from gateway.ingest.intake import Intake
from gateway.listeners.mllp import listen
from gateway.settings import Settings
from gateway.store.database import Database
from gateway.store.schema import messages


@pytest.fixture
def mapped(tmp_path):
    """Writes a mapping for every sender, and gives the settings that use it."""

    def write(text):
        path = tmp_path / "sender.yaml"
        path.write_text("sender: {}\n" + text)
        return {"mappings_dir": path}

    return write


class Peer:
    def __init__(self, connection):
        self.socket, self._received = connection, b""
        self.write = connection.sendall

    def ack(self):
        """The next answer, or None once the listener has closed the connection."""
        while b"\x1c\r" not in self._received:
            try:
                data = self.socket.recv(65536)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self._received += data
        answer, _, self._received = self._received.partition(b"\x1c\r")
        return answer[1:].decode()

    def send(self, body):
        self.write(b"\x0b" + body + b"\x1c\r")
        return self.ack()


class Listening:
    """The listener and a SQLite store, on a thread of this process."""

    def __init__(self, settings, ssl, admits):
        self.db = Database.open(settings)
        self._peers = []
        started = Future()

        async def serve():
            self._stop, self._loop = asyncio.Event(), asyncio.get_running_loop()
            reader = Reader(settings)
            async with Intake(self.db) as intake, listen(settings, intake, reader, ssl, admits) as port:
                started.set_result(port)
                await self._stop.wait()

        self._thread = threading.Thread(target=lambda: uvloop.run(serve()))
        self._thread.start()
        self.port = started.result(30)

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers.append(connection)
        return Peer(connection)

    def stored(self):
        with self.db.read() as connection:
            return connection.execute(sa.select(messages).order_by(messages.c.id)).all()

    def signal(self):
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stop.set)

    def stop(self):
        self.signal()
        self._thread.join()

    def close(self):
        for connection in self._peers:
            connection.close()
        self.stop()
        self.db.close()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def started(ssl=None, admits=lambda address: True, stall=60, **settings):
            chosen = Settings(data_dir=tmp_path / "data", mllp_port=0, hl7_stall_seconds=stall, **settings)
            running = Listening(chosen, ssl, admits)
            stack.callback(running.close)
            return running

        yield started


@pytest.fixture
def listener(start):
    return start()
