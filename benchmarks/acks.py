"""Durable ACKs from Isopter's listener, beside peers that only parse and ACK."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import load
from tests.support.gateway import Gateway
from tests.support.programs import eventually, free_port, listening
from tests.support.servers import Postgres

PEERS = Path(__file__).with_name("peers")
ROUNDS = 5


def _medplum() -> list[str]:
    subprocess.run(["npm", "install", "--silent", "--no-package-lock"], cwd=PEERS, check=True)
    return ["node", str(PEERS / "medplum.js")]


def _hapi() -> list[str]:
    jars = PEERS / "hapi/target/libraries.txt"
    fetch = ["mvn", "-B", "-q", "dependency:build-classpath", f"-Dmdep.outputFile={jars}"]
    subprocess.run(fetch, cwd=PEERS / "hapi", check=True)
    return ["java", "-cp", jars.read_text(), str(PEERS / "hapi/Peer.java")]


@contextlib.contextmanager
def _peer(command: list[str]) -> Iterator[int]:
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], **quiet) as process:
        try:
            eventually(lambda: listening(port))
            yield port
        finally:
            process.kill()


@contextlib.contextmanager
def _isopter(postgresql: bool) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        settings = {"database_url": stack.enter_context(Postgres()).url()} if postgresql else {}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        yield stack.enter_context(Gateway(folder, "--no-worker", **settings)).mllp_port


def measure() -> dict[str, dict[str, float]]:
    """The median of the rounds after one to warm up. Slow peers get fewer of the same messages.

    The servers take turns in each round, since a virtual machine's speed drifts by more than they differ.
    """
    python = [sys.executable, str(PEERS / "python_peers.py")]
    servers = {
        "Isopter, SQLite": (_isopter(False), 8000),
        "Isopter, PostgreSQL": (_isopter(True), 8000),
        "@medplum/hl7": (_peer(_medplum()), 8000),
        "HAPI HL7v2": (_peer(_hapi()), 4000),
        "python-hl7": (_peer([*python, "python-hl7"]), 160),
        "hl7apy": (_peer([*python, "hl7apy"]), 16),
    }
    table = {name: {} for name in servers}
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(server) for name, (server, _) in servers.items()}
        for connections in 16, 1:
            rounds = {name: [] for name in servers}
            for number in range(ROUNDS + 1):
                for name, (_, count) in servers.items():
                    share = count if connections > 1 else max(count // 4, 8)
                    bodies = list(load.messages(share, f"C{connections}R{number}N"))
                    rounds[name].append(load.send(ports[name], bodies, connections, name == "hl7apy"))
            for name, (_, *timed) in rounds.items():
                row = table[name]
                row[f"ACKs/s, {connections} at once"] = statistics.median(sent.per_second for sent in timed)
                row[f"p99 ms, {connections} at once"] = statistics.median(sent.p99_ms for sent in timed)
    return table
