import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from gateway.doctor import CHECKS, Level, examine
from gateway.ingest import replay
from gateway.settings import Settings
from tests.ops.certificates import Certificate
from tests.support.programs import free_port


@pytest.fixture
def doctor(settings):
    """Each subject's troubles, under these settings."""

    def troubles(**variables):
        found = examine(Settings(data_dir=settings.data_dir, **variables), CHECKS)
        return {subject: f"{f.level} {f.text} {f.fix}" for subject, f in found if f.level is not Level.OK}

    return troubles


def test_a_fresh_install_is_well_and_is_left_untouched(isopter, settings):
    done = isopter("doctor")
    assert done.returncode == 0, done.stdout
    assert "The shipped bundle" in done.stdout and "GPU" in done.stdout
    assert not settings.data_dir.exists()


def test_real_servers_pass(doctor, postgres_url, redis_url, hapi_url):
    servers = {"database_url": postgres_url, "broker_url": redis_url, "fhir_url": hapi_url}
    assert doctor(**servers, authorities='{"HOSPITAL": "https://hospital.example/mrn"}') == {}
    assert "ISOPTER_AUTHORITIES" in doctor(fhir_url=hapi_url)["FHIR server"]


def test_each_server_that_is_down_is_named_with_its_setting_but_not_its_password(doctor):
    place = f"isopter:hunter2@127.0.0.1:{free_port()}"
    found = doctor(
        database_url=f"postgresql://{place}/x",
        broker_url=f"redis://{place}/0",
        fhir_url=f"http://{place}/fhir",
    )
    assert list(found) == ["database", "broker", "FHIR server"]
    for text, setting in zip(found.values(), ["DATABASE_URL", "BROKER_URL", "FHIR_URL"], strict=True):
        assert text.startswith("FAIL") and f"ISOPTER_{setting}" in text and "hunter2" not in text


@pytest.mark.parametrize(("days", "verdict"), [(-2, "FAIL"), (10, "warn"), (90, "")])
def test_a_certificate_is_judged_by_its_expiry(doctor, tmp_path, days, verdict):
    assert (
        doctor(tls_cert=Certificate(tmp_path, "own", days=days).path).get("certificates", "")[:4] == verdict
    )


def test_open_doors_are_pointed_out(doctor, settings, sqlite):
    settings.data_dir.chmod(0o755)
    found = doctor(host="0.0.0.0", allow_insecure=True, admin_token="admin")
    assert "chmod 700" in found["data folder"]
    assert "ISOPTER_TLS_CERT" in found["listeners"]
    assert "short enough to guess" in found["sign-in"]
    assert "No worker" in found["database"]


def test_a_database_that_cannot_store_fails(doctor, postgres_url):
    with psycopg.connect(postgres_url) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET default_transaction_read_only = on")
    assert "Connect to the primary" in doctor(database_url=postgres_url)["database"]


def test_an_hl7_receiver_is_tried_with_its_tls_and_is_sent_nothing(doctor, tmp_path):
    authority = Certificate(tmp_path, "authority")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.num_tickets = 0
    tls.load_cert_chain(Certificate(tmp_path, "receiver", authority).path)

    def receive():
        with tls.wrap_socket(server.accept()[0], server_side=True) as connection:
            return connection.recv(1)

    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        receiver = {"oru_host": "127.0.0.1", "oru_port": server.getsockname()[1]}
        received = pool.submit(receive)
        assert doctor(**receiver, oru_ca_file=authority.path) == {}
        assert received.result() == b""
        pool.submit(receive)
        stranger = Certificate(tmp_path, "stranger").path
        assert "certificate verify failed" in doctor(**receiver, oru_ca_file=stranger)["HL7 receiver"]
    assert "refused" in doctor(**receiver)["HL7 receiver"]


def test_a_setting_that_needs_another_is_pointed_out(doctor):
    found = doctor(oru_port=2600, fhir_follow=True)
    assert "ISOPTER_ORU_PORT. Set ISOPTER_ORU_HOST" in found["HL7 receiver"]
    assert "ISOPTER_FHIR_FOLLOW. Set ISOPTER_FHIR_URL" in found["FHIR server"]


def test_each_wrong_setting_is_named_once(isopter):
    wrong = {"retention_days": 0, "worker_threads": 0, "silent_models": "rapid", "dicom_idle_seconds": "x"}
    done = isopter("doctor", **wrong)
    assert done.returncode == 1
    assert [done.stdout.count(f"ISOPTER_{name.upper()}:") for name in wrong] == [1, 1, 1, 1]
    assert "Lower ISOPTER_WORKER_THREADS" in isopter("doctor", worker_threads=10_000).stdout


def test_a_shell_that_lacks_the_gateways_settings_is_told(isopter, sqlite):
    replay.note_settings(sqlite, Settings(timezone="Europe/London"))
    assert "ISOPTER_TIMEZONE, which this command lacks" in isopter("doctor").stdout
    assert "command lacks" not in isopter("doctor", timezone="Europe/London").stdout
