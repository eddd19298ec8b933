"""Runs the benchmarks and prints their tables: `python -m benchmarks [NAME ...]`. Use an idle machine."""

import argparse
import importlib
import subprocess
import sys

from rich import box
from rich.console import Console
from rich.table import Table

# These give a table of figures. The rest print their own, and take options when run alone.
TABLES = ("acks", "pipeline", "fhir", "scale")
SCRIPTS = ("models", "files", "console", "upkeep")


def show(name: str, figures: dict[str, dict[str, float]]) -> None:
    table = Table(name, *figures, box=box.MARKDOWN)
    for row in dict.fromkeys(key for column in figures.values() for key in column):
        table.add_row(row, *(f"{column[row]:,}" if row in column else "" for column in figures.values()))
    Console(width=200).print(table)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"from {', '.join(TABLES + SCRIPTS)}; all of them without")
for name in parser.parse_args().names or TABLES + SCRIPTS:
    if name in TABLES:
        show(name, importlib.import_module(f"benchmarks.{name}").measure())
    else:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
