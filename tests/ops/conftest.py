import os
import subprocess
from unittest import mock

import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from gateway.settings import Settings
from gateway.store.database import Database
from gateway.web.app import create_app
from gateway.web.context import Gateway
from isopter import cli
from ml.errors import IsopterError
from tests.support.gateway import ISOPTER, environment


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data")


@pytest.fixture
def sqlite(settings):
    """For rules that do not depend on the database."""
    db = Database.open(settings)
    yield db
    db.close()


@pytest.fixture
def web(sqlite, settings):
    """Makes a client of the whole application, in this process. Keywords are settings."""

    def client(**variables):
        app = create_app(Gateway(Settings(**settings.given | variables), sqlite, None, lambda: None))
        return TestClient(app, follow_redirects=False, client=("127.0.0.1", 50000))

    return client


@pytest.fixture
def isopter(settings):
    """Runs a command on the test's data folder. Keywords are settings."""

    def run(*arguments, answer="", **variables):
        env, words = environment(**{"data_dir": settings.data_dir} | variables), [*map(str, arguments)]
        if words[0] == "serve":  # it takes over its process; the rest are spared a second of imports
            return subprocess.run([ISOPTER, *words], env=env, capture_output=True, text=True)
        with mock.patch.dict(os.environ, env, clear=True):
            done = CliRunner().invoke(cli.app, words, answer)
        if not isinstance(done.exception, IsopterError | SystemExit | None):
            raise done.exception
        complaint = str(done.exception) if isinstance(done.exception, IsopterError) else ""
        return subprocess.CompletedProcess(words, done.exit_code, done.stdout, done.stderr + complaint)

    return run
