"""A small hospital on loopback, and the things that go wrong in one."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import redis

from tests.support.gateway import Gateway
from tests.support.hapi import Hapi
from tests.support.servers import Postgres, Redis


class NoDisk(Exception):
    """A disk that can be filled needs the right to mount one."""


@contextlib.contextmanager
def small_disk(megabytes):
    with tempfile.TemporaryDirectory(prefix="isopter-disk-") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=0755", "tmpfs", folder]
        if subprocess.run(mount, capture_output=True).returncode:
            raise NoDisk
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


class Site:
    """On SQLite, one gateway with its own worker. On PostgreSQL, gateways and Celery workers, with Redis."""

    def __init__(self, stack, folder, random, *, postgresql, hapi, disk_megabytes, gateways=2, workers=3):
        self.random = random
        self.disk = stack.enter_context(small_disk(disk_megabytes))
        self.hapi = stack.enter_context(Hapi(folder, durable=True)) if hapi else None
        settings = {"fhir_url": self.hapi.url, "fhir_create_patients": "true"} if hapi else {}
        self.postgres = self.redis = None
        if postgresql:
            self.postgres, self.redis = stack.enter_context(Postgres(self.disk)), stack.enter_context(Redis())
            settings |= {"database_url": self.postgres.url(), "broker_url": self.redis.url}
        else:
            settings |= {"data_dir": self.disk / "data"}
        count = gateways if postgresql else 1
        self.gateways = [
            stack.enter_context(Gateway(folder / f"gateway{n}", **settings)) for n in range(count)
        ]
        names = [f"worker{n}" for n in range(workers if postgresql else 0)]
        self.workers = [stack.enter_context(self.gateways[0].worker(name)) for name in names]

    def faults(self, outage_seconds):
        """Each returns once its cause is gone. Restarting what was killed is a service manager's job."""
        self.outage_seconds = outage_seconds
        faults = [
            self.kill_gateway,
            self.kill_worker,
            self.kill_commit_process,
            self.terminate_gateway,
            self.fill_disk,
            self.stall_client,
        ]
        if self.postgres:
            faults += [self.terminate_worker, self.restart_postgresql]
            faults += [self.flush_redis, self.pause_redis, self.restart_redis]
        return [*faults, self.take_hapi_down] if self.hapi else faults

    def kill_gateway(self):
        gateway = self.random.choice(self.gateways)
        gateway.kill()
        gateway.start()

    def kill_worker(self):
        if self.workers:
            worker = self.random.choice(self.workers)
            worker.kill()
            worker.start()
        else:
            self.gateways[0].child("workers.embedded").kill()

    def kill_commit_process(self):
        self.random.choice(self.gateways).child("gateway.ingest.commit_process").kill()

    def terminate_gateway(self):
        gateway = self.random.choice(self.gateways)
        assert gateway.stop() == 0
        gateway.start()

    def terminate_worker(self):
        # One that is still importing has nothing to drain, and dies of the signal.
        worker = self.random.choice(self.workers)
        assert worker.stop() in (0, -15)
        worker.start()

    def flush_redis(self):
        redis.Redis.from_url(self.redis.url).flushall()

    def pause_redis(self):
        self.redis.pause()
        time.sleep(6)
        self.redis.resume()

    def restart_redis(self):
        self.redis.stop()
        time.sleep(1)
        self.redis.start()

    def restart_postgresql(self):
        self.postgres.stop("immediate")
        time.sleep(1)
        self.postgres.start()

    def take_hapi_down(self):
        self.hapi.stop()
        time.sleep(self.outage_seconds)
        # Once is enough for the long wait.
        self.outage_seconds = min(self.outage_seconds, 5)
        self.hapi.start()

    def fill_disk(self):
        ballast = self.disk / "ballast"
        with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, max(psutil.disk_usage(str(self.disk)).free - 2**20, 1))
            file.seek(0, os.SEEK_END)
            while True:
                file.write(bytes(4096))
        time.sleep(3)
        ballast.unlink()
        if self.postgres:
            # PostgreSQL shuts itself down when it cannot write its log.
            self.restart_postgresql()

    def stall_client(self):
        address = "127.0.0.1", self.random.choice(self.gateways).mllp_port
        with socket.create_connection(address) as stalled:
            stalled.sendall(b"\x0bMSH|^~\\&|STALLED|")
            time.sleep(3)
