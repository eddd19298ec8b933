import subprocess

import pytest
from fastapi.testclient import TestClient

from gateway.settings import Settings
from gateway.store.database import Database
from gateway.web.app import create_app
from gateway.web.context import Gateway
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
def web(sqlite, settings, monkeypatch):
    """Makes a client of the whole application, in this process. Keywords are settings."""

    def client(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"ISOPTER_{name.upper()}", str(value))
        app = create_app(Gateway(settings, sqlite, None, lambda: None))
        return TestClient(app, follow_redirects=False, client=("127.0.0.1", 50000))

    return client


@pytest.fixture
def isopter(settings):
    """Runs a command on the test's data folder. Keywords are settings."""

    def run(*arguments, answer="", **variables):
        env = environment(**{"data_dir": settings.data_dir} | variables)
        return subprocess.run(
            [ISOPTER, *map(str, arguments)], env=env, input=answer, capture_output=True, text=True
        )

    return run
