"""A real HAPI FHIR JPA server and HAPI's validator, built from tests/hapi and started once a session.

ISOPTER_TEST_HAPI_URL points the tests at a server that is already running. They share one server, so
each test makes patients of its own.
"""

import fcntl
import os
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx
import msgspec
import pytest

import fhir_profiles
from tests.support.programs import free_port, program

SOURCE = Path(__file__).parents[1] / "hapi"
TARGET = SOURCE / "target"
# A short life is not worth the optimising compiler's time. Benchmarks leave it on.
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


@cache
def classpath():
    """Fetch the libraries and compile our two classes, unless that is already done."""
    TARGET.mkdir(exist_ok=True)
    libraries, built = TARGET / "libraries.txt", TARGET / "built"
    with (TARGET / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sources = sorted(SOURCE.glob("*.java"))
        changed = max(path.stat().st_mtime for path in [*sources, SOURCE / "pom.xml"])
        if (
            not built.exists()
            or built.stat().st_mtime < changed
            or not all(Path(jar).exists() for jar in libraries.read_text().split(os.pathsep))
        ):
            maven = ["mvn", "-B", "-q", "dependency:build-classpath", f"-Dmdep.outputFile={libraries}"]
            subprocess.run(maven, cwd=SOURCE, check=True)
            javac = ["javac", "-proc:none", "-cp", libraries.read_text(), "-d", TARGET, *sources]
            subprocess.run(javac, check=True)
            built.touch()
    return f"{TARGET}{os.pathsep}{libraries.read_text()}"


def _java(options):
    return ["java", *options, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classpath()]


class Hapi:
    """With `durable`, what it has acknowledged survives stop() and start()."""

    def __init__(self, folder, durable=False, options=QUICK_START):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/fhir"
        self.log = Path(folder) / "hapi.log"
        self.process = None
        database = (
            f"file:{Path(folder).resolve()}/h2;WRITE_DELAY=0" if durable else "mem:hapi;DB_CLOSE_DELAY=-1"
        )
        self._command = [*_java(options), "HapiServer", str(port), f"jdbc:h2:{database}"]

    def start(self, seconds=240):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/Patient?_count=1", timeout=30).is_success:
                    return self
            time.sleep(0.25)
        self.stop()
        raise RuntimeError(f"HAPI did not start:\n{self.log.read_text()[-3000:]}")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Validator:
    def __init__(self, process):
        self._process = process

    def issues(self, resource):
        self._process.stdin.write(msgspec.json.encode(resource) + b"\n")
        self._process.stdin.flush()
        return msgspec.json.decode(self._process.stdout.readline())["issue"]

    def errors(self, resource):
        """What is wrong with a resource, under FHIR R4 and the profiles that it claims."""
        return [
            f"{issue.get('expression', issue.get('location'))}: {issue['diagnostics']}"
            for issue in self.issues(resource)
            if issue["severity"] in ("error", "fatal")
        ]


def _need_java():
    for name in "java", "javac", "mvn":
        program(name)


@pytest.fixture(scope="session")
def hapi_url(tmp_path_factory):
    if url := os.environ.get("ISOPTER_TEST_HAPI_URL"):
        yield url
        return
    _need_java()
    with Hapi(tmp_path_factory.mktemp("hapi")) as hapi:
        yield hapi.url


@pytest.fixture(scope="session")
def validator():
    _need_java()
    definitions = sorted(Path(fhir_profiles.__file__).parent.glob("*.json"))
    command = [*_java(QUICK_START), "HapiValidator", *definitions, SOURCE / "ai-asserted.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Validator(process)
        process.kill()
