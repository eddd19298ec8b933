"""A search's parameters, read strictly: one that was ignored would widen the search without a word."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any, NamedTuple

import msgspec

from gateway.formats.fhir.terms import IDENTIFIERS
from gateway.record.identity import Authorities
from gateway.store.database import Database
from gateway.store.search import Criterion, Identifier, Key, Order
from gateway.web.fhir_api import search_values
from gateway.web.fhir_api.responses import FhirError

DEFAULT_COUNT, MAX_COUNT = 50, 500
MAX_VALUES = 200
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Site(NamedTuple):
    """What a request is answered from."""

    db: Database
    authorities: Authorities
    zone: tzinfo | None
    base: str


class Parameter(NamedTuple):
    type: str  # FHIR's: token, reference, date, number or string
    field: str  # the store's
    read: Callable[[str, Site], Iterable[Any]]  # one value -> the stored values that it matches
    about: str
    sorts: Any = None  # the type of the sorted value, if it can be sorted by
    target: str = ""  # the type of resource that a reference names


@dataclass
class Query:
    criteria: list[Criterion] = field(default_factory=list)
    order: list[Order] = field(default_factory=list)
    order_types: list[type] = field(default_factory=list)
    count: int = DEFAULT_COUNT
    cursor: str | None = None
    total: bool = False
    includes: list[str] = field(default_factory=list)

    def after(self, *types: Any) -> Key | None:
        """The key of the last page's last resource, whose values have these types."""
        if self.cursor is None:
            return None
        try:
            parts = msgspec.json.decode(base64.urlsafe_b64decode(self.cursor + "=="), type=list)
            if any(isinstance(part, str) and "\0" in part for part in parts):
                raise ValueError
            key = [msgspec.convert(part, kind) for part, kind in zip(parts, types, strict=True)]
            return tuple(part.astimezone(UTC) if isinstance(part, datetime) else part for part in key)
        except (ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
            raise FhirError(400, "value", "_cursor is not from this search. Follow the next link.") from None


def cursor(key: Key) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(key)).decode().rstrip("=")


def read_query(
    pairs: Sequence[tuple[str, str]], parameters: Mapping[str, Parameter], includes: Sequence[str], site: Site
) -> Query:
    query = Query()
    listed = [(name, text, search_values.split(text, ",")) for name, text in pairs]
    if sum(len(pieces) for *_, pieces in listed) > MAX_VALUES:
        raise FhirError(400, "too-costly", f"A search may have at most {MAX_VALUES} values.")
    for name, text, pieces in listed:
        try:
            if not all(pieces) or _CONTROL.search(text):
                raise ValueError("a value, in printable characters")
            if name not in ("_format", "_pretty") and not _control(query, name, text, parameters, includes):
                query.criteria.append(_criterion(name, pieces, parameters, site))
        except ValueError as expected:
            raise FhirError(400, "value", f"{name} takes {expected}.") from None
    if not query.order:
        # In the order of a range that was asked for, an index leads straight to the matches.
        ranges = [p for name, _ in pairs if (p := parameters.get(name)) and p.sorts and p.type != "string"]
        query.order = [Order(parameter.field) for parameter in ranges[:1]]
        query.order_types = [parameter.sorts for parameter in ranges[:1]]
    if ("_summary", "count") in pairs or query.count == 0:
        query.count, query.total = 0, True
    return query


def _control(
    query: Query, name: str, text: str, parameters: Mapping[str, Parameter], includes: Sequence[str]
) -> bool:
    """Whether this is one of the parameters that shape the answer."""
    match name:
        case "_count":
            if not (text.isascii() and text.isdigit() and len(text) < 20):
                raise ValueError("a whole number")
            query.count = min(int(text), MAX_COUNT)
        case "_cursor":
            query.cursor = text
        case "_total":
            query.total = _one_of(text, ("none", "estimate", "accurate")) != "none"
        case "_summary":
            _one_of(text, ("count", "false"))
        case "_include":
            include = ":".join(text.split(":")[:2])
            target = parameters[_one_of(include, includes).partition(":")[2]].target
            _one_of(text, (include, f"{include}:{target}"))
            query.includes.append(include)
        case "_sort":
            for key in text.split(","):
                by = parameters[_one_of(key.removeprefix("-"), [n for n, p in parameters.items() if p.sorts])]
                if by.sorts and all(order.field != by.field for order in query.order):
                    query.order.append(Order(by.field, key.startswith("-")))
                    query.order_types.append(by.sorts)
        case _:
            return False
    return True


def _one_of(text: str, allowed: Sequence[str]) -> str:
    if text not in allowed:
        raise ValueError(f"one of {', '.join(allowed)}" if allowed else "no value here")
    return text


def _criterion(name: str, pieces: list[str], parameters: Mapping[str, Parameter], site: Site) -> Criterion:
    plain, negated = name.removesuffix(":not").replace(":identifier", ".identifier"), name.endswith(":not")
    own, _, modified = plain.partition(":")
    # A reference may name its type, as in subject:Patient.identifier.
    kind, dot, chain = modified.partition(".")
    if kind and own in parameters and kind == parameters[own].target:
        plain = own + dot + chain
    parameter = parameters.get(plain)
    if parameter is None or (negated and parameter.type != "token"):
        known = ", ".join(parameters)
        raise FhirError(400, "not-supported", f"{name} is not a parameter here. These are: {known}.")
    matched = [value for piece in dict.fromkeys(pieces) for value in parameter.read(piece, site)]
    return Criterion(parameter.field, matched, negated)


def coded(field: str, codes: Mapping[tuple[str | None, str], Any], about: str) -> Parameter:
    """A token from a closed list, which maps a system and code to the stored value.

    A misspelt code is refused, since an empty answer would read as "no eye is at risk".
    """

    def read(text: str, _: Site) -> list[Any]:
        system, code = search_values.token(text)
        found = [
            value
            for (known_system, known), value in codes.items()
            if system in (None, known_system or "") and (code is None or code.casefold() == known.casefold())
        ]
        if not found:
            raise ValueError(f"one of {', '.join(dict.fromkeys(code for _, code in codes))}")
        return found

    return Parameter("token", field, read, about)


def referring(field: str, kind: str, about: str) -> Parameter:
    def read(text: str, site: Site) -> Iterable[str]:
        return filter(None, [search_values.reference(text, kind, site.base)])

    return Parameter("reference", field, read, about, target=kind)


def _own_identifier(text: str, _: Site) -> list[str]:
    system, value = search_values.token(text)
    if value is None:
        raise ValueError("system|value, or a value")
    return [value] if system in (None, IDENTIFIERS) else []


def _patient_identifier(text: str, site: Site) -> list[Identifier]:
    system, number = search_values.token(text)
    return [] if system == "" else [Identifier(system and site.authorities.name(system), number)]


def days(text: str, site: Site) -> list[Any]:
    return search_values.period(text, site.zone).days()


def instants(text: str, site: Site) -> list[Any]:
    return search_values.period(text, site.zone).instants()


ID = Parameter("token", "id", lambda text, _: [search_values.unescape(text)], "The resource's id")
OWN_IDENTIFIER = Parameter("token", "id", _own_identifier, f"The resource's id, in the system {IDENTIFIERS}")
PATIENT_IDENTIFIER = Parameter("token", "identifier", _patient_identifier, "The patient's number")


def of_patient(*names: str) -> dict[str, Parameter]:
    patient = referring("patient_id", "Patient", "The patient. Chain .identifier to search by their number")
    return {
        key: p for name in names for key, p in ((name, patient), (f"{name}.identifier", PATIENT_IDENTIFIER))
    }
