"""DiffV2IR's three networks as diffusers and transformers models, from its Stable Diffusion checkpoint."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint, convert_ldm_vae_checkpoint
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel

from audit.errors import InputError
from audit.twins.loading.weights import assign_strictly

UNET_CHANNELS = 12
"""The noise, the photo and the mask, with four latent channels each."""
_UNET, _VAE, _TEXT = "model.diffusion_model.", "first_stage_model.", "cond_stage_model.transformer."
_UNET_HEADS, _TEXT_HEAD_WIDTH = 8, 64


@dataclass(frozen=True)
class Networks:
    unet: Any
    vae: Any
    text: Any


def load_networks(path: Path, dtype: torch.dtype, device: str) -> Networks:
    """The networks of a DiffV2IR checkpoint. It has no configuration, so their sizes are read off its tensors."""
    tensors = _read(path)
    first = tensors.get(f"{_UNET}input_blocks.0.0.weight")
    if first is None or first.shape[1] != UNET_CHANNELS:
        raise InputError(f"{path} is not a DiffV2IR checkpoint: it has no UNet with {UNET_CHANNELS} input channels.")
    text = _text_encoder(_below(_TEXT, tensors))
    networks = Networks(_unet(tensors, text.config.hidden_size), _vae(tensors), text)
    assign_strictly(networks.unet, convert_ldm_unet_checkpoint(_averaged(tensors), networks.unet.config), dtype, device)
    assign_strictly(networks.vae, convert_ldm_vae_checkpoint(tensors, networks.vae.config), dtype, device)
    text.to(device, dtype)
    for network in vars(networks).values():
        network.eval().requires_grad_(False)
    return networks


class _Inert:
    """Stands in for the trainer's classes, which the file names and sampling does not need."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read(path: Path) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a PyTorch checkpoint, or was cut short.")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Inert, name) for name in names]):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return content.get("state_dict", content)


def _below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _averaged(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The UNet's moving average, which DiffV2IR samples with. Its names have no dots."""
    has_average = any(key.startswith("model_ema.diffusion_model") for key in tensors)
    return {
        key: tensors["model_ema." + key.removeprefix("model.").replace(".", "") if has_average else key]
        for key in tensors
        if key.startswith(_UNET)
    }


def _widths(pattern: str, tensors: Mapping[str, Tensor]) -> list[int]:
    found = ((re.fullmatch(pattern, key), tensor) for key, tensor in tensors.items())
    return [width for _, width in sorted((int(match[1]), len(tensor)) for match, tensor in found if match)]


def _unet(tensors: Mapping[str, Tensor], text_width: int) -> nn.Module:
    widths = _widths(_UNET + r"input_blocks\.(\d+)\.0\.out_layers\.3\.bias", tensors)[::2]
    attending = len(widths) - 1
    with torch.device("meta"):
        return UNet2DConditionModel(
            in_channels=UNET_CHANNELS,
            block_out_channels=widths,
            down_block_types=["CrossAttnDownBlock2D"] * attending + ["DownBlock2D"],
            up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * attending,
            cross_attention_dim=text_width,
            # Despite its name, this is the number of heads.
            attention_head_dim=_UNET_HEADS,
        )


def _vae(tensors: Mapping[str, Tensor]) -> nn.Module:
    widths = _widths(_VAE + r"encoder\.down\.(\d+)\.block\.0\.conv1\.bias", tensors)
    with torch.device("meta"):
        return AutoencoderKL(
            block_out_channels=widths,
            down_block_types=["DownEncoderBlock2D"] * len(widths),
            up_block_types=["UpDecoderBlock2D"] * len(widths),
            layers_per_block=2,
        )


def _text_encoder(tensors: Mapping[str, Tensor]) -> Any:
    tensors = {key.removeprefix("text_model."): t for key, t in tensors.items() if not key.endswith("position_ids")}
    inner = _widths(r"encoder\.layers\.(\d+)\.mlp\.fc1\.bias", tensors)
    width = len(tensors["final_layer_norm.bias"])
    config = CLIPTextConfig(
        hidden_size=width,
        intermediate_size=inner[0],
        num_hidden_layers=len(inner),
        num_attention_heads=width // _TEXT_HEAD_WIDTH,
    )
    model = CLIPTextModel(config)
    assign_strictly(model, tensors, torch.float32, "cpu")
    return model
