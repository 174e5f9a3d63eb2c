"""Where unfinished searches keep their progress: a file for each, named after its image."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from audit.files import json_digest, naming_file


class Entries(NamedTuple):
    """The end of a journal from `offset` on, in place of whatever was there."""

    name: str
    offset: int
    content: bytes


class Journals(Protocol):
    def read(self, name: str, offset: int, size: int) -> bytes:
        """Fewer bytes where the journal ends, and none if there is no such journal."""

    def write(self, entries: Entries) -> None: ...


def journal_name(source: str, search: object) -> str:
    return _prefix(source) + json_digest(search)[:16]


def _prefix(source: str) -> str:
    return f"{json_digest(source)[:16]}."


@dataclass(frozen=True)
class JournalFolder:
    path: Path

    def read(self, name: str, offset: int, size: int) -> bytes:
        if not (self.path / name).exists():
            return b""
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def write(self, entries: Entries) -> None:
        self.path.mkdir(exist_ok=True)
        with naming_file(path := self.path / entries.name), path.open("ab") as file:
            file.truncate(entries.offset)
            file.write(entries.content)

    def contents(self, sources: Collection[str] | None = None) -> dict[str, bytes]:
        """By name, the journals of these images, or else all."""
        patterns = ["*"] if sources is None else [f"{_prefix(source)}*" for source in sources]
        return {path.name: path.read_bytes() for pattern in patterns for path in self.path.glob(pattern)}

    def remove(self, source: str) -> None:
        for path in self.path.glob(f"{_prefix(source)}*"):
            path.unlink()
