"""The mark that a translated image carries in its own file, so that a copy is still known to be synthetic."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo


class Mark(NamedTuple):
    method: str
    made_from: str
    """A hash of the photo and of its caption."""

    def as_png_text(self) -> PngInfo:
        text = PngInfo()
        for key, value in zip(_KEYS, self, strict=True):
            text.add_text(key, value)
        return text


_KEYS = ("infrapatch-audit translated by", "infrapatch-audit made from")


def read_mark(path: Path) -> Mark | None:
    with suppress(OSError, KeyError), Image.open(path, formats=["PNG"]) as image:
        return Mark(*(str(image.info[key])[:64] for key in _KEYS))
    return None
