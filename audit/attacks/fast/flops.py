"""Counts the arithmetic of a pass, by which local steps are priced."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

_CUDA_ATTENTIONS = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention") for kernel in ("cudnn", "efficient", "flash")
]


def flop_counter() -> FlopCounterMode:
    # The formula of torch 2.11 raises where heads share keys, as those of most language models do.
    formulas: dict[Any, Any] = dict.fromkeys(_CUDA_ATTENTIONS, _attention_flops)
    formulas[torch.ops.quantized.linear_dynamic_fp16] = _linear_flops
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _linear_flops(inputs: Sequence[int], *_: Any, out_shape: Sequence[int]) -> int:
    return 2 * math.prod(inputs) * out_shape[-1]


def _attention_flops(queries: Sequence[int], keys: Sequence[int], values: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(queries[:-1]) * keys[-2] * (keys[-1] + values[-1])
