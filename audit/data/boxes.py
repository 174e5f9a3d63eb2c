"""The labelled objects of an image, from its annotation file to the canvas."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from audit.threat import Box
from model_repo.preprocessing import Preprocessing

SIZE_CLASSES = {"small": 32**2, "medium": 96**2, "large": math.inf}
"""COCO's, in rising order: the pixels that an object's box stays under."""
_NO_OBJECT = re.compile(r"(?i)[\W_]*(do.?n.?t.?care|ignored?(.?regions?)?)[\W_]*")


class LabelledBox(NamedTuple):
    label: str
    """The data set's own name for the object."""
    box: Box


def size_class(box: Box) -> str:
    """The key of `SIZE_CLASSES` for a box on the canvas."""
    return next(name for name, limit in SIZE_CLASSES.items() if box.width * box.height < limit)


class Annotated(NamedTuple):
    """An object as an annotation file gives it."""

    label: str
    left: float
    top: float
    width: float
    height: float

    @staticmethod
    def around(label: str, points: Sequence[float]) -> Annotated:
        """The box that bounds corners or a polygon, given as x, y, x, y and so on."""
        across, down = points[::2], points[1::2]
        return Annotated(label, min(across), min(down), max(across) - min(across), max(down) - min(down))

    @staticmethod
    def around_turned(label: str, x: float, y: float, width: float, height: float, radians: float) -> Annotated:
        """The box that bounds one with this centre and size, turned by an angle."""
        if abs(radians) > math.tau + 0.01:
            raise ValueError(f"a turned box has the angle {radians:g}, which is not in radians")
        cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
        across, down = width * cos + height * sin, width * sin + height * cos
        return Annotated(label, x - across / 2, y - down / 2, across, down)


@dataclass(frozen=True)
class Annotation:
    """The objects of one image."""

    objects: tuple[Annotated, ...]
    size: tuple[float, float] | None
    """The whole image's width and height in the objects' unit: (1, 1) for shares. None means the frame's pixels."""

    @staticmethod
    def of(objects: Iterable[Annotated], width: float | None, height: float | None) -> Annotation:
        """Without the regions that a data set marks to be ignored. Raises `ValueError` for a box that is none."""
        kept = tuple(each for each in objects if not _NO_OBJECT.fullmatch(each.label))
        for each in kept:
            if not each.label or not all(map(math.isfinite, each[1:])) or min(each.width, each.height) < 0:
                raise ValueError(f"{list(each)} is not a name with a box")
        return Annotation(kept, (width, height) if width and height else None)

    def within(self, height: float, width: float, part: tuple[float, float, float, float]) -> Annotation:
        """For a part (left, top, width, height) of a frame of this size: the same objects, in shares of that part."""
        full_width, full_height = self.size or (width, height)
        across, down = width / full_width / part[2], height / full_height / part[3]
        left, top = part[0] / part[2], part[1] / part[3]
        objects = (
            Annotated(o.label, o.left * across - left, o.top * down - top, o.width * across, o.height * down)
            for o in self.objects
        )
        return Annotation(tuple(objects), (1, 1))

    def in_pixels(self, width: int, height: int) -> Annotation:
        """For objects in shares: the same in the pixels of an image of this size."""
        objects = (
            Annotated(o.label, o.left * width, o.top * height, o.width * width, o.height * height) for o in self.objects
        )
        return Annotation(tuple(objects), (width, height))

    def on_canvas(self, height: int, width: int, preprocessing: Preprocessing) -> list[LabelledBox]:
        """The objects of a frame of this size in the canvas's pixels: rounded outwards, clipped, and none outside."""
        full_width, full_height = self.size or (width, height)
        across, down = preprocessing.placement(height, width)
        boxes = []
        for each in self.objects:
            left, right = _span(each.left / full_width, each.width / full_width, *across)
            top, bottom = _span(each.top / full_height, each.height / full_height, *down)
            if left < right and top < bottom:
                boxes.append(LabelledBox(each.label, Box(left, top, right - left, bottom - top)))
        return boxes


def _span(start: float, length: float, offset: float, extent: float, limit: int) -> tuple[int, int]:
    """Along one axis: from shares of the frame to the canvas's pixels."""
    # Shares are written with six decimals, which must not add a pixel.
    first, last = (round(offset + extent * min(max(share, 0), 1), 2) for share in (start, start + length))
    return max(math.floor(first), 0), min(math.ceil(last), limit)
