"""PostgreSQL and Redis on loopback, each in a folder of its own."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support.programs import eventually, free_port, listening, program


class Postgres:
    def __init__(self, parent=None):
        self.port = free_port()
        self._ctl = program("pg_ctl")
        # Not under pytest's folder, which is closed to the user that PostgreSQL runs as.
        self.folder = Path(tempfile.mkdtemp(prefix="isopter-postgres-", dir=parent))
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)

    def __enter__(self):
        self._control("initdb", "-o", "--auth=trust --username=isopter --encoding=UTF8 --no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._control("start", "--wait", "--timeout=120", "-l", str(self.folder / "log"), "-o", options)

    def stop(self, mode="fast"):
        self._control("stop", "--mode", mode, check=False)

    def url(self, name="postgres"):
        return f"postgresql://isopter@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _control(self, *arguments, check=True):
        command = [self._ctl, *arguments, "-D", self.folder / "data", "--silent"]
        subprocess.run(command, user=self._user, cwd=self.folder, check=check, stdout=subprocess.DEVNULL)


class Redis:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._server = program("redis-server")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = [self._server, "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(lambda: listening(self.port))

    def stop(self):
        self._process.kill()
        self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)
