"""Any-resolution tiling, with gradients."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from audit.twins.views import resize, to_frames
from model_repo import tiling
from model_repo.tiling import TileLayout


def smooth_views(images: Tensor, layout: TileLayout, resample: int) -> Tensor:
    """[batch, views, 3, tile, tile], the overview first, without Pillow's rounding and clipping."""
    tile, (vertical, horizontal) = layout.tile, layout.padding
    overview = resize(images, (tile, tile), resample)
    padded = pad(resize(images, layout.fitted, resample), (*horizontal, *vertical))
    tiles = padded.unfold(2, tile, tile).unfold(3, tile, tile).flatten(2, 3).transpose(1, 2)
    return torch.cat([overview[:, None], tiles], dim=1)


def cut_views(images: Tensor, layout: TileLayout, resample: int) -> Tensor:
    """The very views that the served model cuts, with the gradient of `smooth_views`."""
    served = np.stack([tiling.cut_views(frame, layout, resample) for frame in to_frames(images)])
    smooth = smooth_views(images, layout, resample)
    return torch.from_numpy(served).to(images.device).permute(0, 1, 4, 2, 3) / 255 + (smooth - smooth.detach())
