"""A line on stderr whenever a command has been silent for long, so that a log shows that it is alive."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from audit.text import duration, printable

SILENCE = 20.0
"""Seconds."""


class Heartbeat:
    def __init__(self) -> None:
        self._stop = threading.Event()
        self.stage("Starting.")

    def stage(self, message: str, progress: Callable[[], str | None] = str) -> None:
        """Notes what the command now does. `progress` gives the words on how far it is, or None to stay silent."""
        self._message, self._progress, self._began = message, progress, time.monotonic()
        self.heard()

    def heard(self) -> None:
        self._last_line = time.monotonic()

    def stop(self) -> None:
        self._stop.set()

    @contextmanager
    def beating(self) -> Iterator[None]:
        self._stop = threading.Event()
        self.stage("Starting.")
        threading.Thread(target=self._beat, args=[self._stop], daemon=True).start()
        try:
            yield
        finally:
            self.stop()

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(SILENCE / 10):
            if time.monotonic() - self._last_line >= SILENCE and (progress := self._progress()) is not None:
                so_far = duration(time.monotonic() - self._began)
                print(
                    printable(f"Still working ({so_far}): {self._message} {progress}".strip()),
                    file=sys.stderr,
                    flush=True,
                )
                self.heard()


heartbeat = Heartbeat()
