"""A folder of translated images, which a second start completes."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from audit.config.training import TranslateSettings
from audit.data.boxes import Annotation
from audit.data.coco import as_coco
from audit.data.dataset import Item, in_reading_order
from audit.data.frames import UnreadableImage, encode_png
from audit.data.origin import Mark, read_mark
from audit.data.samples import infrared_style
from audit.errors import InputError
from audit.files import json_digest, write_atomically

RECORD, MANIFEST = "translation.json", "manifest.csv"


class Translator(Protocol):
    identity: dict[str, object]
    """All that its images depend on, besides the photo and the seed."""

    def __call__(self, frame: np.ndarray, caption: str | None, seed: int) -> np.ndarray: ...


class Approximation:
    def __init__(self) -> None:
        self.identity: dict[str, object] = {}

    def __call__(self, frame: np.ndarray, caption: str | None, seed: int) -> np.ndarray:
        # One channel is quicker to store than three equal ones.
        return infrared_style(frame)[..., 0]


@dataclass(frozen=True)
class Translated:
    data: Path
    """What to give as `--data`."""
    written: int
    kept: int
    """Already there from an earlier start."""
    unreadable: dict[str, str]


def translate_into_folder(
    settings: TranslateSettings, items: Sequence[Item], translator: Translator, say: Callable[[str], None]
) -> Translated:
    # A folder's layout holds neither boxes nor groups.
    out, mirrored = settings.out, settings.data.is_dir() and not any(item.annotation or item.group for item in items)
    items = in_reading_order(items)
    names, done, written, unreadable = _names(items, mirrored), {}, 0, {}
    own = settings.model_dump(mode="json", include={"method", "seed", "window"})
    own |= settings.pixels.model_dump(mode="json", exclude_none=True)
    _hold_settings(out / RECORD, own | translator.identity)
    for number, (item, name) in enumerate(zip(items, names, strict=True), 1):
        try:
            if _translate(item, out / name, settings, translator):
                written += 1
                say(f"[{number}/{len(items)}] {item.source}")
            done[name] = item
        except UnreadableImage as error:
            unreadable[item.source] = str(error)
            say(f"[{number}/{len(items)}] {item.source}: unreadable ({error}).")
    if not done:
        raise InputError(f"None of the images chosen from {settings.data} can be read.")
    if not mirrored:
        write_atomically(out / MANIFEST, _manifest(done))
    if boxes := {name: _boxes(item, out / name) for name, item in done.items() if item.annotation}:
        write_atomically((out / MANIFEST).with_suffix(".json"), as_coco(boxes))
    return Translated(out if mirrored else out / MANIFEST, written, len(done) - written, unreadable)


def _hold_settings(path: Path, settings: dict[str, object]) -> None:
    content = json.dumps(settings, indent=2).encode()
    if not path.exists():
        write_atomically(path, content)
    elif path.read_bytes() != content:
        raise InputError(f"{path.parent} was made with other settings or weights: see {path.name}. Name a new --out.")


def _names(items: Sequence[Item], mirrored: bool) -> list[str]:
    """The output file of each photo. A manifest's paths may lead anywhere, so only a folder's layout is kept."""
    if not mirrored:
        return [f"images/{json_digest(item.source)[:12]}-{item.path.stem[:100]}.png" for item in items]
    names = [item.source if item.source.endswith(".png") else f"{item.source}.png" for item in items]
    if shared := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two photos would both become {shared[0]}. Rename one.")
    return names


def _translate(item: Item, path: Path, settings: TranslateSettings, translator: Translator) -> bool:
    """Writes the photo's image, unless it is there already. Returns whether it wrote."""
    caption, photo = item.captions[0] if item.captions else None, item.frame()
    # With the remarks, an image is made again if an earlier release read its photo otherwise.
    mark = Mark(settings.method, json_digest([item.digest, caption, *photo.remarks]))
    if read_mark(path) == mark:
        return False
    frame = translator(photo.pixels, caption, int(json_digest([settings.seed, item.digest])[:15], 16))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, encode_png(frame, mark.as_png_text()))
    return True


def _boxes(item: Item, path: Path) -> Annotation:
    """The photo's objects in the pixels of its image, which a translator makes from a centre crop."""
    photo = item.frame()
    height, width = photo.pixels.shape[:2]
    with Image.open(path) as image:
        cover = max(image.width / width, image.height / height)
        left, top = (width * cover - image.width) / 2, (height * cover - image.height) / 2
        shown = item.annotation_on(photo).within(height * cover, width * cover, (left, top, *image.size))
        return shown.in_pixels(*image.size)


def _manifest(done: dict[str, Item]) -> bytes:
    rows = [[name, item.label, item.group, caption] for name, item in done.items() for caption in item.captions or [""]]
    text = io.StringIO()
    # A leading space keeps a spreadsheet from running a cell as a formula, and our reader drops it.
    safe = ([" " * str(cell).startswith(("=", "+", "-", "@")) + (cell or "") for cell in row] for row in rows)
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([["file", "label", "group", "caption"], *safe])
    return text.getvalue().encode("utf-8-sig")
