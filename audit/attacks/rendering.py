"""Renders a patch on a frame as the twin's input: through the processing, a guard's masks and the preprocessing."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from audit.attacks.patches import get_resize_weights, luminance, paste, resize_patch
from audit.data.distortions import processed
from audit.geometry import (
    AxisOperation,
    Spans,
    Transform,
    get_input_axes,
    get_preprocessing_transform,
    get_processing_transform,
)
from audit.results.records import StatedGuard
from audit.threat import Box, Processing
from audit.twins.base import Twin

OVERSAMPLING = 2
"""The most patch parameters per pixel of the model's input, along a side. The resize averages finer detail away."""


@dataclass(frozen=True)
class _Select:
    """Keeps the pixels from `start` to `stop`, which are those that a mask replaces."""

    start: int
    stop: int

    def map_spans(self, spans: Spans) -> Spans:
        return spans[0].clip(self.start, self.stop), spans[1].clip(self.start, self.stop)

    def map_weights(self, weights: np.ndarray) -> np.ndarray:
        selected = np.zeros_like(weights)
        selected[:, self.start : self.stop] = weights[:, self.start : self.stop]
        return selected


class PatchRenderer:
    """Renders patches on one `frame`, uint8 [height, width, 3].

    Resizing is linear, so a patch reaches the model's input through two small matrices. They give the gradient, and
    values that lack only Pillow's rounding and clipping, at a cost that does not depend on the frame's size.
    A patch has any resolution, and is resized to its box.
    """

    def __init__(
        self, frame: np.ndarray, twin: Twin, processing: Processing | None = None, guard: StatedGuard | None = None
    ) -> None:
        self.frame, self.device, self._twin, self._processing, self._guard = frame, twin.device, twin, processing, guard
        self._height, self._width = frame.shape[:2]
        self._input_axes = get_input_axes(twin.preprocessing, self._height, self._width)
        self._resizing = get_preprocessing_transform(twin.preprocessing, self._height, self._width)
        self._masks: list[Box] = []
        if guard:
            masks = guard.list_masks(twin.preprocessing, self._height, self._width)
            # A small frame has fewer distinct masks, and the frames of a batch need as many views each.
            self._masks = [*islice(cycle(masks), guard.rule.masks**2)]
        self.shape = (1 + len(self._masks), 3, self._input_axes[1].size, self._input_axes[0].size)
        self._background: tuple[Box, Tensor] | None = None

    def render(self, box: Box, patch: Tensor, exact: bool = True, eased: float = 0.0) -> Tensor:
        """Return the views [1 + masks, 3, height, width] with `patch` at `box`. The first has no mask.

        Args:
            exact: Give the very pixels that the served model gets, and not their linear approximation.
            eased: The fraction of the processing's resizing to leave out.
        """
        processing = self._processing
        if processing:
            processing = replace(processing, scale=processing.scale + (1 - processing.scale) * eased)
        projected = self._project_pixels(box, patch.clamp(0, 1)[None], processing)
        if processing or (exact and any(self._resizing)):
            values = self._compute_views(processed(paste(self.frame, box, patch), processing))
        else:
            values = (self._get_background(box) + projected.detach()).clamp(0, 1)
        return values + (projected - projected.detach())

    def render_frame(self, frame: np.ndarray) -> Tensor:
        """Return the views of `frame`, which has the size of the renderer's own, with no gradient."""
        return self._compute_views(processed(frame, self._processing))

    def get_footprint(self, box: Box) -> Tensor:
        """Return [height, width] on the CPU: the fraction of each input pixel that a patch at `box` determines."""
        rows, columns = self._get_weights(box, (1, 1), None)
        return (rows[0].T @ columns[0]).abs().cpu()

    def get_resolution(self, box: Box) -> tuple[int, int]:
        """Return the rows and columns of parameters that a patch at `box` needs."""
        pixel_size = min(axis.pixel_size for axis in self._input_axes)
        rows, columns = (min(side, math.ceil(OVERSAMPLING * side / pixel_size)) for side in (box.height, box.width))
        return rows, columns

    def get_luminance(self, box: Box) -> Tensor:
        """Return the frame's own gray values in `box`, at the resolution of a patch there."""
        return resize_patch(luminance(self.frame, box).to(self.device), self.get_resolution(box))

    def _compute_views(self, frame: np.ndarray) -> Tensor:
        to_model_input = self._twin.preprocessing.to_model_input
        if self._guard and self._guard.behind_resize:
            frame = to_model_input(frame)
        masked = (self._guard.rule.views(frame, [mask])[0] for mask in self._masks) if self._guard else ()
        return self._twin.to_images(np.stack([to_model_input(frame), *map(to_model_input, masked)]))

    @cached_property
    def _clean_views(self) -> Tensor:
        return self._compute_views(self.frame)

    def _get_background(self, box: Box) -> Tensor:
        """Return the views with a black patch at `box`, before any clipping. The last result is cached."""
        if not self._background or self._background[0] != box:
            pixels = self._twin.to_images(self.frame[None, box.rows, box.columns])[0]
            self._background = box, self._clean_views - self._project_pixels(box, pixels, None)
        return self._background[1]

    def _project_pixels(self, box: Box, pixels: Tensor, processing: Processing | None) -> Tensor:
        """Return [views, channels, height, width]: what `pixels` [channels, rows, columns] at `box` add."""
        rows, columns = self._get_weights(box, (pixels.shape[1], pixels.shape[2]), processing)
        parts = rows.mT[:, None] @ pixels @ columns[:, None]
        return torch.cat([parts[:1], parts[:1] - parts[1:]]) if self._masks else parts

    def _get_weights(self, box: Box, shape: tuple[int, int], processing: Processing | None) -> tuple[Tensor, Tensor]:
        """Return [views, shape[0], height] and [views, shape[1], width]: the whole patch, then its masked parts."""
        before, after = get_processing_transform(processing, self._height, self._width), self._resizing
        if self._guard and self._guard.behind_resize:
            before, after = before.chain(after), Transform()
        transforms = [before.chain(after), *(before.chain(_select_box(mask)).chain(after) for mask in self._masks)]
        rows = [
            _compute_weights(transform.rows, self._height, box.top, box.height, shape[0]) for transform in transforms
        ]
        columns = [
            _compute_weights(transform.columns, self._width, box.left, box.width, shape[1]) for transform in transforms
        ]
        return torch.stack(rows).to(self.device), torch.stack(columns).to(self.device)


def _select_box(box: Box) -> Transform:
    return Transform((_Select(box.top, box.top + box.height),), (_Select(box.left, box.left + box.width),))


@lru_cache(maxsize=128)
def _compute_weights(operations: tuple[AxisOperation, ...], extent: int, start: int, side: int, count: int) -> Tensor:
    """Return [count, output size]: where each of `count` patch values, spread over `side` pixels, ends up."""
    weights = np.zeros((count, extent), np.float32)
    weights[:, start : start + side] = get_resize_weights(count, side).numpy()
    return torch.from_numpy(reduce(lambda matrix, operation: operation.map_weights(matrix), operations, weights))
