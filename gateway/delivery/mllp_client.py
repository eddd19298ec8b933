"""An MLLP client: one message at a time, each waiting for its answer."""

import socket
import time
from pathlib import Path
from ssl import SSLContext, create_default_context
from typing import NamedTuple, Self

from gateway.formats.hl7.errors import Fault
from gateway.formats.hl7.framing import Framer, frame
from gateway.formats.hl7.message import Segment, parse
from gateway.formats.hl7.text import unescape
from ml.errors import IsopterError

_LONGEST_ANSWER = 2**20


class NoAnswer(IsopterError):
    """The receiver could not be reached, or did not acknowledge. It may still have the message."""


class Ack(NamedTuple):
    code: str  # MSA-1
    control_id: str
    errors: list[str]  # may quote the message, so they are never logged

    @property
    def accepted(self) -> bool:
        return self.code in ("AA", "CA")


def tls(ca: Path | None, certificate: Path | None, key: Path | None) -> SSLContext:
    """Trusts `ca`, or else the system's authorities. The certificate is for a receiver that asks for one."""
    try:
        context = create_default_context(cafile=ca)
        if certificate:
            context.load_cert_chain(certificate, key)
    except OSError as error:
        raise IsopterError(f"The TLS files cannot be used: {error.strerror}") from None
    return context


class Client:
    """Connects when it first sends, and again after a failure."""

    def __init__(self, host: str, port: int, ssl: SSLContext | None = None, timeout: float = 30) -> None:
        self._host, self._port, self._ssl, self._timeout = host, port, ssl, timeout
        self._socket: socket.socket | None = None
        self._framer = Framer(_LONGEST_ANSWER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._framer = None, Framer(_LONGEST_ANSWER)

    def send(self, message: bytes) -> Ack | None:
        """The last ACK that the message's MSH-15 and MSH-16 promise. None if they promise none."""
        control_id, promised = _expectation(message)
        try:
            connection = self._socket or self._connect()
            connection.settimeout(self._timeout)
            connection.sendall(frame(message))
            deadline = time.monotonic() + self._timeout
            while promised:
                ack = _ack(self._receive(connection, deadline))
                # An answer to an earlier message can come late, and must not be taken for this one's.
                if ack.control_id == control_id or not (ack.control_id or ack.accepted):
                    promised -= 1
                    if not promised or ack.code != "CA":
                        return ack
        except (OSError, Fault) as error:
            self.close()
            cause = "the answer is not an ACK" if isinstance(error, Fault) else error.strerror or str(error)
            raise NoAnswer(f"No ACK from {self._host}:{self._port}: {cause}") from None
        return None

    def _connect(self) -> socket.socket:
        self._socket = socket.create_connection((self._host, self._port), self._timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._ssl:
            self._socket = self._ssl.wrap_socket(self._socket, server_hostname=self._host)
        return self._socket

    def _receive(self, connection: socket.socket, deadline: float) -> bytes:
        while (answer := self._framer.next_frame()) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            connection.settimeout(left)
            if not (data := connection.recv(65536)):
                raise ConnectionError("the connection was closed")
            self._framer.receive(data)
        return answer.body()


def _expectation(message: bytes) -> tuple[str, int]:
    """The control id, and how many ACKs a message that is accepted will get."""
    try:
        header = parse(message).segments[0]
        asked = header.text(15), header.text(16)
        if header.text(9) == "ACK":
            return "", 0
        if asked[0] not in ("AL", "NE", "ER", "SU"):
            return header.text(10), int(asked[1] != "ER")
        return header.text(10), sum(condition in ("AL", "SU") for condition in asked)
    except Fault:
        return "", 1


def _ack(body: bytes) -> Ack:
    segments = parse(body).segments
    msa = next((segment for segment in segments if segment.name == "MSA"), None)
    if msa is None:
        raise Fault("MSA^1", "there is no MSA")
    errors = [error for segment in segments if segment.name == "ERR" for error in _errors(segment)]
    return Ack(msa.text(1), msa.text(2), errors or list(filter(None, [msa.text(3)])))


def _errors(err: Segment) -> list[str]:
    if err.raw(3):
        described = [(err.raw(2), err.text(8) or err.text(7) or err.text(3, 2))]
    else:
        parts = [(repetition + "^^^").split("^") for repetition in err.raw(1).split("~")]
        described = [
            ("^".join(p[:3]).strip("^"), unescape((p[3] + "&").split("&")[1], err.codec)) for p in parts
        ]
    return [f"{where}: {cause}" if where else cause for where, cause in described if where or cause]
