"""Rounding a twin's weights as llama.cpp's Q4_0 does, which moves a small model further than many an adapter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

BLOCK = 32
_BLOCKS_AT_ONCE = 2**15
"""Keeps the copies in single precision small."""


class Q4Rounding(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        parts = weight.reshape(-1, BLOCK).split(_BLOCKS_AT_ONCE)
        return torch.cat([_rounded(part.float()).to(weight.dtype) for part in parts]).view_as(weight)


def _rounded(blocks: Tensor) -> Tensor:
    """Each block gets 16 even steps, the first of which is its largest value."""
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    levels = (blocks * step.reciprocal()).nan_to_num_(0).add_(8.5).floor_().clamp_(0, 15)
    return levels.sub_(8).mul_(step.half())


@torch.no_grad()
def round_to_q4_if(model: Any, is_better: Callable[[], bool]) -> bool:
    """Rounds the language model's weights while `is_better` runs, and for good if it says so. Needs no second copy."""
    head, keep = model.get_output_embeddings(), False
    # The output layer keeps more bits, and so do embeddings that are tied to it.
    layers = [
        layer
        for layer in model.get_decoder().modules()
        if isinstance(layer, nn.Linear | nn.Embedding)
        and layer.weight is not getattr(head, "weight", None)
        and layer.weight.shape[1] % BLOCK == 0
    ]
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", Q4Rounding(), unsafe=True)
    try:
        keep = is_better()
    finally:
        for layer in layers:
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=keep)
    return keep
