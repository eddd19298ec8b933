"""doctor."""

import typer

from isopter.commands.common import DataDir, settings

app = typer.Typer()


@app.command()
def doctor(data_dir: DataDir = None) -> None:
    """Check a site's set-up, and say what to fix.

    Run it with the gateway's settings. It changes nothing, and exits 1 if a check fails.
    """
    from gateway.doctor import CHECKS, Level, examine
    from workers.doctor import CHECKS as WORKER_CHECKS

    colours = {Level.OK: "green", Level.WARN: "yellow", Level.FAIL: "red"}
    failed = False
    for subject, finding in examine(settings(data_dir=data_dir), CHECKS | WORKER_CHECKS):
        level = typer.style(f"{finding.level:<6}", fg=colours[finding.level])
        typer.echo(f"{level}{subject:<14}{finding.text}")
        if finding.fix:
            typer.echo(f"{'':<20}Fix: {finding.fix}")
        failed |= finding.level is Level.FAIL
    raise typer.Exit(int(failed))
