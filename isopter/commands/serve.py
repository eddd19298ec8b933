"""demo, serve and worker."""

import sys
from typing import Annotated

import typer

from isopter.commands.common import DataDir, database, settings

app = typer.Typer()

MllpPort = Annotated[int | None, typer.Option(help="The port for HL7.", show_default="2575")]
HttpPort = Annotated[int | None, typer.Option(help="The port for FHIR and the console.", show_default="8080")]


@app.command()
def demo(
    patients: Annotated[int, typer.Option(min=1, max=10_000, help="How many to simulate.")] = 60,
    mllp_port: MllpPort = None,
    http_port: HttpPort = None,
    stay: Annotated[bool, typer.Option("--stay/--exit", help="Keep the console open afterwards.")] = True,
) -> None:
    """Try Isopter on a simulated clinic.

    It starts a gateway in a temporary folder, sends it the clinic, and shows the most pressing eyes.
    """
    import tempfile

    import uvloop

    from gateway.settings import environment
    from isopter import demo

    # Simulated patients must never reach a real database, broker or FHIR server.
    kept = {name: v for name, v in environment().items() if name in ("mllp_port", "http_port", "admin_token")}
    with tempfile.TemporaryDirectory(prefix="isopter-demo-") as folder:
        chosen = settings(kept, data_dir=folder, mllp_port=mllp_port, http_port=http_port, log_level="error")
        uvloop.run(demo.run(chosen, patients, stay))


@app.command()
def serve(
    data_dir: DataDir = None,
    mllp_port: MllpPort = None,
    http_port: HttpPort = None,
    dicom_port: Annotated[
        int | None, typer.Option(help="The port for DICOM C-STORE.", show_default="off")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    worker: Annotated[bool, typer.Option(help="Run a worker too, unless ISOPTER_BROKER_URL is set.")] = True,
) -> None:
    """Run the gateway.

    With no other settings, it uses SQLite and a worker of its own.
    """
    import uvloop

    from gateway.runtime import logs
    from isopter import service

    logs.log_crashes()
    chosen = settings(
        data_dir=data_dir, mllp_port=mllp_port, http_port=http_port, dicom_port=dicom_port, host=host
    )
    db = database(chosen)

    async def run() -> None:
        stop = service.stop_signal()
        async with service.running(chosen, db, worker) as ports:
            if sys.stdout.isatty():  # a service manager gets JSON lines alone
                typer.echo(service.welcome(chosen, ports))
            await stop.wait()

    uvloop.run(run())
    db.close()


@app.command()
def worker(data_dir: DataDir = None) -> None:
    """Run a Celery worker, on the GPU where there is one."""
    from gateway.runtime import logs
    from workers import celery_app

    logs.log_crashes()
    celery_app.run(settings(data_dir=data_dir))
