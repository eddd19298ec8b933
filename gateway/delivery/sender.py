"""What every destination for results has in common."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from pydantic import field_validator

from gateway.record.results import Destination
from gateway.settings import Section
from gateway.store.outbox import Attempt
from ml.results import Model


class DeliverySettings(Section):
    # These run, and show in the console and at /fhir, but nothing of theirs is sent anywhere.
    silent_models: frozenset[Model] = frozenset()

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


class Due(NamedTuple):
    eye_id: str
    remote: Any  # as its last delivery left it
    revisions: int  # new results and resends since then


class Sender(Protocol):
    destination: Destination
    target: str  # where results go and in what form; when this changes, all are sent again
    connections: int

    def send(self, due: Sequence[Due]) -> Iterator[tuple[str, Attempt]]:
        """Send each eye's newest result. Raises Unavailable, after yielding what it had settled."""
