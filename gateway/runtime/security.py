"""Who may connect: TLS, client certificates and the list of senders, for every listener alike."""

import ipaddress
import ssl
from datetime import datetime
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, FilePath, IPvAnyNetwork, SecretStr

from gateway.settings import Section
from ml.errors import IsopterError


def _listed(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Security(Section):
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None  # if it is not in the certificate's file
    tls_key_password: SecretStr = SecretStr("")
    tls_client_ca: FilePath | None = None
    # Browsers seldom hold certificates. Every HTTP caller needs a token in any case.
    http_client_certificates: bool = True
    allowed_senders: Annotated[tuple[IPvAnyNetwork, ...], BeforeValidator(_listed)] = ()
    allow_insecure: bool = False

    def check(self, host: str) -> None:
        """Refuse to listen on `host` if others could reach it unguarded."""
        if not self.allow_insecure and not is_loopback(host) and (missing := self.missing()):
            raise IsopterError(
                f"Listening on {host} would open patient data to the network. Set {', '.join(missing)}; "
                "or, if a proxy or private network guards these ports, set ISOPTER_ALLOW_INSECURE=true."
            )

    def missing(self) -> list[str]:
        guards = "tls_cert", "tls_client_ca", "allowed_senders"
        return [f"ISOPTER_{name.upper()}" for name in guards if not getattr(self, name)]

    def admits(self, address: str) -> bool:
        """Whether a peer at this IP address may send results. With no list, all may."""
        if not self.allowed_senders:
            return True
        peer = _address(address)
        return peer is not None and any(peer in network for network in self.allowed_senders)

    def context(self, http: bool = False) -> ssl.SSLContext | None:
        """A listener's TLS context, or None for plain TCP."""
        if not self.tls_cert:
            if self.tls_key or self.tls_client_ca:
                raise IsopterError("ISOPTER_TLS_KEY and ISOPTER_TLS_CLIENT_CA need ISOPTER_TLS_CERT too.")
            return None
        # Not the default context: no public authority may vouch for a client.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, self.tls_key_password.get_secret_value())
        except OSError as error:
            raise IsopterError(
                f"{self.tls_cert} and its key cannot be used ({error}). ISOPTER_TLS_CERT and ISOPTER_TLS_KEY "
                "must be a matching pair of PEM files; an encrypted key needs ISOPTER_TLS_KEY_PASSWORD."
            ) from None
        if self.tls_client_ca and (self.http_client_certificates or not http):
            context.verify_mode = ssl.CERT_REQUIRED
            # So that the file may hold one sender's own certificate, and not all that its issuer signed.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            try:
                context.load_verify_locations(self.tls_client_ca)
            except OSError as error:
                raise IsopterError(f"ISOPTER_TLS_CLIENT_CA must hold PEM certificates ({error}).") from None
        return context


def expiry(certificates: Path) -> datetime:
    """When the first of a PEM file's certificates runs out."""
    from cryptography import x509

    return min(one.not_valid_after_utc for one in x509.load_pem_x509_certificates(certificates.read_bytes()))


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" or (address is not None and address.is_loopback)


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    # A socket that listens on "::" sees IPv4 peers as ::ffff:a.b.c.d.
    return getattr(address, "ipv4_mapped", None) or address
