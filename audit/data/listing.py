"""The files below a folder, before any is decoded."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from audit.data.boxes import Annotation
from audit.data.kinds import TABLE, kind_by_name, why_not_read
from audit.data.temperatures import is_table
from audit.data.video import Moment
from audit.errors import InputError

MAX_FILES = 1_000_000
CONTACT_SHEET = "contact-sheet.png"


@dataclass(frozen=True)
class Entry:
    source: str
    """The image's name in the run: its path below the data folder or as the manifest has it, and then its `part`."""
    path: Path
    label: str | None = None
    group: str | None = None
    captions: tuple[str, ...] = ()
    unsupported: str | None = None
    """Why the file is not read, if it holds pictures that cannot be."""
    annotation: Annotation | None = None
    part: Moment | int | None = None
    """The moment of a recording, or the place in a stack."""

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(self.source.split("/")[:-1])


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    """Sentences for the user: how the data set was understood, and what was passed over."""


def list_folder(folder: Path) -> list[Entry]:
    """Every file below it that holds pictures, readable or not."""
    return sorted_out(list(files_below(folder)))[0]


def sorted_out(
    files: list[Entry], holds_boxes: Callable[[Entry], bool] = lambda _: False
) -> tuple[list[Entry], list[Entry]]:
    """The files that hold pictures, and the others."""
    pictures, others = list[Entry](), list[Entry]()
    for file in files:
        if (kind := kind_by_name(file.path)) == TABLE:
            (pictures if not holds_boxes(file) and is_table(file.path) else others).append(file)
        elif not kind and (why := why_not_read(file.path)):
            pictures.append(Entry(file.source, file.path, unsupported=why))
        else:
            (pictures if kind else others).append(file)
    return pictures, others


def files_below(folder: Path) -> Iterator[Entry]:
    """In a fixed order, without hidden files and what an audit wrote."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    visited, count = set(), 0
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A run folder's patched images must not be taken for data, nor a link followed in a circle.
        if (real := Path(parent).resolve()) in visited or {"run.json", "samples.jsonl"} <= set(names):
            folders.clear()
            continue
        visited.add(real)
        if (count := count + len(names)) > MAX_FILES:
            raise InputError(f"{folder} holds over {MAX_FILES:,} files, which is the limit. Name a folder inside it.")
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        above = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in sorted(names):
            if not name.startswith(".") and name != CONTACT_SHEET:
                yield Entry(as_text(above + name), Path(parent, name))


def as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
