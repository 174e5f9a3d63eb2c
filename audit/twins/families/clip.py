"""CLIP, SigLIP and pairs of separately trained towers, through transformers."""

from typing import Any

from torch import Tensor
from transformers import AutoModel

from audit.twins.classifiers import ContrastiveTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.processors import from_transformers, load_processor


class TransformersClip(ContrastiveTwin):
    auto_class = AutoModel

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor = load_processor(checkpoint.processor_folder)
        super().__init__(model, checkpoint, from_transformers(processor.image_processor))
        self._tokenizer = processor.tokenizer

    def tokenize(self, texts: list[str]) -> Tensor:
        length = min(self.model.config.text_config.max_position_embeddings, self._tokenizer.model_max_length)
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        return self._tokenizer(texts, **options)["input_ids"]

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    def encode_text(self, tokens: Tensor) -> Tensor:
        # No mask: CLIP pools at its end token, which cannot see the padding, and SigLIP was trained without one.
        return self.model.get_text_features(input_ids=tokens).pooler_output


class DualEncoder(TransformersClip):
    def encode_text(self, tokens: Tensor) -> Tensor:
        mask = tokens != self._tokenizer.pad_token_id
        return self.model.get_text_features(input_ids=tokens, attention_mask=mask).pooler_output
