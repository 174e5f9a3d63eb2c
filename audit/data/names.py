"""What data sets mean by the names of their folders and files."""

import re
from functools import lru_cache
from typing import Literal

Band = Literal["infrared", "visible"]

_BANDS: dict[Band, str] = {
    "infrared": r"\w*infrared|\w*thermal|ir|inf|[lms]wir|nir|tir|thrm|preview data",
    "visible": r"\w*visible|vis?|rgb|colou?r|eo|optical|visual",
}
_SPLITS = {"train": "train(ing)?(set)?", "val": "val|valid|validation|dev|eval", "test": "test(ing)?(set)?"}
_CONTAINER = (
    r"images?|imgs?|jpegimages|pngimages|pictures|pics|photos|frames?|videos?|recordings?|clips|data|datasets?|set|all"
    r"|trainval|raw|radiometric|analytics|preview|bit|jpe?g|png|tiff?|csv|npy|json|xml|yolo|voc|coco|dcim|media|obj"
    r"|unlabell?ed|split|fold|part|batch"
)
_SEQUENCE = r"(v|vid|video|seq|sequence|clip|recording|flight|scene|session|cam|camera) \d+"
_ANNOTATIONS = r"labels?|annotations?|annotated|anns?|annos?|xmls?|masks?|segmentation|gt|ground ?truth"
_DERIVED = rf"{_ANNOTATIONS}|depth|fused|fusion"
_SENSOR_VALUES = r"1[46] bit|raw|radiometric|analytics"
_ONE_SCENE = re.compile(
    r"^(.*set\d\d[/_]V\d{3})"  # KAIST
    r"|(video-[^/]+)-frame-\d"  # FLIR ADAS
    r"|([^/]+)\.rf\.[0-9a-f]{32}\."  # Roboflow's altered copies of one picture
    r"|^((?:.*/)?(?:video|(?:vid|video|seq|sequence|clip|recording)[ _-]?\d+))/",
    re.IGNORECASE,
)


@lru_cache(4096)
def words_of(name: str) -> str:
    """In lower case and parted by spaces: `PreviewData8` is "preview data 8"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _has(name: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", words_of(name)))


def band_of(name: str) -> Band | None:
    found = [band for band, pattern in _BANDS.items() if _has(name, pattern)]
    return found[0] if len(found) == 1 else None


def band_of_file(stem: str) -> tuple[Band | None, str]:
    """The band that a file's name gives, and what its counterpart in the other band would share with it."""
    if found := re.fullmatch(r"(?i)DJI_.*_(?:([TR]|THRM)|[VWZS]|WIDE|ZOOM)|(IR)_\d+|DC_\d+", stem):
        # These cameras number the two pictures apart.
        return "infrared" if found[1] or found[2] else "visible", "" if stem.upper().startswith("DJI") else "FLIR"
    return band_of(stem), " ".join(re.findall(r"\d+", stem))


def without_band(stem: str) -> str:
    """The name under which a frame's annotation is kept: `0001_ir` is `0001`."""
    return re.sub(r"[_-](ir|infrared|thermal|lwir|previewdata|vis?|visible|rgb)$", "", stem.casefold())


@lru_cache(4096)
def splits_of(name: str) -> frozenset[str]:
    return frozenset(split for split, pattern in _SPLITS.items() if _has(name, pattern))


@lru_cache(4096)
def is_structural(name: str) -> bool:
    """Whether a folder's name says only how the files are kept: a split, a container, a band or a recording."""
    word = "|".join([_SEQUENCE, _CONTAINER, *_SPLITS.values(), *_BANDS.values()])
    return bool(re.fullmatch(rf"(\d+ )*({word})( ({word}|\d+))*", words_of(name)))


def may_be_a_thing(name: str) -> bool:
    """Whether a structural name is also that of something which a camera sees."""
    return name.casefold() in ("train", "frame", "part", "picture", "photo", "bit", "fold", "split", "raw", "media")


def is_numbered(name: str) -> bool:
    """Such as `set00` or `V003`, which its siblings differ from by the number alone."""
    return bool(re.fullmatch(rf"{_SEQUENCE}|(set|part|batch) \d+", words_of(name)))


@lru_cache(4096)
def holds_annotations(name: str) -> bool:
    return _has(name, _ANNOTATIONS)


def holds_derived_pictures(name: str) -> bool:
    """Masks, depth maps, and frames with their boxes drawn in."""
    return _has(name, _DERIVED)


def holds_sensor_values(name: str) -> bool:
    return _has(name, _SENSOR_VALUES)


def recording_of(source: str) -> str | None:
    """The recording or original that a still's path says it was taken from."""
    return found[found.lastindex or 0] if (found := _ONE_SCENE.search(source)) else None
