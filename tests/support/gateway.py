"""Isopter's own processes, run and spoken to as a user would."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.support.programs import eventually, free_port

ISOPTER = str(Path(sys.executable).with_name("isopter"))
TOKEN = "a-token-for-the-tests-of-isopter"


def environment(**settings):
    """This process's environment, with no ISOPTER_* variables but those given."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ISOPTER_")}
    return inherited | {f"ISOPTER_{name.upper()}": str(value) for name, value in settings.items()}


class Process:
    """`isopter ARGUMENTS`, in the background, with its output in a file."""

    def __init__(self, arguments, env, log_path):
        self._command, self.env, self.log_path = [ISOPTER, *arguments], env, log_path

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self):
        """kill -9, children included."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    @property
    def log(self):
        return self.log_path.read_text()

    def events(self, name):
        lines = (
            json.loads(line) for line in self.log.splitlines() if line.startswith("{") and line.endswith("}")
        )
        return [line for line in lines if line["event"] == name]


class Gateway(Process):
    """`isopter serve` on free ports. Keywords are settings: Gateway(folder, "--no-worker", fhir_url=...)."""

    def __init__(self, folder, *options, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        defaults = {"data_dir": self.folder / "data", "admin_token": TOKEN}
        self.settings = defaults | {"mllp_port": free_port(), "http_port": free_port()} | settings
        self.mllp_port, self.url = (
            self.settings["mllp_port"],
            f"http://127.0.0.1:{self.settings['http_port']}",
        )
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        super().__init__(["serve", *options], environment(**self.settings), self.folder / "serve.log")

    def start(self):
        super().start()
        try:
            eventually(self._ready, 120)
        except BaseException:
            self.kill()
            raise

    def _ready(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200

    def child(self, module):
        """Its child process that runs this module, once there is one."""

        def running():
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.process.pid).children()
                return next((child for child in children if module in child.cmdline()), None)

        return eventually(running)

    def worker(self, name="worker"):
        """A Celery worker with this gateway's settings, to use in a `with`."""
        return Process(["worker"], self.env, self.folder / f"{name}.log")

    def run(self, *arguments, check=True):
        """Another command, with this gateway's settings."""
        done = subprocess.run([ISOPTER, *map(str, arguments)], env=self.env, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def send(self, *messages):
        """Each message's ACK, as text."""
        acks = []
        with socket.create_connection(("127.0.0.1", self.mllp_port), timeout=60) as connection:
            for message in messages:
                connection.sendall(
                    b"\x0b" + (message.encode() if isinstance(message, str) else message) + b"\x1c\r"
                )
                ack = b""
                while not ack.endswith(b"\x1c\r"):
                    ack += (received := connection.recv(65536))
                    assert received, "the gateway closed the connection"
                acks.append(ack[1:-2].decode())
        return acks

    def status(self):
        return self.http.get("/api/status").raise_for_status().json()

    def settle(self, seconds=120):
        """Wait until every eye is assessed."""
        eventually(lambda: self.status()["pending"] == 0, seconds)

    def search(self, query):
        """The resources on every page of a search such as "RiskAssessment?method=progression"."""
        url, found = f"/fhir/{query}", []
        while url:
            page = self.http.get(url).raise_for_status().json()
            found += [entry["resource"] for entry in page.get("entry", [])]
            url = next((link["url"] for link in page.get("link", []) if link["relation"] == "next"), None)
        return found

    def database(self):
        from gateway.settings import Settings
        from gateway.store.database import Database

        return Database.open(Settings(**self.settings))
