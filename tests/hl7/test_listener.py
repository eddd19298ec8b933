"""The listener, through real sockets and a real store."""

import asyncio
import contextlib
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import hl7.client
import hl7.mllp
import pytest
from structlog.testing import capture_logs

from gateway.delivery import mllp_client
from gateway.formats.hl7.framing import frame
from tests.hl7.messages import eye, md, msh, obx, oru, pid, points
from tests.support.intake import outage
from tests.support.programs import eventually, listening, program


def numbered(number, **header):
    return oru(eye(), md(), *points(), header=msh(f10=f"M{number}", **header))


def with_document(size, number=0):
    document = obx("PDF^Report^L", "^AP^PDF^Base64^" + "A" * size, kind="ED")
    return oru(eye(), document, md(), header=msh(f10=f"M{number}"))


def msa(ack):
    return "|".join(ack.split("\r")[1].split("|")[1:3])


@pytest.fixture
def commits(listener):
    """Commits wait between `hold` and `release`, as on a slow disk: the test has the write lock."""
    with contextlib.ExitStack() as lock:
        yield SimpleNamespace(hold=lambda: lock.enter_context(listener.db.write()), release=lock.close)


def test_an_ack_means_that_the_message_is_stored(listener, commits):
    commits.hold()
    peer = listener.connect()
    peer.write(frame(numbered(1)))
    peer.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        peer.ack()
    commits.release()
    peer.socket.settimeout(60)
    ack = peer.ack()
    assert msa(ack) == "AA|M1"
    assert [(row.body, row.state, row.reply.decode()) for row in listener.stored()] == [
        (numbered(1), "read", ack)
    ]


def test_a_resend_is_accepted_and_stored_once(listener):
    peer = listener.connect()
    assert [msa(peer.send(numbered(1))) for _ in range(2)] == ["AA|M1"] * 2
    assert len(listener.stored()) == 1


def test_an_ack_goes_out_in_one_write(listener):
    peer = listener.connect()
    peer.write(frame(numbered(1)))
    assert peer.socket.recv(65536).endswith(b"M1\r\x1c\r")


def test_a_long_message_in_small_writes_gets_one_ack(listener):
    peer, data = listener.connect(), frame(with_document(2 * 2**20))
    for at in range(0, len(data), 1024):
        peer.write(data[at : at + 1024])
    assert [msa(peer.ack()), msa(peer.send(numbered(1)))] == ["AA|M0", "AA|M1"]
    assert listener.stored()[0].body == data[1:-2]


def test_the_end_bytes_may_come_late_and_apart(listener):
    peer = listener.connect()
    for piece in b"\x0b" + numbered(1), b"\x1c", b"\r":
        peer.write(piece)
        time.sleep(0.05)
    assert msa(peer.ack()) == "AA|M1"


def test_nuls_between_frames_and_idleness_lose_nothing(start):
    peer = start(hl7_stall_seconds=0.1).connect()
    peer.write(frame(numbered(1)) + b"\0\0\0" + frame(numbered(2)) + b"\0")
    time.sleep(0.4)  # idle for longer than a stalled frame may be
    assert [msa(peer.ack()), msa(peer.ack()), msa(peer.send(numbered(3)))] == ["AA|M1", "AA|M2", "AA|M3"]


def test_a_message_without_its_start_byte_is_on_record_and_the_next_is_read(listener):
    peer = listener.connect()
    peer.write(numbered(1) + b"\x1c\r")
    assert [msa(peer.ack()), msa(peer.send(numbered(1)))] == ["AR|M1", "AA|M1"]
    assert [(row.state, "0x0B" in row.cause) for row in listener.stored()] == [
        ("held", True),
        ("read", False),
    ]


def test_pipelined_messages_are_answered_in_order_even_after_the_sender_closes_its_half(listener):
    peer = listener.connect()
    bodies = [with_document(100_000, n) if n % 100 == 7 else numbered(n) for n in range(400)]

    def write():
        peer.write(b"".join(map(frame, bodies)))
        peer.socket.shutdown(socket.SHUT_WR)

    threading.Thread(target=write).start()
    assert [msa(ack) for ack in iter(peer.ack, None)] == [f"AA|M{n}" for n in range(400)]


def test_a_sender_that_asks_for_no_ack_and_hangs_up_loses_nothing(listener):
    peer = listener.connect()
    peer.write(b"".join(frame(numbered(n, f15="NE", f16="NE")) for n in range(200)))
    peer.socket.close()
    assert eventually(lambda: len(listener.stored()) == 200)


def test_a_slow_store_slows_the_sender_down(listener, commits):
    commits.hold()
    peer, data = listener.connect(), frame(numbered(1)) * 100
    peer.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(200):  # 60 MB
            peer.write(data)
    peer.socket.close()
    commits.release()


def test_stalled_senders_hold_up_no_one_and_are_dropped_with_a_record(start):
    listener = start(hl7_stall_seconds=1.5)
    stalled = [listener.connect() for _ in range(3)]
    for number, peer in enumerate(stalled):
        peer.write(frame(with_document(300_000, number))[:-50])
    assert msa(listener.connect().send(with_document(300_000, 9))) == "AA|M9"
    assert [(msa(peer.ack()), peer.ack()) for peer in stalled] == [(f"AR|M{n}", None) for n in range(3)]
    assert sorted(row.state for row in listener.stored()) == ["held", "held", "held", "read"]


def test_an_idle_connection_is_closed(start):
    assert start(idle_seconds=0.1).connect().ack() is None


def test_a_message_over_the_limit_is_refused_before_it_ends(start):
    listener = start(max_message_bytes=100_000)
    peer, data = listener.connect(), frame(with_document(500_000))
    peer.write(data[:200_000])
    refusal = peer.ack()
    peer.write(data[200_000:])
    assert (msa(refusal), "over 100,000 bytes" in refusal) == ("AR|M0", True)
    assert msa(peer.send(numbered(1))) == "AA|M1"
    assert [row.state for row in listener.stored()] == ["held", "read"]


def test_a_20_mb_pdf_is_within_the_limits(listener):
    assert msa(listener.connect().send(with_document(20 * 2**20 * 4 // 3))) == "AA|M0"


def test_an_outage_is_never_acknowledged_as_accepted(listener):
    peer, silent = listener.connect(), listener.connect()
    with outage(listener.db):
        assert [msa(peer.send(numbered(1))), msa(peer.send(numbered(1, f15="AL")))] == ["AR|M1", "CE|M1"]
        assert silent.send(numbered(2, f15="NE", f16="NE")) is None
    assert msa(peer.send(numbered(1))) == "AA|M1"


def test_shutdown_answers_what_is_in_flight(listener, commits):
    commits.hold()
    peer = listener.connect()
    peer.write(frame(numbered(1)) + frame(numbered(2)) + frame(numbered(3))[:100])
    eventually(lambda: listener.intake.process.unanswered)
    with ThreadPoolExecutor() as thread:
        stopping = thread.submit(listener.stop)
        eventually(lambda: not listening(listener.port))
        commits.release()
        assert [msa(ack) for ack in iter(peer.ack, None)] == ["AA|M1", "AA|M2"]
        stopping.result()
    assert len(listener.stored()) == 2


def test_connections_past_the_limit_are_refused_until_one_leaves(start):
    listener = start(max_connections=1)
    first = listener.connect()
    assert first.send(numbered(1))
    assert listener.connect().ack() is None
    first.socket.close()

    def admitted():
        with contextlib.suppress(ConnectionError):
            return listener.connect().send(numbered(2))

    assert msa(eventually(admitted)) == "AA|M2"


def test_an_address_that_is_not_allowed_is_refused(start):
    assert start(allowed_senders="192.0.2.1").connect().ack() is None


def test_a_web_page_cannot_post_a_message(listener):
    peer = listener.connect()
    peer.write(b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n" + frame(numbered(1)))
    assert (peer.ack(), listener.stored()) == (None, [])


def test_a_held_message_that_is_accepted_raises_an_alert_without_patient_data(start, mapped):
    peer = start(**mapped("acknowledge: {held: accept}")).connect()
    with capture_logs() as logs:
        assert msa(peer.send(oru(eye(), md("secret")))) == "AA|M1"
    alert = {
        "event": "held_but_accepted",
        "log_level": "error",
        "message_id": 1,
        "where": "OBX^2^5",
        "code": "102",
    }
    assert logs == [alert]


def test_our_client_reads_errors_and_both_enhanced_acks(listener):
    with mllp_client.Client("127.0.0.1", listener.port) as sender:
        assert sender.send(numbered(1, f15="AL", f16="AL")) == ("AA", "M1", [])
        assert sender.send(numbered(2, f15="NE", f16="NE")) is None
        for version in "2.3", "2.5.1":
            held = sender.send(oru(eye(), md("x"), header=msh(f12=version)))
            assert held == ("AE", "M1", ["OBX^2^5: 'x' is not a value of mean deviation"])


@contextlib.contextmanager
def receiver(*writes):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(65536)
            for data in writes:
                connection.sendall(data)
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=answer)
        thread.start()
        with mllp_client.Client(*server.getsockname()) as sender:
            yield sender
        thread.join()


def test_our_client_waits_for_the_whole_ack_of_its_own_message():
    stale, own = (frame(f"{msh(f9='ACK')}\rMSA|{answer}\r".encode()) for answer in ("AA|M0", "AE|M1"))
    with receiver(stale, own[:1], own[1:]) as sender:
        assert sender.send(oru()).code == "AE"
    with receiver(stale) as sender, pytest.raises(mllp_client.NoAnswer, match="closed"):
        sender.send(oru())


def test_tls_takes_only_clients_with_a_certificate(start, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    port = start(tls_cert=cert, tls_key=key, tls_client_ca=cert).port
    with mllp_client.Client("127.0.0.1", port, mllp_client.tls(cert, cert, key)) as sender:
        assert sender.send(with_document(500_000)).accepted
    for refused in mllp_client.tls(cert, None, None), mllp_client.tls(None, cert, key), None:
        with mllp_client.Client("127.0.0.1", port, refused) as sender, pytest.raises(mllp_client.NoAnswer):
            sender.send(oru())


def test_python_hl7s_clients_work(listener):
    body = oru(patient=pid(f5="Müller")).decode()
    with hl7.client.MLLPClient("127.0.0.1", listener.port) as blocking:
        assert b"MSA|AA|M1" in blocking.send_message(body)

    async def streamed():
        reader, writer = await hl7.mllp.open_hl7_connection("127.0.0.1", listener.port)
        writer.writemessage(hl7.parse(numbered(2).decode()))
        ack = await reader.readmessage()
        writer.close()
        return ack["MSA.F1"], ack["MSA.F2"]

    assert asyncio.run(streamed()) == ("AA", "M2")


def test_hapi_hl7v2s_client_works_and_accepts_our_acks(listener, tmp_path):
    source, libraries = Path(__file__).with_name("hapi"), tmp_path / "libraries.txt"
    maven = [program("mvn"), "-B", "-q", "dependency:build-classpath", f"-Dmdep.outputFile={libraries}"]
    subprocess.run(maven, cwd=source, check=True)
    old = oru(md("99", f4="OD"), header=msh(f12="2.3", f9="ORU^R01"))
    bodies = [numbered(1), oru(eye(), md("99")), old]
    paths = [tmp_path / f"{number}.hl7" for number in range(len(bodies))]
    for path, body in zip(paths, bodies, strict=True):
        path.write_bytes(body)
    java = [program("java"), "-XX:TieredStopAtLevel=1", "-cp", libraries.read_text(), source / "Send.java"]
    done = subprocess.run([*java, str(listener.port), *paths], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.splitlines() == ["AA M1 null", "AE M1 OBX", "AE M1 OBX"], done.stderr
