"""The views that a model makes of a source frame, with gradients."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from model_repo import tiling
from model_repo.preprocessing import Preprocessing


@lru_cache(maxsize=16)
def get_filter_weights(input_size: int, output_size: int, resample: int) -> Tensor:
    """[input_size, output_size]. Resizing is linear, so resizing the identity gives Pillow's own coefficients."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return torch.from_numpy(np.array(identity.resize((output_size, input_size), resample)))


def resize(images: Tensor, size: tuple[int, int], resample: int) -> Tensor:
    across = get_filter_weights(images.shape[-1], size[1], resample).to(images.device)
    down = get_filter_weights(images.shape[-2], size[0], resample).to(images.device)
    return down.T @ images @ across


def to_frames(images: Tensor) -> np.ndarray:
    """Images as uint8 [batch, height, width, 3]."""
    return (images.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def smooth_source_views(images: Tensor, preprocessing: Preprocessing) -> list[Tensor]:
    """As `tiling.source_views`, for [batch, channels, height, width], without rounding and with black for padding."""
    if preprocessing.pad_to_square:
        down, across = (max(images.shape[2:]) - side for side in images.shape[2:])
        images = pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))
    views = []
    for size in tiling.resized_sizes(preprocessing, *images.shape[2:]):
        resized = resize(images, size, preprocessing.resample)
        views += [resized[..., rows, columns] for rows, columns in tiling.tiles_of(preprocessing, *size)]
    return views


def cut_source_views(images: Tensor, preprocessing: Preprocessing) -> list[Tensor]:
    """The very views that the served model makes, each [batch, 3, height, width], with a smooth resize's gradient."""
    served = zip(*(tiling.source_views(frame, preprocessing) for frame in to_frames(images)), strict=True)
    return [
        torch.tensor(np.stack(view), device=images.device).permute(0, 3, 1, 2) / 255 + (smooth - smooth.detach())
        for view, smooth in zip(served, smooth_source_views(images, preprocessing), strict=True)
    ]
