"""An Observation's values, and those of its components, as findings."""

from typing import NamedTuple

import msgspec
from fhir.resources.R4B.codeableconcept import CodeableConcept
from fhir.resources.R4B.extension import Extension
from fhir.resources.R4B.observation import Observation, ObservationComponent
from fhir.resources.R4B.sampleddata import SampledData
from msgspec import Raw

from gateway.formats.fhir.incoming.elements import Concept, concept, eyes_named
from gateway.formats.fhir.incoming.parsing import Fault, Fields, cached_element, decode, validated
from gateway.formats.fhir.terms import DEFINITIONS
from gateway.record.findings import UNSEEN, Findings, Layer, NamedTest, TestedPlace, Unreadable
from gateway.terminology import codes, hints, synonyms, units
from gateway.terminology.codes import Code
from ml.clinical.exams import Exam, Eye, Points

KNOWN = frozenset({*codes.MEASURE_CODES, *codes.LAYERS, codes.EYE, codes.PATTERN, codes.STRATEGY})
_OTHER_PATTERNS = {Code(codes.DCM, "111803"): "60-4", Code(codes.DCM, "111804"): "macula"}
_ANY_CODE = Raw(b'{"text":"any"}')


class CodeMeaning(NamedTuple):
    """What a code means here."""

    named: Concept
    known: Code | None  # the first of its codings that Isopter reads a value under
    layer: Layer | None

    @property
    def study(self) -> Code | None:
        studies = (code for code in self.named.codes if code in codes.STUDIES or code in codes.PATTERNS)
        return next(studies, None)

    @property
    def sounds_like_an_exam(self) -> bool:
        return any(hints.study(text) or hints.meaning("", text)[1] for text in self.named.texts)

    @property
    def may_be_an_index(self) -> bool:
        names = *self.named.texts, *(code.code for code in self.named.codes)
        return any(hints.meaning("", name)[0] in hints.AMBIGUOUS_INITIALS for name in names)


class Value(NamedTuple):
    number: float | None = None
    unit: str = ""
    comparator: str | None = None
    ratio: tuple[float, float] | None = None
    text: str | None = None
    named: Concept | None = None
    series: Points | None = None
    other: bool = False  # of a type that no measure comes in


@cached_element
def meaning_of(text: bytes) -> CodeMeaning:
    named = concept(validated(CodeableConcept, text, "code"))
    # Our own code says the most: it gives a bare number its unit.
    known = min((c for c in named.codes if c in KNOWN), key=lambda c: c.system != codes.OURS, default=None)
    return CodeMeaning(named, known, codes.LAYERS.get(known) if known else None)


def code_of(fields: Fields) -> CodeMeaning:
    return meaning_of(fields.get("code", b"null"))


def components(fields: Fields) -> list[Fields]:
    return decode(fields.get("component", b"[]"), list[Fields], "component")


def add_components(findings: Findings, parts: list[Fields]) -> list[tuple[int, Concept, Fields]]:
    """Returns those under codes that Isopter does not know, for `check_unread`."""
    unread = []
    points: dict[Layer, tuple[list[TestedPlace], list[float | None]]] = {layer: ([], []) for layer in Layer}
    for index, part in enumerate(parts):
        try:
            meaning = meaning_of(part.pop("code", b"null"))
            place = place_of(part.pop("extension", b"[]"))
            if meaning.known is None:
                if place or any(code.system == codes.OURS for code in meaning.named.codes):
                    raise Fault("code-invalid", f"{str(meaning.named)!r} is none of Isopter's codes", "code")
                unread.append((index, meaning.named, part))
                continue
            value = _component_value(msgspec.json.encode(part))
            if meaning.layer and place:
                places, values = points[meaning.layer]
                places.append(place)
                values.append(_point(value))
            else:
                add(findings, meaning, place, value)
        except Unreadable as error:
            raise Fault.of(error, f"component[{index}]") from None
    for layer, (places, values) in points.items():
        if places:
            findings.add_points(layer, places, values)
    return unread


def check_unread(field: Exam | Findings, named: Concept, fields: Fields) -> None:
    """Hold the field if a value under a local code may change what it is."""
    if hints.is_remark(title := str(named)):
        return
    values = msgspec.json.encode({name: raw for name, raw in fields.items() if name.startswith("value")})
    try:
        value = _component_value(values)
    except Unreadable:
        return
    words = [value.text or "", *(value.named.texts if value.named else ())]
    if value.named:
        words += filter(None, named_test(value.named, in_words=False)[:2])
        words = words if any(words) else [str(value.named)]
    words += [f"{number:g}" for number in (value.number, *(value.ratio or ())) if number is not None]
    stated = isinstance(field, Findings) and bool(field.pattern)
    try:
        hints.check_unread(field, title, " ".join(dict.fromkeys(filter(None, words))), stated)
    except Unreadable as cause:
        raise Fault("code-invalid", f"{cause}; send it under a code that Isopter knows", "code") from None


def add(findings: Findings, meaning: CodeMeaning, place: TestedPlace | None, value: Value) -> None:
    if value == Value() or meaning.known is None:
        return
    named = value.named or Concept(texts=(value.text or "",))
    if meaning.layer and place:
        findings.add_points(meaning.layer, [place], [_point(value)])
    elif meaning.layer and value.series:
        findings.add_printout(meaning.layer, value.series)
    elif meaning.layer:
        raise Unreadable(f"a point needs its place, in the extension {DEFINITIONS}/point")
    elif meaning.known == codes.EYE:
        for eye in eyes_named(named):
            findings.state_eye(eye)
    elif meaning.known == codes.PATTERN:
        if not describe(findings, named, in_words=True).pattern:
            raise Unreadable(f"{str(named)!r} is not a known test pattern")
    elif meaning.known == codes.STRATEGY:
        if not describe(findings, named, in_words=True).strategy:
            synonyms.stated_strategy(str(named))
    else:
        _measure(findings, meaning, meaning.known, value)


def named_test(named: Concept, in_words: bool) -> NamedTest:
    for code in named.codes:
        if code in _OTHER_PATTERNS:
            raise Unreadable(f"Isopter does not read the {_OTHER_PATTERNS[code]} pattern")
    texts = (*named.texts, *(code.code for code in named.codes if code.system not in codes.URIS))
    return codes.named_test(named.codes, map(synonyms.named_test, texts if in_words else ()))


def describe(findings: Findings, named: Concept, in_words: bool) -> NamedTest:
    """State the pattern, strategy and stimulus size that a concept names."""
    for text in named.texts if in_words else ():
        synonyms.one_test(text)
    findings.state_test(test := named_test(named, in_words))
    return test


def sides(meaning: CodeMeaning) -> set[Eye]:
    """LOINC names the eye in the code."""
    return {eye for code in meaning.named.codes if (eye := codes.MEASURE_CODES.get(code, ("", None))[1])}


def _measure(findings: Findings, meaning: CodeMeaning, code: Code, value: Value) -> None:
    name = codes.MEASURE_CODES[code][0]
    for eye in sides(meaning):
        findings.state_eye(eye)
    if name == "md" and any(map(hints.names_a_defect, meaning.named.texts)):
        raise Unreadable("a mean defect is positive for loss; send a mean deviation, which is negative")
    unit = value.unit or units.implied_unit(code)
    number: float | None
    if value.comparator:
        number = units.parse(name, f"{value.comparator}{value.number or 0:g}")
    elif value.number is not None:
        number = units.convert(name, value.number, unit)
    elif value.ratio:
        number = units.ratio(name, *value.ratio)
    elif value.text or value.named:
        said = value.named or Concept()
        coded = (one.code for one in said.codes if one.code in units.LOW_VISION_CODES)
        number = units.parse(name, value.text or next(coded, str(said)), unit)
    else:
        raise Unreadable("the value must be a Quantity with a number, a Ratio, an integer or a string")
    if number is not None:
        findings.combine(name, number)


def _point(value: Value) -> float | None:
    units.require_decibels(value.unit)
    if value.comparator:
        if (value.comparator, value.number) != ("<", 0):
            raise Unreadable("only a point of <0 may have a comparator")
        return UNSEEN
    if value.number is None and value != Value() and value.text is None:
        raise Unreadable("a point's value must be a Quantity with a number, an integer or a string")
    return value.number if value.text is None else units.point(value.text)


def value_of(element: Observation | ObservationComponent) -> Value:
    if quantity := element.valueQuantity:
        if quantity.value is None:
            # An extension in place of the number says why it is absent.
            return Value(other=not (quantity.extension or quantity.value__ext))
        return Value(float(quantity.value), quantity.code or quantity.unit or "", quantity.comparator)
    if element.valueInteger is not None:
        return Value(float(element.valueInteger))
    if ratio := element.valueRatio:
        above, below = (part.value if part else None for part in (ratio.numerator, ratio.denominator))
        if above is None or below is None:
            return Value(other=True)
        return Value(ratio=(float(above), float(below)))
    if element.valueCodeableConcept:
        return Value(named=concept(element.valueCodeableConcept))
    if element.valueSampledData:
        return Value(series=_series(element.valueSampledData))
    if element.valueString:
        return Value(text=element.valueString)
    return Value(other=any(name.startswith("value") for name in element.model_fields_set))


def _series(sampled: SampledData) -> Points:
    """E was not measured, and L was below the device's range."""
    units.require_decibels(sampled.origin.code or sampled.origin.unit or "")
    origin, factor = float(sampled.origin.value or 0), float(sampled.factor or 1)
    marks = {"E": None, "L": UNSEEN}
    items = (sampled.data or "").split(maxsplit=500)
    return tuple(marks[item] if item in marks else origin + factor * units.number(item) for item in items)


@cached_element
def place_of(text: bytes) -> TestedPlace | None:
    for raw in decode(text, list[Raw], "extension"):
        extension = validated(Extension, raw, "extension")
        if extension.url == f"{DEFINITIONS}/point":
            parts = {
                e.url: e.valueInteger if e.valueDecimal is None else e.valueDecimal
                for e in extension.extension or ()
            }
            x, y = parts.get("x"), parts.get("y")
            if x is None or y is None:
                raise Fault("required", "a point's place needs both x and y", "extension")
            return float(x), float(y)
    return None


@cached_element
def _component_value(text: bytes) -> Value:
    coded = msgspec.json.encode(decode(text, Fields) | {"code": _ANY_CODE})
    component = validated(ObservationComponent, coded)
    if component.modifierExtension:
        raise Fault("not-supported", "a modifier extension may change the meaning", "modifierExtension")
    return value_of(component)
