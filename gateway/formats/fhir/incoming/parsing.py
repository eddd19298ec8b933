"""Cutting JSON into resources and elements, within limits, for fhir.resources to read.

msgspec only finds where things begin and end. So a PDF is never decoded, a resource that is not about
eyes is never validated, and an element that recurs in every exam is validated once.
"""

import re
from collections.abc import Callable, Iterator
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import lru_cache, wraps
from hashlib import blake2b
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct
from pydantic import BaseModel, ValidationError

from gateway.formats.fhir.terms import IDENTIFIERS, OWN_TAG
from gateway.record.findings import Unreadable

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
Fields = dict[str, Raw]

MAX_DEPTH = 64
MAX_ENTRIES = 10_000
MAX_VALUES = 2_000_000  # in a message
MAX_RESOURCE_VALUES = 20_000  # a 30-2 with every sensitivity and deviation has 4,000
ATTACHMENTS = frozenset({"presentedForm", "photo"})

_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_CHUNK = 2**18


class Fault(Unreadable):
    """`code` is an OperationOutcome issue type, and `where` a path within the resource."""

    def __init__(self, code: str, cause: str, where: str = "") -> None:
        super().__init__(cause)
        self.code, self.where = code, where

    @classmethod
    def of(cls, error: Unreadable, within: str = "") -> "Fault":
        code, where = (error.code, error.where) if isinstance(error, Fault) else ("invalid", "")
        return cls(code, str(error), ".".join(filter(None, (within, where))))


def check_shape(text: bytes) -> None:
    """Refuse JSON that would cost too much to decode, without decoding it."""
    if len(text) > MAX_VALUES and _values(text) > MAX_VALUES:
        raise Fault("too-long", f"the message has over {MAX_VALUES:,} JSON values: send it in parts")
    brackets = b"".join(_brackets(text))
    for _ in range(MAX_DEPTH):
        # Each pass removes the innermost level.
        brackets, before = brackets.replace(b"[]", b""), len(brackets)
        if len(brackets) == before:
            break
    if b"[]" in brackets or brackets.count(b"[") > MAX_DEPTH:
        raise Fault("too-long", f"the JSON is nested more than {MAX_DEPTH} levels deep")


def _values(text: bytes) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def _brackets(text: bytes) -> Iterator[bytes]:
    """The brackets outside strings, a chunk at a time."""
    quoted, escape = 0, b""
    for start in range(0, len(text), _CHUNK):
        chunk = escape + text[start : start + _CHUNK]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.translate(_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(parts[quoted::2])
        quoted = (quoted + len(parts) - 1) % 2


def decode(text: Any, shape: type[T], where: str = "") -> T:
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.ValidationError as error:
        raise Fault("structure", f"this is not FHIR: {error}", where) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        line = bytes(memoryview(text)[: int(byte[1])]).count(b"\n") if byte else 0
        place = f", on line {line + 1}" if line else ""
        raise Fault("structure", f"this is not JSON in UTF-8: {error}{place}", where) from None


def validated(model: type[M], text: bytes | Raw, where: str = "") -> M:
    data = decode(text, dict[str, Any], where)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        cause = "R4 has no such element" if first["type"] == "extra_forbidden" else first["msg"]
        cause = cause.removeprefix("Value error, ")
        if re.match("(Date|DateTime|Instant) value", cause):
            cause = "write a date as 2024-03-12, and a time with seconds and offset: 2024-03-12T09:42:00Z"
        elif first["type"] == "string_pattern_mismatch":
            cause = "this is empty, or has spaces or other characters that its type does not allow"
        raise Fault("structure", cause[:300], f"{where}{steps}".removeprefix(".")) from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        # The library's own validators raise these on JSON of the wrong type.
        raise Fault("structure", f"this is not a valid {model.__name__}", where) from None


def cached_element(read: Callable[[bytes], T]) -> Callable[[bytes | Raw], T]:
    """Cache what a short element means. Every field repeats the same codes, places and values."""
    cached = lru_cache(maxsize=4096)(read)

    @wraps(read)
    def meaning(text: bytes | Raw) -> T:
        return (cached if len(text) <= 1024 else read)(bytes(text))

    return meaning


class _Tag(Struct):
    system: str = ""
    code: str = ""


class _Meta(Struct, rename="camel"):
    last_updated: datetime | None = None
    version_id: str = ""
    tag: Raw = Raw(b"[]")


class _Head(Struct, rename="camel"):
    resource_type: str
    id: str | None = None
    meta: _Meta | None = None


class Resource:
    """A resource as it was sent, and what is known of its place among others."""

    def __init__(self, raw: bytes | Raw, base: str = "", where: str = "") -> None:
        head = decode(raw, _Head)
        self._meta = head.meta or _Meta()
        updated = self._meta.last_updated
        self.raw, self.kind, self.id = raw, head.resource_type[:64], head.id
        self.last_updated = None
        if updated and updated.tzinfo and 1900 < updated.year < 9000:
            # Some servers keep whole seconds, and then the version orders two writes within one.
            version = self._meta.version_id
            tie = int(version) if re.fullmatch("[0-9]{1,3}", version) else 0
            self.last_updated = updated.astimezone(UTC) + timedelta(microseconds=tie)
        self.where = where or self.kind
        self.base = base  # what its relative references are relative to
        self.address: str | None = None  # where others find it
        self.name: str | None = None  # its lasting address: one that every version is sure to share
        self.written: datetime | None = None
        self.condition: str | None = None  # the query of a conditional PUT
        self.container: Resource | None = None
        self._fields: Fields | None = None

    def fields(self) -> Fields:
        if self._fields is None:
            view = memoryview(self.raw)
            chunks = range(0, len(view), _CHUNK) if len(view) > MAX_RESOURCE_VALUES else ()
            if sum(_values(bytes(view[start : start + _CHUNK])) for start in chunks) > MAX_RESOURCE_VALUES:
                raise Fault("too-long", f"the resource has over {MAX_RESOURCE_VALUES:,} JSON values")
            self._fields = decode(self.raw, Fields)
        return self._fields

    def with_elements(self, elements: dict[str, Any]) -> "Resource":
        """A resource with the same address and container, and these elements."""
        other = copy(self)
        other.raw, other._fields = msgspec.json.encode(elements), None
        return other

    def without(self, *names: str) -> bytes:
        """Its JSON, less these elements and any attachment."""
        left_out = ATTACHMENTS.union(names)
        return msgspec.json.encode({name: raw for name, raw in self.fields().items() if name not in left_out})

    def core(self) -> bytes:
        """Its JSON for fhir.resources to validate, less the elements that are ignored or read separately."""
        if "modifierExtension" in self.fields():
            raise Fault("not-supported", "a modifier extension may change the meaning", "modifierExtension")
        return self.without("text", "meta", "contained", "component")

    @property
    def is_echo(self) -> bool:
        """Whether Isopter itself wrote it to the hospital's server."""
        tags = decode(self._meta.tag, list[_Tag], "meta") if len(self._meta.tag) < MAX_RESOURCE_VALUES else []
        if self.kind == "Patient":
            # Isopter only ever creates one. A later version is the hospital's, though the tag stays on.
            return _Tag(**OWN_TAG) in tags and self._meta.version_id in ("", "1")
        if self.kind == "Observation" and self.base.startswith("http"):
            # Some servers drop tags.
            tags += decode(self.fields().get("identifier", b"[]"), list[_Tag], "identifier")
        return _Tag(**OWN_TAG) in tags or _Tag(IDENTIFIERS) in tags

    @property
    def digest(self) -> bytes:
        return blake2b(self.raw, digest_size=16).digest()
