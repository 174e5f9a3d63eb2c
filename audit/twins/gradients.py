"""Gradients through a twin, with the loss scaling that fp16 needs."""

import torch
from torch import Tensor

FP16_SCALES = (2.0**12, 2.0**8, 2.0**4, 1.0, 2.0**-6)
"""Unscaled, a deep model's gradients fall below fp16's smallest numbers. Powers of two add no rounding."""


def input_gradient(loss: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of the summed loss by fp32 `inputs`, through a twin that computes in `dtype`.

    In fp16 it is taken at the largest scale that does not overflow. If all do, it is not finite.
    """
    if dtype != torch.float16:
        return torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)[0]
    for scale in FP16_SCALES:
        (gradient,) = torch.autograd.grad(loss.sum() * scale, inputs, retain_graph=True, materialize_grads=True)
        if gradient.isfinite().all():
            break
    return gradient / scale
