"""SMART Backend Services: a signed assertion is exchanged for a short-lived access token."""

import time
import uuid
from collections.abc import Generator
from threading import Lock

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from gateway.fhir_client.client import ServerSettings, retry_after
from gateway.runtime.outbound import Unavailable
from ml.errors import IsopterError

_ASSERTION_SECONDS = 240  # SMART allows five minutes; the rest is for clocks that disagree


class BackendServices(httpx.Auth):
    requires_response_body = True

    def __init__(self, settings: ServerSettings, base: httpx.URL) -> None:
        assert settings.fhir_private_key
        try:
            key = load_pem_private_key(settings.fhir_private_key.read_bytes(), password=None)
        except (ValueError, TypeError):
            raise IsopterError(
                "ISOPTER_FHIR_PRIVATE_KEY must be a PEM private key with no password"
            ) from None
        if isinstance(key, rsa.RSAPrivateKey):
            self._algorithm = "RS384"
        elif isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP384R1):
            self._algorithm = "ES384"
        else:
            raise IsopterError("ISOPTER_FHIR_PRIVATE_KEY must be an RSA key, or an EC key on the curve P-384")
        self._key = key
        self._settings = settings
        self._base = base
        self._endpoint = str(settings.fhir_token_url or "")
        self._token, self._expires = "", 0.0
        self._lock = Lock()

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        refused = None
        for _ in range(2):  # a token may be revoked before it expires
            with self._lock:
                if self._token == refused or time.monotonic() >= self._expires:
                    yield from self._sign_in(request)
                refused = self._token
            request.headers["Authorization"] = f"Bearer {refused}"
            if (yield request).status_code != 401:
                return

    def _sign_in(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        # A request made here has no timeout unless it inherits one.
        accept, timeout = {"Accept": "application/json"}, request.extensions
        if not self._endpoint:
            url = f"{self._base}/.well-known/smart-configuration"
            reply = yield httpx.Request("GET", url, headers=accept, extensions=timeout)
            endpoint = httpx.URL(_field(reply, "token_endpoint"))
            if (endpoint.scheme, endpoint.netloc) != (self._base.scheme, self._base.netloc):
                raise Unavailable(
                    f"the FHIR server's token endpoint is on another host: "
                    f"if you trust {endpoint}, set ISOPTER_FHIR_TOKEN_URL to it"
                )
            self._endpoint = str(endpoint)
        client = self._settings.fhir_client_id
        claims = {
            "iss": client,
            "sub": client,
            "aud": self._endpoint,
            "exp": int(time.time()) + _ASSERTION_SECONDS,
            "jti": str(uuid.uuid4()),
        }
        form = {
            "grant_type": "client_credentials",
            "scope": self._settings.fhir_scope,
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jwt.encode(
                claims, self._key, self._algorithm, {"kid": self._settings.fhir_key_id}
            ),
        }
        reply = yield httpx.Request("POST", self._endpoint, data=form, headers=accept, extensions=timeout)
        self._token = _field(reply, "access_token")
        self._expires = time.monotonic() + 0.9 * float(reply.json().get("expires_in", 300))


def _field(reply: httpx.Response, name: str) -> str:
    try:
        return str(reply.raise_for_status().json()[name])
    except (httpx.HTTPStatusError, ValueError, KeyError, TypeError):
        cause = f"SMART sign-in failed: {reply.url.path} answered {reply.status_code} and gave no {name}"
        raise Unavailable(cause, retry_after(reply)) from None
