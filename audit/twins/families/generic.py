"""Any image-text-to-text model of transformers, through its own processor, chat template and `generate`.

Even the logits of a given answer come from `generate`, which is made to write that answer. So whatever a model does
from step to step, with positions, masks or penalties, is done by its library.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessor, StoppingCriteria

from audit.twins.decoders import Decoder
from audit.twins.families.image_text import (
    ImageTextTwin,
    chat_prompter,
    deployed_processor,
    greedy,
    plain_prompter,
    source_preprocessing,
)
from audit.twins.generative import Decode
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.views import to_frames
from model_repo.prompts import PROMPT_SLOT, Prompter

_NOMINAL_SIZE = (512, 512)
"""Only to refuse an area of less than a pixel before any image is read."""
_MOST_FORCED_TOKENS = 4
"""Those that a checkpoint's settings may force before an answer, such as its start token."""


class GenericTwin(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        # Only torchvision's processors keep a gradient. They are also what servers use.
        processor = deployed_processor(checkpoint, backend="torchvision")
        if processor.chat_template or checkpoint.system_prompt:
            prompter = chat_prompter(model, processor, checkpoint.system_prompt)
        else:
            prompter = _bare_prompter(model, processor)
        # The processor places the image.
        prompter.form = replace(prompter.form, image_token_id=None)
        super().__init__(
            model, checkpoint, source_preprocessing(processor.image_processor, _NOMINAL_SIZE), prompter, Decoder()
        )
        self.processor = processor

    def tower(self) -> None:
        """None, because we do not know where its tokens lie."""

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        raise NotImplementedError("The generic twin does not run a tower on its own.")

    def image_features(self, images: Tensor, prompt: str) -> Tensor:
        """The pixels themselves, as [batch, height, width x 3]."""
        return images.permute(0, 2, 3, 1).flatten(2)

    def prompt_length(self, canvas: np.ndarray, prompt: str) -> int:
        return self.library_inputs(Image.fromarray(canvas), prompt)["input_ids"].shape[1]

    def generate(self, canvas: np.ndarray, prompt: str, max_new_tokens: int) -> list[int]:
        steps = _Steps()
        ids = self._generate(self.to_images(canvas[None])[0], prompt, max_new_tokens, steps)
        return ids[len(ids) - steps.count :]

    def answer_logits(self, features: Tensor, prompt: str, answers: Tensor, decode: Decode | None = None) -> Tensor:
        rows = []
        for image, answer in zip(features.unflatten(2, (-1, 3)).permute(0, 3, 1, 2), answers, strict=True):
            steps = _Steps(answer[answer >= 0].tolist())
            with _KeepGradients() if torch.is_grad_enabled() else nullcontext():
                self._generate(image, prompt, len(answer) + _MOST_FORCED_TOKENS, steps)
            rows.append(pad(torch.cat(steps.scores), (0, 0, 0, len(answer) - len(steps.scores))))
        return torch.stack(rows)

    def _generate(self, image: Tensor, prompt: str, max_new_tokens: int, steps: _Steps) -> list[int]:
        """The whole sequence for an image [3, height, width], with the prompt where the model returns that."""
        inputs = self.library_inputs(Image.fromarray(to_frames(image[None])[0]), prompt)
        if image.requires_grad:
            # The values are those of the 8-bit image, and the gradient is that of the unrounded one.
            for name, smooth in self.library_inputs(image.cpu() * 255, prompt).items():
                if isinstance(smooth, Tensor) and smooth.requires_grad:
                    inputs[name] = inputs[name] + (smooth - smooth.detach())
        # A model that takes no prompt has it returned as labels.
        inputs.pop("labels", None)
        options = greedy(self.prompter.form, max_new_tokens) | {"return_dict_in_generate": False}
        # Some models pass their own to an inner `generate`.
        del options["eos_token_id"], options["pad_token_id"]
        if steps.answer is not None:
            options["stopping_criteria"] = [_Written(steps)]
        return self.model.generate(**inputs.to(self.device, self.dtype), **options, logits_processor=[steps])[
            0
        ].tolist()


class _Steps(LogitsProcessor):
    """Counts the steps of `generate`. Given an answer, it keeps the scores of each, and forces the answer's token."""

    def __init__(self, answer: list[int] | None = None) -> None:
        self.answer, self.count, self.scores = answer, 0, list[Tensor]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.count += 1
        if self.answer is None or scores.isfinite().sum() == 1:
            return scores
        # A token that the settings ban has minus infinity, which no loss could follow.
        self.scores.append(scores.clamp(min=-1e4))
        return one_hot(input_ids.new_tensor([self.answer[len(self.scores) - 1]]), scores.shape[1]).to(scores.dtype)


class _Written(StoppingCriteria):
    def __init__(self, steps: _Steps) -> None:
        self._steps = steps

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return input_ids.new_full((1,), len(self._steps.scores) == len(self._steps.answer or ()), dtype=torch.bool)


class _KeepGradients(TorchFunctionMode):
    """Undoes the `no_grad` that `generate` runs under."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.enable_grad():
            return func(*args, **kwargs or {})


def _bare_prompter(model: Any, processor: Any) -> Prompter:
    """For a model with no chat template: the prompt as it is, after the image token if the processor adds none."""
    prompter, blank = plain_prompter(model, processor.tokenizer), Image.new("RGB", (64, 64))
    form, token = replace(prompter.form, decoder_start_id=None), getattr(processor, "image_token", None)
    try:
        ids = processor(images=blank, text="a").get("input_ids", [[]])
    except ValueError:
        ids = [[]]
    written = processor.tokenizer.decode(np.ravel(ids).astype(int).tolist())
    if token and str(token) not in written:
        form = replace(form, template=f"{token}{PROMPT_SLOT}")
    prompter.form = replace(form, answer_separator="") if written.endswith("\n") else form
    return prompter
