from dataclasses import dataclass, field
from pathlib import Path

import openpyxl
import pytest

from gateway.formats.tables.files import Spelling
from gateway.ingest.files import Files
from gateway.settings import Settings


@dataclass
class Loaded:
    charts: list = field(default_factory=list)
    failures: list = field(default_factory=list)
    notices: list = field(default_factory=list)

    @property
    def exams(self):
        return [entry.exam for chart in self.charts for entry in chart.exams]

    @property
    def exam(self):
        assert self.failures == []
        (exam,) = self.exams
        return exam


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Read tables, each given as a CSV file's text or bytes, as a workbook, or by its path."""
    monkeypatch.chdir(tmp_path)

    def load(*tables, timezone=None, encoding="utf-8", date_order=None, percentages=None, authority=None):
        paths = []
        for number, table in enumerate(tables):
            if isinstance(table, openpyxl.Workbook):
                paths.append(tmp_path / f"{number}.xlsx")
                table.save(paths[-1])
            elif isinstance(table, Path):
                paths.append(table)
            else:
                paths.append(tmp_path / f"{number}.csv")
                paths[-1].write_bytes(table.encode() if isinstance(table, str) else table)
        loaded = Loaded()
        spelling = Spelling.of(encoding, date_order, percentages, authority)
        files = Files(Settings(timezone=timezone), spelling, loaded.failures.append, loaded.notices.append)
        loaded.charts = files.charts(path.relative_to(tmp_path) for path in paths)
        return loaded

    return load
