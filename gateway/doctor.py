"""Checking a site's set-up, and saying what to fix."""

import shutil
import socket
import stat
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import StrEnum

from msgspec import Struct

from gateway.delivery.destinations import OruSettings
from gateway.delivery.fhir_writeback import WriteBackSettings
from gateway.delivery.sender import DeliverySettings
from gateway.fhir_client.client import Client, Refused, ServerSettings
from gateway.fhir_client.hospital import FollowSettings
from gateway.formats.registry import Readers
from gateway.ingest import replay
from gateway.record.messages import Format
from gateway.record.results import Destination
from gateway.runtime.broker import celery_app
from gateway.runtime.outbound import Unavailable
from gateway.runtime.security import Security, expiry, is_loopback
from gateway.settings import Section, Settings
from gateway.store import health, notes, status, tokens
from gateway.store.database import Database, StoreUnavailable
from gateway.store.retention import Retention
from gateway.web.auth.issuers import IssuerSettings
from gateway.web.auth.signatures import Issuers
from ml.errors import IsopterError

_RENEW_DAYS = 30
_LOW_DISK_BYTES = 2**30
_SLOW_SECONDS = 300
_WAIT_SECONDS = 15


class Level(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(Struct, frozen=True):
    level: Level
    text: str
    fix: str = ""


Check = Callable[[Settings], Iterator[Finding]]


def examine(settings: Settings, checks: dict[str, Check]) -> Iterator[tuple[str, Finding]]:
    """One check's failure does not keep the others from running."""
    told = set()  # a wrong setting fails every check that reads it
    for subject, check in checks.items():
        for finding in _findings(check, settings):
            if finding not in told:
                told.add(finding)
                yield subject, finding


def _findings(check: Check, settings: Settings) -> Iterator[Finding]:
    try:
        yield from check(settings)
    except (IsopterError, OSError, ValueError) as fault:
        yield Finding(Level.FAIL, str(fault))


def _data_folder(settings: Settings) -> Iterator[Finding]:
    folder = settings.data_dir
    if not folder.exists():
        yield Finding(Level.OK, f"{folder} will be made at the first start.")
        return
    if stat.S_IMODE(folder.stat().st_mode) & 0o077:
        yield Finding(Level.FAIL, f"Other users can open {folder}.", f"chmod 700 {folder}")
    free = shutil.disk_usage(folder).free
    text = f"{folder} has {free / 2**30:,.1f} GiB free."
    if free < _LOW_DISK_BYTES:
        yield Finding(Level.WARN, text, "Free some space, or set ISOPTER_RETENTION_DAYS.")
    else:
        yield Finding(Level.OK, text)


def connect(settings: Settings) -> Database | None:
    """The database as it is, with nothing made or migrated. None before the first start."""
    if settings.database_url is None and not (settings.data_dir / "isopter.db").exists():
        return None
    return Database.connect(settings)


def _database(settings: Settings) -> Iterator[Finding]:
    if (db := connect(settings)) is None:
        yield Finding(Level.OK, "SQLite will be set up at the first start.")
        return
    try:
        found = health.inspect(db)
        for fault in found.faults:
            yield Finding(Level.FAIL, fault)
        if found.behind:
            yield Finding(Level.OK, f"{found.product} answers; its tables will be set up at the next start.")
            return
        if not found.faults:
            yield Finding(Level.OK, f"{found.product}, with synchronous commits.")
        yield from _work(status.status(db))
        try:
            replay.check_settings(db, settings)
        except IsopterError as lack:
            yield Finding(Level.WARN, str(lack))
        for destination in Destination:
            if outage := notes.get(db, f"outage:{destination}"):
                yield Finding(Level.WARN, f"Delivery by {destination.upper()} is paused: {outage['cause']}")
    except StoreUnavailable as outage:
        yield Finding(Level.FAIL, str(outage), "Start it, or correct ISOPTER_DATABASE_URL.")
    finally:
        db.close()


def _work(now: status.Status) -> Iterator[Finding]:
    if not now.workers:
        yield Finding(Level.WARN, "No worker is running.", "Start `isopter serve` or `isopter worker`.")
    elif now.oldest_pending_seconds > _SLOW_SECONDS:
        yield Finding(Level.WARN, f"{now.pending:,} eyes wait for assessment.", "Start more workers.")
    if stuck := now.held + now.parked_eyes + now.parked_deliveries:
        yield Finding(Level.WARN, f"Held or parked: {stuck:,}.", "`isopter parked list` gives each cause.")


def _broker(settings: Settings) -> Iterator[Finding]:
    if settings.broker_url is None:
        yield Finding(Level.OK, "None is set: `isopter serve` runs its own worker.")
        return
    try:
        with celery_app(settings.broker_url.get_secret_value()).connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            yield Finding(Level.OK, f"{connection.transport.driver_name} answers at {connection.host}.")
    except Exception as error:  # each transport has its own
        fix = "Start it, or correct ISOPTER_BROKER_URL. Nothing is lost meanwhile."
        yield Finding(Level.FAIL, f"It does not answer: {error}", fix)


def _fhir_server(settings: Settings) -> Iterator[Finding]:
    server = settings.section(WriteBackSettings)
    if server.fhir_url is None:
        yield Finding(Level.OK, "None is set: results are not written back.")
        yield from _unused("ISOPTER_FHIR_URL", server, settings.section(FollowSettings))
        return
    client = Client(server.model_copy(update={"fhir_timeout_seconds": _WAIT_SECONDS}))
    try:
        version = str(client.request("GET", "metadata", {"_summary": "true"}).get("fhirVersion"))
        # The metadata are open to all, so only a search shows that the credentials work.
        client.request("GET", "Patient", {"identifier": "urn:isopter:doctor|nobody"})
    except (Unavailable, Refused) as fault:
        fix = "ISOPTER_FHIR_URL and ISOPTER_FHIR_CA_FILE"
        if fault.status in (401, 403):
            fix = "ISOPTER_FHIR_TOKEN, or the SMART settings"
        yield Finding(Level.FAIL, f"{client.url}: {fault}", f"Check {fix}.")
        return
    finally:
        client.close()
    if version.startswith(("4.0", "4.3")):
        yield Finding(Level.OK, f"{client.url} speaks FHIR {version}, and answers a search for a patient.")
    else:
        yield Finding(Level.FAIL, f"{client.url} speaks FHIR {version}.", "Give the URL of its R4 endpoint.")
    if server.fhir_url.scheme == "http" and not is_loopback((server.fhir_url.host or "").strip("[]")):
        yield Finding(Level.WARN, "Results cross the network unencrypted.", "Use an https URL.")
    if not settings.authorities and not server.fhir_create_patients:
        text = "Patients from HL7, DICOM or tables will match no Patient there."
        yield Finding(Level.WARN, text, "Give each authority's identifier system in ISOPTER_AUTHORITIES.")


def _oru_receiver(settings: Settings) -> Iterator[Finding]:
    receiver = settings.section(OruSettings)
    if receiver.oru_host is None:
        yield Finding(Level.OK, "None is set: no results go out as HL7.")
        yield from _unused("ISOPTER_ORU_HOST", receiver)
        return
    place, tls = f"{receiver.oru_host}:{receiver.oru_port}", receiver.tls()
    try:
        with socket.create_connection((receiver.oru_host, receiver.oru_port), _WAIT_SECONDS) as connection:
            if tls:
                tls.wrap_socket(connection, server_hostname=receiver.oru_host).close()
    except OSError as fault:
        names = "ISOPTER_ORU_HOST and ISOPTER_ORU_PORT"
        names += ", and ISOPTER_ORU_TLS and ISOPTER_ORU_CA_FILE" if tls else ""
        yield Finding(Level.FAIL, f"{place}: {fault.strerror or fault}", f"Check {names}.")
        return
    yield Finding(Level.OK, f"{place} takes a connection{' with TLS' if tls else ''}. Nothing was sent.")
    if not tls and not is_loopback(receiver.oru_host):
        yield Finding(Level.WARN, "Results cross the network unencrypted.", "Unset ISOPTER_ORU_TLS.")


def _unused(needed: str, *sections: Section) -> Iterator[Finding]:
    if names := sorted(f"ISOPTER_{name.upper()}" for one in sections for name in one.model_fields_set):
        yield Finding(Level.WARN, f"Set, but of no effect: {', '.join(names)}.", f"Set {needed} too.")


def _silent_models(settings: Settings) -> Iterator[Finding]:
    if silent := settings.section(DeliverySettings).silent_models:
        yield Finding(Level.OK, f"Shown here, but not sent: {', '.join(sorted(silent))}.")


def _retention(settings: Settings) -> Iterator[Finding]:
    days = settings.section(Retention).retention_days
    kept = f"for {days:,} days, and cannot be replayed after that" if days else "for ever"
    yield Finding(Level.OK, f"Raw messages are kept {kept}.")


def _listeners(settings: Settings) -> Iterator[Finding]:
    security = settings.section(Security)
    security.context()
    security.check(settings.host)
    if is_loopback(settings.host):
        yield Finding(Level.OK, f"ISOPTER_HOST is {settings.host}: only this machine can connect.")
    elif missing := security.missing():
        yield Finding(Level.WARN, f"{settings.host} is open to the network.", f"Set {', '.join(missing)}.")
    else:
        yield Finding(Level.OK, "TLS, client certificates and the list of senders are in force.")


def _certificates(settings: Settings) -> Iterator[Finding]:
    security = settings.section(Security)
    server, receiver = settings.section(ServerSettings), settings.section(OruSettings)
    ours = server.fhir_client_certificate, receiver.oru_client_certificate
    for path in filter(None, [security.tls_cert, security.tls_client_ca, *ours]):
        end = expiry(path)
        days = (end - datetime.now(UTC)).days
        level = Level.FAIL if days < 0 else Level.WARN if days < _RENEW_DAYS else Level.OK
        text = f"{path} {'expired on' if days < 0 else 'is valid until'} {end:%Y-%m-%d}."
        yield Finding(level, text, "" if level is Level.OK else "Renew it, and restart the gateway.")
    if security.tls_key and security.tls_key.stat().st_mode & stat.S_IROTH:
        yield Finding(Level.WARN, f"Anyone can read {security.tls_key}.", f"chmod 600 {security.tls_key}")


def _sign_in(settings: Settings) -> Iterator[Finding]:
    if settings.admin_token and len(settings.admin_token.get_secret_value()) < tokens.STRONG_LENGTH:
        fix = f"Use {tokens.STRONG_LENGTH} or more random characters, or unset it to have one made."
        yield Finding(Level.WARN, "ISOPTER_ADMIN_TOKEN is short enough to guess.", fix)
    issuers = Issuers(settings.section(IssuerSettings))
    for keys in filter(None, [issuers.server, *issuers.clients.values()]):
        yield Finding(Level.OK, f"Public keys of {keys.issuer}: {len(keys.load())}.")


def _mappings(settings: Settings) -> Iterator[Finding]:
    if settings.mappings_dir:
        Readers(settings).of(Format.HL7)
        yield Finding(Level.OK, f"The files in {settings.mappings_dir} are valid.")


CHECKS: dict[str, Check] = {
    "data folder": _data_folder,
    "database": _database,
    "broker": _broker,
    "FHIR server": _fhir_server,
    "HL7 receiver": _oru_receiver,
    "silent models": _silent_models,
    "retention": _retention,
    "listeners": _listeners,
    "certificates": _certificates,
    "sign-in": _sign_in,
    "mappings": _mappings,
}
