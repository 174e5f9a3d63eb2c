"""The state of a training run on disk, so that one which was stopped goes on to the same adapter."""

import io
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from audit.errors import InputError, one_line
from audit.files import locked_folder, write_atomically

SAVE_EVERY = 30.0
"""Seconds."""
_MARKER = "audit-adapt.txt"


class Progress:
    """`state` holds tensors and plain values. It starts as what was last saved under this key, or empty."""

    def __init__(self, folder: Path, key: str) -> None:
        self._path, self._saved_at = folder / f"{key[:16]}.pt", time.monotonic()
        self.has_others = any(path != self._path for path in folder.glob("*.pt"))
        """The folder holds the progress of other settings, images or weights."""
        try:
            self.state: dict[str, Any] = torch.load(self._path, "cpu", weights_only=True) if self._path.exists() else {}
        except Exception as error:  # A damaged archive has errors of many types.
            raise InputError(
                f"Cannot resume from {self._path}: {one_line(error)}. Delete it to start again."
            ) from error

    def save_if_due(self, **parts: Callable[[], Any]) -> None:
        """Each of `parts` gives the present value for its name in the state."""
        if time.monotonic() - self._saved_at < SAVE_EVERY:
            return
        self.state |= {name: part() for name, part in parts.items()}
        torch.save(self.state, content := io.BytesIO())
        write_atomically(self._path, content.getvalue())
        self._saved_at = time.monotonic()

    def results(self, name: str, measure: Callable[[Any], bool], items: Iterable[Any]) -> list[bool]:
        """`measure` of each item. Those that the state has under `name` are not measured again."""
        done = self.state.setdefault(name, [])
        for item in list(items)[len(done) :]:
            done.append(measure(item))
            self.save_if_due()
        return done


@contextmanager
def resumable_folder(out: Path, key: str) -> Iterator[tuple[Path, Progress]]:
    """A folder to fill, which becomes `out` only if the block ends well. Until then OUT.partial holds the progress."""
    out = out.resolve()
    work = out.with_name(f"{out.name}.partial")
    is_spent = False
    try:
        with locked_folder(work, _MARKER):
            write_atomically(work / _MARKER, b"The progress of `audit adapt`. Repeat the command to go on.\n")
            shutil.rmtree(staged := work / "adapter", ignore_errors=True)
            staged.mkdir()
            try:
                yield staged, Progress(work, key)
                staged.replace(out)
            finally:
                is_spent = not staged.exists() or not any(work.glob("*.pt"))
    finally:
        # Not before, because Windows cannot remove a lock that is held.
        if is_spent:
            shutil.rmtree(work, ignore_errors=True)
