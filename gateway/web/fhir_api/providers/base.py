"""What the API asks of each type of resource."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import ClassVar, NamedTuple

from gateway.formats.fhir.terms import Json
from gateway.store.search import Criterion, Key
from gateway.web.fhir_api.query import Parameter, Query, Site
from gateway.web.fhir_api.responses import FhirError


class Found(NamedTuple):
    resource: Json
    patient_id: str | None  # whose data it shows, for the audit log


class Page(NamedTuple):
    found: list[Found]
    next: Key | None = None  # where the next page starts


class Provider(ABC):
    kind: str
    profile: str | None = None
    versioned = False
    quick = False  # an index finds one patient's resources, so a lookup needs no thread
    parameters: ClassVar[Mapping[str, Parameter]]
    includes: ClassVar[Mapping[str, str]] = {}  # a search parameter -> the element that it follows

    @abstractmethod
    def search(self, site: Site, query: Query) -> Page: ...

    @abstractmethod
    def count(self, site: Site, query: Query) -> int: ...

    def read_many(self, site: Site, ids: Sequence[str]) -> list[Found]:
        return self.search(site, Query([Criterion("id", ids)], count=len(ids))).found

    def read_version(self, site: Site, id: str, number: int) -> Found | None:
        return None

    def history(self, site: Site, id: str | None, since: datetime | None, query: Query) -> Page:
        """Where no earlier version is kept, a resource's history is its present."""
        if id is None:
            raise FhirError(404, "not-supported", f"{self.kind} keeps no history. Search by _lastUpdated.")
        found = self.read_many(site, [id])
        updated = found[0].resource["meta"].get("lastUpdated") if found else None
        return Page([] if since and updated and datetime.fromisoformat(updated) < since else found)
