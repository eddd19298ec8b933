"""What Isopter asks of the hospital's FHIR server: single resources, searches, and its Subscriptions."""

import time
from collections.abc import Iterator, Mapping
from datetime import date

import msgspec
from msgspec import Raw
from pydantic import Field, HttpUrl, SecretStr

from gateway.fhir_client.client import Client, Refused, ServerSettings
from gateway.formats.fhir.incoming.envelope import GROUP_OF, Request, ResolvedResource, Route
from gateway.formats.fhir.incoming.measurements import KNOWN
from gateway.formats.fhir.incoming.parsing import Resource
from gateway.formats.fhir.incoming.references import Unresolved
from gateway.formats.fhir.terms import FHIR_JSON, Json, path_of
from gateway.record.identity import stable_id
from gateway.runtime.outbound import Unavailable
from gateway.settings import Section, Settings
from gateway.terminology import codes

# The note that a notification without a payload leaves to ask for a poll at once.
POLL_REQUEST = "follower-nudged"
# After a failed lookup, the server is taken to be down for this long, so that messages do not each wait.
_REST_SECONDS = 5
_SEND_DELETES = "http://hapifhir.io/fhir/StructureDefinition/subscription-send-delete-messages"


def _any_of(wanted: set[codes.Code]) -> str:
    """Codes go without their systems, to keep the URL short. The reader drops a chance match."""
    standard = sorted({code.code for code in wanted if code.system != codes.OURS})
    return ",".join([*standard, f"{codes.URIS[codes.OURS]}|"])


# Patients come first and reports before their members, which then need not be looked up.
FOLLOWED: dict[str, dict[str, str]] = {
    "Patient": {},
    "DiagnosticReport": {"code": _any_of({*codes.STUDIES, *codes.PATTERNS})},
    "Observation": {"combo-code": _any_of({*codes.STUDIES, *codes.PATTERNS, *KNOWN})},
    "Procedure": {},
}


class FollowSettings(Section):
    fhir_follow: bool = False
    fhir_follow_since: date | None = None
    fhir_poll_seconds: float = Field(default=60, gt=0)
    fhir_backfill: bool = True
    fhir_hook_url: HttpUrl | None = None
    fhir_hook_token: SecretStr | None = None


class Hospital:
    def __init__(self, settings: ServerSettings) -> None:
        self.client = Client(settings)
        self.base = f"{self.client.url}/"
        self._resting_until = 0.0

    @classmethod
    def configured(cls, settings: Settings) -> "Hospital | None":
        server = settings.section(ServerSettings)
        return cls(server) if server.fhir_url else None

    def find(self, path: str) -> ResolvedResource | None:
        """`path` is `Type/id`, or asks for the group of one."""
        try:
            if time.monotonic() < self._resting_until:
                raise Unresolved("transient", "the hospital's FHIR server cannot be reached")
            member = path.removeprefix(GROUP_OF)
            resource = self.client.read(path) if member == path else self._group_of(member)
        except Refused as refusal:
            return ResolvedResource() if refusal.status == 410 else None
        except Unavailable as outage:
            # A refusal of one kind of resource, such as Device, says nothing of the others.
            if outage.status == 403:
                return None
            self._resting_until = time.monotonic() + _REST_SECONDS
            raise Unresolved("transient", str(outage)) from None
        return self.found(resource) if resource else None

    def found(self, resource: Json) -> ResolvedResource:
        parsed = Resource(msgspec.json.encode(resource))
        return ResolvedResource(Raw(parsed.without("text")), self.address(resource), parsed.last_updated)

    def address(self, resource: Json) -> str:
        return self.base + path_of(resource)

    def pages(self, kind: str, params: Mapping[str, str]) -> Iterator[tuple[list[Json], Json]]:
        """The matches on each page, and the page."""
        for page in self.client.search(kind, params):
            listed = [entry.get("resource", {}) for entry in page.get("entry", [])]
            yield [resource for resource in listed if resource.get("resourceType") == kind], page

    def subscribe(self, endpoint: str, token: str) -> None:
        """Create the rest-hooks, or put right those that are out of date or that the server turned off."""
        ours = [one for found, _ in self.pages("Subscription", {"url": endpoint}) for one in found]
        for kind, params in FOLLOWED.items():
            criteria = f"{kind}?" + "&".join(f"{name}={value}" for name, value in params.items())
            wanted = {
                "resourceType": "Subscription",
                "status": "requested",
                # Servers hide the header, so its digest here shows when the token has changed.
                "reason": f"Isopter reads eye exams ({stable_id(criteria, token)[:8]})",
                "criteria": criteria,
                "channel": {
                    "extension": [{"url": _SEND_DELETES, "valueBoolean": True}],
                    "type": "rest-hook",
                    "endpoint": endpoint,
                    "payload": FHIR_JSON,
                    "header": [f"Authorization: Bearer {token}"],
                },
            }
            mine = (one for one in ours if one.get("channel", {}).get("endpoint") == endpoint)
            existing = next((one for one in mine if one.get("criteria", "").startswith(f"{kind}?")), None)
            if existing is None:
                self.client.request("POST", "Subscription", resource=wanted)
            elif existing.get("reason") != wanted["reason"] or existing.get("status") in ("error", "off"):
                path = f"Subscription/{existing['id']}"
                self.client.request("PUT", path, resource=wanted | {"id": existing["id"]})

    def _group_of(self, member: str) -> Json | None:
        for kind, name in ("Observation", "has-member"), ("DiagnosticReport", "result"):
            groups, _ = next(self.pages(kind, {name: member, "_count": "3"}))
            # A server that does not know the parameter may ignore it. The reader checks the list again.
            standing = [group for group in groups if group.get("status") != "entered-in-error"]
            if groups:
                return (standing or groups)[0]
        return None


def from_server(hospital: Hospital | None, method: str = "", url: str = "") -> Request:
    """With no server configured, what a hook brings is still kept apart from what is sent directly."""
    base = hospital.base if hospital else "https://hook.invalid/"
    return Request(Route.SERVER, base=base, sender="FHIR server", method=method, url=url)
