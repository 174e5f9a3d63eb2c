"""The export cache's housekeeping: which changes of the code void it, and what it evicts."""

import ast
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from audit.errors import InputError
from audit.files import json_digest
from audit.log import get_logger

log = get_logger("audit.exporters")
DEFAULT_LIMIT_GB = 50.0
IN_USE_SECONDS = 24 * 3600
"""An export that was used since then may belong to a run or a server that is still going."""


def code_digest(source: bytes) -> str:
    """A hash of a Python file, whatever its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line for line in body if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    return json_digest(ast.dump(tree))


def size_limit() -> float:
    """In bytes."""
    given = os.environ.get("AUDIT_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if (limit := float(given)) >= 0:
            return limit * 1e9
    raise InputError(f"AUDIT_CACHE_GB must be a number of gigabytes, not {given!r}.")


def mark_used(export: Path) -> None:
    # The cache may be read-only.
    with suppress(OSError):
        os.utime(export)


def evict(folder: Path, limit: float) -> None:
    """Removes the least recently used exports of the folder until it holds `limit` bytes, or only ones in use."""
    # Another process may be evicting too.
    with suppress(OSError):
        used = {path: path.stat().st_mtime for path in folder.iterdir() if path.is_dir()}
        sizes = {path: sum(file.lstat().st_size for file in path.rglob("*")) for path in used}
        for path in sorted(used, key=used.__getitem__):
            if sum(sizes.values()) > limit and time.time() - used[path] > IN_USE_SECONDS:
                log.info("Evicting %s from the cache.", path.name)
                shutil.rmtree(path)
                del sizes[path]
