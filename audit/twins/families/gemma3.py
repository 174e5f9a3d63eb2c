"""Gemma 3: one squashed view, whose tokens all see each other in the decoder."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from audit.twins.base import OtherProcessing, Tower
from audit.twins.decoders import MarkedDecoder, distances
from audit.twins.families.image_text import (
    ImageTextTwin,
    chat_prompter,
    deployed_processor,
    image_options,
    source_preprocessing,
)
from audit.twins.loading.checkpoint import Checkpoint


class Gemma3(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor = deployed_processor(checkpoint)
        images, tokens = processor.image_processor, processor.tokenizer
        image_text = f"\n\n{tokens.boi_token}{tokens.image_token}{tokens.eoi_token}\n\n"
        prompter = chat_prompter(model, processor, checkpoint.system_prompt, image_text)
        preprocessing = source_preprocessing(images, (images.size.height, images.size.width))
        super().__init__(model, checkpoint, preprocessing, prompter, Gemma3Decoder(model))
        self.processor, self.image_text = processor, image_text
        if image_options(processor, checkpoint).get("do_pan_and_scan"):
            raise OtherProcessing("Pan and scan gives a frame several images.")
        self.check_source_views()

    def tower(self) -> Tower | None:
        tower, config = super().tower(), self.model.config
        return tower and replace(
            tower, feature_stride=config.vision_config.image_size // math.isqrt(config.mm_tokens_per_image)
        )

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        """The marks only tell an image token from text."""
        return pad(self.model.model.get_image_features(pixels).pooler_output.float(), (0, 2), value=1.0)


class Gemma3Decoder(MarkedDecoder):
    def run_marked(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, marks: Tensor, order: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        new, is_image, behind = embeds.shape[1], marks[..., 0] > 0, distances(order, embeds)
        visible = (behind >= 0) | (is_image[:, None, -new:, None] & is_image[:, None, None, :])
        masks = {"full_attention": visible, "sliding_attention": visible & (behind < self.body.config.sliding_window)}
        return self.run(embeds, positions, past, position_ids=order[:, -new:], attention_mask=masks)
