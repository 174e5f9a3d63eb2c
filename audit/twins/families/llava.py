"""LLaVA-1.5, and LLaVA-1.6 with its any-resolution path."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from audit.twins.base import Tower
from audit.twins.decoders import CausalDecoder
from audit.twins.families.image_text import ImageTextTwin, chat_prompter, deployed_processor
from audit.twins.families.tiling import cut_views
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.processors import from_transformers
from model_repo.tiling import plan_tiles


class Llava(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor = deployed_processor(checkpoint)
        images = processor.image_processor
        pads = hasattr(images, "pad_to_square") and bool(images.do_pad)
        # A patch lies on the frame, and never on the padding around it.
        preprocessing = replace(from_transformers(images, pads), from_source=pads)
        prompter = chat_prompter(model, processor, checkpoint.system_prompt)
        super().__init__(model, checkpoint, preprocessing, prompter, CausalDecoder(model))
        self.processor = processor
        if pads:
            self.check_source_views()

    def tower(self) -> Tower | None:
        tower, config = super().tower(), self.model.config
        if not tower or not isinstance(config.vision_feature_layer, int):
            return None
        blocks = tower.blocks[: config.vision_feature_layer % (len(tower.blocks) + 1)]
        return Tower(blocks, tower.stride, tower.stride if config.vision_feature_select_strategy == "default" else None)

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        # The stock method returns a list, which would fix the batch size in an export.
        config, body = self.model.config, self.model.model
        states = body.vision_tower(pixels, output_hidden_states=True).hidden_states
        layers = config.vision_feature_layer
        features = torch.cat([states[layer] for layer in ([layers] if isinstance(layers, int) else layers)], dim=-1)
        drops_class_token = config.vision_feature_select_strategy == "default"
        return body.multi_modal_projector(features[:, 1:] if drops_class_token else features)


class LlavaNext(Llava):
    def tower(self) -> None:
        """None, because a patch is in several views at once, and the language model is nearly all of a step."""

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        """Each view ends with the row separator, as `TileLayout.token_order` expects."""
        features = super().encode_views(pixels)
        return torch.cat([features, self.model.model.image_newline.expand(features.shape[0], 1, -1)], dim=1)

    def image_features(self, images: Tensor, prompt: str) -> Tensor:
        layout = plan_tiles(self.preprocessing, *images.shape[2:])
        views = cut_views(images, layout, self.preprocessing.resample)
        features = self.encode_views(self.normalise(views.flatten(0, 1)))
        order = torch.from_numpy(layout.token_order(features.shape[1]))
        return features.reshape(len(images), -1, features.shape[-1])[:, order]
