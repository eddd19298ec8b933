"""Starting, stopping and outliving the other parts."""

import socket
import subprocess

import httpx
import psutil

from tests.support.gateway import ISOPTER, Gateway, environment
from tests.support.orus import accepted, fields, new_patient, orus, risk
from tests.support.programs import eventually
from tests.support.servers import Postgres


def assessed(gateway):
    patient = new_patient()
    assert accepted(gateway.send(*orus(patient, fields(2))))
    return eventually(lambda: risk(gateway, patient))


def test_the_demo_ranks_a_simulated_clinic_and_touches_no_real_database(tmp_path):
    env = environment(database_url=f"sqlite:///{tmp_path}/real.db", mllp_port=0, http_port=0)
    command = [ISOPTER, "demo", "--exit", "--patients", "12"]
    shown = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert shown.index("urgent") < shown.index("Likely worsening") < shown.index("repeat")
    assert "/sign-in?code=" in shown
    assert not list(tmp_path.iterdir())


def test_the_gateway_restarts_its_worker_and_drains_on_sigterm(gateway):
    assessed(gateway)
    gateway.child("workers.embedded").kill()
    assessed(gateway)
    children = psutil.Process(gateway.process.pid).children()
    assert gateway.stop() == 0
    assert [child.is_running() for child in children] == [False, False]
    assert gateway.events("worker_stopped")


def test_only_health_is_open_without_a_token(tmp_path):
    with Gateway(tmp_path, "--no-worker") as gateway:
        paths = "/healthz", "/readyz", "/fhir/metadata", "/api/status", "/fhir/RiskAssessment"
        assert [httpx.get(gateway.url + path).status_code for path in paths] == [200, 200, 200, 401, 401]


def test_a_taken_port_and_a_bad_setting_are_named(tmp_path):
    def complaint(**settings):
        env = environment(data_dir=tmp_path, http_port=0, **settings)
        return subprocess.run(
            [ISOPTER, "serve", "--no-worker"], env=env, capture_output=True, text=True
        ).stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--mllp-port" in complaint(mllp_port=taken.getsockname()[1])
    assert "ISOPTER_TIMEZONE" in complaint(timezone="Mars/Olympus")


def test_a_lost_broker_delays_no_ack_and_loses_no_work(tmp_path, postgres_url, redis_server):
    gateway = Gateway(tmp_path, database_url=postgres_url, broker_url=redis_server.url)
    with gateway, gateway.worker() as worker:
        assessed(gateway)
        redis_server.pause()
        assessed(gateway)
        redis_server.resume()
        for _ in range(2):
            redis_server.stop()
            assessed(gateway)
            redis_server.start()
        assessed(gateway)
        assert worker.stop() == 0
        assert worker.events("worker_stopped")


def test_with_the_database_down_nothing_is_accepted_and_afterwards_all_is_well(tmp_path):
    with Postgres() as postgres, Gateway(tmp_path, "--no-worker", database_url=postgres.url()) as gateway:
        first, second = orus(new_patient(), fields(2))
        assert accepted(gateway.send(first))
        postgres.stop("immediate")
        assert "\rMSA|AR|" in gateway.send(second)[0]
        assert gateway.http.get("/readyz").status_code == 503
        postgres.start()
        assert accepted(gateway.send(second))
        assert gateway.http.get("/readyz").status_code == 200
