"""Merging a peft LoRA into a model. peft only warns of weights that do not fit; here they are errors."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import nn
from transformers import AutoTokenizer

from audit.errors import InputError, one_line
from audit.twins.loading import llava_trainer
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.names import PEFT_PREFIX, AdapterTensors, Names, read_adapter
from audit.twins.loading.sources import EXTRA_WEIGHTS, Source
from audit.twins.loading.whole_weights import replace_weights, token_layers, untie

_NOT_MERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_CHANGED_THE_BASE = ("pissa_niter", "loftq", "corda", "lora_ga", "astra")
"""Initialisations that change the base's weights in a way that the adapter's files cannot repeat."""
_NOT_ZERO_AT_FIRST = ("lora_A", "lora_embedding_B", "lora_magnitude_vector")
_TOKENS = "trainable_tokens_delta"
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def merge_adapter(model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    """The model with all of the checkpoint's adapter in its weights. Raises `InputError` if any part cannot be."""
    assert checkpoint.adapter
    adapter, folder = checkpoint.adapter, checkpoint.adapter.location
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config, tensors = _read_config(adapter), read_adapter(adapter, model)
        _check_trained(adapter, tensors, checkpoint.config.get("model_type"))
        renamed = _with_present_names(config, model, tensors, folder)
        replace_weights(model, tensors, config, folder)
        try:
            adapted = PeftModel(model, renamed)
        except ValueError as error:
            raise InputError(f"The adapter {folder} matches nothing in this model: {one_line(error)}") from error
        _load_strictly(adapted, tensors, folder)
        _untie_adapted(model)
        model = adapted.merge_and_unload()
    _check_added_tokens(model, checkpoint, folder)
    return model


def _read_config(adapter: Source) -> LoraConfig:
    config = LoraConfig.from_pretrained(str(adapter.folder))
    for name in _NOT_MERGEABLE:
        if getattr(config, name, None):
            raise InputError(f"The adapter {adapter.location} uses {name}, which cannot be merged into the weights.")
    if str(config.init_lora_weights).startswith(_CHANGED_THE_BASE):
        raise InputError(
            f"The adapter {adapter.location} has init_lora_weights = {config.init_lora_weights!r}, which changed its"
            " base's weights. Merge it where it was trained, and give the result as --model."
        )
    config.inference_mode = True
    return config


def _check_trained(adapter: Source, tensors: AdapterTensors, model_type: object) -> None:
    from_llava = llava_trainer.made(adapter) or llava_trainer.named(model_type, tensors.saved_as.values())
    if from_llava and not adapter.extra_weights:
        raise InputError(
            f"The adapter {adapter.location} is partly missing: it lacks {EXTRA_WEIGHTS[0]}, where LLaVA's trainer"
            " saves the projector."
        )
    learned = [tensor for key, tensor in tensors.lora.items() if not any(part in key for part in _NOT_ZERO_AT_FIRST)]
    if not any(tensor.any() for tensor in (*learned, *tensors.whole.values())):
        raise InputError(
            f"The adapter {adapter.location} changes nothing: its B matrices are all zero, as before training."
        )


def _with_present_names(config: LoraConfig, model: nn.Module, tensors: AdapterTensors, folder: str) -> LoraConfig:
    """The config for the low-rank part alone. Its lists and patterns held for the saved names, so each is resolved."""
    saved_as = {name: saved for name, saved in tensors.saved_as.items() if name not in tensors.whole}
    factors = "\n" + "\n".join(key.replace(".base_layer.", ".lora_.") for key in tensors.lora)
    targets = {name: saved for name, saved in saved_as.items() if f"\n{PEFT_PREFIX}{name}.lora_" in factors}
    if config.target_modules != "all-linear" and (config.target_modules is not None or config.target_parameters):
        targets = {name: saved for name, saved in targets.items() if check_target_module_exists(config, saved)}
        if targets and (lacking := next(_without_tensors(config, model, saved_as), None)):
            raise InputError(
                f"The adapter {folder} is partly missing: it targets {lacking}, and has no tensors for it."
            )
    if not targets and not config.target_parameters:
        raise InputError(f"The adapter {folder} matches nothing in this model: check its target_modules.")

    def by_module(pattern: Mapping[str, float], default: float) -> dict[str, float]:
        values = {name: pattern.get(get_pattern_key(list(pattern), saved), default) for name, saved in targets.items()}
        return {f"^{re.escape(name)}": value for name, value in values.items()} | dict(pattern) if pattern else {}

    renamed = copy(config)
    renamed.target_modules = "|".join(map(re.escape, targets)) or set()
    renamed.rank_pattern = by_module(config.rank_pattern or {}, config.r)
    renamed.alpha_pattern = by_module(config.alpha_pattern or {}, config.lora_alpha)
    renamed.exclude_modules = renamed.layers_to_transform = renamed.layers_pattern = renamed.modules_to_save = None
    if isinstance(tokens := config.trainable_token_indices, dict):
        renamed.trainable_token_indices = {
            next((name for name, saved in saved_as.items() if saved == layer), layer): indices
            for layer, indices in tokens.items()
        }
    return renamed


def _without_tensors(config: LoraConfig, model: nn.Module, saved_as: Mapping[str, str]) -> Iterator[str]:
    """The saved names of the layers that the config targets and the files leave out."""
    names, layers = Names(model), {name for name, module in model.named_modules() if hasattr(module, "weight")}
    candidates = set(layers)
    if any(name != saved for name, saved in saved_as.items()):
        # The earlier model's names cannot be listed, so try those that differ from a saved one in a number or the end.
        depth = max((int(number) for name in layers for number in _NUMBER.findall(name)), default=0) + 1
        kinds = {_NUMBER.sub("#", saved, 1) for saved in saved_as.values()}
        ends = () if isinstance(config.target_modules, str) else config.target_modules or ()
        kinds |= {f"{kind.rpartition('.')[0]}.{end}" for kind in kinds for end in ends if "." not in end}
        candidates = {kind.replace("#", str(number)) for kind in kinds for number in range(depth)}
    for saved in sorted(candidates):
        name = names.module(saved) if check_target_module_exists(config, saved) else None
        if name in layers and not {name, str(name).rpartition(".")[0]} & saved_as.keys():
            yield saved


def _load_strictly(adapted: PeftModel, tensors: AdapterTensors, folder: str) -> None:
    try:
        report = set_peft_model_state_dict(adapted, tensors.lora)
    except RuntimeError as error:
        detail = str(error).strip().splitlines()[-1].strip()
        raise InputError(f"The adapter {folder} was made for a base of other sizes: {detail}") from error
    except KeyError as error:
        raise InputError(f"The adapter {folder} is partly missing: it lacks {error}.") from error
    # With tied embeddings, peft saves the trained tokens a second time under the output layer's name.
    loaded = [tensor for key, tensor in tensors.lora.items() if _TOKENS in key and key not in report.unexpected_keys]
    copies = [key for key in tensors.lora if _TOKENS in key and any(map(tensors.lora[key].equal, loaded))]
    if unexpected := [key for key in report.unexpected_keys if key not in copies]:
        count, example = len(unexpected), unexpected[0]
        raise InputError(
            f"The adapter {folder} has {count} tensors that its config does not target, such as {example}."
        )
    if missing := [key for key in report.missing_keys if "lora_" in key]:
        expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        raise InputError(
            f"The adapter {folder} is partly missing: it lacks {len(missing)} of {len(expected)} tensors, such as"
            f" {missing[0]}."
        )


def _untie_adapted(model: nn.Module) -> None:
    """A LoRA acts on its own layer alone. Merged into a tied weight, it would act on the other layer too."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        is_lora = isinstance(module, BaseTunerLayer) and hasattr(module, "lora_A")
        if is_lora and uses[id(getattr(base := module.get_base_layer(), "weight", None))] > 1:  # type: ignore[operator]
            untie(base)


def _check_added_tokens(model: nn.Module, checkpoint: Checkpoint, folder: str) -> None:
    """Raises `InputError` if a token was added, and the adapter does not have its row in each layer."""
    layers = token_layers(model)
    lacking = [name for name, layer in layers.items() if any(weight.isnan().any() for weight in layer.parameters())]
    if layers and (own := checkpoint.processor_folder) != checkpoint.source.folder:
        size, before = (
            len(AutoTokenizer.from_pretrained(place, trust_remote_code=False))
            for place in (own, checkpoint.source.folder)
        )
        lacking += [name for name, layer in layers.items() if size > max(before, len(layer.weight))]
    if lacking:
        raise InputError(
            f"The adapter {folder} adds tokens, and lacks their rows of {lacking[0]}. Save it again with"
            " save_embedding_layers=True."
        )
