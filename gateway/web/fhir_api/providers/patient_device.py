"""Patient and Device: who results are about, and which models made them."""

from datetime import date
from typing import ClassVar

from gateway.formats.fhir import resources
from gateway.formats.fhir.risk_assessment import device_id
from gateway.formats.fhir.terms import instant
from gateway.store import search
from gateway.store.search import Span
from gateway.web.fhir_api import search_values
from gateway.web.fhir_api.providers.base import Found, Page, Provider
from gateway.web.fhir_api.query import (
    ID,
    OWN_IDENTIFIER,
    PATIENT_IDENTIFIER,
    Parameter,
    Query,
    Site,
    coded,
    days,
    instants,
)

_LONGEST_NAME = 100


def _seconds(text: str, site: Site) -> list[Span]:
    return [Span(*(end and end.timestamp() for end in span)) for span in instants(text, site)]


def _name(field: str, about: str, sorts: type | None = None) -> Parameter:
    def start(text: str, _: Site) -> list[str]:
        if len(text) > _LONGEST_NAME:
            raise ValueError(f"at most {_LONGEST_NAME} characters")
        return [search_values.unescape(text)]

    return Parameter("string", field, start, about, sorts=sorts)


class Patients(Provider):
    kind = "Patient"
    parameters: ClassVar = {
        "_id": ID,
        "_lastUpdated": Parameter("date", "changed", _seconds, "When the record last changed", sorts=float),
        "identifier": PATIENT_IDENTIFIER,
        "name": _name("name", "How the family or given name starts"),
        "family": _name("family", "How the family name starts", str),
        "given": _name("given", "How the given name starts"),
        "birthdate": Parameter("date", "birth_date", days, "The date of birth", sorts=date),
        "gender": coded(
            "sex",
            {
                ("http://hl7.org/fhir/administrative-gender", name): sex
                for sex, name in resources.GENDERS.items()
            },
            "The sex, as it was sent",
        ),
        "active": coded("active", {(None, "true"): True, (None, "false"): False}, "false once merged away"),
    }

    def search(self, site: Site, query: Query) -> Page:
        after = query.after(*query.order_types, str)
        rows = search.registered(site.db, query.criteria, query.order, after, query.count + 1)
        found = []
        for row in rows[: query.count]:
            resource = resources.patient(row.who, row.person, site.authorities, row.merged_into)
            found.append(Found(resource | {"meta": {"lastUpdated": instant(row.changed)}}, resource["id"]))
        return Page(found, rows[-2].key if len(rows) > query.count else None)

    def count(self, site: Site, query: Query) -> int:
        return search.count_patients(site.db, query.criteria)


class Devices(Provider):
    kind = "Device"
    profile = "model-bundle"
    parameters: ClassVar = {"_id": ID, "identifier": OWN_IDENTIFIER}

    def search(self, site: Site, query: Query) -> Page:
        (after,) = query.after(str) or ("",)
        bundles = [bundle for bundle in self._matching(site, query) if bundle > after]
        found = [Found(resources.device(bundle), None) for bundle in bundles[: query.count]]
        return Page(found, (bundles[query.count - 1],) if len(bundles) > query.count else None)

    def count(self, site: Site, query: Query) -> int:
        return len(self._matching(site, query))

    def _matching(self, site: Site, query: Query) -> list[str]:
        used = sorted(search.bundles_used(site.db))
        return [b for b in used if all((device_id(b) in c.values) != c.negated for c in query.criteria)]
