import contextlib

import pytest
from hypothesis import HealthCheck, settings

from gateway.runtime import logs
from gateway.settings import Settings
from gateway.store.database import Database
from tests.support.gateway import Gateway
from tests.support.servers import Postgres, Redis

logs.configure(Settings())
pytest_plugins = ["tests.support.hapi"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    return postgres.new_database()


@pytest.fixture
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(params=["sqlite", "postgresql"])
def db(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    database = Database.open(Settings(data_dir=tmp_path / "data", database_url=url))
    yield database
    database.close()


@pytest.fixture
def gateway(tmp_path):
    """`isopter serve` with no settings: SQLite, and a worker of its own."""
    with Gateway(tmp_path) as running:
        yield running


@pytest.fixture(scope="module", params=["embedded", "celery"])
def pipeline(request, tmp_path_factory):
    """A gateway and its worker in each mode. A module's tests share it, so each uses patients of its own."""
    folder = tmp_path_factory.mktemp(request.param)
    with contextlib.ExitStack() as stack:
        if request.param == "embedded":
            yield stack.enter_context(Gateway(folder))
            return
        url = request.getfixturevalue("postgres").new_database()
        running = Gateway(folder, database_url=url, broker_url=stack.enter_context(Redis()).url)
        stack.enter_context(running.worker())
        yield stack.enter_context(running)
