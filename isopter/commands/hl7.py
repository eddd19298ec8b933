"""For interface engineers: send messages, and see how they are read."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isopter.commands import common
from isopter.commands.files import DateOrder, Encoding, Percentages
from ml.errors import IsopterError

if TYPE_CHECKING:
    from gateway.formats.hl7.inspection import Line

app = typer.Typer()

Paths = Annotated[list[Path], typer.Argument(metavar="FILE", help="Files, or folders of them.", exists=True)]


def _pem(what: str) -> object:
    return typer.Option(help=f"{what}, as PEM. Turns TLS on.", exists=True)


def _say(text: str, colour: str | None = None) -> None:
    typer.secho(common.printable(text), fg=colour)


@app.command()
def send(
    paths: Paths,
    host: Annotated[str, typer.Option(help="The gateway's address.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option("--port", "--mllp-port", help="Its port for HL7.", show_default="2575")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each ACK.", min=0.001)] = 30,
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS, trusting the system's authorities.")] = False,
    ca: Annotated[Path | None, _pem("The authority that signed the gateway's certificate")] = None,
    cert: Annotated[Path | None, _pem("This client's certificate")] = None,
    key: Annotated[Path | None, _pem("Its key, if that is in another file")] = None,
) -> None:
    """Send HL7 files over MLLP and show each ACK.

    Exits 1 unless all were accepted.
    """
    from gateway.delivery import mllp_client
    from gateway.formats.hl7 import files

    settings = common.settings(mllp_port=port)
    context = mllp_client.tls(ca, cert, key) if tls or ca or cert or key else None
    sent = failed = 0
    with mllp_client.Client(host, settings.mllp_port, context, timeout) as connection:
        for where, body in files.everything(paths, settings):
            sent += 1
            if body.startswith(b"\x0b"):
                _say(f"{where}: not sent: it is cut off, or over the size limit", "red")
                failed += 1
                continue
            try:
                ack = connection.send(body)
            except mllp_client.NoAnswer as silence:
                # A gateway tells a client that it refuses nothing of why.
                hint = "Check that it runs, that it allows this address, and its TLS (--ca, --cert)."
                raise IsopterError(f"{where}: {silence}. {hint}") from None
            if ack is None:
                _say(f"{where}: sent; it asks for no ACK")
            else:
                _say(f"{where}: {ack.code} {ack.control_id}", "green" if ack.accepted else "red")
                for error in ack.errors:
                    _say(f"  {error}")
                failed += not ack.accepted
    if sent != 1:
        _say(f"{sent:,} messages, {failed:,} not accepted")
    raise typer.Exit(1 if failed or not sent else 0)


@app.command()
def inspect(
    paths: Paths,
    mapping: Annotated[
        Path | None, typer.Option(help="A mapping file or folder.", show_default="ISOPTER_MAPPINGS_DIR")
    ] = None,
    draft: Annotated[bool, typer.Option("--draft", help="Print a first mapping for this sender.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Also check HL7 against the standard.")] = False,
    encoding: Encoding = "utf-8",
    date_order: DateOrder = None,
    percentages: Percentages = None,
) -> None:
    """Show how messages are read, or draft a mapping.

    Nothing is stored. Exits 1 if a message would be held.
    """
    from gateway.formats.hl7 import conformance, drafting, files, inspection
    from gateway.formats.hl7.reader import Reader
    from gateway.formats.tables.files import Spelling
    from gateway.ingest.files import Files
    from gateway.record import description
    from gateway.record.messages import Format

    settings = common.settings(mappings_dir=mapping)
    if draft:  # the shell has already emptied the file that it goes to, which may be among the site's
        settings = settings.model_copy(update={"mappings_dir": mapping})
    reader = Reader(settings)
    if draft:
        every = (reader.parse(body) for _, body in files.everything(paths, settings))
        typer.echo(drafting.draft(parsed.message for parsed in every if parsed.message), nl=False)
        return
    failures: list[str] = []
    failed = unmapped = False
    source = Files(
        settings, Spelling.of(encoding, date_order, percentages), fail=failures.append, notify=_say
    )
    for arrival in (arrival for found in source.find(paths) for arrival in source.arrivals(*found)):
        reading = arrival.reading
        _say(f"{arrival.origin}: {reading.type or 'unknown'} from {reading.sender or 'no one named'}", "cyan")
        if arrival.format is Format.HL7:
            parsed = reader.parse(arrival.body)
            heading, lines = inspection.explain(reader, parsed)
            _say(heading)
            _table(lines)
            unmapped |= bool(reading.problems and parsed.message and not settings.mappings_dir)
            for violation in conformance.violations(parsed.message) if strict and parsed.message else ():
                failed = True
                _say(f"Not standard: {violation}", "yellow")
        for fact in reading.facts:
            for line in description.describe(fact):
                _say(line)
        if reading.skipped and not (reading.facts or reading.problems):
            _say(f"Skipped: {reading.skipped}")
        for problem in reading.problems:
            _say(f"Held: {problem}", "red")
        if reading.problems:
            failed = True
            failures.pop()  # told above; those that remain are of whole files
        typer.echo()
    for failure in failures:
        _say(failure, "red")
    if unmapped:
        _say("No mappings were given. If this sender has a layout of its own, --draft writes one.")
    raise typer.Exit(1 if failed or failures else 0)


def _table(lines: "list[Line]") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("Field", "Name", "Value", "Read as", box=box.SIMPLE_HEAD, pad_edge=False)
    for field, name, value, use, used in lines:
        cells = field, name, value, use if used else f"ignored: {use}"
        table.add_row(*(Text(common.printable(cell)) for cell in cells), style=None if used else "dim")
    console = Console()
    if lines:
        (console if console.is_terminal else Console(width=200)).print(table)
