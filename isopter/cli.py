"""The `isopter` command."""

import importlib
import pkgutil
import sys

import typer

from isopter import commands
from ml.errors import IsopterError

app = typer.Typer(
    help="Tells an eye clinic which glaucoma patients are losing sight fastest.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(commands.__path__):
    if hasattr(group := importlib.import_module(f"isopter.commands.{module.name}"), "app"):
        app.add_typer(group.app)


def main() -> None:
    try:
        app()
    except IsopterError as error:
        sys.exit(f"isopter: {error}")
