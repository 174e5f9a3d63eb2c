"""OpenAI's CLIP image tower as BLIP-2 ViT-L and OpenFlamingo use it: all tokens, with no final norm."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from open_clip.constants import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from open_clip.transformer import QuickGELU, VisionTransformer
from torch import Tensor, nn

from audit.twins.processors import from_torchvision
from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class TowerSizes:
    layers: int = 24
    width: int = 1024
    heads: int = 16
    patch_size: int = 14
    image_size: int = 224

    def build(self) -> nn.Module:
        tower = VisionTransformer(**vars(self), mlp_ratio=4, pool_type="none", act_layer=QuickGELU)
        tower.ln_post, tower.proj = nn.Identity(), None
        return tower

    def used_weights(self, tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """A whole tower's weights without those that come after our last layer, renamed to start with `prefix`."""

        def is_used(key: str) -> bool:
            layer = re.match(r"transformer\.resblocks\.(\d+)\.", key)
            return int(layer[1]) < self.layers if layer else not key.startswith(("ln_post.", "ln_final.", "proj"))

        return {prefix + key: tensor for key, tensor in tensors.items() if is_used(key)}

    def preprocessing(self, squash: bool) -> Preprocessing:
        view = (self.image_size, self.image_size)
        config = {"interpolation": "bicubic", "mean": OPENAI_DATASET_MEAN, "std": OPENAI_DATASET_STD}
        return from_torchvision(view, view, squash, config)
