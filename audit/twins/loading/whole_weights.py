"""The weights that an adapter replaces whole: `modules_to_save`, biases, projectors and a larger vocabulary."""

from collections.abc import Collection
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn

from audit.errors import InputError
from audit.twins.loading.names import AdapterTensors


def replace_weights(model: nn.Module, tensors: AdapterTensors, config: LoraConfig, folder: str) -> None:
    """Raises `InputError` for a weight of another size, or a module in `modules_to_save` that is not all there."""
    listed = config.modules_to_save or ()
    _check_complete(model, tensors, listed, folder)
    whole = tensors.whole | _fit_vocabulary(model, tensors, config)
    for name in whole:
        # peft trains a copy of such a module, so what was tied to it keeps the base's values.
        if _is_within(tensors.saved_as[name], listed) and not config.ensure_weight_tying:
            untie(model.get_submodule(name.rpartition(".")[0]))
    weights = model.state_dict()
    for name, tensor in whole.items():
        if tensor.shape != weights[name].shape:
            raise InputError(
                f"The adapter {folder} was made for a base of other sizes: its {tensors.saved_as[name]} is"
                f" {list(tensor.shape)}, not {list(weights[name].shape)}."
            )
        weights[name].copy_(tensor)


def untie(module: nn.Module) -> None:
    """Gives the module a weight of its own, which can change without another module's."""
    if isinstance(weight := getattr(module, "weight", None), nn.Parameter):
        module.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)


def _is_within(name: str, modules: Collection[str]) -> bool:
    return any(f".{module}." in f".{name}" for module in modules)


def _check_complete(model: nn.Module, tensors: AdapterTensors, listed: Collection[str], folder: str) -> None:
    owners = {name.rpartition(".")[0] for name in tensors.whole if _is_within(tensors.saved_as[name], listed)}
    given = {id(weight) for name, weight in model.named_parameters(remove_duplicate=False) if name in tensors.whole}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (_is_within(name, listed) or name.rpartition(".")[0] in owners) and id(weight) not in given:
            raise InputError(f"The adapter {folder} is partly missing: it lacks {name}, which is in modules_to_save.")


def token_layers(model: Any) -> dict[str, Any]:
    """By name, the layers that have a row for each token. The input's comes first."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        return {}
    names = {module: name for name, module in model.named_modules()}
    return {names[layer]: layer for layer in (model.get_input_embeddings(), model.get_output_embeddings())}


def _fit_vocabulary(model: Any, tensors: AdapterTensors, config: LoraConfig) -> dict[str, Tensor]:
    """Resizes the token layers to the adapter's, with NaN in new rows. Returns its weights that had to be padded."""
    if not (layers := token_layers(model)):
        return {}
    rows = len(model.get_input_embeddings().weight)
    given = {name: tensors.whole[name] for layer in layers if (name := f"{layer}.weight") in tensors.whole}
    trained = config.trainable_token_indices or []
    indices = [index for each in trained.values() for index in each] if isinstance(trained, dict) else trained
    wanted = max(map(len, given.values()), default=max(rows, max(indices, default=0) + 1))
    if wanted <= (getattr(model.config, "image_token_id", None) or -1) < rows:
        # LLaVA's own vocabulary ends before the image token that transformers' conversion adds.
        weights = model.state_dict()
        return {name: torch.cat([new.to(weights[name]), weights[name][len(new) :]]) for name, new in given.items()}
    if wanted != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)
        for layer in token_layers(model).values():
            for weight in layer.parameters():
                weight[rows:] = torch.nan
    return {}
