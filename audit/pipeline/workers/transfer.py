"""A model's files on their way to a worker's cache, where they go by their hash."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from audit.errors import AuditError
from audit.files import cache_folder
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.sources import Source

CHUNK_BYTES = 2**26


class MissingFiles(AuditError):
    """The worker's machine does not have the source with this digest."""


@dataclass(frozen=True)
class Chunk:
    digest: str
    name: str
    offset: int
    content: bytes


def sources_of(checkpoint: Checkpoint) -> dict[str, Source]:
    sources = filter(None, (checkpoint.source, *checkpoint.parts.values(), checkpoint.adapter))
    return {source.digest: source for source in sources}


def link_into_cache(source: Source) -> None:
    """Links the files into this machine's cache, so that its workers need no copy."""
    with suppress(OSError):
        for name, path in source.files.items():
            (link := _folder(source.digest) / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())


def chunks_of(source: Source) -> Iterator[Chunk]:
    for name, path in source.files.items():
        with path.open("rb") as file:
            for offset in range(0, max(path.stat().st_size, 1), CHUNK_BYTES):
                yield Chunk(source.digest, name, offset, file.read(CHUNK_BYTES))


def clear(digest: str) -> None:
    """Removes a copy before it is sent again, so that no chunk is written through a link into the user's file."""
    if _folder(digest).exists():
        shutil.rmtree(_folder(digest))


def receive(chunk: Chunk) -> None:
    (path := _folder(chunk.digest) / chunk.name).parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if chunk.offset else "xb") as file:
        file.write(chunk.content)


def local_copy(source: Source) -> Source | None:
    """This machine's copy of the source, or None. It is hashed again, so a partial or stale one is never used."""
    copy = Source(source.location, _folder(source.digest))
    copy.weight_patterns = source.weight_patterns
    with suppress(AuditError, OSError):
        if copy.digest == source.digest:
            return copy
    return None


def on_this_machine(checkpoint: Checkpoint) -> Checkpoint:
    def local(source: Source) -> Source:
        if copy := local_copy(source):
            return copy
        raise MissingFiles(source.digest)

    parts = {name: local(part) for name, part in checkpoint.parts.items()}
    adapter = checkpoint.adapter and local(checkpoint.adapter)
    return replace(checkpoint, source=local(checkpoint.source), parts=parts, adapter=adapter)


def _folder(digest: str) -> Path:
    return cache_folder() / "shipped" / digest
