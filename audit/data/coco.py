"""A COCO annotation file, under the key names that data sets use, and the paper's selection from one."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from audit.config.tables import CocoSettings
from audit.data.boxes import Annotated, Annotation
from audit.data.listing import Entry
from audit.errors import InputError, one_line
from audit.files import json_digest

MAX_BYTES = 10**9
_KEYS = {
    "images": ("images", "image"),
    "annotations": ("annotations", "annotation", "annos", "objects"),
    "categories": ("categories", "category", "classes"),
    "file_name": ("file_name", "filename", "fileName", "file", "im_name", "image_name", "name", "path"),
    "id": ("id", "image_id", "category_id"),
    "image_id": ("image_id", "img_id", "imageId"),
    "category_id": ("category_id", "class_id", "categoryId", "category", "label"),
    "bbox": ("bbox", "box"),
    "name": ("name", "label", "category"),
}


def read_coco(path: Path) -> list[Entry] | None:
    """Its images under their names in the file, with no path yet. None for JSON of another kind."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, over the limit of {MAX_BYTES:,} for annotations. Split it.")
    try:
        content = json.loads(path.read_bytes())
        lists = ("images", "annotations", "categories")
        if not isinstance(content, dict) or not all(isinstance(_value(content, key, None), list) for key in lists):
            return None
        return _entries(*(_value(content, key) for key in lists))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a COCO file of object annotations: {one_line(error)}.") from error


def _value(item: Mapping[str, Any], key: str, *default: object) -> Any:
    for name in _KEYS[key]:
        if name in item:
            return item[name]
    if not default:
        raise ValueError(f"{item!s:.120} has no `{key}`")
    return default[0]


def _entries(images: list[Any], annotations: list[Any], categories: list[Any]) -> list[Entry]:
    names = {str(_value(category, "id")): str(_value(category, "name") or "").strip() for category in categories}
    names = {name: name for name in names.values()} | names
    objects: dict[str, list[Annotated]] = {str(_value(image, "id")): [] for image in images}
    if len(objects) < len(images):
        raise ValueError("several images have one `id`")
    for found in annotations:
        kind, numbers = str(_value(found, "category_id")), list(map(float, _value(found, "bbox")))
        if kind not in names or len(numbers) not in (4, 5):
            raise ValueError(f"{found!s:.120} has no known category, or no box")
        box = Annotated.around_turned if len(numbers) == 5 else Annotated
        # A file that was cut down to some images may keep the boxes of all.
        objects.get(str(_value(found, "image_id")), []).append(box(names[kind], *numbers))
    if annotations and images and not any(objects.values()):
        raise ValueError("no annotation has the `id` of an image as its `image_id`")
    entries = []
    for image in images:
        size = (float(image.get(side) or 0) for side in ("width", "height"))
        recording = image.get("video_id", (image.get("extra_info") or {}).get("video_id"))
        entries.append(
            Entry(
                str(_value(image, "file_name")).replace("\\", "/"),
                Path(),
                group=None if recording in (None, "") else f"video {recording}",
                annotation=Annotation.of(objects[str(_value(image, "id"))], *size),
            )
        )
    _check_boxes_are_cocos([entry.annotation for entry in entries if entry.annotation])
    return entries


def _check_boxes_are_cocos(annotations: Sequence[Annotation]) -> None:
    """Raises `ValueError` if the boxes are plainly not left, top, width and height in pixels."""
    boxes = [(each, annotation.size) for annotation in annotations for each in annotation.objects]
    if boxes and all(max(box[1:]) <= 1 for box, _ in boxes):
        raise ValueError("its boxes are shares of the image, where COCO's are pixels")
    beyond = sum(
        box.left + box.width > 1.05 * size[0] or box.top + box.height > 1.05 * size[1] for box, size in boxes if size
    )
    if beyond > len(boxes) / 10 and all(box.width > box.left and box.height > box.top for box, _ in boxes):
        raise ValueError("its boxes look like two corners, where COCO's are left, top, width and height")


def as_coco(images: Mapping[str, Annotation]) -> bytes:
    """A COCO file, from the objects in pixels of each file."""
    labels = sorted({each.label for annotation in images.values() for each in annotation.objects})
    objects = [(number, each) for number, annotation in enumerate(images.values()) for each in annotation.objects]
    content = {
        "images": [
            {"id": number, "file_name": name, **dict(zip(("width", "height"), annotation.size or (), strict=False))}
            for number, (name, annotation) in enumerate(images.items())
        ],
        "annotations": [
            {
                "id": n,
                "image_id": image,
                "category_id": labels.index(each.label),
                "bbox": [round(x, 2) for x in each[1:]],
            }
            for n, (image, each) in enumerate(objects)
        ],
        "categories": [{"id": number, "name": label} for number, label in enumerate(labels)],
    }
    return json.dumps(content).encode()


def image_folder(annotations: Path, entries: Sequence[Entry], settings: CocoSettings) -> Path:
    """The folder that the file's names start from."""
    beside, above = annotations.parent, annotations.absolute().parent.parent
    # As COCO's own archives unpack: annotations/instances_val2017.json beside val2017/.
    split = annotations.stem.rpartition("_")[2]
    inner = [f"{folder}/{end}" for folder in ("infrared", "images", "JPEGImages", "data") for end in (split, "")]
    usual = [above / split, beside, *(top / name for top in (beside, above) for name in (split, *inner)), above]
    places = [settings.images] if settings.images else usual
    some = entries[:: len(entries) // 20 + 1]
    folder = max(places, key=lambda place: sum((place / entry.source).is_file() for entry in some))
    if not any((folder / entry.source).is_file() for entry in some):
        raise InputError(
            f"Cannot find {entries[0].source} in {places[0]}. Give the data set's folder as --data, or set `images`"
            " under [coco] in the settings file."
        )
    return folder


def papers_selection(annotations: Path, entries: Sequence[Entry], settings: CocoSettings, seed: int) -> list[Entry]:
    """So many classes of these labelled images, with so many each. Empty if there are too few for the defaults."""

    def shuffled(name: str) -> str:
        return json_digest([seed, name])

    by_class = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: shuffled(entry.source)):
        if entry.label:
            by_class[entry.label].append(entry)
    full = sorted((name for name, files in by_class.items() if len(files) >= settings.per_class), key=shuffled)
    if len(full) >= settings.classes:
        return [entry for name in full[: settings.classes] for entry in by_class[name][: settings.per_class]]
    if settings.model_fields_set - {"images"}:
        raise InputError(
            f"{annotations} has {len(full)} classes with {settings.per_class} images besides the target, not"
            f" {settings.classes}. Lower `classes` or `per_class` under [coco] in the settings file."
        )
    return []
