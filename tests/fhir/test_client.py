import time
from email.utils import formatdate
from urllib.parse import parse_qs

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gateway.fhir_client.client import Client, ServerSettings
from gateway.runtime.outbound import Unavailable
from gateway.runtime.security import Security
from ml.errors import IsopterError
from tests.fhir.relay import HANG_UP, Relay, refusal
from tests.ops.certificates import Certificate

EMPTY = {"resourceType": "Bundle"}


@pytest.fixture
def server():
    with Relay() as relay:
        yield relay


@pytest.fixture
def elsewhere():
    with Relay() as relay:
        relay.rule = lambda call: httpx.Response(200, json=EMPTY | {"access_token": "from elsewhere"})
        yield relay


def smart(server, folder, key, **more):
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(*pem))
    named = {"fhir_client_id": "isopter", "fhir_private_key": folder / "key.pem", "fhir_key_id": "one"}
    return Client(ServerSettings(fhir_url=server.url, **named, **more))


def test_the_token_goes_nowhere_else_whatever_a_link_redirect_or_reference_says(server, elsewhere):
    client = Client(ServerSettings(fhir_url=server.url, fhir_token="secret"))
    onward = EMPTY | {"link": [{"relation": "next", "url": f"{elsewhere.url}/../admin?page=2"}]}
    server.rule = lambda call: httpx.Response(200, json=EMPTY if "page" in call.path else onward)
    assert len(list(client.search("Patient", {"name": "x"}))) == 2
    assert [call.path for call in server.calls] == ["/fhir/Patient?name=x", "/fhir?page=2"]
    assert {call.headers["authorization"] for call in server.calls} == {"Bearer secret"}

    server.rule = lambda call: httpx.Response(307, headers={"Location": f"{elsewhere.url}/Patient/1"})
    with pytest.raises(Unavailable, match="redirects"):
        client.read("Patient/1")
    for reference in f"{elsewhere.url}/Patient/1", f"{server.url}x/Patient/1", "Patient/..", "Patient/1?a=b":
        with pytest.raises(IsopterError, match="outside"):
            client.read(reference)
    with pytest.raises(Unavailable, match="redirects"):
        client.read(f"{server.url}/Patient/2/_history/3")
    assert server.calls[-1].path == "/fhir/Patient/2"
    assert not elsewhere.calls


@pytest.mark.parametrize("algorithm", ["RS384", "ES384"])
def test_smart_signs_in_once_and_again_when_the_token_is_refused_or_old(server, tmp_path, algorithm):
    key = (
        rsa.generate_private_key(65537, 2048)
        if algorithm == "RS384"
        else ec.generate_private_key(ec.SECP384R1())
    )
    endpoint, issued, state = f"{server.url}/token", [], {"revoked": 0, "life": 300}

    def authorise(call):
        if call.path.endswith("smart-configuration"):
            return httpx.Response(200, json={"token_endpoint": endpoint})
        if call.path.endswith("/token"):
            form = {name: values[0] for name, values in parse_qs(call.body.decode()).items()}
            assertion = form["client_assertion"]
            claims = jwt.decode(assertion, key.public_key(), [algorithm], audience=endpoint, issuer="isopter")
            assert (form["grant_type"], claims["sub"]) == ("client_credentials", "isopter")
            assert claims["exp"] <= time.time() + 300 and claims["jti"] not in issued
            assert jwt.get_unverified_header(assertion) == {"alg": algorithm, "kid": "one", "typ": "JWT"}
            issued.append(claims["jti"])
            return httpx.Response(200, json={"access_token": claims["jti"], "expires_in": state["life"]})
        valid = call.headers["authorization"].removeprefix("Bearer ") in issued[state["revoked"] :]
        return httpx.Response(200, json=EMPTY) if valid else refusal(401)

    server.rule, client = authorise, smart(server, tmp_path, key)
    assert (client.read("Patient/1"), client.read("Patient/1"), len(issued)) == (EMPTY, EMPTY, 1)
    state.update(revoked=1, life=0)
    assert (client.request("POST", resource=EMPTY), len(issued)) == (EMPTY, 2)
    assert (client.read("Patient/1"), len(issued)) == (EMPTY, 3)


def test_an_assertion_goes_to_another_host_only_if_that_is_configured(server, elsewhere, tmp_path):
    key, endpoint = ec.generate_private_key(ec.SECP384R1()), f"{elsewhere.url}/token"
    server.rule = lambda call: httpx.Response(200, json=EMPTY | {"token_endpoint": endpoint})
    with pytest.raises(Unavailable, match="ISOPTER_FHIR_TOKEN_URL"):
        smart(server, tmp_path, key).read("Patient/1")
    assert not elsewhere.calls
    smart(server, tmp_path, key, fhir_token_url=endpoint).read("Patient/1")
    assert server.calls[-1].headers["authorization"] == "Bearer from elsewhere"


def test_a_sign_in_that_fails_is_an_outage_that_can_end(server, tmp_path):
    client = smart(
        server, tmp_path, ec.generate_private_key(ec.SECP384R1()), fhir_token_url=f"{server.url}/token"
    )
    for answer, cause in (
        (lambda call: httpx.Response(400, json={}), "sign-in failed"),
        (lambda call: HANG_UP, "cannot reach"),
    ):
        server.rule = answer
        with pytest.raises(Unavailable, match=cause):
            client.read("Patient/1")
    server.rule = lambda call: httpx.Response(200, json=EMPTY | {"access_token": "t"})
    assert client.read("Patient/1")


@pytest.mark.parametrize(("header", "seconds"), [("30", 30), ("date", 60), ("soon", None)])
def test_retry_after_is_seconds_or_a_date(server, header, seconds):
    value = formatdate(time.time() + 60, usegmt=True) if header == "date" else header
    server.rule = lambda call: refusal(503, Retry_After=value)
    with pytest.raises(Unavailable) as raised:
        Client(ServerSettings(fhir_url=server.url)).read("Patient/1")
    assert raised.value.retry_after == pytest.approx(seconds, abs=10)


def test_over_https_each_side_must_know_the_other(tmp_path):
    authority, other = Certificate(tmp_path, "authority"), Certificate(tmp_path, "other")
    own, isopter = (Certificate(tmp_path, name, authority) for name in ("server", "isopter"))
    with Relay(tls=Security(tls_cert=own.path, tls_client_ca=authority.path).context()) as server:
        server.rule = lambda call: httpx.Response(200, json=EMPTY)
        good = {
            "fhir_url": server.url,
            "fhir_ca_file": authority.path,
            "fhir_client_certificate": isopter.path,
        }
        for wrong, cause in [
            ({"fhir_ca_file": other.path}, "CERTIFICATE_VERIFY_FAILED"),
            ({"fhir_url": server.url.replace("127.0.0.1", "localhost")}, "CERTIFICATE_VERIFY_FAILED"),
            ({"fhir_client_certificate": None}, "cannot reach"),
        ]:
            with pytest.raises(Unavailable, match=cause):
                Client(ServerSettings(**good | wrong, fhir_token="secret")).read("Patient/1")
        assert not server.calls
        assert Client(ServerSettings(**good)).read("Patient/1") == EMPTY


def test_a_token_read_from_a_file_works_and_a_malformed_one_is_never_quoted(server):
    server.rule = lambda call: httpx.Response(200, json=EMPTY)
    Client(ServerSettings(fhir_url=server.url, fhir_token="secret\n")).read("Patient/1")
    assert server.calls[0].headers["authorization"] == "Bearer secret"
    with pytest.raises(Unavailable) as raised:
        Client(ServerSettings(fhir_url=server.url, fhir_token="secret\nmore")).read("Patient/1")
    assert "secret" not in str(raised.value)


def test_half_of_the_smart_settings_is_refused():
    with pytest.raises(IsopterError, match="together"):
        ServerSettings(fhir_client_id="isopter")
