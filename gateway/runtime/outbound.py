"""What every connection to another system shares: its TLS, and the error for an outage."""

import ssl
from pathlib import Path

from ml.errors import IsopterError


def client_tls(ca_file: Path | None, certificate: Path | None) -> ssl.SSLContext:
    try:
        tls = ssl.create_default_context(cafile=ca_file)
        if certificate:
            tls.load_cert_chain(certificate, password="")
    except ssl.SSLError:
        files = " and ".join(str(file) for file in (ca_file, certificate) if file)
        raise IsopterError(
            f"Check {files}: PEM, and a client certificate with its key and no password."
        ) from None
    return tls


class Unavailable(IsopterError):
    """The far side takes nothing just now, whatever is sent. The text holds no patient data."""

    def __init__(self, cause: str, retry_after: float | None = None, status: int | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        self.status = status
