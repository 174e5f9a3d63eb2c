"""From the names that an adapter's tensors were saved under to those that the model has today."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from audit.errors import InputError
from audit.twins.loading import llava_trainer
from audit.twins.loading.sources import Source
from audit.twins.loading.weights import read_tensors

PEFT_PREFIX = "base_model.model."
_PEFTS_OWN = re.compile(r"(.+?)((?:\.base_layer\b.*)?\.lora_.*|\.token_adapter\.trainable_tokens_delta)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")


class Names:
    """Renames as transformers does for a checkpoint of an earlier release."""

    def __init__(self, model: nn.Module) -> None:
        self._weights, self._modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        self._prefix = getattr(model, "base_model_prefix", None) or None
        mapping = get_model_conversion_mapping(model)
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]

    def weight(self, saved: str) -> str | None:
        return next((name for name in self._spellings(saved) if name in self._weights), None)

    def module(self, saved: str) -> str | None:
        names = (name.removesuffix(".weight") for name in self._spellings(f"{saved}.weight"))
        return next((name for name in names if name in self._modules), None)

    def _spellings(self, saved: str) -> list[str]:
        spellings = [saved]
        for name in (saved, llava_trainer.converted_name(saved)):
            renamed, converter = rename_source_key(name, self._renamings, self._converters, self._prefix, self._weights)
            # A converter splits, joins or permutes the weight, so a new name alone would be wrong.
            if converter is None:
                spellings.append(renamed)
        return spellings


@dataclass
class AdapterTensors:
    """All the tensors in an adapter's files, under the model's names."""

    lora: dict[str, Tensor] = field(default_factory=dict)
    """Those that peft applies, by its keys: low-rank factors, DoRA's magnitudes, and trained tokens."""
    whole: dict[str, Tensor] = field(default_factory=dict)
    """Those that replace a weight of the model."""
    saved_as: dict[str, str] = field(default_factory=dict)
    """The saved name of each whole weight, and of each module that has a part of `lora`."""


def read_adapter(adapter: Source, model: nn.Module) -> AdapterTensors:
    """Raises `InputError` for a tensor that has no place in the model, is not finite, or has two values."""
    names, found = Names(model), AdapterTensors()
    for path in (*adapter.weights, *adapter.extra_weights):
        tensors, unplaced = read_tensors([path]), []
        for key, tensor in tensors.items():
            saved = key.removeprefix(PEFT_PREFIX)
            # peft's frozen copy of a module that it trained whole.
            if ".original_module." in saved:
                continue
            if parts := _PEFTS_OWN.fullmatch(saved):
                saved, name = parts[1], names.module(parts[1])
                group, place = found.lora, f"{PEFT_PREFIX}{name}{parts[2]}"
            else:
                saved = _WRAPPERS.sub("", saved)
                name = names.weight(saved)
                group, place = found.whole, str(name)
            if name is None:
                unplaced.append(key)
                continue
            if not tensor.isfinite().all():
                raise InputError(f"The adapter {adapter.location} holds NaN or infinity, in {key}.")
            if place in group and not torch.equal(group[place].float(), tensor.float()):
                raise InputError(f"The adapter {adapter.location} has two values for {name}. One is in {path.name}.")
            group[place], found.saved_as[name] = tensor, saved
        if unplaced:
            raise InputError(
                f"The adapter {adapter.location} has {len(unplaced)} tensors in {path.name} that match nothing in this"
                f" model, such as {unplaced[0]}."
            )
    return found
