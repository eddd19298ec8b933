"""A first mapping for a sender, drafted from its messages. All that is a guess is marked CHECK."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC
from itertools import product
from statistics import fmean
from typing import NamedTuple

from ruamel.yaml import YAML

from gateway.formats.hl7.errors import Skipped
from gateway.formats.hl7.events import by_patient, orders_in
from gateway.formats.hl7.exam_plans import USUAL_SITES
from gateway.formats.hl7.mapping import LAYERS, Mapping, Sender, place
from gateway.formats.hl7.message import Message, ObxTable, Order, component
from gateway.formats.hl7.orders import OrderReader
from gateway.formats.hl7.vocabulary import Coded, Vocabulary
from gateway.record.field_scales import is_octopus
from gateway.record.findings import Layer, Unreadable
from gateway.terminology import hints, synonyms
from ml.clinical.exams import MEASURES
from ml.clinical.grids import GRIDS
from ml.errors import IsopterError

_BARE = Mapping(sender=Sender())
_A_FAMILY = 20  # codes that differ only in their numbers
_TEMPLATES = {
    "{x}\\2{y}": re.compile(r"(.*?)-?[0-9]{1,2}([_,:/])-?[0-9]{1,2}"),
    "{n}": re.compile(r"(.*?)[0-9]{1,3}"),
}
_POINTS = {
    "order": ("rows", "columns", "rows-from-bottom"),
    "orientation": ("as-tested", "right-eye"),
    "y": ("up", "down"),
    "blind_spot": ("sent", "omitted"),
}
_BLIND_SPOT = (15, -3)  # the disc lies just below the horizontal
_ENOUGH = 50  # orders, to try each order of points on
# What HL7 writes with R, L or OS for reasons of its own: priorities, statuses, flags.
_NOT_EYES = {
    "OBR": (4, 5, 11, 24, 25, 27),
    "ORC": (1, 5, 6, 7),
    "NTE": (2, 3, 4),
    "OBX": (3, 4, 5, 8, 11, 20),
}


class NoSamples(IsopterError):
    """There is nothing to draft a mapping from."""


class _Sample(NamedTuple):
    coded: Coded
    kind: str
    sub_id: str
    value: str
    unit: str


def draft(messages: Iterable[Message]) -> str:
    messages = list(messages)
    senders = {(message.segments[0].text(3), message.segments[0].text(4)) for message in messages}
    if len(senders) > 1:
        raise NoSamples(f"A mapping is for one sender, and these messages come from {len(senders)}.")
    orders = [order for m in messages for _, segments in by_patient(m) for order in orders_in(segments)]
    if not orders:
        raise NoSamples("These files hold no results to draft a mapping from.")
    orders = [order for order in orders if _about_eyes(order)] or orders
    application, facility = senders.pop()
    samples = _samples(orders)
    meanings = {code: _meaning(code, alike) for code, alike in samples.items()}
    octopus = _from_an_octopus(application, orders, samples, meanings)
    lines = [
        "# A draft. Settle each CHECK, then run isopter inspect --mapping on the samples.",
        f"sender: {{application: {_quoted(application)}, facility: {_quoted(facility)}}}",
        *_zone(orders),
        *_patient(messages),
        *_eye(orders, [samples[code] for code in samples if meanings[code] == "eye"]),
        *_section("studies", _studies(orders)),
        *_section("codes", (_code(code, samples[code], meanings[code], octopus) for code in samples)),
        *_section("words", _words(samples, meanings)),
    ]
    points = [sample for code in samples if meanings[code] in LAYERS for sample in samples[code]]
    return "\n".join([*lines, *(_points(lines, orders) if points else [])]) + "\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _remark(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text[:80]).split())


def _section(name: str, entries: Iterable[str]) -> list[str]:
    lines = [f"  {entry}" for entry in dict.fromkeys(entries)]
    empty = all(line.startswith("  #") for line in lines)
    return [f"{'# ' * empty}{name}:", *lines] if lines else []


def _about_eyes(order: Order) -> bool:
    try:
        OrderReader(_BARE).read(order, UTC)
    except Unreadable:
        return True
    except Skipped:
        return False
    return True


def _samples(orders: list[Order]) -> dict[str, list[_Sample]]:
    """The OBXs with unknown codes, by code. A family of numbered codes goes under its template."""
    vocabulary = Vocabulary(_BARE)
    by_code = defaultdict(list)
    for order in orders:
        table = ObxTable(order.segments)
        for index in range(table.count):
            kind, code, sub_id, value, unit = (table.cell(index, field)[:1000] for field in range(2, 7))
            if (coded := Coded.of(code)).texts and vocabulary.term(coded) is None:
                by_code[coded.texts[0]].append(_Sample(coded, kind, sub_id, value, unit))
    for blanks, pattern in _TEMPLATES.items():
        families = defaultdict(list)
        for code in by_code:
            if match := pattern.fullmatch(code):
                families[match.expand(r"\1" + blanks)].append(code)
        for template, family in families.items():
            if len(family) >= _A_FAMILY:
                by_code[template] = [sample for code in family for sample in by_code.pop(code)]
    return by_code


def _meaning(code: str, samples: list[_Sample]) -> str | None:
    first = samples[0]
    hint, _ = hints.meaning(first.coded.texts[0], " ".join(first.coded.names))
    grid = "{" in code or bool(place(first.sub_id)) or len(re.findall(r"[0-9]+[\^~, ;]", first.value)) >= 40
    if first.kind == "ED" or hint == "ignore":
        return "ignore"
    if grid and hint is None:
        return Layer.SENSITIVITY
    return hint if grid == (hint in LAYERS) else None


def _from_an_octopus(
    application: str, orders: list[Order], samples: dict[str, list[_Sample]], meanings: dict[str, str | None]
) -> bool:
    said = {
        kind: {sample.value for code in samples if meanings[code] == kind for sample in samples[code]}
        for kind in ("pattern", "device")
    }
    devices = {application, *said["device"], *(d for o in orders for d in ObxTable(o.segments).column(18))}
    patterns = {None, *map(synonyms.pattern, said["pattern"])}
    return any(is_octopus(pattern, device[:200]) for pattern in patterns for device in devices)


def _code(code: str, samples: list[_Sample], meaning: str | None, octopus: bool) -> str:
    first = samples[0]
    name = " ".join(first.coded.names)
    about = _remark(", ".join(filter(None, (name, first.kind, first.unit))))
    if meaning is None:
        return f"# {_quoted(code)}: ?  # {about}; not read unless you name it"
    entry = {"is": meaning}
    if meaning in (*MEASURES, *LAYERS) and len(sides := synonyms.eyes(code.replace("{", " "))) == 1:
        entry["eye"] = sides[0]
    if (octopus or hints.names_a_defect(name)) and meaning in ("md", Layer.TOTAL_DEVIATION):
        entry["scale"] = "-1"
        about += "; the scale is -1 if loss is positive, as on an Octopus, and 1 if it is negative"
    said = meaning if len(entry) == 1 else "{" + ", ".join(f"{k}: {v}" for k, v in entry.items()) + "}"
    return f"{_quoted(code)}: {said}  # CHECK: {about}"


def _studies(orders: list[Order]) -> Iterator[str]:
    vocabulary = Vocabulary(_BARE)
    for order in orders:
        coded = Coded.of(order.obr.raw(4))
        if coded.texts and not vocabulary.named_study(coded):
            kind = hints.study(" ".join(coded.texts))
            entry = f"{_quoted(coded.texts[0])}: {kind or '?'}  # CHECK: {_remark(' '.join(coded.names))}"
            yield entry if kind else f"# {entry}; field, oct, clinical or ignore"


def _words(samples: dict[str, list[_Sample]], meanings: dict[str, str | None]) -> Iterator[str]:
    vocabulary = Vocabulary(_BARE)
    readers: dict[str, Callable[[str], object]] = {
        "eye": vocabulary.eyes,
        "pattern": vocabulary.pattern,
        "strategy": vocabulary.strategy,
    }
    for code, meaning in meanings.items():
        for sample in samples[code] if meaning in readers else ():
            with suppress(Unreadable):
                if readers[meaning or ""](sample.value) or not sample.value:
                    continue
            yield f"# {_quoted(component(sample.value))}: ?  # CHECK: which {meaning} is this?"


def _zone(orders: list[Order]) -> Iterator[str]:
    if any(re.fullmatch(r"[0-9.]{10,}", order.obr.text(7)) for order in orders):
        yield "# timezone: Europe/London  # CHECK: its times have no offset"
    tables = (ObxTable(order.segments) for order in orders)
    if any(len({stamp[:8] for stamp in table.column(14) if stamp}) > 1 for table in tables):
        yield "date: OBX-14  # CHECK: one order holds several days"


def _patient(messages: list[Message]) -> Iterator[str]:
    pids = (segment for message in messages for segment in message.segments if segment.name == "PID")
    issued = {(component(each, 4), component(each, 5)) for pid in pids for each in pid.raw(3).split("~")}
    named = sorted({name for name, _ in issued if name})
    medical = {name for name, kind in issued if kind == "MR"}
    if not named:
        yield "# patient: {authority: HOSPITAL}  # CHECK: PID-3 names no authority; who issues these numbers?"
    elif len(named) > 1:
        choice = f"# CHECK: which of {_remark(', '.join(named))} do other senders use?"
        if len(medical) == 1:
            yield f"patient: {{authority: {_quoted(medical.pop())}}}  {choice}"
        else:
            yield f"# patient: {{authority: ?}}  {choice}"


def _eye(orders: list[Order], stated: list[list[_Sample]]) -> Iterator[str]:
    usual = {(name, field) for name, field, _ in USUAL_SITES}
    fields = {
        f"{segment.name}-{field}"
        for order in orders
        for segment in Message(order.segments).every_segment()
        for field, raw in enumerate(segment.fields[1:100], 1)
        if field not in _NOT_EYES.get(segment.name, ()) and (segment.name, field) not in usual
        if len(synonyms.eyes(component(raw[:100]))) == 1 and re.fullmatch("[A-Z][A-Z0-9]{2}", segment.name)
    }
    rules = [f"fields: [{', '.join(sorted(fields))}]  # CHECK: these seem to name the eye"] if fields else []
    samples = [sample for alike in stated for sample in alike]
    if len(samples) > len(orders):
        grouping = "sub-id" if len({sample.sub_id for sample in samples}) > 1 else "sections"
        rules.append(f"grouping: {grouping}  # CHECK: one order states the eye more than once")
    yield from _section("eye", rules)


def _points(lines: list[str], orders: list[Order]) -> list[str]:
    """The order of points that reads the most exams, and then that has the darkest blind spot."""
    given = YAML(typ="base", pure=True).load("\n".join(lines))

    def misfit(rule: dict[str, str]) -> tuple[int, float]:
        reader = OrderReader(Mapping.model_validate(given | {"points": rule}))
        exams = []
        for order in orders[:_ENOUGH]:
            with suppress(Unreadable, Skipped):
                exams += [exam for _, exam, _ in reader.read(order, UTC) if exam and exam.sensitivity]
        spots = [
            points[GRIDS[exam.pattern].index(_BLIND_SPOT)] or 0
            for exam in exams
            if (points := exam.sensitivity) and exam.pattern and _BLIND_SPOT in GRIDS[exam.pattern]
        ]
        return -len(exams), fmean(spots or [0])

    best = min((dict(zip(_POINTS, rule, strict=True)) for rule in product(*_POINTS.values())), key=misfit)
    advice = "compare inspect's grids with the printouts of a right and a left eye"
    if not misfit(best)[0]:
        advice = "no field could be read yet (is its eye stated?), so these are only the defaults"
    return [f"points:  # CHECK: {advice}", *(f"  {name}: {value}" for name, value in best.items())]
