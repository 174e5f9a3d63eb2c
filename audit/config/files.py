"""From a TOML file and options to checked settings."""

import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from audit.errors import InputError, one_line

PATHS = ("adapter", "data", "held_out", "out", "baseline", "checkpoint")

_OWN_KEYS = {
    "decoding": ("seed",),
    "constants": ("seed", "task", "prompt", "max_new_tokens"),
    "tensors": ("prompt",),
    "coco": ("classes",),
    "guard": ("threshold",),
}
"""Keys of a table that are also the names of settings."""


def read_settings_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {one_line(error)}") from error
    if unknown := sorted(set(values) - set(known)):
        close = difflib.get_close_matches(unknown[0].casefold(), known, 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InputError(f"{path} has an unknown key: {', '.join(unknown)}.{hint}")
    return relative_to(path.parent, values)


def read_settings(
    config: Path | str | None, known: Collection[str], options: Mapping[str, Any], used: Collection[str] | None = None
) -> dict[str, Any]:
    """The values in the file, if there is one, under the options that are given. `used` defaults to `known`."""
    from_file = read_settings_file(Path(config), known) if config else {}
    check_nothing_misplaced(from_file, used or known)
    return from_file | given(options)


def check_nothing_misplaced(values: Mapping[str, Any], used: Collection[str]) -> None:
    """Refuses a setting in `used` that stands below a [table] line, where TOML takes it for a key of that table."""
    for table, content in values.items():
        for path, value in _leaves(content, (table,)) if isinstance(content, dict) else ():
            if not (name := setting_called(path[-1], used)) or name in _OWN_KEYS.get(path[-2], ()):
                continue
            # A class may be called "target". Only the images can tell, in `check_label_map`.
            may_be_class = table == "label_map" and table in used and isinstance(value, str | list)
            if not may_be_class:
                raise misplaced(path[-1], ".".join(path[:-1]))


def setting_called(key: str, names: Collection[str]) -> str | None:
    """The name that `key` spells, in any case and with any separators."""
    letters = "".join(filter(str.isalnum, key.casefold()))
    return next((name for name in names if name.replace("_", "") == letters), None)


def misplaced(key: str, table: str) -> InputError:
    return InputError(f"{key} stands below [{table}], where it would be lost. Move it above the file's first table.")


def _leaves(table: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        yield from _leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def relative_to(folder: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A settings file's values, with its paths resolved against `folder`."""
    for key in ("model", "captioner", "segmenter", *PATHS):
        if isinstance(values.get(key), str):
            beside = folder / Path(values[key]).expanduser()
            values[key] = str(beside) if key in PATHS or beside.is_dir() else values[key]
    if isinstance(coco := values.get("coco"), dict) and isinstance(coco.get("images"), str):
        coco["images"] = str(folder / coco["images"])
    if isinstance(tensors := values.get("tensors"), dict) and isinstance(tensors.get("labels"), str):
        tensors["labels"] = [
            line.strip() for line in _read_text(folder / tensors["labels"], "labels").rstrip().splitlines()
        ]
    processor = values.get("processor")
    if isinstance(processor, dict) and isinstance(name := processor.get("chat_template"), str) and "{" not in name:
        processor["chat_template"] = _read_text(folder / name, "chat template")
    return values


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def validated[Model: BaseModel](kind: type[Model], values: Mapping[str, Any]) -> Model:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(" ".join(map(_explain, error.errors()))) from None


def _read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the {what} in {path}: {one_line(error)}") from error


def _explain(error: Any) -> str:
    name = ".".join(map(str, error["loc"]))
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "missing":
        return f"--{name} is required."
    if error["type"] == "extra_forbidden":
        return f"There is no setting called {name}."
    may_be_secret = not name or name.startswith(("endpoint", "decoding", "tensors.constants"))
    shown = "" if may_be_secret else f" (got {error['input']!r})"
    return f"{name} {message}{shown}.".strip()
