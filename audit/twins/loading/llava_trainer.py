"""Adapters from the LLaVA project's own trainer, whose model is laid out unlike transformers' conversion of it."""

import re
from collections.abc import Iterable

from audit.errors import InputError
from audit.twins.loading.sources import Source

CONVERTED = {
    "llava-v1.5-7b": "llava-1.5-7b-hf",
    "llava-v1.5-13b": "llava-1.5-13b-hf",
    "llava-v1.6-mistral-7b": "llava-v1.6-mistral-7b-hf",
    "llava-v1.6-vicuna-7b": "llava-v1.6-vicuna-7b-hf",
    "llava-v1.6-vicuna-13b": "llava-v1.6-vicuna-13b-hf",
    "llava-v1.6-34b": "llava-v1.6-34b-hf",
}
"""The project's checkpoints, and transformers' conversions of the same weights."""

_NAMES = {
    r"model\.mm_projector\.0\.": "multi_modal_projector.linear_1.",
    r"model\.mm_projector\.2\.": "multi_modal_projector.linear_2.",
    r"model\.vision_tower\.vision_tower\.": "vision_tower.",
    r"model\.image_newline": "image_newline",
    r"model\.(?=(layers|embed_tokens|norm)\.)": "language_model.model.",
}


def converted_name(name: str) -> str:
    """A weight's name as the converted checkpoints have it."""
    for theirs, converted in _NAMES.items():
        name = re.sub(f"^{theirs}", converted, name)
    return name


def made(adapter: Source) -> bool:
    """Whether this trainer made the adapter, by the model's config that it saves beside it."""
    return "mm_vision_tower" in adapter.read_json("config.json")


def named(model_type: object, saved_names: Iterable[str]) -> bool:
    """Whether these are its names. The folder of an intermediate step has no config to tell by."""
    return str(model_type).startswith("llava") and any(name.startswith("model.layers.") for name in saved_names)


def pads_to_square(adapter: Source) -> bool:
    return made(adapter) and adapter.read_json("config.json").get("image_aspect_ratio") == "pad"


def check_settings(adapter: Source, base: Source) -> None:
    """Raises `InputError` if the trainer was set to build another model than `base`."""
    if not made(adapter):
        return
    theirs, ours = adapter.read_json("config.json"), base.read_json("config.json")
    tiles, drops_class_token = "image_grid_pinpoints" in ours, ours.get("vision_feature_select_strategy") != "full"
    possible = {
        "mm_vision_select_layer": [ours.get("vision_feature_layer", -2)],
        "mm_vision_select_feature": ["patch" if drops_class_token else "cls_patch"],
        "mm_projector_type": ["mlp2x_gelu"],
        "mm_use_im_start_end": [False],
        "image_aspect_ratio": ["anyres"] if tiles else ["pad", "square"],
    }
    if tiles:
        possible |= {"mm_patch_merge_type": ["spatial_unpad"], "image_grid_pinpoints": [ours["image_grid_pinpoints"]]}
    for name, values in possible.items():
        if theirs.get(name) not in (None, *values):
            raise InputError(
                f"The adapter {adapter.location} was trained with {name} = {theirs[name]!r}, and {base.location} is"
                f" built for {values[0]!r}."
            )
