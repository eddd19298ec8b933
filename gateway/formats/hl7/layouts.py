"""From an order's OBXs to their layout and values, doing no more than it must.

A sender repeats a few layouts all day. So each is worked out once, and one that keeps coming is compiled
into a regular expression, which checks the layout and picks out the values in a quarter of the time.
"""

import re
from collections.abc import Sequence
from itertools import chain

from msgspec import Struct

from gateway.formats.hl7.layout import FIELDS, Layout
from gateway.formats.hl7.mapping import Mapping
from gateway.formats.hl7.message import Observations, Order, component
from gateway.formats.hl7.vocabulary import Vocabulary

KEPT = 256
LARGEST_KEPT = 32 * 1024  # characters of OBX
# Compiling costs as much as it saves on this many messages.
COMPILED_AFTER = 200
_RIVALS = 6  # expressions for one number of OBXs, each of which may have to be tried
_VALUE, _TIME = 5, 14


class Results(Struct):
    layout: Layout
    values: Sequence[str]  # OBX-5 of each
    times: Sequence[str]  # OBX-14 of each, or nothing
    kept: bool  # whether it is small enough to remember


class Layouts:
    def __init__(self, mapping: Mapping, vocabulary: Vocabulary) -> None:
        self._mapping, self._vocabulary = mapping, vocabulary
        self._sites = [(field, number) for name, field, number in mapping.eye.fields if name == "OBX"]
        self._known: dict[tuple[int, str], tuple[Layout, int]] = {}
        self._compiled: dict[int, list[tuple[re.Pattern[str], Layout, bool]]] = {}

    def read(self, order: Order) -> Results:
        run = "".join([segment.run for segment in order.segments])
        kept, lines = len(run) <= LARGEST_KEPT, run.count("\r")
        # An expression has a line end for each of these lines, so none can hide in a field that it skips.
        for expression, layout, timed in self._compiled.get(lines, ()) if kept else ():
            if match := expression.fullmatch(run):
                cells = match.groups()
                return (
                    Results(layout, cells[::2], cells[1::2], True)
                    if timed
                    else Results(layout, cells, (), True)
                )

        table = Observations(order.segments)
        columns = [table.column(field) for field in FIELDS]
        for field, number in self._sites:
            columns.append([component(raw, number) if number else raw for raw in table.column(field)])
        shape = table.count, "|".join(chain.from_iterable(columns))
        layout, seen = self._known.get(shape) or (Layout(columns, self._mapping, self._vocabulary), 0)
        times = table.column(_TIME)
        if kept:
            if len(self._known) >= KEPT:
                self._known, self._compiled = {}, {}
            self._known[shape] = layout, (seen + 1) % COMPILED_AFTER
            if seen + 1 == COMPILED_AFTER and lines == table.count:
                newest = self._expression(run, bool(times)), layout, bool(times)
                self._compiled[lines] = [newest, *self._compiled.get(lines, ())][:_RIVALS]
        return Results(layout, table.column(_VALUE) or [""] * table.count, times, kept)

    def _expression(self, run: str, timed: bool) -> re.Pattern[str]:
        fixed = {0, *FIELDS, *(field for field, _ in self._sites)}
        picked = (_VALUE, _TIME) if timed else (_VALUE,)
        rows = []
        for row in run.split("\r")[1:]:
            cells = row.split("|")
            # Only a row's last field ends at a line end, and the simpler class is twice as fast.
            free = ["[^|]*+"] * (len(cells) - 1) + [r"[^|\r]*+"]
            parts = [re.escape(cell) if field in fixed else free[field] for field, cell in enumerate(cells)]
            parts = [f"({part})" if field in picked else part for field, part in enumerate(parts)]
            rows.append(r"\r" + r"\|".join(parts) + "()" * sum(field >= len(cells) for field in picked))
        return re.compile("".join(rows))
