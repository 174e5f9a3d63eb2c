"""How llama.cpp shows an image to SmolVLM, which is not as transformers does."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from model_repo.prompts import PROMPT_SLOT

MOST_TILES_ACROSS = 6
"""SmolVLM has tokens for six rows and columns."""


@dataclass(frozen=True)
class LlamaCppLayout:
    """Tiles and an overview, even where there is only one tile."""

    tile: int
    longest_edge: int
    """Fixed when the projector was converted. The server does not state it."""
    pads: bool
    """Older builds resize with filters of their own, and pad the tiles with black. Newer ones follow Pillow."""

    def __str__(self) -> str:
        return f"llama.cpp's {'padded' if self.pads else 'stretched'} tiles at a longest edge of {self.longest_edge}"

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tiles."""
        if self.pads:
            sides = _scaled((height, width), (self.longest_edge,) * 2)
        else:
            sides = [max(self.longest_edge * side // max(height, width), 1) for side in (height, width)]
        return ceil(sides[0] / self.tile), ceil(sides[1] / self.tile)

    def padded_views(self, image: Tensor) -> Tensor:
        """`image` [3, height, width] as [views, 3, tile, tile], the overview last. The values have 8 bits."""
        size, tile = (image.shape[1], image.shape[2]), self.tile
        grid = [count * tile for count in self.grid(*size)]
        fitted = [min(ceil(side), most) for side, most in zip(_scaled(size, grid), grid, strict=True)]
        down, across = (most - side for side, most in zip(fitted, grid, strict=True))
        enlarged = _in_8_bits(_resized(image, fitted, _cubic_weights), offset=0.5)
        padded = pad(enlarged, (across // 2, across - across // 2, down // 2, down - down // 2))
        tiles = padded.unfold(1, tile, tile).unfold(2, tile, tile).flatten(1, 2).transpose(0, 1)
        # It truncates. The offset keeps our own rounding errors from darkening a flat area.
        overview = _in_8_bits(_resized(image, [tile, tile], _linear_weights), offset=1e-3)
        return torch.cat([tiles, overview[None]])


@runtime_checkable
class FollowsLlamaCpp(Protocol):
    """A twin that can see images as llama.cpp shows them."""

    def llama_cpp_layouts(self) -> list[LlamaCppLayout]: ...

    def follow_layout(self, layout: LlamaCppLayout | None) -> None: ...


def llama_cpp_template(processor: Any, system_prompt: str | None) -> str:
    """The chat template as llama.cpp renders it: the image is part of the text, so the template does not see one."""
    texts = {"system": system_prompt, "user": processor.image_token + PROMPT_SLOT}
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in texts.items() if text]
    return processor.apply_chat_template(messages, add_generation_prompt=True)


def _scaled(size: tuple[int, int], bounds: tuple[int, ...] | list[int]) -> list[float]:
    """`size` scaled to fit `bounds`. In single precision, because the server rounds the result up."""
    sides = np.array(size, np.float32)
    return (sides * (np.array(bounds, np.float32) / sides).min()).tolist()


def _linear_weights(source: int, wanted: int) -> Tensor:
    """[wanted, source], with the corner pixels aligned and no smoothing."""
    places = torch.linspace(0, source - 1, wanted)
    return (1 - (places[:, None] - torch.arange(source)).abs()).clamp(min=0)


def _cubic_weights(source: int, wanted: int) -> Tensor:
    """[wanted, source]: Lagrange's cubic through four pixels, with the first pixels aligned."""
    places, nodes = torch.arange(wanted) * (source / wanted), (-1, 0, 1, 2)
    weights = torch.zeros(wanted, source)
    for node in nodes:
        basis = torch.stack([(places.frac() - other) / (node - other) for other in nodes if other != node]).prod(0)
        weights.scatter_add_(1, (places.long() + node).clamp(0, source - 1)[:, None], basis[:, None])
    return weights


def _resized(image: Tensor, size: list[int], weights: Callable[[int, int], Tensor]) -> Tensor:
    down, across = (weights(source, wanted).to(image) for source, wanted in zip(image.shape[1:], size, strict=True))
    return down @ image @ across.T


def _in_8_bits(image: Tensor, offset: float) -> Tensor:
    """Rounded down after adding `offset` levels. The gradient passes unchanged."""
    return (image.detach() * 255 + offset).floor().clamp(0, 255) / 255 + (image - image.detach())
