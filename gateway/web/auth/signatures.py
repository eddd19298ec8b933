"""Checking signed tokens. Its libraries take 9 MB, so it is loaded only where an issuer is trusted."""

import contextlib
import ssl
import threading
import time
from pathlib import Path

import httpx
import jwt
import structlog

from gateway.runtime.security import is_loopback
from gateway.web.auth.issuers import Claims, IssuerSettings, KeysUnavailable, TokenRefused

log = structlog.get_logger()

# No shared-secret algorithm: anyone could sign with a public key as the secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]
CLOCK_SKEW_SECONDS = 30
_LONGEST_CDS_SECONDS = 3600
_FRESH_SECONDS = 300
_STALE_SECONDS = 3600  # how long the last keys serve while their issuer is down
_COOLDOWN_SECONDS = 10  # so that made-up key ids cannot make the gateway flood the issuer


class Keys:
    """One issuer's public keys. They come from the configured place, never from one that a token names."""

    def __init__(self, issuer: str, place: str | None, ca_file: Path | None) -> None:
        self.issuer, self._place, self._ca_file = issuer, place, ca_file
        self._keys: list[jwt.PyJWK] = []
        self._loaded = self._tried = float("-inf")
        self._lock = threading.Lock()

    def find(self, key_id: str | None) -> jwt.PyJWK:
        with self._lock:
            now = time.monotonic()
            wanting = now - self._loaded > _FRESH_SECONDS or not self._matching(key_id)
            if wanting and now - self._tried > _COOLDOWN_SECONDS:
                self._tried = now
                try:
                    self._keys, self._loaded = self.load(), now
                except KeysUnavailable as outage:
                    log.warning("keys_unavailable", cause=str(outage))
            if now - self._loaded > _STALE_SECONDS:
                raise KeysUnavailable("The keys of the token's issuer cannot be fetched just now.")
            if len(found := self._matching(key_id)) != 1:
                raise TokenRefused("Its key is not one of the issuer's")
            return found[0]

    def load(self) -> list[jwt.PyJWK]:
        try:
            place = self._place or self._discover()
            if self._place and "://" not in place:
                found = jwt.PyJWKSet.from_json(Path(place).read_text())
            else:
                found = jwt.PyJWKSet.from_json(self._get(place).text)
        except Exception as error:  # the network, the file, or a document of any shape
            raise KeysUnavailable(f"The keys of {self.issuer} cannot be read: {error}") from None
        return [key for key in found.keys if key.public_key_use != "enc" and key.key_type != "oct"]

    def _matching(self, key_id: str | None) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key_id in (None, key.key_id)]

    def _discover(self) -> str:
        base = self.issuer.rstrip("/") + "/.well-known/"
        with contextlib.suppress(httpx.HTTPStatusError):
            return str(self._get(base + "openid-configuration").json()["jwks_uri"])
        return str(self._get(base + "smart-configuration").json()["jwks_uri"])

    def _get(self, address: str) -> httpx.Response:
        url = httpx.URL(address)
        secure = url.scheme == "https"
        if not secure and not is_loopback(url.host):
            raise ValueError("keys must come over https")
        tls = ssl.create_default_context(cafile=self._ca_file)
        return httpx.get(url, verify=tls, timeout=5, trust_env=secure).raise_for_status()


class Issuers:
    """Each check raises TokenRefused or KeysUnavailable, and may wait for the network."""

    def __init__(self, settings: IssuerSettings) -> None:
        self.settings = settings
        ca = settings.oidc_ca_file
        self.server = Keys(settings.oidc_issuer, settings.oidc_keys, ca) if settings.oidc_issuer else None
        self.clients = {issuer: Keys(issuer, place, ca) for issuer, place in settings.cds_clients.items()}
        self._used: dict[tuple[str, str], float] = {}
        self._lock = threading.Lock()

    def issuer_of(self, token: str) -> str | None:
        """The trusted issuer that the token claims to be from, unchecked."""
        try:
            issuer = str(jwt.decode(token, options={"verify_signature": False}).get("iss"))
        except jwt.PyJWTError:
            return None
        return issuer if issuer in self.clients or issuer == self.settings.oidc_issuer else None

    def access_token(self, token: str) -> Claims:
        if self.server is None:
            raise TokenRefused("It is good for CDS Hooks alone")
        return _verify(token, self.server, str(self.settings.oidc_audience), [])

    def cds_call(self, token: str, issuer: str, path: str) -> Claims:
        """A CDS client signs each call anew, for the very URL that it calls."""
        called = str(self.settings.public_url).rstrip("/") + path
        claims = _verify(token, self.clients[issuer], called, ["iat", "jti"])
        now, expires = time.time(), float(claims["exp"]) + CLOCK_SKEW_SECONDS
        if expires > now + _LONGEST_CDS_SECONDS + 2 * CLOCK_SKEW_SECONDS:
            raise TokenRefused("It lasts more than an hour")
        with self._lock:
            while self._used and self._used[oldest := next(iter(self._used))] < now:
                del self._used[oldest]
            if (issuer, claims["jti"]) in self._used:
                raise TokenRefused("It was used before")
            self._used[issuer, claims["jti"]] = expires
        return claims


def _verify(token: str, keys: Keys, audience: str, required: list[str]) -> Claims:
    try:
        key = keys.find(jwt.get_unverified_header(token).get("kid"))
        return jwt.decode(
            token,
            key.key,
            _ALGORITHMS,
            options={"require": ["exp", *required]},
            audience=audience,
            issuer=keys.issuer,
            leeway=CLOCK_SKEW_SECONDS,
        )
    except jwt.PyJWTError as fault:
        raise TokenRefused(str(fault)) from None
    except TypeError:
        raise TokenRefused("Its algorithm does not suit its key") from None
