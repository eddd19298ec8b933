"""What the claims of an OIDC or SMART token allow. In doubt, nothing."""

import re
from collections.abc import Mapping

from starlette.requests import Request

from gateway.store.tokens import Scope
from gateway.web.auth.issuers import Claims

# Isopter cannot confine a search, so a scope for one patient, or with a "?" filter, matches nothing here.
_SMART = re.compile(r"(system|user)/(\*|[A-Za-z]+)\.(\*|read|write|c?r?u?d?s?)")
_VERSION_1 = {"read": "rs", "write": "cud", "*": "cruds"}
_STAFF = re.compile(r"(?:.*/)?Practitioner(?:Role)?/[^/]+")
_ONE_TYPE = re.compile(r"/fhir/([A-Z][A-Za-z]+)(/[A-Za-z0-9.-]+(?:/_history(?:/[^/]+)?)?)?/?")
_WRITES = {"POST": "c", "PUT": "u", "DELETE": "d"}


def granted(claims: Claims, roles: Mapping[str, Scope], request: Request) -> set[Scope]:
    asked = _words(claims.get("scope")) + _words(claims.get("scp"))
    held = _values(claims.get("roles")) + _values(claims.get("groups"))
    scopes = {scope for scope in Scope if f"isopter.{scope}" in asked}
    return scopes | {roles[role] for role in held if role in roles} | _smart(asked, claims, request)


def _smart(asked: list[str], claims: Claims, request: Request) -> set[Scope]:
    """SMART's scopes are by resource type and interaction, so what they grant depends on the request."""
    path = request.scope["path"]
    if path != "/fhir" and not path.startswith("/fhir/"):
        return set()
    one = _ONE_TYPE.fullmatch(path)
    # A bundle, NDJSON, an operation or an include may reach any type.
    wide = "ndjson" in request.headers.get("content-type", "").lower() or any(
        name.startswith(("_include", "_revinclude")) for name in request.query_params
    )
    one = one if one and one[1] != "Bundle" else None
    types = ("*", one[1]) if one and not wide else ("*",)
    # A patient who signs in to a portal is a "user" too.
    staff = _STAFF.fullmatch(str(claims.get("fhirUser")))
    allowed = {
        letter
        for match in map(_SMART.fullmatch, asked)
        if match and match[2] in types and (match[1] == "system" or staff)
        for letter in _VERSION_1.get(match[3], match[3])
    }
    needs = {
        Scope.READ: ("r" if one[2] else "s") if one else "rs",
        Scope.SEND: _WRITES.get(request.method, "cud") if one else "cud",
    }
    return {scope for scope, letters in needs.items() if allowed.issuperset(letters)}


def _values(claim: object) -> list[str]:
    return [value for value in (claim if isinstance(claim, list) else [claim]) if isinstance(value, str)]


def _words(claim: object) -> list[str]:
    return " ".join(_values(claim)).split()
