"""From an order's OBXs to their layout and values, without working the layout out again.

A sender repeats a few layouts all day. So each is cached, and one that keeps coming is compiled into a
regular expression, which checks the layout and picks out the values without splitting every field.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from gateway.formats.hl7.mapping import Mapping
from gateway.formats.hl7.message import OBX_WIDTH, ObxTable, Order, component
from gateway.formats.hl7.obx_layout import FIELDS, ObxLayout
from gateway.formats.hl7.vocabulary import Vocabulary

CACHE_SIZE = 256
COMPILED_AFTER = 200  # compiling costs as much as it saves on this many messages
_LARGEST_CACHED = 32 * 1024  # characters of OBX
_RIVALS = 6  # expressions for one number of OBXs, each of which may have to be tried
_VALUE, _TIME = 5, 14


class OrderResults(Struct):
    layout: ObxLayout
    values: Sequence[str]  # OBX-5 of each
    times: Sequence[str]  # OBX-14 of each, or nothing
    cacheable: bool


class ObxLayoutCache:
    def __init__(self, mapping: Mapping, vocabulary: Vocabulary) -> None:
        self._mapping, self._vocabulary = mapping, vocabulary
        self._sites = [(field, number) for name, field, number in mapping.eye.fields if name == "OBX"]
        self._fixed = {0, *FIELDS, *(field for field, _ in self._sites)}
        self._known: dict[tuple[object, ...], tuple[ObxLayout, int]] = {}
        self._compiled: dict[int, list[tuple[re.Pattern[str], ObxLayout, bool]]] = {}

    def read(self, order: Order) -> OrderResults:
        run = "".join([segment.run for segment in order.segments])
        cacheable, lines = len(run) <= _LARGEST_CACHED, run.count("\r")
        # Only expressions with this many line ends are tried, so a skipped field cannot swallow a segment.
        for expression, layout, timed in self._compiled.get(lines, ()) if cacheable else ():
            if match := expression.fullmatch(run):
                cells = match.groups()
                values, times = (cells[::2], cells[1::2]) if timed else (cells, ())
                return OrderResults(layout, values, times, cacheable)

        table = ObxTable(order.segments, max(OBX_WIDTH, *self._fixed))
        columns: list[Sequence[str]] = [table.column(field) for field in FIELDS]
        for field, number in self._sites:
            columns.append([component(raw, number) if number else raw for raw in table.column(field)])
        key, times = (table.count, *map("|".join, columns)), table.column(_TIME)
        layout, seen = self._known.get(key) or (ObxLayout(columns, self._mapping, self._vocabulary), 0)
        if cacheable:
            if len(self._known) >= CACHE_SIZE:
                self._known, self._compiled = {}, {}
            self._known[key] = layout, (seen + 1) % COMPILED_AFTER
            if seen + 1 == COMPILED_AFTER and lines == table.count:
                newest = self._expression(run, bool(times)), layout, bool(times)
                self._compiled[lines] = [newest, *self._compiled.get(lines, ())][:_RIVALS]
        return OrderResults(layout, table.column(_VALUE) or [""] * table.count, times, cacheable)

    def _expression(self, run: str, timed: bool) -> re.Pattern[str]:
        picked = (_VALUE, _TIME) if timed else (_VALUE,)
        rows = []
        for row in run.split("\r")[1:]:
            cells = row.split("|")
            # Only a row's last field ends at a line end, and the simpler class is twice as fast.
            free = ["[^|]*+"] * (len(cells) - 1) + [r"[^|\r]*+"]
            parts = [re.escape(cell) if n in self._fixed else free[n] for n, cell in enumerate(cells)]
            parts = [f"({part})" if field in picked else part for field, part in enumerate(parts)]
            rows.append(r"\r" + r"\|".join(parts) + "()" * sum(field >= len(cells) for field in picked))
        return re.compile("".join(rows))
