"""Prometheus metrics. Every label has a fixed set of values, so no message's text can reach one."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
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
        waiting = {"eye": now.pending, "delivery": now.undelivered}
        yield _by("work", "isopter_waiting", "Unfinished work, parked work included.", waiting)
        parked = {"message": now.held, "eye": now.parked_eyes, "delivery": now.parked_deliveries}
        yield _by("work", "isopter_parked", "Work that waits for a person.", parked)
        ages = {
            "message": now.oldest_held_seconds,
            "eye": now.oldest_pending_seconds,
            "delivery": now.oldest_undelivered_seconds,
        }
        text = "The age of the oldest held message, waiting eye and waiting delivery."
        yield _by("work", "isopter_oldest_seconds", text, ages)
        yield Gauge("isopter_workers", "Workers with a recent heartbeat.", len(now.workers))
        bundles = len({worker.bundle for worker in now.workers})
        yield Gauge("isopter_bundles_in_use", "Different model bundles among the workers.", bundles)
        quiet = sum(sender.quiet for sender in senders(self._db))
        yield Gauge("isopter_quiet_senders", "Senders silent for longer than usual.", quiet)
        yield from model_gauges(self._db)
        if certificate := self._security.tls_cert:
            text, end = "When the gateway's certificate expires.", expiry(certificate)
            yield Gauge("isopter_certificate_expiry_timestamp_seconds", text, end.timestamp())


def model_gauges(db: Database) -> Iterator[Gauge]:
    if (found := quality.latest(db)) is None:
        return
    made = found.made.timestamp()
    yield Gauge("isopter_model_scored_timestamp_seconds", "When the models were last scored", made)
    for name, text, attribute in (
        ("scored_eyes", "Eyes with a scored prediction", "eyes"),
        ("error_db", "Mean absolute error", "error"),
        ("baseline_error_db", "The plain baseline's error", "baseline"),
        ("coverage_ratio", "Share inside the 90% interval", "coverage"),
    ):
        gauge = Gauge(f"isopter_model_{name}", text, labels=["target", "horizon"])
        for accuracy in found.accuracy:
            gauge.add_metric([accuracy.target, accuracy.horizon], getattr(accuracy, attribute))
        yield gauge
    for name, text, attribute in (
        ("risk_cases", "Risks with a known outcome", "whole.cases"),
        ("risk_predicted_ratio", "Mean predicted risk", "whole.predicted"),
        ("risk_observed_ratio", "Observed share", "whole.observed"),
        ("risk_brier", "Brier score", "brier"),
    ):
        values = {str(risk.event): attrgetter(attribute)(risk) for risk in found.calibration}
        yield _by("event", f"isopter_model_{name}", text, values)
    shifts = {drift.input: drift.shift for drift in found.drift}
    yield _by("input", "isopter_model_input_shift_sds", "Recent mean less earlier, in SDs", shifts)
    unusual = found.unusual / max(found.eyes, 1)
    yield Gauge("isopter_model_unusual_input_ratio", "Share of eyes unlike the training data", unusual)


def _by(label: str, name: str, text: str, values: Mapping[str, float]) -> Gauge:
    gauge = Gauge(name, text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
