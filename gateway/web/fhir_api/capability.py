"""The CapabilityStatement, written from what the API really serves."""

from importlib.metadata import version

from gateway.formats.fhir.incoming.entries import TAKEN
from gateway.formats.fhir.terms import DEFINITIONS, FHIR_JSON, Json, narrative
from gateway.web.fhir_api.providers import PROVIDERS
from gateway.web.fhir_api.providers.base import Provider


def capability_statement(base: str) -> Json:
    served = {kind: _served(provider) for kind, provider in PROVIDERS.items()}
    for kind in TAKEN:
        resource = served.setdefault(kind, {"type": kind, "interaction": [{"code": "read"}]})
        resource["interaction"] += [{"code": code} for code in ("create", "update", "delete")]
        resource |= {"updateCreate": True, "conditionalCreate": False, "conditionalUpdate": True}
        resource["conditionalDelete"] = "not-supported"
    about = "Isopter takes visual fields and OCT results, and serves each eye's glaucoma risk."
    return {
        "resourceType": "CapabilityStatement",
        "text": narrative(about),
        "name": "Isopter",
        "status": "active",
        "date": "2027-01-02",
        "kind": "instance",
        "software": {"name": "Isopter", "version": version("isopter")},
        "implementation": {"description": about, "url": base},
        "fhirVersion": "4.0.1",
        "format": [FHIR_JSON, "application/fhir+ndjson"],
        "rest": [
            {
                "mode": "server",
                "security": {"description": "All but this page needs `Authorization: Bearer TOKEN`."},
                "resource": list(served.values()),
                "interaction": [{"code": "transaction"}, {"code": "batch"}],
            }
        ],
    }


def _served(provider: Provider) -> Json:
    interactions = ["read", "search-type", "history-instance"]
    resource: Json = {
        "type": provider.kind,
        "interaction": [
            {"code": code} for code in interactions + ["vread", "history-type"] * provider.versioned
        ],
        "versioning": "versioned" if provider.versioned else "no-version",
        "readHistory": provider.versioned,
        "conditionalRead": "not-match",
        "searchParam": [
            {"name": name, "type": parameter.type, "documentation": f"{parameter.about}."}
            for name, parameter in provider.parameters.items()
            if "." not in name
        ],
    }
    if provider.profile:
        resource["profile"] = f"{DEFINITIONS}/{provider.profile}"
    if provider.includes:
        resource["searchInclude"] = [f"{provider.kind}:{name}" for name in provider.includes]
    return resource
