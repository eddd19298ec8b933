"""Rendering pages and CSV files. Nothing here needs a server."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from functools import cache
from hashlib import sha256
from importlib import import_module
from importlib.resources import files
from typing import Any

import jinja2

from gateway.record import reviews
from gateway.web.console import wording
from gateway.web.console.drawing import bars, disc, fields, timeline
from ml.clinical.exams import MEASURES
from ml.clinical.grids import Pattern

_FILTERS = (
    "number",
    "signed",
    "span",
    "percent",
    "level",
    "flag",
    "day",
    "moment",
    "count",
    "duration",
    "since",
    "name",
    "age",
    "unit",
    "prose",
)


@cache
def asset(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text(encoding="utf-8")


@cache
def asset_url(name: str) -> str:
    """It changes with the content, so a browser may keep the file for good."""
    return f"/console/static/{name}?v={sha256(asset(name).encode()).hexdigest()[:10]}"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {name: getattr(wording, name) for name in _FILTERS}
    environment.globals |= {"fields": fields, "timeline": timeline, "disc": disc.disc, "bars": bars}
    environment.globals |= {"asset_url": asset_url, "today": date.today, "zip": zip}
    environment.globals |= {"Pattern": Pattern, "MEASURES": MEASURES, "is_of": reviews.is_of}
    return environment


def prepare() -> None:
    """Do now what would make the first patient's page take most of a second."""
    for name in _templates().list_templates():
        _templates().get_template(name)
    import_module("scipy.special")


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def csv_text(batches: Iterable[Iterable[Sequence[object]]]) -> Iterator[str]:
    """For a spreadsheet, which must find the encoding, and must not take a name for a formula."""
    yield "\N{BYTE ORDER MARK}"
    for batch in batches:
        text = io.StringIO()
        # Everything but a number is quoted, since some spreadsheets split at semicolons too.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in batch)
        yield text.getvalue()


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
