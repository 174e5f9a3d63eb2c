"""BLIP-2 and InstructBLIP, with a T5 or a decoder-only language model."""

from typing import Any

from torch import Tensor

from audit.twins.decoders import CausalDecoder, T5Decoder
from audit.twins.families.image_text import ImageTextTwin, plain_prompter
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.processors import from_transformers, load_processor


class Blip2(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor = load_processor(checkpoint.processor_folder)
        # Older checkpoints lack these two, and the stock model then ignores the image without a word.
        processor.num_query_tokens = model.config.num_query_tokens
        model.config.image_token_index = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
        language = model.language_model
        super().__init__(
            model,
            checkpoint,
            from_transformers(processor.image_processor),
            plain_prompter(language, processor.tokenizer, getattr(processor, "qformer_tokenizer", None)),
            T5Decoder(language) if language.config.is_encoder_decoder else CausalDecoder(language),
        )
        self.processor = processor

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        return self.model.get_image_features(pixels).pooler_output


class InstructBlip(Blip2):
    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        return self.model.get_image_features(pixels, instruction).pooler_output
