"""Workers that run while things change around them."""

import asyncio
import subprocess
import sys

import pytest
import redis
import structlog
from kombu.exceptions import OperationalError

from gateway.runtime.broker import JobName, celery_app
from gateway.store import record, results
from gateway.store.status import status
from ml.models.bundle import ModelBundle, pack, write_files
from tests.ops.certificates import Certificate
from tests.support.facts import A, arrival, report
from tests.support.gateway import Process, environment
from tests.support.programs import eventually, free_port, listening, program
from workers.embedded import EmbeddedWorker


def versions(db):
    return [version.result.assessment.bundle for version in results.history(db, f"{A.id}-od")]


def test_workers_switch_bundles_unrestarted_and_a_redelivered_job_doubles_nothing(
    sqlite, settings, isopter, redis_url, tmp_path
):
    folder, predictor = tmp_path / "bundle", ModelBundle.load().predictor
    next(predictor.parameters()).data += 0.01
    write_files(pack(predictor, ModelBundle.load().manifest.provenance), folder)
    shipped, other = ModelBundle.load().version, ModelBundle.load(folder).version
    env = environment(data_dir=settings.data_dir, broker_url=redis_url)
    workers = [Process(["worker"], env, tmp_path / f"{name}.log") for name in ("one", "two")]

    def all_serve(bundle):
        eventually(lambda: all(bundle in str(worker.events("bundle_loaded")) for worker in workers))

    with workers[0], workers[1], redis.from_url(redis_url) as broker:
        record.commit(sqlite, [arrival(report())])
        eventually(lambda: versions(sqlite) == [shipped] and len(status(sqlite).workers) == 2, 120)

        assert isopter("models", "activate", folder).returncode == 0
        isopter("replay", "--reassess")
        # Redis hands a delayed job out again once its visibility timeout has passed: the same job, twice.
        with celery_app(redis_url) as app:
            for delay in 0, 0, 1, 1:
                app.send_task(JobName.ASSESS.value, task_id="the same job", countdown=delay)
        eventually(lambda: not broker.exists("isopter", "unacked") and status(sqlite).pending == 0, 120)
        assert versions(sqlite) == [other, shipped]
        all_serve(other)

        isopter("models", "rollback")
        all_serve(shipped)
        assert [worker.stop() for worker in workers] == [0, 0]
    assert versions(sqlite) == [other, shipped]
    assert sum(len(worker.events("assessed")) for worker in workers) == 2


def test_another_programs_celery_setting_does_not_move_the_broker(redis_url, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    with celery_app(redis_url) as app, redis.from_url(redis_url) as broker:
        app.send_task(JobName.ASSESS.value)
        assert broker.llen("isopter") == 1


def test_a_broker_over_tls_must_show_a_trusted_certificate(tmp_path):
    authority, port = Certificate(tmp_path, "authority"), free_port()
    own = Certificate(tmp_path, "redis", authority).path
    options = f"--port 0 --tls-port {port} --bind 127.0.0.1 --tls-auth-clients no".split()
    options += ["--save", "", "--tls-cert-file", own, "--tls-key-file", own]

    def connect(query=""):
        with celery_app(f"rediss://127.0.0.1:{port}/0{query}").connection_for_write() as connection:
            return connection.ensure_connection(max_retries=0).connected

    with subprocess.Popen([program("redis-server"), *options], stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: listening(port))
            assert connect(f"?ssl_ca_certs={authority.path}")
            with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
                connect()
        finally:
            server.kill()


def test_the_gateway_keeps_trying_to_start_its_worker(monkeypatch, settings, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    # A logger that an earlier test used keeps its processors, and would not be captured.
    monkeypatch.setattr("gateway.runtime.supervisor.log", structlog.get_logger())

    async def supervise():
        async with EmbeddedWorker(settings), asyncio.timeout(30):
            while sum(line["event"] == "worker_cannot_start" for line in logs) < 2:
                await asyncio.sleep(0.02)

    with structlog.testing.capture_logs() as logs:
        asyncio.run(supervise())
    assert logs[-1]["event"] == "worker_exited"
