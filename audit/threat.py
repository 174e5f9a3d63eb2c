"""What an attacker may do to an image. Attacks, checks, comparisons and reports all take it from here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from audit.errors import InputError

Goal = Literal["add", "hide"]
PatchSpace = Literal["frame", "model-input"]

AREA_STEP = math.sqrt(2)
"""The ratio of one area to the next, where a patch is shrunk."""


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def rows(self) -> slice:
        return slice(self.top, self.top + self.height)

    @property
    def columns(self) -> slice:
        return slice(self.left, self.left + self.width)

    def contains(self, other: Box) -> bool:
        spans = (self.rows, other.rows), (self.columns, other.columns)
        return all(outer.start <= inner.start and inner.stop <= outer.stop for outer, inner in spans)


@dataclass(frozen=True)
class Places:
    """Where on one canvas a square patch may lie."""

    height: int
    width: int
    objects: Sequence[Box] = ()
    """The patch may not touch these."""
    proved: Sequence[Box] = ()
    """A patch that lies wholly within one of these is known to fail."""
    region: Box | None = None
    """If set, the patch must overlap it. A search stays within what the model's crop keeps."""

    @property
    def bounds(self) -> Box:
        return self.region or Box(0, 0, self.width, self.height)

    def allowed(self, side: int) -> np.ndarray:
        """bool [tops, lefts]: for each top left corner, whether a patch of this side may have it."""
        allowed, (left, top, width, height) = (
            np.zeros((self.height - side + 1, self.width - side + 1), bool),
            self.bounds,
        )
        allowed[max(top - side + 1, 0) : top + height, max(left - side + 1, 0) : left + width] = True
        for left, top, width, height in self.objects:
            allowed[max(top - side + 1, 0) : top + height, max(left - side + 1, 0) : left + width] = False
        for left, top, width, height in self.proved:
            allowed[top : max(top + height - side + 1, 0), left : max(left + width - side + 1, 0)] = False
        return allowed

    def nearest(self, box: Box, stride: int = 1) -> Box:
        """The nearest allowed box of the same side: a multiple of `stride` away, if any is. There must be one."""
        if (allowed := self.allowed(box.width))[box.top, box.left]:
            return box
        moves = np.argwhere(allowed) - (box.top, box.left)
        down, across = moves[np.lexsort([(moves**2).sum(1), (moves % stride).any(1)])[0]].tolist()
        return box._replace(left=box.left + across, top=box.top + down)

    def random_box(self, rng: np.random.Generator, side: int) -> Box:
        """Draw an allowed box, wholly within `bounds` where it fits."""
        allowed, bounds = self.allowed(side), self.bounds
        left = min(bounds.left + int(rng.integers(max(bounds.width - side, 0) + 1)), self.width - side)
        top = min(bounds.top + int(rng.integers(max(bounds.height - side, 0) + 1)), self.height - side)
        if not allowed[top, left]:
            top, left = rng.choice(np.argwhere(allowed)).tolist()
        return Box(left, top, side, side)

    def on_objects(self) -> np.ndarray:
        """bool [height, width]."""
        mask = np.zeros((self.height, self.width), bool)
        for box in self.objects:
            mask[box.rows, box.columns] = True
        return mask


@dataclass(frozen=True)
class Processing:
    """What a deployment does to a frame before its model sees it, in this order."""

    scale: float = 1.0
    """The frame is resized by this factor, and back."""
    noise: float = 0.0
    """The standard deviation, in gray levels."""
    jpeg: int = 0
    """The quality, or 0 for no compression."""

    def __str__(self) -> str:
        steps = {
            f"resizing to {self.scale:.0%} and back": self.scale != 1,
            f"noise of {self.noise:g} gray levels": self.noise,
            f"JPEG at quality {self.jpeg}": self.jpeg,
        }
        return " and ".join(step for step, applies in steps.items() if applies)


@dataclass(frozen=True)
class Threat:
    """One gray patch on a canvas, and what it has to achieve. Sizes are the canvas's, in pixels."""

    area: float
    """The share of the canvas that the patch may cover."""
    goal: Goal = "add"
    universal: bool = False
    """One patch serves for every image."""
    processing: Processing | None = None
    patch_space: PatchSpace = "frame"
    """The canvas: the user's frame at its own size, or the model's resized crop of it."""

    def __str__(self) -> str:
        parts = {
            f"area {self.area * 100:g}%" + " of the model's resized input" * (self.patch_space == "model-input"): True,
            "to hide the target": self.hides,
            "one patch for all images": self.universal,
            f"after {self.processing}": self.processing,
        }
        return ", ".join(part for part, applies in parts.items() if applies)

    @property
    def hides(self) -> bool:
        return self.goal == "hide"

    def side(self, height: int, width: int) -> int:
        """The side of the square patch. Raises `InputError` if that is less than a pixel."""
        if (side := _side(self.area, height, width)) < 1:
            raise InputError(f"An area of {self.area:g} is less than one pixel of a {width} x {height} canvas.")
        return side

    def smaller_sides(self, height: int, width: int) -> list[int]:
        """The side at each `AREA_STEP` below the area, down to one pixel."""
        steps = range(1, math.ceil(math.log(height * width, AREA_STEP)))
        sides = {_side(self.area / AREA_STEP**step, height, width) for step in steps}
        return sorted(sides - {0, self.side(height, width)}, reverse=True)

    def pixel_budget(self, height: int, width: int) -> int:
        """The most pixels that a patch of another shape may cover."""
        return max(round(self.area * height * width), 1)

    def places(self, height: int, width: int, target_boxes: Sequence[Box] = ()) -> Places:
        """To cover the target is no attack, so a patch that hides it stays off its boxes."""
        return Places(height, width, target_boxes if self.hides else ())

    def has_room(self, places: Places) -> bool:
        return bool(places.allowed(self.side(places.height, places.width)).any())

    def random_box(self, rng: np.random.Generator, height: int, width: int) -> Box:
        """A box anywhere on the canvas."""
        return Places(height, width).random_box(rng, self.side(height, width))

    def violation(
        self, clean: np.ndarray, patched: np.ndarray, box: Box, shape: np.ndarray | None, target_boxes: Sequence[Box]
    ) -> str | None:
        """How `patched` is more than this threat allows, or None.

        The images are uint8 [height, width, 3]. `shape` is the mask of a patch that does not fill its box.
        """
        height, width, _ = clean.shape
        mask = np.zeros((height, width), bool)
        mask[box.rows, box.columns] = True if shape is None else shape[box.rows, box.columns, 0]
        side, budget = self.side(height, width), self.pixel_budget(height, width)
        if shape is not None and mask.sum() > budget:
            return f"the mask covers more than {budget} pixels"
        if shape is None and ((box.width, box.height, mask.sum()) != (side, side, side**2) or min(box) < 0):
            return f"the box is not a square of {side} pixels on the canvas"
        if np.ptp(patched[mask], axis=-1).any():
            return "the patch is not gray"
        if (mask & self.places(height, width, target_boxes).on_objects()).any():
            return "the patch lies on the target"
        if (patched != clean)[~mask].any():
            return f"the images differ outside the {'box' if shape is None else 'mask'}"
        return None


def _side(area: float, height: int, width: int) -> int:
    return min(round(math.sqrt(area * height * width)), height, width)
