"""The one-page report: HTML that needs no other file, to print or to file in the chart."""

from collections.abc import Iterable
from itertools import accumulate

from markupsafe import Markup

from gateway.record.chart import Chart
from gateway.web.console import pages
from gateway.web.console.drawing.timeline import timelines
from gateway.web.console.eye import views
from ml.results import Assessment, Flag

# In characters. A flag that is written out also takes its name and the rest of its last line.
_FLAG_ROOM, _FLAG_OVERHEAD = 820, 45
_MOST_NAMED = 6


def _fitting(flags: list[Flag]) -> tuple[list[Flag], list[Flag], int]:
    """So that the worst case fits the page: those written out, those only named, and how many are neither."""
    lengths = accumulate(len(flag.text) + _FLAG_OVERHEAD for flag in flags)
    room = _FLAG_ROOM - min(len(flags), _MOST_NAMED) * _FLAG_OVERHEAD / 2
    written = max(sum(length <= room for length in lengths), 1)
    return flags[:written], flags[written : written + _MOST_NAMED], len(flags[written + _MOST_NAMED :])


def style() -> str:
    return "".join(map(pages.asset, ("base.css", "pictures.css", "report.css")))


def report(chart: Chart, assessments: Iterable[Assessment], behind: bool = False) -> str:
    """`behind` says that the chart has changed since these assessments were made."""
    return _document([_sheet(chart, assessments, behind)])


def reports(patients: Iterable[tuple[Chart, Iterable[Assessment]]]) -> str:
    """One document, with a page for each patient."""
    return _document([_sheet(chart, assessments, False) for chart, assessments in patients])


def _sheet(chart: Chart, assessments: Iterable[Assessment], behind: bool) -> Markup:
    eyes = views(chart, {found.eye: found for found in assessments})
    drawn = timelines([view for view in eyes.values() if view], height=412)
    return Markup(
        pages.render(
            "report_sheet.html", chart=chart, eyes=eyes, timelines=drawn, behind=behind, fitting=_fitting
        )
    )


def _document(sheets: list[Markup]) -> str:
    return pages.render("report.html", sheets=sheets, style=Markup(style()))
