"""Prometheus metrics. Every label has a fixed set of values, so no message's text can reach one."""

import collections
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gateway.monitoring import quality
from gateway.record.messages import Arrival, Format, Receipt, State
from gateway.runtime.security import Security, expiry
from gateway.settings import Settings
from gateway.store.database import Database
from gateway.store.status import status
from gateway.store.traffic import senders

_DUPLICATE = "duplicate"
_PROCESS = CollectorRegistry()
ProcessCollector(registry=_PROCESS)
_MESSAGES = Counter(
    "isopter_messages", "Messages stored by this gateway.", ["format", "state"], registry=_PROCESS
)
REFUSALS = Counter("isopter_access_refusals", "HTTP requests refused access.", ["status"], registry=_PROCESS)
# A series that first appears at 1 shows no increase, and so would raise no alert.
for _format in Format:
    for _state in State.READ, State.SKIPPED, State.HELD, _DUPLICATE:
        _MESSAGES.labels(_format, _state)
for _status in 401, 403, 429:
    REFUSALS.labels(_status)


def count_arrivals(stored: Iterable[tuple[Arrival, Receipt]]) -> None:
    kinds = (
        (arrival.format, _DUPLICATE if receipt.duplicate else arrival.reading.state)
        for arrival, receipt in stored
    )
    for labels, count in collections.Counter(kinds).items():
        _MESSAGES.labels(*labels).inc(count)


def exposition(db: Database, settings: Settings) -> bytes:
    return generate_latest(_Scrape(db, settings.section(Security)))


class _Scrape(Collector):
    def __init__(self, db: Database, security: Security) -> None:
        self._db, self._security = db, security

    def collect(self) -> Iterator[Metric]:
        yield from _PROCESS.collect()
        now = status(self._db)
        yield _by_work(
            "isopter_waiting",
            "Unfinished work, parked work included.",
            eye=now.pending,
            delivery=now.undelivered,
        )
        yield _by_work(
            "isopter_parked",
            "Work that waits for a person.",
            message=now.held,
            eye=now.parked_eyes,
            delivery=now.parked_deliveries,
        )
        yield _by_work(
            "isopter_oldest_seconds",
            "The age of the oldest held message, waiting eye and waiting delivery.",
            message=now.oldest_held_seconds,
            eye=now.oldest_pending_seconds,
            delivery=now.oldest_undelivered_seconds,
        )
        yield GaugeMetricFamily("isopter_workers", "Workers with a recent heartbeat.", len(now.workers))
        bundles = len({worker.bundle for worker in now.workers})
        yield GaugeMetricFamily(
            "isopter_bundles_in_use", "Different model bundles among the workers.", bundles
        )
        quiet = sum(sender.quiet for sender in senders(self._db))
        yield GaugeMetricFamily("isopter_quiet_senders", "Senders silent for longer than usual.", quiet)
        yield from quality.gauges(self._db)
        if certificate := self._security.tls_cert:
            text = "When the gateway's certificate expires."
            yield GaugeMetricFamily(
                "isopter_certificate_expiry_timestamp_seconds", text, expiry(certificate).timestamp()
            )


def _by_work(name: str, text: str, **values: float) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, text, labels=["work"])
    for work, value in values.items():
        gauge.add_metric([work], value)
    return gauge
