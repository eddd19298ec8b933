"""Logging, as JSON lines on stderr. No patient data may reach it, even from an exception or a library."""

import linecache
import logging
import sys
import threading
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Annotated, Any, Literal

import msgspec
import structlog
from pydantic import BeforeValidator
from structlog.typing import EventDict

from gateway.settings import Section, Settings

log = structlog.get_logger()


class LogSettings(Section):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"


def configure(settings: Settings) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            _without_exception_text,
            lambda _, __, event: msgspec.json.encode(event, enc_hook=str),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.section(LogSettings).log_level),
        logger_factory=structlog.BytesLoggerFactory(_Stderr()),  # type: ignore[arg-type]
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Libraries()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: log.error("thread_failed", exc_info=failure.exc_value)


def log_crashes() -> None:
    """For a server, whose stderr is its log: a traceback's last line may quote a patient's data."""

    def crashed(_: type[BaseException], error: BaseException, __: TracebackType | None) -> None:
        log.critical("crashed", exc_info=error)

    sys.excepthook = crashed
    sys.unraisablehook = lambda failure: log.error("cleanup_failed", exc_info=failure.exc_value)


class _Stderr:
    def write(self, line: bytes) -> None:
        # A full disk must not turn a log line into a failure of the work that it describes.
        with suppress(OSError):
            sys.stderr.write(line.decode())
            sys.stderr.flush()

    def flush(self) -> None:
        pass


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Only words that stand in the library's own source: arguments, and messages that were put together
        # beforehand, may hold URLs or values.
        template = record.msg.partition("\n")[0] if isinstance(record.msg, str) else ""
        literal = any(template in line for line in linecache.getlines(record.pathname))
        error = record.exc_info[1] if record.exc_info else None
        level = min(record.levelno // 10 * 10, logging.CRITICAL)
        text, line = template if literal else "", f"{record.module}:{record.lineno}"
        log.log(level, "library", logger=record.name, text=text, line=line, exc_info=error)


def _without_exception_text(_: Any, __: str, event: EventDict) -> EventDict:
    given = event.pop("exc_info", None)
    error = sys.exception() if given is True else given
    if isinstance(error, BaseException):
        event["error"] = type(error).__name__
        event["where"] = [
            f"{frame.f_globals.get('__name__')}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
    return event
