"""Reading weights strictly, with no remote code and no unpickling of anything but tensors."""

import pickle
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig

from audit.errors import InputError


def read_config(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # timm saves the class count among the model's arguments too, and transformers then passes it twice.
    (getattr(config, "model_args", None) or {}).pop("num_classes", None)
    return config


def load_strictly(model_class: Any, folder: Path, supplied: Collection[str] = (), **options: Any) -> Any:
    """`from_pretrained`, but a missing weight raises `InputError` unless it will be `supplied` later.

    transformers would draw it at random.
    """
    model, report = model_class.from_pretrained(folder, output_loading_info=True, trust_remote_code=False, **options)
    # A joined encoder and decoder is built with a pooler that it never uses.
    if missing := sorted(
        key for key in set(report["missing_keys"]).difference(supplied) if not key.startswith("encoder.pooler.")
    ):
        raise InputError(f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model


def read_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    """All the tensors of safetensors or torch files, without the wrappers that training scripts add."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        content: dict[str, Any] = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
        content = next((content[key] for key in ("model_state_dict", "state_dict", "model") if key in content), content)
        if other := next((key for key, value in content.items() if not isinstance(value, Tensor)), None):
            raise InputError(f"{path} holds {other!r}, which is not a tensor.")
        tensors |= {key.removeprefix("module."): tensor for key, tensor in content.items()}
    return tensors


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged, or holds objects that are not tensors. It is not unpickled.") from error


def assign_strictly(model: nn.Module, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: str) -> None:
    """Fill a model that was built on the meta device. Every key and shape must match."""
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    problems = {
        "are missing": shapes.keys() - tensors.keys(),
        "belong to no part of the model": tensors.keys() - shapes.keys(),
        "have the wrong shape": {key for key in shapes.keys() & tensors.keys() if tensors[key].shape != shapes[key]},
    }
    for problem, keys in problems.items():
        if keys:
            raise InputError(f"{len(keys)} of the checkpoint's weights {problem}, such as {min(keys)}.")
    model.load_state_dict({key: tensor.to(device, dtype) for key, tensor in tensors.items()}, assign=True)
