"""Standard logging under the logger `audit`, and the log file of a run. No secret reaches either."""

import logging
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from audit.errors import one_line
from audit.secrets import hidden_in_urls, redact, register_secrets
from audit.text import printable

PROGRESS = "audit.progress"
"""The logger that repeats what a `Listener` is told."""
FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

logging.getLogger("audit").addHandler(logging.NullHandler())


class RunLog(MemoryHandler):
    """A run's log. Lines wait in memory until the run may write to its folder."""

    def __init__(self) -> None:
        super().__init__(capacity=0)

    def write_to(self, path: Path) -> None:
        file = logging.FileHandler(path, encoding="utf-8")
        file.setFormatter(logging.Formatter(FORMAT))
        # A full disk is reported by the next record that has to be stored, not by a traceback for each line.
        file.handleError = lambda record: None  # type: ignore[method-assign]
        self.setTarget(file)
        self.flush()

    def close(self) -> None:
        file = self.target
        super().close()
        if file:
            with suppress(OSError):
                file.close()


_open_logs: list[RunLog] = []
_own_log: ContextVar[RunLog | None] = ContextVar("own_log", default=None)


class _Logger(logging.LoggerAdapter):
    """Writes to a run's log at every level, without changing the levels that the user's program has set."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        # A helper thread does not know its run, so its lines go to all that are open.
        logs = [own] if (own := _own_log.get()) else list(_open_logs)
        text = printable(redact(hidden_in_urls(str(msg) % args)))
        for each in logs:
            each.handle(logging.LogRecord(self.name, level, "", 0, text, None, None))
        self.logger.log(level, "%s", text, stacklevel=2)


def get_logger(name: str) -> logging.LoggerAdapter:
    return _Logger(logging.getLogger(name))


@contextmanager
def run_log(secrets: Collection[str]) -> Iterator[RunLog]:
    """Collects what the block logs, and the error that ends it, with `secrets` hidden."""
    register_secrets(secrets)
    _open_logs.append(log := RunLog())
    token = _own_log.set(log)
    try:
        yield log
    except BaseException as error:
        for line in "".join(traceback.format_exception(error)).splitlines():
            get_logger(__name__).debug("%s", line)
        get_logger(PROGRESS).error("Stopped: %s", one_line(error))
        raise
    finally:
        _own_log.reset(token)
        _open_logs.remove(log)
        log.close()
