"""Certificates made for one test."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Certificate:
    """For 127.0.0.1, in one file with its key. With no issuer, it is an authority."""

    def __init__(self, folder, name, issuer=None, days=90):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        signer, now, authority = issuer or self, datetime.now(UTC), issuer is None
        usage = x509.KeyUsage(True, False, False, False, False, authority, False, False, False)
        certificate = (
            x509.CertificateBuilder(
                signer.name, self.name, self.key.public_key(), x509.random_serial_number()
            )
            .not_valid_before(now - timedelta(30))
            .not_valid_after(now + timedelta(days))
            .add_extension(x509.BasicConstraints(authority, None), True)
            .add_extension(usage, True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(self.key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.key.public_key()), False)
            .add_extension(
                x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
            )
            .sign(signer.key, hashes.SHA256())
        )
        pem, self.path = serialization.Encoding.PEM, folder / f"{name}.pem"
        key = self.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        self.path.write_bytes(certificate.public_bytes(pem) + key)

    def client(self, own=None):
        """A client that trusts this authority, and shows `own`."""
        context = ssl.create_default_context(cafile=self.path)
        if own:
            context.load_cert_chain(own.path)
        return context
