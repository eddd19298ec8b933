"""The CapabilityStatement, written from what the API really serves."""

from importlib.metadata import version

from gateway.fhir.incoming.entries import TAKEN
from gateway.fhir.shelves import SHELVES
from gateway.fhir.shelves.shelf import Shelf
from gateway.fhir.terms import DEFINITIONS, FHIR_JSON, Json, narrative


def capability_statement(base: str) -> Json:
    served = {kind: _served(shelf) for kind, shelf in SHELVES.items()}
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


def _served(shelf: Shelf) -> Json:
    interactions = ["read", "search-type", "history-instance"]
    resource: Json = {
        "type": shelf.kind,
        "interaction": [
            {"code": code} for code in interactions + ["vread", "history-type"] * shelf.versioned
        ],
        "versioning": "versioned" if shelf.versioned else "no-version",
        "readHistory": shelf.versioned,
        "conditionalRead": "not-match",
        "searchParam": [
            {"name": name, "type": parameter.type, "documentation": f"{parameter.about}."}
            for name, parameter in shelf.parameters.items()
            if "." not in name
        ],
    }
    if shelf.profile:
        resource["profile"] = f"{DEFINITIONS}/{shelf.profile}"
    if shelf.includes:
        resource["searchInclude"] = [f"{shelf.kind}:{name}" for name in shelf.includes]
    return resource
