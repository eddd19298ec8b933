import contextlib
import socket
import struct
import subprocess

import pytest
from pydicom import uid
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from gateway.listeners.cstore import listen
from gateway.record.identity import PatientId
from gateway.record.messages import State
from gateway.settings import Settings
from gateway.store import charts, messages
from gateway.store.database import Database
from tests.support.gateway import Gateway
from tests.support.intake import outage, serving
from tests.support.opv import encoded, opv
from tests.support.programs import eventually, free_port, program
from workers.assess import Assessor

PATIENT = PatientId("HOSPITAL", "100234").id


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(Database.open(Settings(data_dir=tmp_path / "data"))) as database:
        yield database


@contextlib.contextmanager
def listening(db, **settings):
    with serving(listen, Settings(dicom_port=0, **settings), db) as (port, _):
        yield port


def dcmtk(name, port, *arguments):
    # pynetdicom installs scripts of the same names.
    command = [
        program("dcmdump").replace("dcmdump", name),
        "-d",
        "127.0.0.1",
        str(port),
        *map(str, arguments),
    ]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60)
    return done.returncode, done.stdout


@pytest.fixture
def send(tmp_path):
    def send(port, *objects, options=()):
        paths = [tmp_path / f"{number}.dcm" for number in range(len(objects))]
        for path, data in zip(paths, objects, strict=True):
            path.write_bytes(encoded(data))
        return dcmtk("storescu", port, "--required", *options, *paths)

    return send


def associated(port):
    sender = AE()
    sender.add_requested_context(Verification)
    association = sender.associate("127.0.0.1", port)
    assert association.is_established
    return association


def stored(db):
    return messages.find(db, messages.Selection(), 100)


def is_closed(connection):
    try:
        while connection.recv(4096):
            pass
    except ConnectionResetError:
        pass
    return True


@pytest.mark.parametrize("syntax", ["--propose-implicit", "--propose-little", "--propose-big"])
def test_an_object_is_stored_when_its_sender_hears_success(db, send, exam, syntax):
    with listening(db) as port:
        assert dcmtk("echoscu", port)[0] == 0
        status, output = send(port, opv(exam), opv(exam), options=[syntax])
        assert (status, output.count("0x0000: Success")) == (0, 2)
        (entry,) = charts.load(db, [PATIENT])[PATIENT].exams
    assert (entry.exam.sensitivity, entry.exam.values) == (exam.sensitivity, exam.values)
    assert [message.origin for message in stored(db)] == ["STORESCU@127.0.0.1"]


def test_an_unreadable_object_is_held_and_its_sender_is_told_why(db, send, exam):
    with listening(db) as port:
        _, output = send(port, opv(exam, Laterality="R"))
    assert "0xb007" in output and "Held: Measurement Laterality" in output
    assert [message.state for message in stored(db)] == [State.HELD]
    assert charts.load(db, [PATIENT])[PATIENT].incomplete


def test_an_outage_is_a_failure_that_the_sender_retries(db, send, exam):
    with listening(db) as port:
        with outage(db):
            assert "0xa700" in send(port, opv(exam))[1]
        assert send(port, opv(exam))[0] == 0
    assert len(stored(db)) == 1


def test_a_pdf_is_refused_so_that_nobody_thinks_it_archived(db, send, exam):
    with listening(db) as port:
        assert send(port, opv(exam, SOPClassUID=uid.EncapsulatedPDFStorage))[0] != 0
    assert stored(db) == []


def test_only_listed_titles_and_addresses_may_send(db, send, exam):
    callers = "HFA 1, HFA2"
    with listening(db, dicom_callers=callers) as port:
        assert "Calling AE Title Not Recognized" in send(port, opv(exam))[1]
        assert dcmtk("echoscu", port, "--aetitle", "HFA 1")[0] == 0
    with listening(db, allowed_senders="192.0.2.1", dicom_callers=callers) as port:
        assert send(port, opv(exam), options=["--aetitle", "HFA2"])[0] != 0
    assert stored(db) == []


def test_the_size_limit_is_for_each_object(db, send, exam):
    with listening(db, max_message_bytes=20_000) as port:
        assert send(port, opv(exam, EncapsulatedDocument=bytes(30_000)))[0] != 0
        assert send(port, *(opv(exam, patient=str(number)) for number in range(5)))[0] == 0
    assert len(stored(db)) == 5


@pytest.mark.parametrize(
    "opening", [struct.pack(">BBL", 1, 0, 2**31), b"MSH|^~\\&|PERIMETER", b"\x01\x00", b""]
)
def test_a_vast_wrong_or_silent_peer_is_dropped(db, opening):
    with (
        listening(db, dicom_idle_seconds=0.5) as port,
        socket.create_connection(("127.0.0.1", port), timeout=20) as connection,
    ):
        connection.sendall(opening)
        assert is_closed(connection)
        # On a busy machine, so short a limit can drop a sound peer too.
        eventually(lambda: dcmtk("echoscu", port)[0] == 0, 10)


def test_associations_past_the_limit_are_rejected(db):
    with listening(db, dicom_max_associations=1) as port:
        first = associated(port)
        assert "Local Limit Exceeded" in dcmtk("echoscu", port)[1]
        first.release()


def test_stopping_closes_a_connection_that_has_only_just_arrived(db):
    for _ in range(10):
        with listening(db) as port:
            associated(port).release()
            connection = socket.create_connection(("127.0.0.1", port), timeout=5)
        with connection:
            assert is_closed(connection)


def test_tls_works_while_another_peer_stalls_its_handshake(db, send, exam, tmp_path):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", cert], capture_output=True)
    tls = {"tls_cert": cert, "tls_key": key, "tls_client_ca": cert}
    with listening(db, **tls) as port, socket.create_connection(("127.0.0.1", port)):
        trusting = ["--add-cert-file", cert, "--acse-timeout", 5]
        assert send(port, opv(exam), options=["--anonymous-tls", *trusting])[0] != 0
        assert send(port, opv(exam), options=["--enable-tls", key, cert, *trusting])[0] == 0
    assert len(stored(db)) == 1


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
def test_the_gateway_assesses_what_is_sent_and_logs_no_patient_data(tmp_path, send, exam):
    port = free_port()
    with Gateway(tmp_path / "gateway", "--no-worker", dicom_port=port) as gateway:
        _, output = send(port, opv(exam), opv(exam, patient="SECRET" * 20, StudyDate="SECRET"))
        assert "0x0000: Success" in output and "0xb007" in output
        with contextlib.closing(gateway.database()) as record_db:
            assert Assessor(record_db).run()
        found = gateway.search("RiskAssessment?patient.identifier=100234&method=progression")
        with socket.create_connection(("127.0.0.1", port)):
            assert gateway.stop() == 0, gateway.log
    assert [len(assessment["basis"]) for assessment in found] == [1]
    assert "SECRET" not in gateway.log and "100234" not in gateway.log
