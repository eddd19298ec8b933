"""The `isopter` command."""

import sys
from typing import Annotated

import typer

from isopter.commands import doctor, files, hl7, models, repair, serve, tokens, upkeep
from ml.errors import IsopterError

app = typer.Typer(
    help="Tells an eye clinic which glaucoma patients are losing sight fastest.",
    epilog="New here? Run `isopter demo`. `isopter COMMAND --help` explains each command.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for group in serve, hl7, files, repair, doctor, tokens, upkeep, models:  # as a new site meets them
    app.add_typer(group.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"isopter {version('isopter')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the release and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except IsopterError as error:
        sys.exit(f"isopter: {error}")
