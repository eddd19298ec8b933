"""Which senders are let in, and their mapping files: how their messages differ from Isopter's layout."""

import re
from difflib import get_close_matches
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from ruamel.yaml import YAML, MappingNode, Node, SequenceNode
from ruamel.yaml.error import YAMLError

from gateway.record.findings import Layer, TestedPlace, Unreadable
from gateway.settings import Section
from gateway.terminology import units
from ml.clinical.exams import MEASURES, Eye, Kind, Strategy
from ml.clinical.grids import Pattern
from ml.errors import IsopterError

IGNORE = "ignore"
DESCRIPTORS = ("eye", "pattern", "strategy", "device")
LAYERS = tuple(map(str, Layer))
MEANINGS = (*MEASURES, *LAYERS, *DESCRIPTORS, IGNORE)
WORDS = (*map(str, (*Eye, *Pattern, *Strategy)), IGNORE)
_PLACE = re.compile(r"\(?\s*([+-]?[0-9]{1,2}(?:\.[0-9]+)?)\s*[,;]\s*([+-]?[0-9]{1,2}(?:\.[0-9]+)?)\s*\)?")
_LOCATION = re.compile(r"([A-Z][A-Z0-9]{2})-([1-9][0-9]?)(?:\.([1-9][0-9]?))?")


class BadMapping(IsopterError):
    """A mapping file cannot be used. The message names each line at fault."""


def place(text: str) -> TestedPlace | None:
    match = _PLACE.fullmatch(text)
    return match and (float(match[1]), float(match[2]))


def location(text: str) -> tuple[str, int, int | None]:
    """OBR-15.5 as its segment, field and component."""
    if match := _LOCATION.fullmatch(text):
        return match[1], int(match[2]), int(match[3]) if match[3] else None
    raise ValueError(f"{text!r} is not a field, such as OBR-15 or ZEY-1.2")


def _one_of(choices: tuple[str, ...]) -> AfterValidator:
    def check(text: str) -> str:
        if text not in choices:
            near = get_close_matches(text, choices, 3, 0.5) or choices
            raise ValueError(f"{text!r} is not known; try {', '.join(near)}")
        return text

    return AfterValidator(check)


def _place(text: object) -> TestedPlace:
    if isinstance(text, str) and (found := place(text)):
        return found
    raise ValueError('a place is written "x,y", in degrees and in quotes')


def _codec(name: str) -> str:
    try:
        "MSH".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a character set; try utf-8 or cp1252") from None
    return name


Place = Annotated[TestedPlace, BeforeValidator(_place)]
Location = Annotated[tuple[str, int, int | None], BeforeValidator(lambda text: location(str(text)))]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True
    )


class _Shorthand(_Strict):
    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        return {"is": given} if isinstance(given, str) else given


class Meaning(_Shorthand):
    """What an OBX-3 code stands for."""

    name: Annotated[str, _one_of(MEANINGS)] = Field(validation_alias="is")
    eye: Eye | None = None
    unit: str = ""  # where OBX-6 is empty
    scale: float = 1  # -1 turns a mean defect into a mean deviation
    place: Place | None = None

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.place and self.name not in LAYERS:
            raise ValueError("only a point of a field has a place")
        if not self.scale:
            raise ValueError("a scale of 0 would erase every value")
        try:
            if self.name in MEASURES and self.unit != units.UNSTATED:
                units.converter(self.name, self.unit)
        except Unreadable as misfit:
            raise ValueError(str(misfit)) from None
        return self


class Study(_Shorthand):
    """What an OBR-4 code stands for."""

    kind: Annotated[str, _one_of((*map(str, Kind), IGNORE))] = Field(validation_alias="is")
    eye: Eye | None = None
    pattern: Pattern | None = None
    strategy: Strategy | None = None
    stimulus_size: Annotated[int, Field(ge=1, le=6)] | None = None


class Sender(_Strict):
    """MSH-3 and MSH-4, in any letter case, with * for any text."""

    application: str = "*"
    facility: str = "*"


class PatientRule(_Strict):
    field: Annotated[int, Field(ge=2, le=4)] = 3
    authority: str | None = None  # the one that counts, and the issuer of numbers that name none
    type: str | None = None
    known_as: str | None = None  # what other senders call that authority


class Grouping(StrEnum):
    ORDER = "order"  # an OBX that states the eye holds for its whole OBR
    SECTIONS = "sections"  # it holds until the next one
    SUB_ID = "sub-id"  # it holds for the OBXs with the same OBX-4


class EyeRule(_Strict):
    fields: tuple[Location, ...] = ()  # where the eye is stated, besides the usual places
    grouping: Grouping = Grouping.ORDER


class PointRule(_Strict):
    # Without one, a list of values is in the printout's order, and numbered points are refused.
    order: Literal["rows", "rows-from-bottom", "columns", "listed"] | None = None
    places: tuple[Place, ...] = ()
    orientation: Literal["as-tested", "right-eye"] = "as-tested"
    y: Literal["up", "down"] = "up"
    blind_spot: Literal["sent", "omitted"] = "sent"
    not_seen: frozenset[str] = frozenset()
    not_measured: frozenset[str] = frozenset()

    @model_validator(mode="after")
    def _listed(self) -> Self:
        if (self.order == "listed") != bool(self.places):
            raise ValueError("'order: listed' and 'places' go together")
        if len(set(self.places)) < len(self.places):
            raise ValueError("a place is listed twice")
        return self


class AckRule(_Strict):
    mode: Literal["as-asked", "original"] = "as-asked"
    held: Literal["error", "accept"] = "error"
    outage: Literal["reject", "error", "close"] = "reject"


class Mapping(_Strict):
    sender: Sender
    timezone: ZoneInfo | None = None
    charset: Annotated[str, AfterValidator(_codec)] | None = None
    processing_ids: frozenset[str] | None = None
    acknowledge: AckRule = AckRule()
    patient: PatientRule = PatientRule()
    date: Literal["OBR-7", "OBX-14"] = "OBR-7"
    corrections: Literal["changes", "whole"] = "changes"
    device: str | None = None
    eye: EyeRule = EyeRule()
    points: PointRule = PointRule()
    studies: dict[str, Study] = {}
    codes: dict[str, Meaning] = {}
    words: dict[str, Annotated[str, _one_of(WORDS)]] = {}

    @pydantic.field_validator("codes")
    @classmethod
    def _templates(cls, codes: dict[str, Meaning]) -> dict[str, Meaning]:
        seen: dict[str, str] = {}
        for code, meaning in codes.items():
            if code != (first := seen.setdefault(code.upper(), code)):
                raise ValueError(f"{code} is there twice, also as {first}: letter case is ignored")
            blanks = sorted(re.findall(r"\{(.*?)\}", code))
            if blanks not in ([], ["n"], ["x", "y"]):
                raise ValueError(f"{code}: a code may hold {{n}}, or {{x}} and {{y}}")
            if blanks and meaning.name not in (*LAYERS, IGNORE):
                raise ValueError(f"{code}: only the points of a field can share one entry")
        return codes


def load(path: Path) -> Mapping:
    # Every scalar is read as text, so that a code such as 0042 or NO stays as it was typed.
    try:
        text = path.read_bytes()
        return Mapping.model_validate(YAML(typ="base", pure=True).load(text) or {})
    except OSError as error:
        raise BadMapping(f"{path}: {error.strerror}") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or "this is not YAML in UTF-8"
        raise BadMapping(f"{path}, line {mark.line + 1 if mark else 1}: {cause}") from None
    except pydantic.ValidationError as errors:
        root = YAML(typ="base", pure=True).compose(text)
        raise BadMapping("\n".join(_describe(path, root, error) for error in errors.errors())) from None


def _describe(path: Path, node: Node | None, error: Any) -> str:
    line = 0
    for step in error["loc"]:
        if isinstance(node, MappingNode):
            key, node = next(((key, value) for key, value in node.value if key.value == step), (None, None))
            line = key.start_mark.line if key else line
        elif isinstance(node, SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line if node else line
    cause = "no such setting" if error["type"] == "extra_forbidden" else error["msg"]
    setting = ".".join(map(str, error["loc"]))
    return f"{path}, line {line + 1}: {setting}: {cause.removeprefix('Value error, ')}"


_Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: [name.strip() for name in v.split(",")] if isinstance(v, str) else v),
]


class Hl7Settings(Section):
    hl7_senders: _Names = ()  # APPLICATION or APPLICATION|FACILITY; with none, every sender is let in
    hl7_processing_ids: _Names = ("P",)
    hl7_stall_seconds: float = 60  # of silence in the middle of a message

    def admits(self, application: str, facility: str) -> bool:
        allowed = (name.partition("|") for name in self.hl7_senders)
        return not self.hl7_senders or any(
            matches(Sender(application=name, facility=site or "*"), application, facility)
            for name, _, site in allowed
        )


def matches(sender: Sender, application: str, facility: str) -> bool:
    pairs = (application, sender.application), (facility, sender.facility)
    return all(fnmatchcase(sent.upper(), wanted.upper()) for sent, wanted in pairs)


def load_mappings(source: Path | None) -> dict[Path, Mapping]:
    """Those of a folder, or of one file. The first that matches a sender is the most specific."""
    if source is None:
        return {}
    if not source.exists():
        raise BadMapping(f"{source}: there is no such folder of mappings")
    paths = [source] if source.is_file() else sorted(source.glob("*.[yY]*[mM][lL]"))
    claimed: dict[tuple[str, str], Path] = {}
    mappings = {}
    for path in paths:
        found = mappings[path] = load(path)
        name = found.sender.application.upper(), found.sender.facility.upper()
        if claimed.setdefault(name, path) != path:
            raise BadMapping(f"{path} and {claimed[name]} are both for the sender {'|'.join(name)}")
    by_detail = sorted(claimed, key=lambda name: ("".join(name).count("*"), -len("".join(name))))
    return {claimed[name]: mappings[claimed[name]] for name in by_detail}
