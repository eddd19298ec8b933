import contextlib
import socket
import ssl

import httpx
import pytest
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from gateway.runtime.security import Security
from ml.errors import IsopterError
from tests.ops.certificates import Certificate
from tests.support import fhir_input
from tests.support.gateway import Gateway
from tests.support.orus import fields, new_patient, orus
from tests.support.programs import free_port

HERE, NEIGHBOUR = "127.0.0.1", "127.0.0.2"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = Certificate(folder, "authority")
    own, engine = (Certificate(folder, name, authority) for name in ("gateway", "engine"))
    guards = {
        "tls_cert": own.path,
        "tls_client_ca": authority.path,
        "allowed_senders": f"192.0.2.0/24, {HERE}",
    }
    gateway = Gateway(folder, "--no-worker", dicom_port=free_port(), **guards)
    gateway.url = gateway.url.replace("http", "https")
    gateway.http = httpx.Client(
        base_url=gateway.url, headers=gateway.http.headers, verify=authority.client(engine)
    )
    clients = {
        "known": authority.client(engine),
        "no certificate": authority.client(),
        "expired": authority.client(Certificate(folder, "old", authority, days=-1)),
        "another issuer": authority.client(Certificate(folder, "stranger", Certificate(folder, "other"))),
        "no TLS": None,
    }
    with gateway:
        yield gateway, clients


def by_mllp(gateway, tls, source):
    [message] = orus(new_patient(), fields(1))
    with contextlib.suppress(OSError):
        plain = socket.create_connection((HERE, gateway.mllp_port), 20, (source, 0))
        with tls.wrap_socket(plain, server_hostname=HERE) if tls else plain as connection:
            connection.sendall(
                b"\x0b" + (message if isinstance(message, bytes) else message.encode()) + b"\x1c\r"
            )
            return b"MSA|AA" in connection.recv(65536)
    return False


def by_dicom(gateway, tls, source):
    perimeter = AE()
    perimeter.acse_timeout = 5
    perimeter.add_requested_context(Verification)
    link = perimeter.associate(
        HERE, gateway.settings["dicom_port"], bind_address=(source, 0), tls_args=tls and (tls, HERE)
    )
    if not link.is_established:
        return False
    answered = link.send_c_echo().Status == 0
    link.release()
    return answered


def by_http(gateway, tls, source, method="POST"):
    transport = httpx.HTTPTransport(verify=tls or True, local_address=source)
    url = gateway.url if tls else gateway.url.replace("https", "http")
    with (
        httpx.Client(transport=transport, headers=gateway.http.headers) as client,
        contextlib.suppress(httpx.TransportError),
    ):
        exam = fhir_input.field() if method == "POST" else None
        return client.request(method, f"{url}/fhir/Observation", json=exam, timeout=20).is_success
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("send", [by_mllp, by_dicom, by_http])
def test_only_a_listed_sender_with_a_good_certificate_gets_through(site, send):
    gateway, clients = site
    assert [name for name, tls in clients.items() if send(gateway, tls, HERE)] == ["known"]
    assert not send(gateway, clients["known"], NEIGHBOUR)
    assert send(gateway, clients["known"], HERE)


def test_the_list_of_senders_does_not_keep_readers_out(site):
    gateway, clients = site
    assert by_http(gateway, clients["known"], NEIGHBOUR, "GET")


def test_the_certificates_expiry_is_a_metric(site):
    assert "\nisopter_certificate_expiry_timestamp_seconds " in site[0].http.get("/metrics").text


def test_the_gateway_will_not_start_open_to_the_network(isopter):
    refused = isopter("serve", "--host", "0.0.0.0", "--no-worker", mllp_port=0, http_port=0)
    assert refused.returncode == 1
    assert "ISOPTER_TLS_CERT, ISOPTER_TLS_CLIENT_CA, ISOPTER_ALLOWED_SENDERS" in refused.stderr


def test_each_guard_is_needed_beyond_loopback_unless_waived(tmp_path):
    pem = Certificate(tmp_path, "own").path
    guards = {"tls_cert": pem, "tls_client_ca": pem, "allowed_senders": "192.0.2.0/24"}
    for host in "0.0.0.0", "::", "", "gateway.example":
        Security(**guards).check(host)
        Security(allow_insecure=True).check(host)
        for left_out in guards:
            with pytest.raises(IsopterError, match=f"Set ISOPTER_{left_out.upper()};"):
                Security(**{name: value for name, value in guards.items() if name != left_out}).check(host)
    for host in HERE, "::1", "localhost":
        Security().check(host)


def test_browsers_can_be_excused_from_certificates_without_excusing_senders(tmp_path):
    pem = Certificate(tmp_path, "own").path
    security = Security(tls_cert=pem, tls_client_ca=pem, http_client_certificates=False)
    assert (security.context().verify_mode, security.context(http=True).verify_mode) == (
        ssl.CERT_REQUIRED,
        ssl.CERT_NONE,
    )


def test_half_a_tls_setup_is_refused(tmp_path):
    first, second = (Certificate(tmp_path, name).path for name in ("first", "second"))
    for half in {"tls_client_ca": first}, {"tls_cert": first, "tls_key": second}:
        with pytest.raises(IsopterError, match="ISOPTER_TLS_CERT"):
            Security(**half).context()


def test_an_ipv4_sender_is_known_on_an_ipv6_socket():
    admits = Security(allowed_senders="192.0.2.0/24 2001:db8::/32").admits
    assert all(map(admits, ["::ffff:192.0.2.7", "2001:db8::1"]))
    assert not any(map(admits, ["192.0.3.7", HERE, ""]))
