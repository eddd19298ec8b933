import dataclasses
import json

import msgspec
import pytest
from starlette.testclient import TestClient

from gateway.formats.fhir.reader import Reader
from gateway.record.messages import Format
from gateway.settings import Settings
from gateway.store import charts, messages, tokens
from gateway.store.database import Database
from gateway.store.messages import Selection
from gateway.web.app import create_app
from gateway.web.context import Gateway
from tests.support.fhir_input import ref, shown, who
from tests.support.intake import ready_intake
from workers.follow import Follower


class Site:
    """The HTTP application on a real database, with no worker."""

    def __init__(self, db, settings, http):
        self.db, self.settings, self.http = db, settings, http

    def configure(self, **settings):
        """As a restart with these further settings would."""
        self.settings, state = Settings(**self.settings.given | settings), self.http.app.state
        state.gateway = dataclasses.replace(state.gateway, settings=self.settings)

    def post(self, one, path=None, **headers):
        path = (
            path if path is not None else "" if one["resourceType"] == "Bundle" else f"/{one['resourceType']}"
        )
        return self.http.post(f"/fhir{path}", content=json.dumps(one), headers=headers)

    def put(self, one, path=None):
        return self.http.put(f"/fhir/{path or ref(one)['reference']}", content=json.dumps(one))

    def chart(self, number="100234"):
        return charts.load(self.db, [who(number).id]).get(who(number).id)

    def exams(self, number="100234"):
        return shown(self.chart(number))

    def messages(self):
        return messages.find(self.db, Selection(), 1000, 0)

    def states(self):
        return [message.state.value for message in self.messages()]

    def follower(self):
        return Follower(self.db, self.settings)

    def assert_replays_alike(self):
        ids = [message.id for message in self.messages() if message.format is Format.FHIR]
        for number, body in messages.bodies(self.db, ids).items():
            replayed = Reader(self.settings).read(body).facts
            stored = [msgspec.structs.replace(f, message=None) for f in messages.facts_of(self.db, number)]
            assert all(fact in replayed for fact in stored) and all(fact in stored for fact in replayed)


def serve(db, **settings):
    settings = Settings(**settings)
    secret = tokens.create(db, "engine", [tokens.Scope.SEND, tokens.Scope.READ])
    app = create_app(Gateway(settings, db, None, lambda: None))
    with (
        TestClient(app, "http://localhost", headers={"Authorization": f"Bearer {secret}"}) as http,
        http.portal.wrap_async_context_manager(ready_intake(db)) as intake,
    ):
        app.state.gateway = Gateway(settings, db, intake, lambda: None)
        site = Site(db, settings, http)
        yield site
        # Whatever a test sent, its stored body alone must give the same facts again.
        site.assert_replays_alike()


@pytest.fixture
def site(tmp_path):
    db = Database.open(Settings(data_dir=tmp_path / "data"))
    yield from serve(db, max_message_bytes=40 * 2**20)
    db.close()


@pytest.fixture
def either_site(db):
    """On SQLite, and on PostgreSQL."""
    yield from serve(db)
