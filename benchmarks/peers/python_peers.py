"""python-hl7's and hl7apy's MLLP servers. They parse and ACK, and store nothing."""

import asyncio
import contextlib
import sys

from hl7.mllp import start_hl7_server
from hl7apy.mllp import AbstractHandler, MLLPServer
from hl7apy.parser import parse_message


async def python_hl7(port):
    async def answer(reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                writer.writemessage((await reader.readmessage()).create_ack())
                await writer.drain()

    async with await start_hl7_server(answer, "127.0.0.1", port) as server:
        await server.serve_forever()


class Hl7apy(AbstractHandler):
    def reply(self):
        control_id = parse_message(self.incoming_message).msh.msh_10.value
        return f"\x0bMSH|^~\\&|||||||ACK|1|P|2.5.1\rMSA|AA|{control_id}\r\x1c\r"


if __name__ == "__main__":
    name, port = sys.argv[1], int(sys.argv[2])
    if name == "python-hl7":
        asyncio.run(python_hl7(port))
    else:
        MLLPServer.request_queue_size = 64
        MLLPServer("127.0.0.1", port, {"ORU^R01^ORU_R01": (Hl7apy,)}, timeout=60).serve_forever()
