"""Searches for the FHIR API. Each page starts after the key of the last, so its cost never grows."""

from gateway.store.search.criteria import Criterion, Identifier, Key, Order, Span
from gateway.store.search.parts import Hit, bundles_used, count_eye_parts, eye_parts, history, version
from gateway.store.search.records import count_patients, received, registered, visits

__all__ = [
    "Criterion",
    "Hit",
    "Identifier",
    "Key",
    "Order",
    "Span",
    "bundles_used",
    "count_eye_parts",
    "count_patients",
    "eye_parts",
    "history",
    "received",
    "registered",
    "version",
    "visits",
]
