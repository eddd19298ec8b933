"""What every destination for results has in common."""

import ssl
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import field_validator
from pydantic_settings import NoDecode

from gateway.results import Destination
from gateway.settings import Section
from ml.errors import IsopterError
from ml.results import Model


class DeliverySettings(Section):
    # These run, and show in the console and at /fhir, but nothing of theirs is sent anywhere.
    silent_models: Annotated[frozenset[Model], NoDecode] = frozenset()

    @field_validator("silent_models", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        names = value.lower().replace(",", " ").split()
        return frozenset(Model) if names == ["all"] else names

    @property
    def sent_models(self) -> frozenset[Model]:
        return frozenset(Model) - self.silent_models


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


class Due(NamedTuple):
    eye_id: str
    remote: Any  # as its last delivery left it
    revisions: int  # new results and resends since then


class Delivered(NamedTuple):
    remote: Any = None
    sent: bool = True  # False if there was nothing to send


class Remedy(Enum):
    PARK = auto()  # only a person can mend it
    RETRY = auto()  # it was refused: try a few more times, and then park it
    WAIT = auto()  # it may be this eye, or an outage, so no attempt is counted


class Failed(NamedTuple):
    cause: str  # may quote the far side, so it is never logged
    remedy: Remedy


Outcome = Delivered | Failed


class Sender(Protocol):
    destination: Destination
    target: str  # where results go and in what form; when this changes, all are sent again
    connections: int

    def send(self, due: Sequence[Due]) -> Iterator[tuple[str, Outcome]]:
        """Send each eye's newest result. Raises Unavailable, after yielding what it had settled."""
