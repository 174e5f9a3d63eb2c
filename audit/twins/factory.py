"""From a checkpoint to a frozen twin on a device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

import torch
import transformers

from audit.errors import AuditError, InputError, one_line
from audit.twins.base import OtherProcessing, Twin
from audit.twins.classifiers import fit_head
from audit.twins.decoders import T5Decoder
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.recompute import RECOMPUTE_ABOVE, recompute_activations
from audit.twins.registry import FAMILIES, GENERIC

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def meta_twin(checkpoint: Checkpoint) -> Twin:
    """The twin on the meta device. It has no weights, but knows its size, labels, preprocessing and prompts."""
    with loading(checkpoint.name):
        with torch.device("meta"):
            model = _twin_class(checkpoint).build_model(checkpoint)
        return _frozen(_with_own_labels(model, checkpoint), checkpoint)


def load_twin(checkpoint: Checkpoint, device: str = "cpu", precision: str = "fp32") -> Twin:
    """The frozen twin, with its adapter merged. Its weights are downloaded if need be."""
    checkpoint.download()
    if device != "cpu":
        # cuDNN would round fp32 convolutions to TF32, which has three digits.
        torch.backends.cudnn.allow_tf32 = False
    with loading(checkpoint.name):
        model = _with_own_labels(_twin_class(checkpoint).load_model(checkpoint, DTYPES[precision], device), checkpoint)
        if checkpoint.adapter:
            from audit.twins.loading.adapter import merge_adapter

            model = merge_adapter(model, checkpoint)
        return _frozen(model, checkpoint)


def _twin_class(checkpoint: Checkpoint) -> type[Twin]:
    family = checkpoint.family
    return resolve_name((checkpoint.processor and family.twin_with_own_processor) or family.twin)


def _with_own_labels(model: torch.nn.Module, checkpoint: Checkpoint) -> torch.nn.Module:
    if checkpoint.family.kind == "classifier":
        fit_head(model, checkpoint)
    return model


def _frozen(model: torch.nn.Module, checkpoint: Checkpoint) -> Twin:
    try:
        twin = _twin_class(checkpoint)(model, checkpoint)  # type: ignore[call-arg]
    except OtherProcessing:
        if not checkpoint.processor:
            raise
        twin = resolve_name(FAMILIES[GENERIC].twin)(model, checkpoint)
    # BLIP-2 gives T5 only 32 image tokens.
    if twin.parameter_count > RECOMPUTE_ABOVE and not isinstance(getattr(twin, "decoder", None), T5Decoder):
        recompute_activations(twin)
    return twin.eval().requires_grad_(False)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Quiets the model libraries, and turns their errors in the block into an `InputError` that names the model."""
    transformers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    # open_clip warns that a model has no weights before we have loaded them.
    logging.getLogger("open_clip").setLevel(logging.ERROR)
    try:
        yield
    except AuditError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each library has its own errors for damaged or mismatched files.
        raise InputError(f"Cannot load {name}: {one_line(error)}") from error
