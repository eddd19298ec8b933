"""Where results go: to a FHIR server, and as ORU^R01 over MLLP for systems without one."""

import ssl
from collections.abc import Iterator, Sequence

import msgspec
from pydantic import Field, FilePath

from gateway.delivery.fhir_writeback import WriteBack, WriteBackSettings
from gateway.delivery.mllp_client import Client, NoAnswer
from gateway.delivery.sender import DeliverySettings, Due, Sender
from gateway.formats.hl7.result_oru import oru
from gateway.record.results import Destination
from gateway.runtime.outbound import Unavailable, client_tls
from gateway.runtime.security import is_loopback
from gateway.settings import Section, Settings
from gateway.store import results, search
from gateway.store.database import Database
from gateway.store.outbox import Attempt, Delivered, Failed, Remedy
from ml.results import Model

_ACK_SECONDS = 15


def configured(db: Database, settings: Settings) -> list[Sender]:
    """Raises IsopterError for a wrong setting, key or certificate. Nothing is contacted yet."""
    models = settings.section(DeliverySettings).sent_models
    senders: list[Sender] = []
    if (server := settings.section(WriteBackSettings)).fhir_url:
        senders.append(WriteBack(db, settings, server, models))
    if (receiver := settings.section(OruSettings)).oru_host:
        senders.append(OruSender(db, receiver, models))
    return senders


class OruSettings(Section):
    oru_host: str | None = None
    oru_port: int = Field(default=2576, ge=1, le=65535)
    oru_application: str = ""
    oru_facility: str = ""
    oru_tls: bool | None = None  # unless set, on for every host but this machine
    oru_ca_file: FilePath | None = None
    oru_client_certificate: FilePath | None = None  # PEM, with its key

    def tls(self) -> ssl.SSLContext | None:
        files = self.oru_ca_file, self.oru_client_certificate
        by_default = any(files) or not is_loopback(self.oru_host or "")
        return client_tls(*files) if self.oru_tls or (self.oru_tls is None and by_default) else None


class OruSender:
    destination = Destination.MLLP
    connections = 1

    def __init__(self, db: Database, own: OruSettings, models: frozenset[Model]) -> None:
        assert own.oru_host
        self._db, self._own, self._models = db, own, models
        self._client = Client(own.oru_host, own.oru_port, own.tls(), _ACK_SECONDS)
        # Not the address: an interface engine that moves does not want every result again.
        self.target = repr((own.oru_application, own.oru_facility, sorted(map(str, models))))

    def send(self, due: Sequence[Due]) -> Iterator[tuple[str, Attempt]]:
        # A connection for each batch, since a firewall drops an idle one without a word.
        with self._client:
            for one in due:
                yield one.eye_id, self._send(one)

    def _send(self, due: Due) -> Attempt:
        # Read at the last moment: MLLP cannot refuse a message for being older than the last.
        version = results.current(self._db, [due.eye_id]).get(due.eye_id)
        if version is None or not (self._models or due.remote):
            return Delivered(due.remote, sent=False)
        if not self._models:  # what was sent before every model fell silent must not be left to go stale
            result = msgspec.structs.replace(version.result, withdrawn=True)
            version = msgspec.structs.replace(version, result=result)
        by_id = search.Criterion("id", [version.result.patient.id])
        patient = search.registered(self._db, [by_id], [], None, 1)
        person = patient[0].person if patient else None
        message = oru(version, self._models, person, self._own.oru_application, self._own.oru_facility)
        try:
            ack = self._client.send(message)
        except NoAnswer as silence:
            raise Unavailable(str(silence)) from None
        if ack is None or ack.accepted:
            return Delivered({"result": version.number} if self._models else None)
        # AR and CE may mean that the receiver cannot store anything just now.
        remedy = Remedy.WAIT if ack.code in ("AR", "CE") else Remedy.RETRY
        causes = "; ".join(ack.errors) or "no cause given"
        return Failed(f"The receiver answered {ack.code}: {causes}", remedy)
