"""Twins that answer in text: a vision side per family, joined to a shared decoder."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from audit.tasks.base import Query, Reply
from audit.twins.base import Twin
from audit.twins.decoders import Decoder, T5Decoder
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.views import cut_source_views, smooth_source_views
from model_repo.preprocessing import Preprocessing
from model_repo.prompts import Prompter

Decode = Callable[[Tensor, Tensor], Tensor]
"""A replacement for the decoder: from embeddings [batch, tokens, width] and positions to the logits there."""
_UNSCORED = -100
TEXT_SETTINGS = {"add_special_tokens", "repetition_penalty"}
"""The keys of [processor] that are fields of the prompt's format."""


class GenerativeTwin(Twin):
    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        preprocessing: Preprocessing,
        prompter: Prompter,
        decoder: Decoder,
    ) -> None:
        super().__init__(model, checkpoint, preprocessing)
        if checkpoint.processor:
            prompter.form = replace(
                prompter.form, **checkpoint.processor.model_dump(include=TEXT_SETTINGS, exclude_none=True)
            )
        self.prompter = prompter
        self.decoder = decoder

    @abstractmethod
    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        """Normalised views to the language model's image tokens: [views, tokens, width]."""

    @abstractmethod
    def generate(self, canvas: np.ndarray, prompt: str, max_new_tokens: int) -> list[int]:
        """The greedy reply's token ids, by the model's own library where it has one. An export must give the same."""

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        replies = (self.generate(canvas, query.prompt or "", query.max_new_tokens) for canvas in canvases)
        return [self.prompter.reply_text(ids) for ids in replies]

    def processor_text(self, prompt: str) -> str:
        """The text as the library's processor takes it."""
        return self.prompter.text(prompt)

    def view_masks(self, mask: Tensor) -> list[Tensor]:
        if not self.preprocessing.from_source:
            return [mask]
        return [view[0, 0] != 0 for view in smooth_source_views(mask[None, None].float(), self.preprocessing)]

    def image_features(self, images: Tensor, prompt: str) -> Tensor:
        """The images as the language model's input: [batch, tokens, width]."""
        if self.preprocessing.from_source:
            views = cut_source_views(images, self.preprocessing)
            return torch.cat([self.encode_views(self.normalise(view)) for view in views], dim=1)
        instruction = self.prompter.prompt_tokens(prompt).instruction
        ids = self.ids(instruction).expand(len(images), -1) if instruction else None
        return self.encode_views(self.normalise(images), ids)

    def open(self, features: Tensor, prompt: str) -> tuple[Tensor, list[Tensor]]:
        """The embeddings of the prompt with its image, and the context that the decoder cross-attends to."""
        tokens = self.prompter.prompt_tokens(prompt)
        before, after = (self.embed(ids, len(features)) for ids in (tokens.before_image, tokens.after_image))
        form = self.prompter.form
        if form.image_in_context:
            return after, [features]
        embeds = torch.cat([before, features, after], dim=1)
        if isinstance(self.decoder, T5Decoder) and form.decoder_start_id is not None:
            return self.embed([form.decoder_start_id], len(features)), self.decoder.encode(embeds)
        return embeds, []

    def answer_logits(self, features: Tensor, prompt: str, answers: Tensor, decode: Decode | None = None) -> Tensor:
        """[batch, length, vocabulary]: the teacher-forced logits before each token of `answers`."""
        embeds, context = self.open(features, prompt)
        embeds = torch.cat([embeds, self.decoder.embedding(answers[:, :-1].clamp(min=0))], dim=1)
        positions = torch.arange(embeds.shape[1] - answers.shape[1], embeds.shape[1], device=self.device)
        logits = decode(embeds, positions) if decode else self.decoder(embeds, positions, None, context)[0]
        return self.penalised(logits, prompt, answers)

    def penalised(self, logits: Tensor, prompt: str, answers: Tensor) -> Tensor:
        """The logits before each token of `answers`, after the repetition penalty."""
        if self.prompter.form.repetition_penalty == 1:
            return logits
        repeats = self.prompter.repeats(prompt, answers[:, :-1].clamp(min=0).tolist(), *logits.shape[1:])
        return self.prompter.penalised(logits, torch.tensor(repeats, device=self.device))

    @torch.no_grad()
    def prompt_length(self, canvas: np.ndarray, prompt: str) -> int:
        """The number of input tokens, with those of the image."""
        return self.open(self.image_features(self.to_images(canvas[None]), prompt), prompt)[0].shape[1]

    def answer_nll(self, features: Tensor, prompt: str, answers: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Per row: the answer's mean NLL, and whether greedy decoding would begin with the answer."""
        padded = pad_sequence([self.ids(ids) for ids in answers], batch_first=True, padding_value=_UNSCORED)
        logits, scored = self.answer_logits(features, prompt, padded), padded != _UNSCORED
        losses = cross_entropy(logits.flatten(0, 1), padded.flatten(), reduction="none").view_as(padded)
        return losses.sum(1) / scored.sum(1), ((logits.argmax(-1) == padded) | ~scored).all(1)

    def ids(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.device)

    def embed(self, ids: list[int], batch: int) -> Tensor:
        return self.decoder.embedding(self.ids(ids)).expand(batch, -1, -1)
