"""Following references: to a contained resource, to another in the message, or to one outside it."""

import re
from collections import defaultdict

from msgspec import Raw

from gateway.formats.fhir.incoming.envelope import FILES, ResolvedResource, Sources
from gateway.formats.fhir.incoming.parsing import MAX_ENTRIES, Fault, Resource, decode
from gateway.formats.fhir.terms import ID

_ADDRESS = re.compile(
    rf"(https?://[^?#\x00-\x20]{{1,400}}/|{FILES})?([A-Z][A-Za-z]{{1,40}}/{ID})(?:/_history/{ID})?"
)


class Unresolved(Fault):
    """What a reference names is nowhere to be found, for now."""


class Deleted(Fault):
    """What a reference names has been deleted."""


def located(reference: str, base: str = "") -> tuple[str, str] | None:
    """A reference's base, and its `Type/id`."""
    match = _ADDRESS.fullmatch(reference)
    return (match[1] or base, match[2]) if match else None


class References:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.found: dict[str, ResolvedResource] = {}
        self._inside: dict[str, list[Resource]] = defaultdict(list)
        self._outside: dict[str, Resource | None] = {}
        self._contained: dict[Resource, dict[str | None, Resource]] = {}

    def add(self, resource: Resource, *urls: str | None) -> None:
        for url in filter(None, set(urls)):
            self._inside[url].append(resource)

    def nearby(self, origin: Resource, reference: str) -> Resource | None:
        """What a reference names within the message."""
        if reference.startswith("#"):
            return self._within(origin.container or origin).get(reference[1:])
        base, path = located(reference, origin.base) or ("", reference)
        named = self._inside.get(base + path) or (self._inside.get(path, []) if base == origin.base else [])
        newest = max(
            named, key=lambda one: one.last_updated.timestamp() if one.last_updated else 0, default=None
        )
        for other in named:
            if newest and other.last_updated in (None, newest.last_updated) and other.digest != newest.digest:
                raise Fault("multiple-matches", f"the message holds two different resources as {reference}")
        return newest

    def resolve(self, origin: Resource, reference: str, where: str) -> Resource:
        target = self.nearby(origin, reference)
        place = located(reference, origin.base)
        # In a large file, a Bundle's entries are read one by one.
        address = "".join(place) if place else reference if origin.base == FILES else None
        if target is None and address:
            target = self.outside(address)
            if target is None and address in self.found:
                raise Deleted("deleted", f"{reference} has been deleted", where)
        if target is None:
            raise Unresolved("not-found", f"{reference[:200]} cannot be found: send it too", where)
        return target

    def outside(self, address: str) -> Resource | None:
        if address not in self._outside:
            if len(self._outside) >= 3 * MAX_ENTRIES:
                raise Fault("too-long", f"the message refers to over {3 * MAX_ENTRIES:,} other resources")
            found = self._sources.find(address)
            self._outside[address] = self._taken(address, found) if found else None
        return self._outside[address]

    def _taken(self, address: str, found: ResolvedResource) -> Resource | None:
        self.found[address] = found
        if not found.address:
            return None
        if known := self._outside.get(found.address) or next(iter(self._inside.get(found.address, ())), None):
            return known
        base, path = located(found.address) or ("", "")
        resource = self._outside[found.address] = Resource(found.resource, base, path)
        resource.address, resource.written = found.address, found.written
        resource.name = found.address if found.written else None
        self.found[found.address] = found
        return resource

    def _within(self, container: Resource) -> dict[str | None, Resource]:
        if container not in self._contained:
            by_id: dict[str | None, Resource] = {}
            for index, raw in enumerate(decode(container.fields().get("contained", b"[]"), list[Raw])):
                inner = Resource(raw, container.base, f"{container.where}.contained[{index}]")
                inner.container = container
                if by_id.setdefault(inner.id, inner) is not inner and inner.id:
                    cause = f"two contained resources have the id {inner.id[:64]}"
                    raise Fault("invalid", cause, "contained")
            self._contained[container] = by_id
        return self._contained[container]
