"""The gateway's commits are made by a child process, whose failure must cost nothing."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest

from gateway.store.status import totals
from tests.support.gateway import Gateway
from tests.support.orus import accepted, fields, new_patient, orus
from tests.support.programs import eventually


@pytest.fixture(params=["sqlite", "postgresql"])
def gateway(request, tmp_path):
    settings = {}
    if request.param == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres_url").replace("@", ":a-password@")
    with Gateway(tmp_path, "--no-worker", **settings) as running:
        eventually(lambda: running.events("clerk_started"))
        yield running


def test_messages_that_a_killed_commit_process_held_are_stored_once_and_answered(gateway):
    child = gateway.child("gateway.ingest.commit_process")
    child.suspend()
    messages = orus(new_patient(), fields(12))
    with ThreadPoolExecutor(24) as senders:
        sending = [senders.submit(gateway.send, message) for message in messages * 2]
        answered, _ = wait(sending, 0.5)
        child.kill()
        assert not answered
        assert all(accepted(each.result()) for each in sending)
    assert totals(gateway.database()).messages == {"read": 12}
    assert gateway.events("clerk_exited")

    eventually(lambda: len(gateway.events("clerk_started")) == 2)
    assert accepted(gateway.send(*messages, *orus(new_patient(), fields(1))))
    assert totals(gateway.database()).messages == {"read": 13}


def test_a_fhir_resource_passes_through_the_commit_process_whole(gateway):
    sent = json.loads((Path(__file__).parents[2] / "docs/examples/field.json").read_text()) | {"id": "one"}
    assert gateway.http.put("/fhir/Observation/one", json=sent).is_success
    assert gateway.http.get("/fhir/Observation/one").json()["component"] == sent["component"]
    assert not gateway.events("clerk_exited")


def test_the_commit_process_shows_no_password_and_does_not_outlive_a_killed_gateway(gateway):
    child = gateway.child("gateway.ingest.commit_process")
    assert "a-password" not in " ".join(child.cmdline())
    gateway.process.kill()

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(ended)
