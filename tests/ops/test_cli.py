"""The command itself: its help, its version, and what `serve` says to a person."""

import os
import pty
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import httpx

from tests.support.gateway import ISOPTER, environment


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", ISOPTER, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "demo" in done.stdout and "typer" in loaded
    assert not loaded & {"rich", "numpy", "pydantic", "sqlalchemy", "torch"}


def test_the_version_is_the_installed_one(isopter):
    assert isopter("--version").stdout == f"isopter {version('isopter')}\n"


def test_on_a_terminal_serve_says_where_the_console_and_its_token_are(tmp_path):
    terminal, its_end = pty.openpty()
    env = environment(data_dir=tmp_path, mllp_port=0, http_port=0)
    with subprocess.Popen([ISOPTER, "serve", "--no-worker"], env=env, stdout=its_end) as gateway:
        os.close(its_end)
        try:
            with os.fdopen(terminal) as screen:
                _, url, *_, place = screen.readline().split()
                headers = {"Authorization": f"Bearer {Path(place.rstrip(')')).read_text().strip()}"}
                assert "Worklist" in httpx.get(url, headers=headers).text
        finally:
            gateway.terminate()
