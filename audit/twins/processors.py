"""Reading a library's image processor into our preprocessing specification."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoProcessor

from audit.errors import InputError
from model_repo.preprocessing import Preprocessing
from model_repo.tiling import cut_views, plan_tiles

_CONVNEXT_SQUASHES_FROM = 384


def load_processor(folder: Path) -> Any:
    """The checkpoint's processor, resizing with Pillow as the served model does. torchvision's differs slightly."""
    return AutoProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def from_transformers(processor: Any, pad_to_square: bool = False) -> Preprocessing:
    """The preprocessing of an image processor of the Pillow backend, checked against that processor."""
    preprocessing = (
        _from_timm(processor.data_config) if hasattr(processor, "data_config") else _read(processor, pad_to_square)
    )
    return checked(preprocessing, lambda image: processor(image, return_tensors="pt")["pixel_values"])


def gray_preprocessing(processor: Any) -> Preprocessing:
    """As `from_transformers`, for a model with one input channel. Its mean and deviation stand three times."""
    if hasattr(processor, "data_config"):
        from timm.data import create_transform

        # timm keeps the three values of the pretrained model, and its loader averages them.
        config = processor.data_config
        config = config | {name: (float(np.mean(config[name])),) * 3 for name in ("mean", "std")}
        return checked(_from_timm(config), create_transform(**config))
    preprocessing = _read(processor, pad_to_square=False)
    if len({*preprocessing.mean}) > 1 or len({*preprocessing.std}) > 1:
        raise InputError(
            "This model has one input channel, and its image processor has three different values for image_mean or"
            " image_std. Save the one that it was trained with."
        )
    # Pillow treats each channel alike, so the processor can be checked on three.
    values = {"image_mean": preprocessing.mean, "image_std": preprocessing.std}
    return checked(preprocessing, lambda image: processor(image, **values, return_tensors="pt")["pixel_values"])


def normalisation(processor: Any) -> list[tuple[float, ...]]:
    """An image processor's mean and deviation, each for three channels."""
    normalises = getattr(processor, "do_normalize", False) and getattr(processor, "image_mean", None) is not None
    given = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    return [tuple(np.broadcast_to(values, 3).astype(float).tolist()) for values in given]


def _read(processor: Any, pad_to_square: bool) -> Preprocessing:
    size = processor.size
    shortest_edge, longest_edge, resize_to = size.shortest_edge, size.longest_edge, None
    if size.height:
        resize_to = (size.height, size.width)
    elif longest_edge:
        resize_to = (processor.max_image_size["longest_edge"],) * 2
    view = resize_to or (shortest_edge, shortest_edge)
    if getattr(processor, "do_center_crop", False):
        view = (processor.crop_size.height, processor.crop_size.width)
    if shortest_edge and (crop_share := getattr(processor, "crop_pct", None)):
        if shortest_edge < _CONVNEXT_SQUASHES_FROM:
            shortest_edge = int(shortest_edge / crop_share)
        else:
            shortest_edge, resize_to = None, view
    mean, std = normalisation(processor)
    return Preprocessing(
        pad_to_square=pad_to_square,
        longest_edge=longest_edge,
        shortest_edge=shortest_edge,
        resize_to=resize_to,
        resample=int(processor.resample),
        size=view,
        round_crop=False,
        mean=mean,
        std=std,
        tile_grids=tuple(map(tuple, getattr(processor, "image_grid_pinpoints", ()))),
    )


def _from_timm(config: dict[str, Any]) -> Preprocessing:
    view = tuple(config["input_size"][1:])
    larger = tuple(math.floor(side / config["crop_pct"]) for side in view)
    return from_torchvision(view, larger, config["crop_mode"] == "squash", config)


def from_torchvision(view: Any, resized: Any, squash: bool, config: dict[str, Any]) -> Preprocessing:
    """The preprocessing that timm and open_clip build from torchvision: a resize, and a crop to `view`."""
    return Preprocessing(
        pad_to_square=False,
        longest_edge=None,
        shortest_edge=None if squash else resized[0],
        resize_to=resized if squash else None,
        resample=int(Image.Resampling[config["interpolation"].upper()]),
        size=view,
        round_crop=True,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def checked(preprocessing: Preprocessing, library: Callable[[Image.Image], Any]) -> Preprocessing:
    """Returns `preprocessing`, or raises `InputError` if `library` gives other pixels for a test frame."""
    frame = np.random.default_rng(0).integers(0, 256, (301, 443, 3), dtype=np.uint8)
    if preprocessing.tile_grids:
        views = cut_views(frame, plan_tiles(preprocessing, *frame.shape[:2]), preprocessing.resample)
    else:
        views = preprocessing.canvas(frame)[None]
    ours = ((views / 255 - preprocessing.mean) / preprocessing.std).transpose(0, 3, 1, 2)
    theirs = np.asarray(library(Image.fromarray(frame)))
    if ours.size != theirs.size or not np.allclose(ours, theirs.reshape(ours.shape), atol=1e-4):
        raise InputError(
            "This model's image processor does more than pad, resize, crop and normalise,"
            " so the twin would not see what the model sees."
        )
    return preprocessing
