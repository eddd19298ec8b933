"""FHIR files as messages (a resource, a Bundle, a list or NDJSON), and references between the files."""

import mmap
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw

from gateway.formats.adapter import Messages
from gateway.formats.fhir import SUFFIXES
from gateway.formats.fhir.incoming import observations
from gateway.formats.fhir.incoming.entries import TAKEN, Bundle, BundleEntry
from gateway.formats.fhir.incoming.envelope import FILES, GROUP_OF, Request, ResolvedResource, Write, pack
from gateway.formats.fhir.incoming.parsing import MAX_ENTRIES, Fault, Resource, decode
from gateway.formats.fhir.incoming.references import located
from gateway.formats.fhir.reader import IncomingMessage
from gateway.settings import Settings

_TEXT = re.compile(rb"\S")
# A larger Bundle is an export, and goes in entry by entry.
_WHOLE_BUNDLE_BYTES = 2**21


class _Span(NamedTuple):
    path: Path
    start: int
    length: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


def read(path: Path, settings: Settings) -> Messages:
    """What a message refers to is sought in its own file, then in the folder's others, and packed in."""
    sources = _FolderSources(path, settings.max_message_bytes)
    for where, original in _split(path, settings.max_message_bytes):
        message = IncomingMessage(settings, Request(), original, sources)
        yield where, pack(message.first_line(), original), message.reading()


def _split(path: Path, limit: int) -> Iterator[tuple[str, bytes]]:
    """A message that is over the limit is cut off just past it, for the reader to refuse."""
    deletes = []
    for where, span, _ in _spans(path, whole_up_to=limit):
        if span.length:
            yield where, span._replace(length=min(span.length, limit + 1)).read()
        else:
            deletes.append(where)
    if deletes:
        raise Fault(
            "not-supported", f"{len(deletes):,} deletes, from {deletes[0]} on, cannot be applied from a file"
        )


def _spans(path: Path, whole_up_to: int) -> Iterator[tuple[str, _Span, str | None]]:
    """Where each resource lies, and its full URL if it has one."""
    size = path.stat().st_size
    if not size:
        return
    with path.open("rb") as file:
        # The map closes itself once no slice of it is left.
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = len(BOM_UTF8) if data[:3] == BOM_UTF8 else 0
    try:
        listed = _listed(memoryview(data)[start:], whole_up_to)
    except (Fault, RecursionError):
        listed = None
        if path.suffix.lower() != ".json" or _starts_with_a_whole_line(data, start):
            yield from _lines(path, data, start)
            return
    if listed is None:
        yield "", _Span(path, start, size - start), None
        return
    for index, entry in enumerate(listed, 1):
        if entry.resource:
            start = data.find(entry.resource, start)
            yield f"entry {index}", _Span(path, start, len(entry.resource)), entry.full_url
        elif entry.request:
            yield f"entry {index}", _Span(path, start, 0), None


def _listed(text: memoryview, whole_up_to: int) -> list[BundleEntry] | None:
    """None, if the file is one message."""
    if bytes(text[:64]).lstrip().startswith(b"["):
        return [BundleEntry(raw) for raw in decode(text, list[Raw])]
    bundle = decode(text, Bundle)
    if bundle.resource_type != "Bundle":
        return None
    entries = decode(bundle.entry, list[BundleEntry])
    small = len(text) <= min(whole_up_to, _WHOLE_BUNDLE_BYTES) and len(entries) <= MAX_ENTRIES
    return None if small or (whole_up_to and bundle.type == "transaction") else entries


def _starts_with_a_whole_line(data: mmap.mmap, start: int) -> bool:
    with suppress(Fault, RecursionError):
        return bool(decode(memoryview(data)[start : max(data.find(b"\n"), 0)], Bundle))
    return False


def _lines(path: Path, data: mmap.mmap, start: int) -> Iterator[tuple[str, _Span, None]]:
    number = released = 0
    while start < len(data):
        end = data.find(b"\n", start) + 1 or len(data)
        number += 1
        if _TEXT.search(data, start, end):
            yield f"line {number}", _Span(path, start, end - start), None
        start = end
        if start - released > 2**24:
            # Pages that were read would otherwise count as this process's memory.
            data.madvise(mmap.MADV_DONTNEED)
            released = start


class _FolderSources:
    """The resources of a file, and failing that of the files beside it, as in a bulk export."""

    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = path, limit
        self.find = lru_cache(maxsize=1024)(self._find)

    def write(self, address: str, digest: bytes, stated: datetime | None) -> Write:
        return Write(stated)

    def _find(self, address: str) -> ResolvedResource | None:
        spans = self._spans_of(address)
        own = [span for span in spans if span.path == self._path]
        resources = [Resource(span.read()) for span in own or spans]
        newest = max(
            resources, key=lambda r: r.last_updated.timestamp() if r.last_updated else 0, default=None
        )
        if newest is None:
            return None
        content = newest.without("text")
        for other in resources:
            rival = other.last_updated in (None, newest.last_updated) and other is not newest
            if rival and decode(other.without("text"), object) != decode(content, object):
                # Files from two sources share the folder, and either could be meant.
                return None
        path = f"{newest.kind}/{newest.id or newest.digest.hex()}"
        return ResolvedResource(Raw(content), FILES + path, newest.last_updated)

    def _spans_of(self, address: str) -> list[_Span]:
        folder = self._path.parent
        changed = folder.stat().st_mtime_ns
        index, times = _index(folder, changed, _index_name(address), self._limit)
        read = {self._path, *(span.path for span in index.get(address, ()))}
        if any(path.stat().st_mtime_ns != times[path] for path in read & times.keys()):
            _index.cache_clear()
            index, _ = _index(folder, changed, _index_name(address), self._limit)
        return index.get(address, [])


def _index_name(address: str) -> str:
    """Each type of resource has an index of its own, since most exports need only their Patients'."""
    place = located(address)
    return GROUP_OF if address.startswith(GROUP_OF) else place[1].partition("/")[0] if place else "urn"


@lru_cache(maxsize=8)
def _index(
    folder: Path, changed: int, name: str, limit: int
) -> tuple[dict[str, list[_Span]], dict[Path, int]]:
    """Shared by the folder's files, so that a thousand of them do not each read all the others."""
    index, times = defaultdict(list), {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() not in SUFFIXES or not path.is_file():
            continue
        with suppress(OSError), path.open("rb") as file:
            times[path] = path.stat().st_mtime_ns
            for _, span, full_url in _spans(path, whole_up_to=0):
                file.seek(span.start)
                for address in _addresses(file.read(span.length), full_url) if span.length <= limit else ():
                    if _index_name(address) == name:
                        index[address].append(span)
    return dict(index), times


def _addresses(text: bytes, full_url: str | None) -> set[str]:
    addresses = {full_url} if full_url else set()
    try:
        resource = Resource(text)
        if resource.id:
            addresses.add(f"{FILES}{resource.kind}/{resource.id}")
        if b'"result"' in text or b'"hasMember"' in text:
            members = [located(reference, FILES) for reference in observations.member_references(resource)]
            addresses |= {GROUP_OF + "".join(place) for place in members if place}
    except (Fault, RecursionError):
        return set()
    return addresses if resource.kind in TAKEN else set()
