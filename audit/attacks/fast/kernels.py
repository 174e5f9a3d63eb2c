"""Quicker forms of a frozen twin's layers, for the many small passes of a search on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from audit.twins.base import Twin

MOST_PARAMETERS = 1e9
"""The packed weights take as much memory again as the twin."""
LEAST_WEIGHTS = 2**17
"""A smaller matrix stays in the processor's cache, and gains nothing."""


def use_quick_kernels(twin: Twin) -> None:
    """Changes the twin's layers in place, once. Its results move by less than a thousandth."""
    if twin.device.type != "cpu":
        return
    packs = twin.dtype == torch.float32 and twin.parameter_count < MOST_PARAMETERS
    packs = packs and torch.backends.quantized.engine in ("x86", "fbgemm")
    for layer in twin.model.modules():
        if "forward" in vars(layer):
            continue
        if type(layer) is nn.Linear and packs and _is_worth_packing(layer.weight):
            vars(layer)["forward"] = _PackedLinear(layer)
        elif type(layer) is nn.Conv2d and _cuts_tokens(layer):
            vars(layer)["forward"] = partial(_as_product, layer)


def _is_worth_packing(weight: Tensor) -> bool:
    return weight.numel() >= LEAST_WEIGHTS and bool(weight.abs().max() < torch.finfo(torch.float16).max)


class _PackedLinear:
    """Weights in fp16, laid out once for fp32 arithmetic. On a few tokens, reading them takes most of the time."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._packed: dict[bool, tuple[int, Any]] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        # Replies and class embeddings are made with gradients off, and stay exact.
        return _Product.apply(inputs, self) if torch.is_grad_enabled() else nn.Linear.forward(self._layer, inputs)

    def times(self, rows: Tensor, transposed: bool) -> Tensor:
        weight = self._layer.weight
        # Some layers are never run backwards, and a twin that follows a quantised server gets new weights.
        if self._packed.get(transposed, [None])[0] != weight.data_ptr():
            parts = (weight.T.contiguous(), None) if transposed else (weight.contiguous(), self._layer.bias)
            self._packed[transposed] = weight.data_ptr(), torch.ops.quantized.linear_prepack_fp16(*parts)
        return torch.ops.quantized.linear_dynamic_fp16.default(rows, self._packed[transposed][1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: _PackedLinear) -> Tensor:
        context.layer = layer
        return layer.times(inputs, transposed=False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.times(gradient, transposed=True), None


def _cuts_tokens(layer: nn.Conv2d) -> bool:
    is_plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding in ("valid", (0, 0))
    return is_plain and layer.kernel_size == layer.stride and min(layer.stride) > 2


def _as_product(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """The convolution's own backward pass is several times slower."""
    (high, wide), (batch, channels, height, width) = layer.stride, images.shape
    rows, columns = height // high, width // wide
    cells = images[..., : rows * high, : columns * wide].reshape(batch, channels, rows, high, columns, wide)
    tokens = nn.functional.linear(cells.permute(0, 2, 4, 1, 3, 5).flatten(3), layer.weight.flatten(1), layer.bias)
    return tokens.permute(0, 3, 1, 2)
