"""Model files, from a folder, the hub or a publisher's site. Weights are fetched only when asked for."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from audit.errors import AuditError, InputError, one_line
from audit.files import cache_folder, file_digest, json_digest

SETTINGS_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "qformer_tokenizer/*")
EXTRA_WEIGHTS = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "mm_projector.bin")
"""Where LLaVA's trainer and those derived from it save, beside an adapter, what they trained whole."""


class Source:
    """A folder on this machine."""

    def __init__(self, location: str, folder: Path) -> None:
        self.location = location
        self.folder = folder
        self.weight_patterns: Sequence[str] = ()

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not a JSON object: {one_line(error)}") from error

    @cached_property
    def weights(self) -> list[Path]:
        for pattern in self.weight_patterns:
            try:
                self._fetch(pattern)
            except OSError as error:
                raise AuditError(f"Cannot download {self.location}: {one_line(error)}") from error
            if found := sorted(self.folder.glob(pattern)):
                return found
        raise InputError(f"{self.location} has no weights file ({' or '.join(self.weight_patterns)}).")

    @property
    def extra_weights(self) -> list[Path]:
        return [self.folder / name for name in EXTRA_WEIGHTS if (self.folder / name).exists()]

    @property
    def settings_files(self) -> dict[str, Path]:
        """By their names below the folder. Asking for them downloads no weights."""
        return self._named(path for pattern in SETTINGS_FILES for path in self.folder.glob(pattern))

    @property
    def files(self) -> dict[str, Path]:
        """All that loading it reads, by their names below the folder."""
        return self._named([*self.weights, *self.extra_weights]) | self.settings_files

    def _named(self, paths: Iterable[Path]) -> dict[str, Path]:
        return {path.relative_to(self.folder).as_posix(): path for path in paths}

    @cached_property
    def digest(self) -> str:
        return json_digest({name: file_digest(path) for name, path in self.files.items()})

    def _fetch(self, pattern: str) -> None:
        """Make the files that match present in the folder."""


class HubSource(Source):
    def __init__(self, repo: str) -> None:
        super().__init__(repo, _snapshot(repo, SETTINGS_FILES, revision=None))

    def _fetch(self, pattern: str) -> None:
        _snapshot(self.location, [pattern], revision=self.folder.name)


class WebSource(Source):
    def __init__(self, url: str, files: Sequence[str]) -> None:
        super().__init__(url, cache_folder() / "models" / json_digest([url, files])[:16])
        self._files = files

    def _fetch(self, pattern: str) -> None:
        from torch.hub import download_url_to_file

        self.folder.mkdir(parents=True, exist_ok=True)
        for name in self._files:
            if not (self.folder / name).exists():
                download_url_to_file(f"{self.location}/{name}", str(self.folder / name), progress=sys.stderr.isatty())


def open_part(location: str, weight_patterns: Sequence[str]) -> Source:
    """As `open_source`, with the patterns of its weight files already set."""
    source = open_source(location)
    source.weight_patterns = weight_patterns
    return source


def open_source(location: str) -> Source:
    if os.path.isdir(location):  # noqa: PTH112 - Path.is_dir raises on an over-long name
        return Source(location, Path(location))
    try:
        return HubSource(location)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot find the model {location!r}: it is not a name in `audit models`, not a folder, and the hub"
            f" did not serve it ({type(error).__name__})."
        ) from error


def _snapshot(repo: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, utils

    # Only weights take long enough to deserve a progress bar.
    with nullcontext() if revision and sys.stderr.isatty() else utils.disable_progress_bars():
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
