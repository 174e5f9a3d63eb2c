"""How an operation tells its caller what is going on."""

from collections.abc import Collection

from audit.log import PROGRESS, get_logger
from audit.results.records import Sample

log = get_logger(PROGRESS)


class Listener:
    """Ignores all progress. Override the methods that you want to hear."""

    def say(self, message: str) -> None:
        """A stage begins, or the user should know something."""

    def begin(self, total: int, finished: Collection[Sample]) -> None:
        """The attack starts. A resumed run has some of its `total` images finished."""

    def recorded(self, sample: Sample) -> None:
        """An image's record is on disk."""


class LoggingListener(Listener):
    """Passes all on to another listener, and logs it too."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener or Listener()

    def say(self, message: str) -> None:
        log.info("%s", message)
        self._listener.say(message)

    def begin(self, total: int, finished: Collection[Sample]) -> None:
        self._listener.begin(total, finished)

    def recorded(self, sample: Sample) -> None:
        effort = f"{sample.updates} updates, {sample.queries} queries, {sample.seconds:.1f} s"
        log.info("%s: %s (%s).", sample.source, sample.status, sample.reason or effort)
        self._listener.recorded(sample)
