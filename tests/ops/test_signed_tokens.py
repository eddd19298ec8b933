import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gateway.store import audit
from gateway.web.auth import issuers, signatures
from ml.errors import IsopterError

AUDIENCE = "https://isopter.example/fhir"
EHR, PUBLIC = "https://ehr.example", "https://isopter.example"
RSA, EC, FORGED = (
    rsa.generate_private_key(65537, 2048),
    *(ec.generate_private_key(ec.SECP384R1()) for _ in "12"),
)
SEARCH = "/fhir/RiskAssessment"


def key_set(**keys):
    kinds = {True: jwt.algorithms.RSAAlgorithm, False: jwt.algorithms.ECAlgorithm}
    return {
        "keys": [kinds[k is RSA].to_jwk(k.public_key(), as_dict=True) | {"kid": n} for n, k in keys.items()]
    }


class Issuer(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Documents)
        self.url, self.asked = f"http://127.0.0.1:{self.server_port}", []
        self.documents = {
            "/.well-known/openid-configuration": {"jwks_uri": f"{self.url}/keys"},
            "/keys": key_set(rsa=RSA, ec=EC),
        }

    def token(self, key=EC, algorithm="ES384", header=None, **claims):
        usual = {
            "iss": self.url,
            "aud": AUDIENCE,
            "sub": "app",
            "exp": time.time() + 60,
            "scope": "system/*.rs",
        }
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        return {
            "Authorization": "Bearer " + jwt.encode(claims, key, algorithm, {"kid": "ec"} | (header or {}))
        }


class _Documents(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(200 if self.path in self.server.documents else 404)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.documents.get(self.path)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(web, issuer):
    return web(oidc_issuer=issuer.url, oidc_audience=AUDIENCE, oidc_roles='{"eye-clinic": "review"}')


def test_a_token_signed_by_the_issuer_is_accepted_under_its_subject(client, issuer, sqlite):
    for headers in (
        issuer.token(),
        issuer.token(RSA, "RS384", {"kid": "rsa"}),
        issuer.token(aud=["x", AUDIENCE]),
    ):
        assert client.get(SEARCH, headers=headers).status_code == 200
    assert len(audit.search(sqlite, audit.Filter(actor="oidc:app"))) == 3
    assert issuer.asked.count("/keys") == 1


def test_a_token_with_any_fault_is_refused(client, issuer):
    issuer.documents["/other-keys"] = key_set(other=FORGED)
    faulty = {
        "another key": issuer.token(FORGED),
        "keys of its own choosing": issuer.token(
            FORGED, header={"kid": "other", "jku": f"{issuer.url}/other-keys"}
        ),
        "no signature": issuer.token(None, "none"),
        "a shared secret": issuer.token("s" * 32, "HS256"),
        "the wrong kind of key": issuer.token(RSA, "RS256"),
        "another issuer": issuer.token(iss="https://other.example"),
        "another audience": issuer.token(aud="https://other.example/fhir"),
        "no audience": issuer.token(aud=None),
        "expired": issuer.token(exp=time.time() - 60),
        "no expiry": issuer.token(exp=None),
        "not yet valid": issuer.token(nbf=time.time() + 600),
    }
    answers = {fault: client.get(SEARCH, headers=headers).status_code for fault, headers in faulty.items()}
    assert answers == dict.fromkeys(faulty, 401)
    assert issuer.asked == ["/.well-known/openid-configuration", "/keys"]


def test_smart_scopes_grant_no_more_than_they_name(client, issuer):
    cases = [
        ("system/RiskAssessment.rs", None, f"GET {SEARCH}", True),
        ("openid system/*.read", None, "GET /fhir/Patient", True),
        ("user/*.rs", "https://ehr.example/fhir/Practitioner/1", f"GET {SEARCH}", True),
        ("system/RiskAssessment.r", None, f"GET {SEARCH}/1", True),
        ("system/RiskAssessment.r", None, f"GET {SEARCH}", False),
        ("system/RiskAssessment.r", None, f"GET {SEARCH}/_history", False),
        ("system/RiskAssessment.rs", None, "GET /fhir/Patient", False),
        ("system/RiskAssessment.rs", None, f"GET {SEARCH}?_include=RiskAssessment:subject", False),
        ("system/RiskAssessment.rs", None, f"POST {SEARCH}/_search", False),
        ("system/RiskAssessment.rs?method=progression", None, f"GET {SEARCH}", False),
        ("patient/*.rs", "Practitioner/1", f"GET {SEARCH}", False),
        ("user/*.rs", "Patient/1", f"GET {SEARCH}", False),
        ("user/*.rs", None, f"GET {SEARCH}", False),
        ("system/*.write", None, f"GET {SEARCH}", False),
        ("system/*.rs", None, "POST /fhir/Observation", False),
        ("system/Observation.c", None, "DELETE /fhir/Observation/1", False),
        ("system/Observation.cud", None, "POST /fhir", False),
        ("system/*.*", None, "GET /", False),
        ("system/*.*", None, "GET /metrics", False),
        ("read admin", None, f"GET {SEARCH}", False),
        ("isopter.read", None, "GET /", True),
    ]
    for scope, user, call, allowed in cases:
        status = client.request(*call.split(), headers=issuer.token(scope=scope, fhirUser=user)).status_code
        assert status in ((200, 404) if allowed else (403,)), (scope, user, call, status)


def test_a_role_grants_what_the_site_says(client, issuer):
    assert client.get(SEARCH, headers=issuer.token(scope=None, groups=["eye-clinic"])).status_code == 200
    assert client.get(SEARCH, headers=issuer.token(scope=None, roles=["admin", {}])).status_code == 403


def test_a_rotated_key_is_fetched_and_the_old_one_dropped(client, issuer, monkeypatch):
    monkeypatch.setattr(signatures, "_COOLDOWN_SECONDS", 0)
    assert client.get(SEARCH, headers=issuer.token()).status_code == 200
    issuer.documents["/keys"] = key_set(new=RSA)
    assert client.get(SEARCH, headers=issuer.token(RSA, "RS256", {"kid": "new"})).status_code == 200
    assert client.get(SEARCH, headers=issuer.token()).status_code == 401


def test_a_smart_server_is_discovered_too(client, issuer):
    issuer.documents["/.well-known/smart-configuration"] = issuer.documents.pop(
        "/.well-known/openid-configuration"
    )
    assert client.get(SEARCH, headers=issuer.token()).status_code == 200


def test_without_the_keys_no_one_gets_in(client, issuer):
    issuer.documents["/keys"] = None
    assert client.get(SEARCH, headers=issuer.token()).status_code == 503


def test_an_issuer_needs_an_audience():
    with pytest.raises(IsopterError, match="ISOPTER_OIDC_AUDIENCE"):
        issuers.IssuerSettings(oidc_issuer=EHR)


def test_a_cds_client_signs_each_call_for_the_url_it_calls(web, issuer, tmp_path):
    (keys := tmp_path / "ehr.json").write_text(json.dumps(key_set(ec=EC)))
    client = web(cds_clients=json.dumps({EHR: str(keys)}), public_url=PUBLIC)

    def signed(url, **claims):
        return issuer.token(**{"iss": EHR, "aud": url, "iat": time.time(), "jti": uuid.uuid4().hex} | claims)

    once = signed(discovery := f"{PUBLIC}/cds-services")
    assert client.get("/cds-services", headers=once).status_code == 200
    for path, headers in [
        ("/cds-services", once),
        ("/cds-services", signed(f"{discovery}/another")),
        ("/cds-services", signed("http://testserver/cds-services")),
        ("/cds-services", signed(discovery, jti=None)),
        ("/cds-services", signed(discovery, exp=time.time() + 86400)),
        (SEARCH, signed(PUBLIC + SEARCH)),
    ]:
        assert client.get(path, headers=headers).status_code == 401
