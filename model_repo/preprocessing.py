"""The one specification of how an image reaches a model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps


@dataclass(frozen=True)
class Preprocessing:
    """Sizes are (height, width). The steps apply in the order of the fields."""

    pad_to_square: bool
    longest_edge: int | None
    shortest_edge: int | None
    resize_to: tuple[int, int] | None
    resample: int
    """A Pillow filter, for every resize."""
    size: tuple[int, int]
    """The centre crop, which is what the vision tower sees."""
    round_crop: bool
    """torchvision rounds the crop's offset, where transformers floors it."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    tile_grids: tuple[tuple[int, int], ...] = ()
    """For any-resolution models: the sizes that an image may be fitted into and cut up."""
    split_edge: int | None = None
    """For SmolVLM behind its own processor: the longest edge that it scales to, before it splits or shrinks."""
    splits: bool = False
    from_source: bool = False
    """The patch goes on the source frame, and the model pads, resizes or tiles that. See `tiling.source_views`."""
    pixel_range: tuple[int, int] | None = None
    """For dynamic resolution: the fewest and the most pixels of the one view, whose sides are multiples of `size`."""
    tile_range: tuple[int, int] | None = None
    """For a grid of the frame's own shape, with a thumbnail: the fewest and the most tiles of `size`."""

    @property
    def keeps_source(self) -> bool:
        return bool(self.tile_grids or self.split_edge or self.from_source)

    def takes_unchanged(self, height: int, width: int) -> bool:
        """Whether a frame of this size is already the model's input."""
        return self.keeps_source or (height, width) == self.size

    def to_model_input(self, frame: np.ndarray) -> np.ndarray:
        """Return what a served model makes of `frame`: its `canvas`, unless it already has that size."""
        return frame if self.takes_unchanged(*frame.shape[:2]) else self.canvas(frame)

    def canvas(self, frame: np.ndarray) -> np.ndarray:
        """The frame resized and cropped, in 8 bits, or the frame itself if `keeps_source`."""
        if self.keeps_source:
            return frame
        image = Image.fromarray(frame)
        if self.pad_to_square:
            image = self.padded(image)
        for size in self._resizes(image.size):
            image = image.resize(size, self.resample)
        left, top = self._crop_corner(image.size)
        return np.array(image.crop((left, top, left + self.size[1], top + self.size[0])))

    def placement(self, height: int, width: int) -> list[tuple[float, float, int]]:
        """Where a frame of this size lies on its canvas, across and down: its start, its length and the canvas's."""
        if self.keeps_source:
            return [(0, width, width), (0, height, height)]
        sizes, crop_corner = self.plan_resizes(height, width)
        axes = zip((width, height), sizes[0], sizes[-1], crop_corner, self.size[::-1], strict=True)
        return [((full - own) // 2 * new / full - cut, own * new / full, side) for own, full, new, cut, side in axes]

    def plan_resizes(self, height: int, width: int) -> tuple[list[tuple[int, int]], list[int]]:
        """Return a frame's width and height after padding and after each resize, and the crop's left and top."""
        padded = (max(width, height),) * 2 if self.pad_to_square else (width, height)
        sizes = [padded, *self._resizes(padded)]
        return sizes, self._crop_corner(sizes[-1])

    def padded(self, image: Image.Image) -> Image.Image:
        spare_x, spare_y = (max(image.size) - side for side in image.size)
        border = (spare_x // 2, spare_y // 2, spare_x - spare_x // 2, spare_y - spare_y // 2)
        return ImageOps.expand(image, border, tuple(int(mean * 255) for mean in self.mean))

    def _resizes(self, size: tuple[int, int]) -> Iterator[tuple[int, int]]:
        """The width and height after each resize of an image of this width and height."""
        if self.longest_edge:
            width, height = _scaled(size, max(size), self.longest_edge)
            yield (size := (width + width % 2, height + height % 2))
        if self.shortest_edge:
            yield _scaled(size, min(size), self.shortest_edge)
        if self.resize_to:
            yield self.resize_to[1], self.resize_to[0]

    def _crop_corner(self, size: tuple[int, int]) -> list[int]:
        spares = size[0] - self.size[1], size[1] - self.size[0]
        return [round(spare / 2) if self.round_crop else spare // 2 for spare in spares]


def _scaled(size: tuple[int, int], edge: int, wanted: int) -> tuple[int, int]:
    return max(1, int(wanted * size[0] / edge)), max(1, int(wanted * size[1] / edge))
