"""A Celery worker. It runs on threads, since CUDA does not survive a fork: start more workers to scale."""

import signal
import sys
import warnings

from celery import signals
from celery.exceptions import SecurityWarning

from gateway.runtime.broker import JobName, Waker, celery_app
from gateway.settings import Settings
from ml.errors import IsopterError


def run(settings: Settings) -> None:
    if settings.broker_url is None:
        raise IsopterError(
            "Set ISOPTER_BROKER_URL (such as redis://localhost:6379/0) and ISOPTER_DATABASE_URL. "
            "With neither, `isopter serve` runs a worker of its own."
        )
    from workers.worker import Worker

    app = celery_app(settings.broker_url.get_secret_value())
    # Any receiver of this signal stops Celery from replacing the logging set-up.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # It objects to running as root, in words that the log would drop. No job carries anything to run.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    # The jobs start before Celery sets its own handler, and a batch in hand must be finished even then.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Worker(settings) as worker:
        if worker.deliveries:
            worker.assess.after_step = Waker(app, JobName.DELIVER)

        @app.task(name=JobName.ASSESS.value)
        def assess() -> None:
            worker.assess.wake()

        @app.task(name=JobName.DELIVER.value)
        def deliver() -> None:
            worker.wake_deliveries()

        # Celery takes a moment to stop, in which the jobs must not claim further batches.
        signals.worker_shutting_down.connect(lambda **_: worker.stop(), weak=False)
        alone = "--without-mingle", "--without-gossip", "--without-heartbeat"
        app.worker_main(["--quiet", "worker", "--pool=threads", "--concurrency=4", *alone])
