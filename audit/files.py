"""Hashes, safe writes and the cache folder."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from audit.errors import InputError


def cache_folder() -> Path:
    return Path(os.environ.get("AUDIT_CACHE") or platformdirs.user_cache_path("infrapatch-audit")).absolute()


@contextmanager
def locked_for_writing(entry: Path) -> Iterator[None]:
    """Held while an entry of the cache is made. Reading a whole entry needs no lock, so a cache may be read-only."""
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"The cache lacks {entry}, and cannot be written: {error.strerror}. Set AUDIT_CACHE to a writable folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Adds the path to an `OSError` of the block. The one for a full disk has none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Writes the file so that after a crash it holds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with naming_file(path), partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def link_or_copy(source: Path, path: Path) -> None:
    """For a file that never changes."""
    try:
        path.hardlink_to(source)
    except OSError:  # Network shares often have no links.
        shutil.copyfile(source, path)


def earlier_results(folder: Path) -> list[Path]:
    """What `keep_result` has kept, oldest first."""
    return sorted(folder.glob("earlier/[0-9]*"), key=lambda path: (len(path.name), path.name))


def keep_result(folder: Path, files: Iterable[str], unchanging: Iterable[str] = ()) -> None:
    """Copies those of the files that exist to the next `earlier/N`, whole or not at all. Unchanging ones are linked."""
    partial = folder / "earlier" / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for name in files:
        if (folder / name).is_file():
            write_atomically(partial / name, (folder / name).read_bytes())
    for name in unchanging:
        (partial / name).parent.mkdir(exist_ok=True)
        link_or_copy(folder / name, partial / name)
    partial.rename(next(path for n in count(1) if not (path := partial.with_name(str(n))).exists()))


@contextmanager
def locked_folder(folder: Path, marker: str) -> Iterator[None]:
    """Makes the folder, and locks it for the block. Raises `InputError` if it is locked, or holds other files.

    `marker` is the file that shows it to be such a job's own. A new folder that never got one is removed again.
    """
    ours = (".lock", f".{marker}.partial")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder.")
    if folder.is_dir() and not (folder / marker).exists() and any(e.name not in ours for e in folder.iterdir()):
        raise InputError(f"--out {folder} holds other files. Name a new or empty folder.")
    created, lock = not folder.exists(), FileLock(folder / ours[0], blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another audit is writing to {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to --out {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
        if created and not (folder / marker).exists():
            for name in ours:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def unused_folder(out: Path | str | None, prefix: str) -> Path:
    """`out`, or a dated folder if it is None. Raises `InputError` unless it is new or empty."""
    path = Path(out) if out else dated_folder(prefix)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"--out {path} is not empty. Name a new or empty folder.")
    return path


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `out` only if the block ends well."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as staging:
        (folder := Path(staging, out.name)).mkdir()
        yield folder
        folder.replace(out)


def readable_name(text: str) -> str:
    """A short part of a folder's name that recalls the text."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:24].strip("-.") or "x"


def dated_folder(prefix: str = "") -> Path:
    stamp = prefix + time.strftime("%Y-%m-%d-%H%M%S")
    folders = (Path("audit-runs", f"{stamp}-{n}" if n > 1 else stamp) for n in count(1))
    return next(folder for folder in folders if not folder.exists())
