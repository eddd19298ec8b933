"""How a message is read, field by field, for an engineer who is connecting its sender."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from itertools import groupby
from typing import NamedTuple

from gateway.formats.hl7 import acks
from gateway.formats.hl7.conformance import field_name
from gateway.formats.hl7.errors import Skipped
from gateway.formats.hl7.events import RESULTS, by_patient, orders_in
from gateway.formats.hl7.message import Message, ObxTable, Order, Segment
from gateway.formats.hl7.obx_layout import Obx
from gateway.formats.hl7.orders import order_key
from gateway.formats.hl7.reader import Dialect, Parsed, Reader
from gateway.formats.hl7.text import decode
from gateway.record.findings import Unreadable
from ml.clinical.exams import MEASURES

_USES = {
    "MSH": {
        3: "the sender",
        4: "the sender",
        7: "orders versions of one exam",
        9: "the type",
        10: "repeated in the ACK",
        11: "production or not",
        12: "the ACK's version",
        15: "the ACK mode",
        16: "the ACK mode",
        18: "the character set",
    },
    "PID": {5: "the name", 7: "the date of birth", 8: "the sex", 29: "has died", 30: "has died, or not"},
    "MRG": {1: "the retired number, in a merge"},
    "ORC": {1: "a cancellation, if CA, CR or OC"},
    "OBR": {
        4: "the study, and the eye if it names one",
        7: "the exam's date",
        15: "the eye, if it names one",
        22: "orders versions of one exam",
        25: "the status",
        46: "the eye, if it names one",
        47: "the eye, if it names one",
    },
    "PR1": {
        3: "the operation",
        4: "the operation",
        5: "its date",
        16: "its eye",
        19: "its id",
        20: "D deletes it",
    },
}


class Line(NamedTuple):
    field: str
    name: str
    value: str
    use: str
    used: bool = True


def explain(reader: Reader, parsed: Parsed) -> tuple[str, list[Line]]:
    """A heading, and a line for each field that is read and each segment or OBX that is not."""
    codes = [decode(reply)[0].split("MSA")[1][1:3] for reply in acks.answers(parsed)]
    answer = f"answered {' then '.join(codes)}" if codes else "not answered, as it asks"
    if parsed.message is None:
        return answer, []
    dialect = reader.dialect_of(parsed.message)
    lines = list(_lines(parsed.message, dialect, parsed.reading.type[:3] in RESULTS))
    return f"read by {dialect.name or 'no mapping'}; {answer}", lines


def _lines(message: Message, dialect: Dialect, results: bool) -> Iterator[Line]:
    header = message.segments[0]
    version = _safely(header, 12).partition("^")[0]
    for _, segments in by_patient(message):
        orders = {id(order.segments[0]): order for order in orders_in(segments)} if results else {}
        for segment in segments:
            order = orders.get(id(segment))
            uses = _uses(segment, order, dialect, _safely(header, 3).partition("^")[0])
            for field, use in sorted(uses.items()):
                if value := _safely(segment, field):
                    name = field_name(version, segment.name, field)
                    yield Line(f"{segment.name}-{field}", name, value, use)
            if not uses:
                start = "|".join(segment.fields[1:6])[:60]
                yield Line(segment.name, "", start, "this segment is not read", used=False)
            if order:
                with suppress(Unreadable):
                    yield from _observations(order, dialect)


def _safely(segment: Segment, field: int) -> str:
    return segment.fields[field][:60] if field < len(segment.fields) else ""


def _uses(segment: Segment, order: Order | None, dialect: Dialect, application: str) -> dict[int, str]:
    uses = dict(_USES.get(segment.name, {}))
    uses |= {field: "the eye" for name, field, _ in dialect.mapping.eye.fields if name == segment.name}
    if segment.name == "PID":
        uses[dialect.mapping.patient.field] = "no one patient"
        with suppress(Unreadable):
            patient = dialect.patients.identify(segment)
            uses[dialect.mapping.patient.field] = f"patient {patient.number} of {patient.authority}"
    if order and segment is order.obr:
        with suppress(Unreadable):
            uses[3 if segment.raw(3) else 2] = f"the order {order_key(order, application)}"
    return uses


def _observations(order: Order, dialect: Dialect) -> Iterator[Line]:
    table = ObxTable(order.segments)
    layout = dialect.orders.layouts.read(order).layout
    uses = {row.index: (_use(row), True) for row in layout.rows}
    uses |= {index: (why, False) for index, why in layout.ignored.items()}
    try:
        dialect.orders.read(order, UTC)
    except Skipped as why:
        uses = dict.fromkeys(range(table.count), (f"the order is skipped: {why}", False))
    except Unreadable:
        pass  # the reading's own problems say why
    refused = ("refused", False)
    # A field's points make one line, read or not.
    for ((use, used), _), run in groupby(
        range(table.count),
        lambda i: (uses.get(i, refused), table.cell(i, 3).partition("^")[0].rstrip("0123456789-_")),
    ):
        indices = list(run)
        first, last = table.first + indices[0], table.first + indices[-1]
        values = [" ".join(filter(None, (table.cell(i, 5)[:40], table.cell(i, 6)[:10]))) for i in indices[:3]]
        yield Line(
            f"OBX {first}" + f"-{last}" * (last > first),
            table.cell(indices[0], 3)[:60],
            ", ".join(values) + ", ..." * (len(indices) > 3),
            use,
            used,
        )


def _use(row: Obx) -> str:
    name = row.meaning.name
    use = MEASURES[name].label if name in MEASURES else f"the {name.replace('_', ' ')}"
    if row.kind and name not in MEASURES:
        use += " by place" if row.place else " as a list" if row.number is None else " by number"
    use += f", times {row.meaning.scale:g}" if row.meaning.scale != 1 else ""
    return use + (f", {row.eye.side} eye" if row.eye else "")
