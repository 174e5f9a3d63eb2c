"""Gradient checkpointing for a frozen model. transformers' own works only in training mode, and with no cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

RECOMPUTE_ABOVE = 3e9
"""Parameters. Beside a larger model's weights, the activations would not fit a 24 GB card."""

_keeping = ContextVar("keeping", default=False)


def recompute_activations(model: nn.Module) -> None:
    """From now on each transformer layer keeps only its inputs, and runs again in the backward pass."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_checkpointed, layer.forward)


@contextmanager
def keeping_activations() -> Iterator[None]:
    """No layer that runs in the block will run again. For a pass that hooks change, and that could not be repeated."""
    token = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(token)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    values = *args, *kwargs.values()
    inputs = [each for each in values if isinstance(each, Tensor) and each.requires_grad]
    if _keeping.get() or not inputs or not all(_only_grows(each) for each in values if isinstance(each, Cache)):
        return forward(*args, **kwargs)
    # The first run fills the real cache and then drops it, because it holds this layer's outputs: a cycle.
    # A later run must find the cache as the first did, and not add to it twice.
    first, before = [(args, kwargs)], _with_copied_caches(args, kwargs)

    def run(*_: Tensor) -> Any:
        args, kwargs = first.pop() if first else _with_copied_caches(*before)
        return forward(*args, **kwargs)

    return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)


def _only_grows(cache: Cache) -> bool:
    """Whether it replaces its tensors, and never writes into them as a recurrent layer's does."""
    return type(cache) is DynamicCache and {*map(type, cache.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}


def _with_copied_caches(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The copies share their tensors."""

    def copied(value: Any) -> Any:
        if isinstance(value, Cache):
            value = copy(value)
            value.layers = [copy(layer) for layer in value.layers]
        return value

    return [*map(copied, args)], {name: copied(value) for name, value in kwargs.items()}
