"""Finding, starting and waiting for the real programs that tests use."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest


def lacking(reason):
    """Skip the test, except in CI, where it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    debian = os.pathsep.join(map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)))
    if path := shutil.which(name) or shutil.which(name, path=debian):
        return path
    return lacking(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(check, seconds=60, every=0.05):
    """The first true value that `check` returns."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s: {check}")
        time.sleep(every)
    return value


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
