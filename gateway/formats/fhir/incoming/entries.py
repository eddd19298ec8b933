"""A message as a list of entries: one resource, the lines of NDJSON, or the entries of a Bundle."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass, field
from itertools import islice
from urllib.parse import parse_qsl

from msgspec import Raw, Struct
from msgspec import field as field_named

from gateway.formats.fhir.incoming.envelope import Request, Route, Withdrawals
from gateway.formats.fhir.incoming.parsing import MAX_ENTRIES, Fault, Resource, check_shape, decode
from gateway.formats.fhir.incoming.references import located
from gateway.formats.fhir.terms import ID
from gateway.record.facts import Fact
from gateway.record.identity import PatientId
from gateway.record.messages import Problem

TAKEN = "Observation", "DiagnosticReport", "Patient", "Procedure", "BodyStructure", "Device"
_URL = re.compile(rf"(?:https?://[^?]*?/|/)?([A-Z][A-Za-z]+)(?:/({ID})(?:/_history/{ID})?)?(?:\?(.*))?")
_LINE = re.compile(rb"\S[^\n]*")


@dataclass(eq=False)
class Entry:
    where: str
    method: str = ""  # none, for a resource that is merely listed
    kind: str = ""
    id: str | None = None  # as the request's URL gives it
    resource: Resource | None = None
    full_url: str | None = None
    # What reading it came to.
    problem: Problem | None = None
    skipped: str = ""
    facts: list[Fact] = field(default_factory=list)
    patient: PatientId | None = None
    address: str | None = None  # under which it is stored
    filed: Withdrawals = field(default_factory=list)

    def refuse(self, fault: Fault) -> None:
        self.problem = Problem(".".join(filter(None, (self.where, fault.where))), str(fault), fault.code)


class _Request(Struct, gc=False):
    method: str
    url: str


class BundleEntry(Struct, rename="camel", gc=False):
    resource: Raw = Raw()
    full_url: str | None = None
    request: _Request | None = None


class Bundle(Struct, rename="camel"):
    resource_type: str
    # Any resource is first read as a Bundle, and a Device's type is not a string.
    any_type: object = field_named(default="", name="type")
    entry: Raw = Raw(b"[]")

    @property
    def type(self) -> str:
        return self.any_type if isinstance(self.any_type, str) else ""


def entries_of(request: Request, original: bytes) -> tuple[str, list[Entry]]:
    """The type of the Bundle, if it is one, and the entries."""
    check_shape(original)
    text = memoryview(original)[len(BOM_UTF8) if original.startswith(BOM_UTF8) else 0 :]
    if request.method == "DELETE":
        return "", [_entry(request, "", BundleEntry(request=_Request(request.method, request.url)))]
    if request.ndjson:
        lines = list(islice(_LINE.finditer(text), MAX_ENTRIES + 1))
        _check_count(len(lines))
        entries, number, counted, skip = [], 1, 0, len(original) - len(text)
        for start, end in (line.span() for line in lines):
            number, counted = number + original.count(b"\n", counted, start + skip), start + skip
            entries.append(_entry(request, f"line {number}", BundleEntry(Raw(text[start:end]))))
        return "batch", entries
    bundle = decode(text, Bundle) if not request.url else None
    if bundle is None or bundle.resource_type != "Bundle":
        asked = _Request(request.method, request.url) if request.url else None
        return "", [_entry(request, "", BundleEntry(Raw(text), request=asked))]
    listed = decode(bundle.entry, list[BundleEntry], "Bundle.entry")
    _check_count(len(listed))
    if not bundle.type:
        raise Fault("required", "the Bundle has no type", "Bundle.type")
    return bundle.type[:20], [_entry(request, f"Bundle.entry[{n}]", one) for n, one in enumerate(listed)]


def _check_count(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise Fault("too-long", f"the message has over {MAX_ENTRIES:,} entries: send it in parts")


def _entry(request: Request, where: str, listed: BundleEntry) -> Entry:
    entry = Entry(where, listed.request.method.upper() if listed.request else "", full_url=listed.full_url)
    try:
        if entry.method not in ("", "POST", "PUT", "DELETE"):
            raise Fault("not-supported", "only POST, PUT and DELETE are taken in a Bundle", "request.method")
        url = _URL.fullmatch(listed.request.url[:2000]) if listed.request else None
        if entry.method and url is None:
            raise Fault("structure", "the URL must be Type, Type/id or Type?identifier=...", "request.url")
        if url:
            entry.kind, entry.id = url[1], url[2] if entry.method != "POST" else None
        if entry.method == "DELETE":
            entry.where = where or entry.kind
            if entry.id is None or request.route is Route.FILE:
                raise Fault("not-supported", "delete by id over HTTP, or send the status entered-in-error")
        else:
            _attach_resource(entry, request, listed, url[3] if url and entry.method == "PUT" else None)
    except Fault as fault:
        entry.refuse(fault)
    return entry


def _attach_resource(entry: Entry, request: Request, listed: BundleEntry, condition: str | None) -> None:
    if not listed.resource:
        raise Fault("structure", "there is no resource")
    # A Bundle that merely lists resources may come from any server, and says which in its full URLs.
    foreign = request.route is Route.DIRECT and not entry.method and located(listed.full_url or "")
    resource = Resource(listed.resource, foreign[0] if foreign else request.base)
    entry.where = f"{entry.where}.resource" if entry.where.startswith("Bundle") else entry.where
    entry.where = resource.where = entry.where or resource.kind
    if entry.kind not in ("", resource.kind):
        raise Fault("structure", f"a {resource.kind} was sent to the URL of {entry.kind}")
    if entry.method == "PUT" and not (entry.id or condition):
        raise Fault("structure", "a PUT needs an id or a condition in its URL")
    if not entry.id and condition and resource.kind != "Patient" and not _is_selective(condition):
        raise Fault("structure", "the condition in the URL would match every patient's: give it a value")
    if entry.id and resource.id not in (None, entry.id):
        raise Fault("structure", "the id in the resource is not the one in the URL", "id")
    if resource.id is not None and not re.fullmatch(ID, resource.id):
        raise Fault("structure", "an id is up to 64 letters, digits, hyphens and points", "id")
    entry.kind, entry.resource = resource.kind, resource
    resource.id, resource.condition = entry.id or resource.id, condition

    # A POST ignores the id that it is sent, since a template's id would make every exam replace the last.
    lasting = {
        Route.DIRECT: entry.id or request.ndjson,
        Route.SERVER: True,
        Route.FILE: resource.last_updated,
    }[request.route]
    if resource.id and (lasting or request.route is Route.FILE):
        resource.address = f"{resource.base}{resource.kind}/{resource.id}"
        resource.name = resource.address if lasting else None


def _is_selective(condition: str) -> bool:
    """Under `identifier=system|`, as from a sender's empty field, each exam would replace the last."""
    values = [value for name, value in parse_qsl(condition, True) if name not in ("_format", "_pretty")]
    return bool(values) and all(value.rpartition("|")[2].strip() for value in values)
