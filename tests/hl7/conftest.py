import contextlib
import socket

import pytest
import sqlalchemy as sa

from gateway.listeners.mllp import listen
from gateway.settings import Settings
from gateway.store.database import Database
from gateway.store.schema import messages
from tests.support.intake import serving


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

    def __init__(self, settings):
        self.db = Database.open(settings)
        self._peers, self._running = [], contextlib.ExitStack()
        self.port, self.intake = self._running.enter_context(serving(listen, settings, self.db))

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers.append(connection)
        return Peer(connection)

    def stored(self):
        with self.db.read() as connection:
            return connection.execute(sa.select(messages).order_by(messages.c.id)).all()

    def stop(self):
        self._running.close()

    def close(self):
        for connection in self._peers:
            connection.close()
        self.stop()
        self.db.close()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def started(**settings):
            running = Listening(Settings(data_dir=tmp_path / "data", mllp_port=0, **settings))
            stack.callback(running.close)
            return running

        yield started


@pytest.fixture
def listener(start):
    return start()
