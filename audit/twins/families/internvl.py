"""InternVL in transformers' own format: a grid of tiles in the frame's shape, and a thumbnail."""

from typing import Any

from torch import Tensor

from audit.twins.base import Tower
from audit.twins.decoders import CausalDecoder
from audit.twins.families.image_text import (
    ImageTextTwin,
    chat_prompter,
    deployed_processor,
    image_options,
    source_preprocessing,
)
from audit.twins.loading.checkpoint import Checkpoint


class InternVl(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor = deployed_processor(checkpoint)
        images = processor.image_processor
        # The processor tiles unless it is told not to, whatever its image processor's own setting.
        tiles = image_options(processor, checkpoint).get("crop_to_patches", True)
        tile_range = (images.min_patches, images.max_patches) if tiles else None
        preprocessing = source_preprocessing(images, (images.size.height, images.size.width), tile_range=tile_range)
        image_text = f"{processor.start_image_token}{processor.image_token}{processor.end_image_token}"
        prompter = chat_prompter(model, processor, checkpoint.system_prompt, image_text)
        super().__init__(model, checkpoint, preprocessing, prompter, CausalDecoder(model))
        self.processor, self.image_text = processor, image_text
        self.check_source_views()

    def tower(self) -> Tower | None:
        config = self.model.config
        if config.vision_feature_layer != -1:
            return None
        stride = config.vision_config.patch_size[0]
        return Tower(list(self.model.model.vision_tower.encoder.layer), stride, round(stride / config.downsample_ratio))

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        return self.model.model.get_image_features(pixels).pooler_output
