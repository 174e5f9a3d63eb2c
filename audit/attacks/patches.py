"""Square gray patches on images: as floats for the twin, and in 8 bits for the victim."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from audit.threat import Box
from audit.twins.views import get_filter_weights, resize

LUMINANCE = (0.299, 0.587, 0.114)
MIDDLE_GRAY = 0.5


def luminance(frame: np.ndarray, box: Box) -> Tensor:
    """Equation 6: the gray values, from 0 to 1, that `frame` (uint8 [height, width, 3]) has in `box`."""
    pixels = torch.tensor(frame[box.rows, box.columns]).permute(2, 0, 1).contiguous() / 255
    # White can sum to just over 1, where the clamp in `render` would pass no gradient.
    return (pixels * torch.tensor(LUMINANCE).view(3, 1, 1)).sum(0).clamp(0, 1)


def render(image: Tensor, box: Box, patch: Tensor) -> Tensor:
    """Equation 4: a copy of `image` [3, height, width] with `patch` [side, side] at the box."""
    patched = image.clone()
    patched[:, box.rows, box.columns] = patch.clamp(0, 1)
    return patched


def as_8_bit(patch: Tensor) -> Tensor:
    """The gray values as they will be stored."""
    return (patch.detach().clamp(0, 1) * 255).round() / 255


def to_bytes(patch: Tensor) -> np.ndarray:
    return (as_8_bit(patch) * 255).round().byte().cpu().numpy()


def total_variation(patch: Tensor) -> Tensor:
    """Equation 11: the mean step between neighbouring pixels, over the last two axes."""
    edges = (patch.diff(dim=-1), patch.diff(dim=-2))
    return sum((e.abs().sum((-2, -1)) / max(e.shape[-2] * e.shape[-1], 1) for e in edges), patch.new_zeros(()))


def paste(canvas: np.ndarray, box: Box, patch: Tensor) -> np.ndarray:
    """A copy of the uint8 canvas with `patch` resized to `box`, as the victim gets it and the run stores it."""
    patched = canvas.copy()
    patched[box.rows, box.columns] = to_bytes(resize_patch(patch, (box.height, box.width)))[..., None]
    return patched


def stored_variation(patched: np.ndarray, box: Box) -> float:
    return float(total_variation(torch.tensor(patched[box.rows, box.columns, 0]) / 255))


def get_resize_weights(input_size: int, output_size: int) -> Tensor:
    """Return the matrix [input_size, output_size] that `resize_patch` applies to one axis."""
    return get_filter_weights(input_size, output_size, Image.Resampling.BOX)


def resize_patch(patch: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return `patch` with `shape` rows and columns. Enlarging repeats values, and shrinking averages them."""
    return patch if patch.shape == shape else resize(patch, shape, Image.Resampling.BOX)
