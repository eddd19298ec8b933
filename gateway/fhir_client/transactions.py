"""Reading and writing many resources in one request, each write tied to the version that it replaces."""

import re
from collections.abc import Collection

from gateway.fhir_client.client import Client, Refused
from gateway.formats.fhir.terms import Json
from gateway.runtime.outbound import Unavailable

CONFLICTS = (409, 412)  # HAPI answers 409 where FHIR says 412
# Two ways to say "only if it does not exist". HAPI ignores the standard one, but takes version 0.
VERSION_ZERO, NONE_MATCH = {"ifMatch": 'W/"0"'}, {"ifNoneMatch": "*"}
DELETED: Json = {}


def put(reference: str, resource: Json, version: str | None, only_new: Json) -> Json:
    """A Bundle's entry. With no version it must be new; with an empty one it is written regardless."""
    guard = only_new if version is None else {"ifMatch": f'W/"{version}"'} if version else {}
    return {"resource": resource, "request": {"method": "PUT", "url": reference} | guard}


def bundle(client: Client, type: str, entries: list[Json]) -> Json:
    named = [
        {"fullUrl": f"{client.url}/{entry['request']['url']}"} | entry if "resource" in entry else entry
        for entry in entries
    ]
    return {"resourceType": "Bundle", "type": type, "entry": named}


def write(client: Client, entries: list[Json]) -> dict[str, str]:
    """All or none. Returns the new version of each resource."""
    versions = {}
    for entry, answer in zip(entries, _post(client, "transaction", entries), strict=True):
        response = answer.get("response", {})
        _check(response)
        named = re.search(r"/_history/([^/]+)$", response.get("location", ""))
        etag = response.get("etag", "").removeprefix("W/").strip('"')
        versions[entry["request"]["url"]] = etag or (named[1] if named else "")
    return versions


def read(client: Client, references: Collection[str]) -> dict[str, Json]:
    """Those that exist, and DELETED for those that once did."""
    entries = [{"request": {"method": "GET", "url": reference}} for reference in references]
    found = {}
    for reference, answer in zip(references, _post(client, "batch", entries), strict=True):
        response = answer.get("response", {})
        if _status(response) == 410:
            found[reference] = DELETED
        elif _status(response) != 404:
            _check(response)
            found[reference] = answer["resource"]
    return found


def version_of(resource: Json) -> str:
    return str(resource.get("meta", {}).get("versionId", ""))


def _post(client: Client, type: str, entries: list[Json]) -> list[Json]:
    if not entries:
        return []
    prefer = {"Prefer": "return=minimal"} if type == "transaction" else {}
    answer = client.request("POST", resource=bundle(client, type, entries), headers=prefer)
    answers: list[Json] = answer.get("entry", [])
    if answer.get("type") != f"{type}-response" or len(answers) != len(entries):
        raise Unavailable(f"the FHIR server did not answer each entry of a {type}")
    return answers


def _status(response: Json) -> int:
    code = str(response.get("status", ""))[:3]
    return int(code) if code.isdecimal() else 500


def _check(response: Json) -> None:
    status = _status(response)
    if status in (401, 403, 408, 429) or status >= 500:
        raise Unavailable(f"the FHIR server answered {status} to an entry", None, status)
    if status >= 300:
        raise Refused(status, response.get("outcome", {}))
