"""Putting LoRA on the layers that a loss really runs through."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from audit.errors import InputError
from audit.twins.base import Twin
from audit.twins.classifiers import FixedLabelClassifier

FUSED_ATTENTION = "in_proj_weight"
"""open_clip keeps Q, K and V in this bare parameter, which peft's search for linear layers passes over."""


def add_lora(twin: Twin, rank: int, forward: Callable[[], object]) -> tuple[PeftModel, list[str]]:
    """Adds LoRA, in place, to the layers that `forward` runs through. Returns the peft model and their kinds."""
    for module in twin.model.modules():
        # Otherwise timm's EVA reads its qkv layer's weight without calling it.
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = True
    head = [twin.head_name] if isinstance(twin, FixedLabelClassifier) and twin.checkpoint.labels else []
    layers, fused = _used_layers(twin.model, forward)
    # peft cannot adapt both a module's own weight and a layer inside that module.
    wrapped = tuple(name.removesuffix(FUSED_ATTENTION) for name in fused)
    layers = [
        name for name in layers if name not in head and not name.endswith("lm_head") and not name.startswith(wrapped)
    ]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=layers,
        target_parameters=fused or None,
        modules_to_save=head or None,
    )
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(twin.model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted.modules():
        # Training runs under autocast, so peft's own cast to fp32 would only be undone.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    adapted.eval()
    return adapted, sorted({_kind(name) for name in (*layers, *fused)})


class _WeightsInUse(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and torch.is_grad_enabled():
            self.seen.add(id(args[1] if len(args) > 1 else kwargs["weight"]))
        return func(*args, **kwargs or {})


def _used_layers(model: nn.Module, forward: Callable[[], object]) -> tuple[list[str], list[str]]:
    """The names of the linear and convolutional layers, and of the fused attention weights."""
    called: set[nn.Module] = set()

    def note(module: nn.Module, _: object) -> None:
        # What runs without gradients, such as a frozen text tower, is not to be adapted.
        if torch.is_grad_enabled():
            called.add(module)

    with register_module_forward_pre_hook(note), _WeightsInUse() as weights:
        forward()
    layers, fused = [], []
    for name, module in model.named_modules():
        is_layer = isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
        if is_layer and module in called:
            layers.append(name)
        elif is_layer and id(module.weight) in weights.seen:
            raise InputError(f"This model reads the weight of {name} directly, so a LoRA on it would never train.")
        elif module in called and getattr(module, FUSED_ATTENTION, None) is not None:
            fused.append(f"{name}.{FUSED_ATTENTION}")
    return layers, fused


def _kind(name: str) -> str:
    return next(part for part in reversed(name.split(".")) if not part.isdigit())
