"""Waking Celery workers. A job carries nothing but its name, and losing one only costs a second's wait."""

import ssl
import threading
import time
from enum import StrEnum
from typing import Any

import structlog
from celery import Celery
from kombu import Queue
from kombu.exceptions import ChannelError

log = structlog.get_logger()

QUEUE = Queue("isopter")
# With every worker down or busy, more jobs than this would add nothing.
_ENOUGH_WAITING = 16
_SPACING_SECONDS = 0.02


class JobName(StrEnum):
    ASSESS = "isopter.assess"
    DELIVER = "isopter.deliver"


def celery_app(broker_url: str) -> Celery:
    app = Celery("isopter", set_as_current=False)
    app.conf.update(
        # Not broker_url, which gives way to a CELERY_BROKER_URL that is meant for another program.
        broker_read_url=broker_url,
        broker_write_url=broker_url,
        # kombu would check no certificate. Options in the URL take precedence.
        broker_use_ssl=broker_url.startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
        task_queues=[QUEUE],
        task_default_queue=QUEUE.name,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={"socket_timeout": 5, "socket_connect_timeout": 2},
    )
    return app


class Waker:
    """Calling it never blocks: a thread of its own talks to the broker, which may be down or paused."""

    def __init__(self, app: Celery, job: JobName) -> None:
        self._app, self._job = app, job
        self._wanted = threading.Event()
        threading.Thread(target=self._run, name=f"wake {job}", daemon=True).start()

    def __call__(self) -> None:
        self._wanted.set()

    def _run(self) -> None:
        while self._wanted.wait():
            try:
                self._publish()
            except Exception as error:
                log.warning("broker_unavailable", error=type(error).__name__)
                time.sleep(2)

    def _publish(self) -> None:
        with self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel: Any = connection.default_channel
            while self._wanted.wait():
                self._wanted.clear()
                try:
                    waiting = channel.queue_declare(QUEUE.name, passive=True).message_count
                except ChannelError:
                    # Redis has no empty lists.
                    waiting = 0
                if waiting < _ENOUGH_WAITING:
                    self._app.send_task(self._job.value, connection=connection)
                time.sleep(_SPACING_SECONDS)
