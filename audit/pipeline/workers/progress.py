"""What a worker has to keep of one call, on its way to the run, which alone writes to the run folder."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from audit.pipeline.jobs import Sink
from audit.results.journals import Entries, Journals
from audit.results.records import Sample
from audit.results.store import image_path

Kept = bytes | Sample | Entries
"""A PNG, a record, or more of a journal."""


@dataclass
class Progress:
    """The worker's `Sink` and `Journals`. One thread fills it while another empties it."""

    journals: Mapping[str, bytes]
    """By name, as the run had them when it made the call."""
    _unsent: deque[Kept] = field(default_factory=deque)

    def keep_png(self, content: bytes) -> str:
        self._unsent.append(content)
        return image_path(content)

    def record(self, sample: Sample) -> None:
        self._unsent.append(sample)

    def read(self, name: str, offset: int, size: int) -> bytes:
        return self.journals.get(name, b"")[offset : offset + size]

    def write(self, entries: Entries) -> None:
        self._unsent.append(entries)

    def take(self) -> list[Kept]:
        return [self._unsent.popleft() for _ in range(len(self._unsent))]


def pass_on(progress: Iterable[Kept], journals: Journals | None, sink: Sink | None) -> None:
    """Only an attack has a `sink`, and only it makes PNGs and records."""
    for kept in progress:
        if isinstance(kept, Entries) and journals:
            journals.write(kept)
        elif isinstance(kept, Sample) and sink:
            sink.record(kept)
        elif isinstance(kept, bytes) and sink:
            sink.keep_png(kept)
