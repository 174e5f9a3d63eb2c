"""Where a frame's pixels go on the way to a model: through resizing, padding, cropping and JPEG compression.

Each of these acts on rows and columns separately, so it is described for one axis at a time.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from audit.threat import Box, PatchSpace, Processing
from model_repo.preprocessing import Preprocessing

PROCESSING_FILTER = Image.Resampling.BILINEAR
JPEG_BLOCK_SIZE = 16
"""In pixels, with chroma subsampling. Upsampling the chroma reaches one pixel further."""

FRAME_ITSELF = Preprocessing(False, None, None, None, 0, (0, 0), False, (), (), from_source=True)

_FILTER_SUPPORT: dict[int, float] = {Image.Resampling.BICUBIC: 2, Image.Resampling.LANCZOS: 3}
"""The radius of Pillow's wider kernels. No other exceeds 1."""

Spans = tuple[np.ndarray, np.ndarray]
"""The start indices and the exclusive stop indices of some pixel ranges."""


class AxisOperation(Hashable, Protocol):
    def map_spans(self, spans: Spans) -> Spans:
        """Return the ranges of output pixels that can depend on each of the input `spans`."""

    def map_weights(self, weights: np.ndarray) -> np.ndarray:
        """Apply the operation's linear part to each row of `weights`, float32 [rows, input size]."""


@dataclass(frozen=True)
class Resize:
    input_size: int
    output_size: int
    resample: int

    def map_spans(self, spans: Spans) -> Spans:
        if self.input_size == self.output_size:
            return spans
        # The input window of each output pixel, as in `precompute_coeffs` of Pillow's Resample.c.
        scale = self.input_size / self.output_size
        support = _FILTER_SUPPORT.get(self.resample, 1) * max(scale, 1)
        centres = (np.arange(self.output_size) + 0.5) * scale
        window_starts, window_stops = np.floor(centres - support + 0.5), np.floor(centres + support + 0.5)
        return np.searchsorted(window_stops, spans[0], "right"), np.searchsorted(window_starts, spans[1])

    def map_weights(self, weights: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(weights).resize((self.output_size, len(weights)), self.resample))


@dataclass(frozen=True)
class Shift:
    """Padding where `offset` is positive, and a crop where it is negative."""

    offset: int
    output_size: int

    def map_spans(self, spans: Spans) -> Spans:
        starts, stops = ((bounds + self.offset).clip(0, self.output_size) for bounds in spans)
        return starts, stops

    def map_weights(self, weights: np.ndarray) -> np.ndarray:
        padded = np.pad(weights, ((0, 0), (max(self.offset, 0), self.output_size)))
        return padded[:, max(-self.offset, 0) :][:, : self.output_size].copy()


@dataclass(frozen=True)
class JpegCompression:
    size: int

    def map_spans(self, spans: Spans) -> Spans:
        starts, stops = spans[0] // JPEG_BLOCK_SIZE, -(-spans[1] // JPEG_BLOCK_SIZE)
        return (starts * JPEG_BLOCK_SIZE - 1).clip(min=0), (stops * JPEG_BLOCK_SIZE + 1).clip(max=self.size)

    def map_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights


class Transform(NamedTuple):
    """The operations on each axis of an image, in order. With none, it is the identity."""

    rows: tuple[AxisOperation, ...] = ()
    columns: tuple[AxisOperation, ...] = ()

    def chain(self, other: Transform) -> Transform:
        return Transform(self.rows + other.rows, self.columns + other.columns)

    def get_source_box(self, output_box: Box, height: int, width: int) -> Box:
        """Return the largest box of a `height` x `width` input that changes no output pixel outside `output_box`."""
        top, box_height = _get_source_span(self.rows, height, output_box.rows)
        left, box_width = _get_source_span(self.columns, width, output_box.columns)
        return Box(left, top, box_width, box_height)


def _get_source_span(operations: tuple[AxisOperation, ...], size: int, output: slice) -> tuple[int, int]:
    pixels: Spans = np.arange(size), np.arange(size) + 1
    starts, stops = reduce(lambda spans, operation: operation.map_spans(spans), operations, pixels)
    inside = np.flatnonzero((starts >= output.start) & (stops <= output.stop))
    return (int(inside[0]), len(inside)) if len(inside) else (0, 0)


def get_scaled_size(processing: Processing, height: int, width: int) -> tuple[int, int]:
    return max(round(height * processing.scale), 1), max(round(width * processing.scale), 1)


def get_processing_transform(processing: Processing | None, height: int, width: int) -> Transform:
    """Return the resizing and compression of `processing`, for a frame of this size. Noise has no geometry."""
    if not processing:
        return Transform()

    def list_operations(size: int, scaled: int) -> tuple[AxisOperation, ...]:
        resizes = Resize(size, scaled, PROCESSING_FILTER), Resize(scaled, size, PROCESSING_FILTER)
        return (*resizes, JpegCompression(size)) if processing.jpeg else resizes

    return Transform(*map(list_operations, (height, width), get_scaled_size(processing, height, width)))


def get_preprocessing_transform(preprocessing: Preprocessing, height: int, width: int) -> Transform:
    """Return the geometry of `preprocessing.to_model_input`, for a frame of this size."""
    if preprocessing.takes_unchanged(height, width):
        return Transform()
    sizes, crop_corner = preprocessing.plan_resizes(height, width)

    def list_operations(axis: int, frame_size: int) -> tuple[AxisOperation, ...]:
        extents = [size[axis] for size in sizes]
        resizes = (Resize(*pair, preprocessing.resample) for pair in pairwise(extents))
        crop = Shift(-crop_corner[axis], preprocessing.size[1 - axis])
        return Shift((extents[0] - frame_size) // 2, extents[0]), *resizes, crop

    return Transform(list_operations(1, height), list_operations(0, width))


def get_canvas_preprocessing(patch_space: PatchSpace, preprocessing: Preprocessing) -> Preprocessing:
    """Return what makes the canvas from a frame, for a model with this `preprocessing`."""
    return FRAME_ITSELF if patch_space == "frame" else preprocessing


class InputAxis(NamedTuple):
    """Where the model's input lies along one axis of a frame."""

    origin: float
    """The frame coordinate of its first pixel. It is negative where the frame is padded."""
    pixel_size: float
    """Frame pixels per pixel of the model's input."""
    size: int


def get_input_axes(preprocessing: Preprocessing, height: int, width: int) -> list[InputAxis]:
    """Return the horizontal and the vertical axis for a frame of this size."""
    if preprocessing.takes_unchanged(height, width):
        return [InputAxis(0, 1, width), InputAxis(0, 1, height)]
    axes = zip(preprocessing.placement(height, width), (width, height), strict=True)
    return [InputAxis(-start * extent / length, extent / length, size) for (start, length, size), extent in axes]


def get_visible_box(preprocessing: Preprocessing, height: int, width: int) -> Box:
    """Return the part of a frame of this size that the model's crop keeps."""
    (left, right), (top, bottom) = (
        (max(round(axis.origin), 0), min(round(axis.origin + axis.size * axis.pixel_size), extent))
        for axis, extent in zip(get_input_axes(preprocessing, height, width), (width, height), strict=True)
    )
    return Box(left, top, right - left, bottom - top)
