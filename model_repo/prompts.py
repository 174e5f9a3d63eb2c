"""Prompts and answers as token ids, for the twin and the served model alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from model_repo import RequestError

PROMPT_SLOT = "{prompt}"
Array = Any


@dataclass(frozen=True)
class PromptFormat:
    template: str
    """The model's whole input, with PROMPT_SLOT and at most one image token."""
    add_special_tokens: bool
    image_token_id: int | None
    """The token that the image's features replace. With none they go first."""
    answer_separator: str
    """What the model writes between the template and its answer, such as a space."""
    eos_token_ids: tuple[int, ...]
    """Any of these ends a reply. The first is the one that ends a turn."""
    max_tokens: int
    """The longest input, image included, that the model was built for."""
    decoder_start_id: int | None = None
    """For encoder-decoder models."""
    image_in_context: bool = False
    """The decoder attends to the image from the side, and the image token stays in the text."""
    repetition_penalty: float = 1.0
    """Of the checkpoint's generation settings."""


@dataclass(frozen=True)
class PromptTokens:
    before_image: list[int]
    after_image: list[int]
    instruction: list[int] | None
    """The prompt as a Q-Former reads it, where the image's features depend on the prompt."""


class Prompter:
    def __init__(
        self, form: PromptFormat, tokenizer: Tokenizer, instruction_tokenizer: Tokenizer | None = None
    ) -> None:
        self.form = form
        self.tokenizer = tokenizer
        self.instruction_tokenizer = instruction_tokenizer
        self._control_tokens = [
            token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special
        ]

    def text(self, prompt: str) -> str:
        return self.form.template.replace(PROMPT_SLOT, self._plain(prompt))

    def prompt_tokens(self, prompt: str) -> PromptTokens:
        ids = self._encode(self.text(prompt), self.form.add_special_tokens)
        if len(ids) > self.form.max_tokens:
            raise RequestError(f"The prompt has {len(ids)} tokens; the model takes {self.form.max_tokens}.")
        instruction = self.instruction_tokenizer.encode(prompt).ids if self.instruction_tokenizer else None
        if self.form.image_token_id is None:
            return PromptTokens([], ids, instruction)
        image_at = ids.index(self.form.image_token_id)
        return PromptTokens(ids[:image_at], ids[image_at + 1 :], instruction)

    def answer_tokens(self, prompt: str, answer: str, ends_reply: bool = False) -> list[int]:
        """The ids that the model would generate for `answer`. They depend on the text before it."""
        before = "" if self.form.decoder_start_id is not None else self.text(prompt)
        whole = self._encode(before + self.form.answer_separator + answer)
        context = self._encode(before)
        ids = whole[len(context) :] if whole[: len(context)] == context else self._encode(answer)
        return [*ids, self.form.eos_token_ids[0]] if ends_reply else ids

    def repeats(self, prompt: str, answers: Sequence[Sequence[int]], last: int, vocabulary: int) -> np.ndarray:
        """bool [answers, last, vocabulary]: the tokens that are penalised at each of the `last` steps.

        The answers are of one length, and the last step is the one that follows them.
        """
        tokens, start = self.prompt_tokens(prompt), self.form.decoder_start_id
        seen = np.zeros((len(answers), last, vocabulary), bool)
        image = [token for token in [self.form.image_token_id] if token is not None and token < vocabulary]
        seen[..., [*tokens.before_image, *image, *tokens.after_image] if start is None else [start]] = True
        for row, answer in enumerate(answers):
            for step in range(last):
                seen[row, step, list(answer[: len(answer) + step + 1 - last])] = True
        return seen

    def penalised(self, logits: Array, repeats: Array) -> Array:
        """The logits after the repetition penalty. Both arguments are numpy arrays, or both tensors."""
        penalty = self.form.repetition_penalty
        return logits * (1 + repeats * ((logits > 0) * (1 / penalty - penalty) + penalty - 1))

    def reply_text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _plain(self, text: str) -> str:
        for token in self._control_tokens:
            if token in text:
                raise RequestError(f"The prompt and the target must be plain text, without the control token {token}.")
        return text
