"""A table in memory, as a DataFrame or a list of dicts, in the form of a sheet."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from gateway.formats.tables.columns import PREFIXES, TableError
from gateway.formats.tables.sheets import Cells, as_text

_LISTS = {layer.value: prefix for layer, prefix in PREFIXES.items()}


@runtime_checkable
class Frame(Protocol):
    """A pandas DataFrame, which Isopter reads without depending on pandas."""

    def itertuples(self, index: bool, name: Any) -> Iterable[tuple[Any, ...]]: ...


Records = Frame | Sequence[Mapping[str, object]]


def cells(records: Records) -> Cells:
    return _of_frame(records) if isinstance(records, Frame) else _of_dicts(records)


def _of_frame(frame: Any) -> Cells:
    labels = frame.index
    # The patient, eye or date may have been made the index.
    if any(name is not None and name not in frame.columns for name in labels.names):
        frame = frame.reset_index(allow_duplicates=True)
    yield "columns", list(map(str, frame.columns))
    for label, values in zip(labels, frame.itertuples(index=False, name=None), strict=True):
        yield f"row {label}", list(map(as_text, values))


def _of_dicts(records: Sequence[Mapping[str, object]]) -> Cells:
    flat = list(map(_flat, records))
    titles = list({title: None for record in flat for title in record})
    yield "keys", list(map(str, titles))
    for index, record in enumerate(flat):
        yield f"item {index}", [as_text(record.get(title)) for title in titles]


def _flat(record: object) -> dict[str, object]:
    if not isinstance(record, Mapping):
        raise TableError(
            f"each exam must be a dict of the table format's columns, not {type(record).__name__}"
        )
    flat = dict(record)
    for name, prefix in _LISTS.items():
        points = flat.pop(name, None)
        if isinstance(points, Iterable) and not isinstance(points, str | Mapping):
            flat |= {f"{prefix}{number}": value for number, value in enumerate(points, 1)}
        elif points is not None:
            raise TableError(f"{name} must be a list, with a value for each point")
    return flat
