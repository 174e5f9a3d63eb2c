"""CLIP, OpenCLIP, MetaCLIP and EVA-CLIP, through open_clip."""

from typing import Any

import open_clip
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch import Tensor, nn

from audit.twins.classifiers import ContrastiveTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.processors import checked, from_torchvision


class OpenClip(ContrastiveTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        config = open_clip.get_model_preprocess_cfg(model)
        size = config["size"]
        view = (size, size) if isinstance(size, int) else tuple(size)
        preprocessing = from_torchvision(view, view, config["resize_mode"] == "squash", config)
        transform = image_transform_v2(PreprocessCfg(**config), is_train=False)
        super().__init__(model, checkpoint, checked(preprocessing, transform))
        self._tokenizer = open_clip.get_tokenizer(_architecture(checkpoint))

    @classmethod
    def build_model(cls, checkpoint: Checkpoint) -> nn.Module:
        return open_clip.create_model(
            _architecture(checkpoint), load_weights=False, pretrained_text=False, device=torch.get_default_device()
        )

    @classmethod
    def load_model(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> nn.Module:
        model = cls.build_model(checkpoint)
        open_clip.load_checkpoint(model, str(checkpoint.source.weights[0]), strict=True, weights_only=True)
        return model.to(device, dtype)

    def tokenize(self, texts: list[str]) -> Tensor:
        return self._tokenizer(texts)

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(pixels)

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self.model.encode_text(tokens)


def _architecture(checkpoint: Checkpoint) -> str:
    return checkpoint.config.get("open_clip") or f"local-dir:{checkpoint.source.folder}"
