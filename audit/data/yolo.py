"""A YOLO data set: its description in `data.yaml` or `classes.txt`, and a text file of boxes for each image."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import yaml

from audit.data.boxes import Annotated, Annotation
from audit.data.names import splits_of
from audit.errors import InputError, one_line

MAX_DESCRIPTION_BYTES = 10**7
_USUAL_NAMES = ("data.yaml", "dataset.yaml", "data.yml", "dataset.yml")
_NAME_LISTS = re.compile(r"(?i)(classes|class_?names|_?labels|label_list|names)\.txt|.*\.(names|labels)")
_MOST_OVERSHOOT = 0.5
"""Tools let a box reach a little beyond its image."""


@dataclass(frozen=True)
class Description:
    path: Path
    names: dict[int, str]
    has_keypoints: bool = False
    splits: dict[str, list[str]] = field(default_factory=dict)
    """The folders, or the files that list images, as they are written."""
    base: str = ""

    def places(self) -> dict[str, list[Path]]:
        """For each split that is on this machine, its folders and images."""
        found = {split: [each for name in names for each in self._place(name)] for split, names in self.splits.items()}
        return {split: places for split, places in found.items() if places}

    def _place(self, name: str) -> Iterator[Path]:
        here = self.path.parent
        place = _located(name, [here / self.base, here, here.parent / self.base])
        if place and place.is_file():
            lines = filter(None, map(str.strip, read_text(place).splitlines()))
            for line in lines:
                if not (image := _located(line, [place.parent, here])):
                    raise InputError(f"{place} lists {line[:200]}, which does not exist.")
                yield image
        elif place:
            yield place


def _located(name: str, bases: Sequence[Path]) -> Path | None:
    """A path as written, or else the longest end of it that exists: a data set is moved after it is described."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    # Roboflow writes ../train/images for a folder beside the description.
    starts = [*[1] * (parts[:1] == ("..",)), *range(len(parts) or 1)]
    tries = (Path(os.path.normpath(base.joinpath(*parts[start:]).absolute())) for start in starts for base in bases)
    return next((path for path in tries if os.path.exists(path)), None)  # noqa: PTH110 - it takes any name


def may_describe(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") or bool(_NAME_LISTS.fullmatch(path.name))


def description_among(paths: Sequence[Path]) -> Description | None:
    """The one that names the classes, of the files of one folder."""
    usual = [path for path in paths if path.name.lower() in _USUAL_NAMES]
    found = list(filter(None, map(read_description, usual))) or list(filter(None, map(read_description, paths)))
    if other := next((each for each in found if each.names != found[0].names), None):
        raise InputError(f"{found[0].path} and {other.path.name} name different classes. Give one of them as --data.")
    return max(found, key=lambda each: len(each.splits), default=None)


def read_description(path: Path) -> Description | None:
    """None if the file names no classes."""
    if path.stat().st_size > MAX_DESCRIPTION_BYTES:
        return None
    if path.suffix.lower() not in (".yaml", ".yml"):
        lines = [line.strip() for line in read_text(path).strip().splitlines()]
        # A file called labels.txt may as well give each image its label.
        is_list = lines and not any(re.search(r"(?i)\.(jpe?g|png|tiff?|bmp)\b", line) for line in lines)
        return Description(path, dict(enumerate(filter(None, lines)))) if is_list else None
    text = read_text(path)
    try:
        # Every value stays text, so that a class may be called "no".
        content = yaml.load(text, yaml.BaseLoader) if re.search(r"\bnames\b", text) else None
        if not isinstance(content, dict) or "names" not in content:
            return None
        names = content["names"]
        pairs = names.items() if isinstance(names, dict) else enumerate([names] if isinstance(names, str) else names)
        splits = {key: [each] if isinstance(each, str) else each for key, each in content.items() if splits_of(key)}
        return Description(
            path,
            {int(number): name.strip() for number, name in pairs},
            "kpt_shape" in content,
            {key: [name for name in map(str.strip, each) if name not in ("", "null")] for key, each in splits.items()},
            str(content.get("path", "")).replace("\\", "/"),
        )
    except (yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{path} is not a YOLO description{where}: {one_line(error)}.") from error


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text in UTF-8: {error}.") from error


def read_yolo(text: str, description: Description) -> Annotation:
    """Each line has a class's number, and then a centre and a size, or a polygon. Raises `ValueError`."""
    objects = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip(" \t,;") and not line.startswith("#"):
            try:
                objects.append(_object(line, description))
            except ValueError as error:
                raise ValueError(f"line {number}, {line[:60]!r}: {error}") from error
    return Annotation.of(objects, 1, 1)


def _object(line: str, description: Description) -> Annotated:
    # Without a point in it, a line's commas are decimal marks.
    cells = re.sub("[,;]", " ", line if "." in line else line.replace(",", ".")).split()
    if not all(re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", cell, re.IGNORECASE) for cell in cells):
        raise ValueError("it is not numbers alone")
    kind, *numbers = map(float, cells)
    if kind not in description.names:
        raise ValueError(f"{description.path.name} names no class {kind:g}")
    label, is_box = description.names[int(kind)], len(numbers) in (4, 5) or description.has_keypoints
    if len(numbers) < 4 or (not is_box and len(numbers) % 2):
        raise ValueError("it has neither a centre and a size, nor a polygon")
    if any(abs(share - 0.5) > 0.5 + _MOST_OVERSHOOT for share in numbers[: 4 if description.has_keypoints else None]):
        raise ValueError("its numbers are not shares of the image, from 0 to 1")
    x, y, width, height = numbers[:4]
    return (
        Annotated(label, x - width / 2, y - height / 2, width, height) if is_box else Annotated.around(label, numbers)
    )
