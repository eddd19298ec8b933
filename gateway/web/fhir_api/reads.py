"""Reading and searching at /fhir."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from email.utils import format_datetime
from functools import partial
from hashlib import blake2b
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.formats.fhir.terms import ID, Json, instant, path_of
from gateway.record.identity import Authorities
from gateway.web.auth.access import Caller, Scope, guarded
from gateway.web.context import fhir_base, gateway_of
from gateway.web.fhir_api import executors
from gateway.web.fhir_api.capability import capability_statement
from gateway.web.fhir_api.providers import PROVIDERS
from gateway.web.fhir_api.providers.base import Found, Page, Provider
from gateway.web.fhir_api.query import Parameter, Query, Site, cursor, instants, read_query
from gateway.web.fhir_api.responses import FhirError, FhirResponse

Pairs = Sequence[tuple[str, str]]

_ID, _VERSION = re.compile(ID), re.compile("[0-9]{1,9}")
_NAMING = {"_id", "identifier", "patient", "patient.identifier", "subject", "subject.identifier"}
_SINCE = {"_since": Parameter("date", "since", lambda text, site: instants(f"ge{text}", site), "")}


async def metadata(request: Request) -> Response:
    return FhirResponse(capability_statement(_site(request).base))


async def search(request: Request, caller: Caller) -> Response:
    return await _search(request, caller, request.query_params.multi_items())


async def search_by_form(request: Request, caller: Caller) -> Response:
    """The same search, with the patient's number kept out of the URL and so out of a proxy's log."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    empty = not kind and request.headers.get("content-length", "0") == "0"
    if kind != "application/x-www-form-urlencoded" and not empty:
        raise FhirError(415, "not-supported", "Send the parameters as application/x-www-form-urlencoded.")
    form = [(name, str(value)) for name, value in (await request.form()).multi_items()]
    return await _search(request, caller, [*request.query_params.multi_items(), *form])


async def history(request: Request, caller: Caller) -> Response:
    return await executors.scan(partial(_history, request, caller))


def _history(request: Request, caller: Caller) -> Response:
    site, provider, id = _site(request), _provider(request), request.path_params.get("id")
    pairs = request.query_params.multi_items()
    query = read_query(pairs, _SINCE, (), site)
    if query.total:
        raise FhirError(400, "not-supported", "A history is not counted.")
    since = max((span.low for criterion in query.criteria for span in criterion.values), default=None)
    page = provider.history(site, id, since, query) if id is None or _ID.fullmatch(id) else Page([])
    if id is not None and not page.found and not (_ID.fullmatch(id) and provider.read_many(site, [id])):
        raise FhirError(404, "not-found", f"No {provider.kind} has this id.")
    entries = [_entry(site, found) | _as_written(found.resource) for found in page.found]
    _audit(caller, "fhir-history", provider, page.found)
    url = f"{site.base}/{provider.kind}/{f'{id}/' if id else ''}_history"
    return FhirResponse(_bundle("history", url, pairs, page, entries, _total_if_known(query, page)))


async def read(request: Request, caller: Caller) -> Response:
    site, provider = _site(request), _provider(request)
    if read_query(request.query_params.multi_items(), {}, (), site) != Query():
        raise FhirError(400, "not-supported", "A read takes no parameter but _format.")
    id, version = request.path_params["id"], request.path_params.get("version")
    found = await _existing(site, provider, id, version)
    _audit(caller, "fhir-read", provider, [found])
    response, meta = FhirResponse(found.resource), found.resource["meta"]
    tag = meta.get("versionId") or blake2b(response.body, digest_size=8).hexdigest()
    headers = {"ETag": f'W/"{tag}"'}
    if "lastUpdated" in meta:
        headers["Last-Modified"] = format_datetime(datetime.fromisoformat(meta["lastUpdated"]), usegmt=True)
    if (known := request.headers.get("if-none-match", "")) == "*" or f'"{tag}"' in known:
        return Response(status_code=304, headers=headers)
    response.headers.update(headers)
    return response


def _site(request: Request) -> Site:
    asked = request.query_params.get("_format") or request.headers.get("accept", "*")
    if "json" not in asked.lower() and "*" not in asked:
        raise FhirError(406, "not-supported", "Isopter answers in JSON alone: application/fhir+json.")
    gateway = gateway_of(request)
    return Site(gateway.db, Authorities(gateway.settings), gateway.settings.timezone, fhir_base(request))


def _provider(request: Request) -> Provider:
    if provider := PROVIDERS.get(request.path_params["kind"]):
        return provider
    raise FhirError(404, "not-supported", f"The types of resource here are {', '.join(PROVIDERS)}.")


async def _existing(site: Site, provider: Provider, id: str, version: str | None) -> Found:
    found = None
    if _ID.fullmatch(id) and version is None:
        found = await executors.read(site, provider, id)
    elif _ID.fullmatch(id) and version and _VERSION.fullmatch(version):
        read_version = partial(provider.read_version, site, id, int(version))
        found = await executors.look_up(site, provider, read_version)
    if found is None:
        raise FhirError(
            404, "not-found", f"No {provider.kind} has this id{' and version' if version else ''}."
        )
    return found


async def _search(request: Request, caller: Caller, pairs: Pairs) -> Response:
    site, provider = _site(request), _provider(request)
    answer = partial(_searchset, site, provider, caller, pairs)
    named = any(name in _NAMING and "," not in text and text[-1:] != "|" for name, text in pairs)
    return await (executors.look_up(site, provider, answer) if named else executors.scan(answer))


def _searchset(site: Site, provider: Provider, caller: Caller, pairs: Pairs) -> Response:
    includes = [f"{provider.kind}:{name}" for name in provider.includes]
    query = read_query(pairs, provider.parameters, includes, site)
    page = provider.search(site, query) if query.count else Page([])
    total = provider.count(site, query) if query.total else _total_if_known(query, page)
    included = _included(site, provider, query, page)
    entries = [
        _entry(site, found) | {"search": {"mode": mode}}
        for mode, some in (("match", page.found), ("include", included))
        for found in some
    ]
    _audit(caller, "fhir-search", provider, page.found, sorted({name for name, _ in pairs}))
    return FhirResponse(_bundle("searchset", f"{site.base}/{provider.kind}", pairs, page, entries, total))


def _included(site: Site, provider: Provider, query: Query, page: Page) -> list[Found]:
    wanted = defaultdict(set)
    for include in query.includes:
        element = provider.includes[include.partition(":")[2]]
        for found in page.found:
            kind, id = found.resource[element]["reference"].split("/")
            wanted[kind].add(id)
    return [found for kind, ids in wanted.items() for found in PROVIDERS[kind].read_many(site, sorted(ids))]


def _total_if_known(query: Query, page: Page) -> int | None:
    """A first page that is also the last holds every match."""
    return len(page.found) if query.cursor is None and page.next is None else None


def _entry(site: Site, found: Found) -> Json:
    return {"fullUrl": f"{site.base}/{path_of(found.resource)}", "resource": found.resource}


def _as_written(resource: Json) -> Json:
    return {
        "request": {"method": "PUT", "url": path_of(resource)},
        "response": {"status": "201 Created" if resource["meta"].get("versionId") == "1" else "200 OK"},
    }


def _bundle(type: str, url: str, pairs: Pairs, page: Page, entries: list[Json], total: int | None) -> Json:
    links = [{"relation": "self", "url": f"{url}?{urlencode(pairs)}" if pairs else url}]
    if page.next:
        onward = [*(pair for pair in pairs if pair[0] != "_cursor"), ("_cursor", cursor(page.next))]
        links.append({"relation": "next", "url": f"{url}?{urlencode(onward)}"})
    bundle: Json = {"resourceType": "Bundle", "type": type, "timestamp": instant(datetime.now(UTC))}
    if total is not None:
        bundle["total"] = total
    return bundle | {"link": links} | ({"entry": entries} if entries else {})


def _audit(
    caller: Caller, action: str, provider: Provider, shown: list[Found], names: Sequence[str] = ()
) -> None:
    """The names of the parameters are kept, and never their values."""
    patients = {found.patient_id for found in shown if found.patient_id}
    caller.audit(action, sorted(patients), " ".join([provider.kind, *names]))


ROUTES = [
    Route("/fhir/metadata", metadata),
    Route("/fhir/{kind}", guarded(Scope.READ, search)),
    Route("/fhir/{kind}/_search", guarded(Scope.READ, search_by_form), methods=["POST"]),
    Route("/fhir/{kind}/_history", guarded(Scope.READ, history)),
    Route("/fhir/{kind}/{id}", guarded(Scope.READ, read)),
    Route("/fhir/{kind}/{id}/_history", guarded(Scope.READ, history)),
    Route("/fhir/{kind}/{id}/_history/{version}", guarded(Scope.READ, read)),
]
