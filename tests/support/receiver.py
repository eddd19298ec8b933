"""An interface engine that takes Isopter's ORUs."""

import socketserver
from contextlib import contextmanager
from threading import Thread

import hl7


class Receiver(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        data = b""
        while chunk := self.request.recv(65536):
            data += chunk
            if data.endswith(b"\x1c\r"):
                message, data = hl7.parse(data[1:-2].decode()), b""
                if not (code := self.server.answer(message)):
                    return
                self.server.taken += [message] * (code == "AA")
                self.request.sendall(b"\x0b" + str(message.create_ack(code)).encode() + b"\x1c\r")


@contextmanager
def receiving():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Receiver) as server:
        server.tls, server.taken, server.answer = None, [], lambda message: "AA"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
