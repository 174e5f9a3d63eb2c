"""Generative models that transformers ships a class and a processor for."""

from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    ProcessorMixin,
    TrOCRProcessor,
)
from transformers.image_utils import SizeDict

from audit.errors import InputError
from audit.twins.base import OtherProcessing
from audit.twins.generative import TEXT_SETTINGS, GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.processors import normalisation
from model_repo.preprocessing import Preprocessing
from model_repo.prompts import PROMPT_SLOT, Prompter, PromptFormat
from model_repo.tiling import source_views

_ANSWER_SLOT = "{answer}"
_T5_MAX_TOKENS = 512
_OF_THE_TEXT = {"chat_template", *TEXT_SETTINGS}
_LIBRARY_NAMES = {"image_splitting": "do_image_splitting"}
_SIZE_KEYS = {"longest_edge": "longest_edge", "min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class ImageTextTwin(GenerativeTwin):
    """A model of transformers whose tower and decoder we run ourselves, for local steps and for an export."""

    auto_class = AutoModelForImageTextToText
    processor: Any
    image_text: str | None = None
    """What the prompter's template has in place of the processor's image token."""

    def processor_text(self, prompt: str) -> str:
        text = self.prompter.text(prompt)
        return text.replace(self.image_text, self.processor.image_token) if self.image_text else text

    def library_inputs(self, image: Image.Image | Tensor, prompt: str) -> Any:
        """The model's inputs, as its processor makes them."""
        return self.processor(
            images=image,
            text=self.processor_text(prompt),
            add_special_tokens=self.prompter.form.add_special_tokens,
            return_tensors="pt",
            **image_options(self.processor, self.checkpoint),
        )

    def generate(self, canvas: np.ndarray, prompt: str, max_new_tokens: int) -> list[int]:
        form, inputs = (
            self.prompter.form,
            self.library_inputs(Image.fromarray(canvas), prompt).to(self.device, self.dtype),
        )
        ids = self.model.generate(**inputs, **greedy(form, max_new_tokens))[0].tolist()
        return ids[1 if form.decoder_start_id is not None else inputs["input_ids"].shape[1] :]

    def check_source_views(self, copies: int = 1) -> None:
        """Raises `OtherProcessing` unless our views of a frame have the processor's values, each `copies` times."""
        frame, ours = np.random.default_rng(0).integers(0, 256, (301, 443, 3), dtype=np.uint8), self.preprocessing
        values = np.sort(np.ravel((np.stack(source_views(frame, ours)) / 255 - ours.mean) / ours.std))
        theirs = np.sort(np.ravel(self.library_inputs(Image.fromarray(frame), "")["pixel_values"].numpy()))[::copies]
        if values.shape != theirs.shape or not np.allclose(values, theirs, atol=1e-4):
            raise OtherProcessing("This model's image processor does more than its family's twin can follow.")


def deployed_processor(checkpoint: Checkpoint, backend: str = "pil") -> Any:
    """The checkpoint's processor, with what [processor] changes. Our exports resize with Pillow, as `pil` does."""
    folder = checkpoint.processor_folder
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    images = AutoImageProcessor.from_pretrained(folder, backend=backend, trust_remote_code=False)
    if not isinstance(processor, ProcessorMixin):
        # An encoder and a decoder that were joined have no processor class. TrOCR's only holds the two parts.
        processor = TrOCRProcessor(images, AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    processor.image_processor = images
    if checkpoint.processor and checkpoint.processor.chat_template:
        processor.chat_template = checkpoint.processor.chat_template
    for name, value in image_options(processor, checkpoint).items():
        setattr(processor.image_processor, name, SizeDict(**value) if isinstance(value, dict) else value)
    return processor


def image_options(processor: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys of [processor] that are the image processor's, by the library's names."""
    if not checkpoint.processor:
        return {}
    given, images = checkpoint.processor.model_dump(exclude_none=True, exclude=_OF_THE_TEXT), processor.image_processor
    options = {_LIBRARY_NAMES.get(name, name): value for name, value in given.items()}
    for name, edge in _SIZE_KEYS.items():
        if name in options and getattr(images.size, edge, None):
            options["size"] = options.get("size", dict(images.size)) | {edge: options.pop(name)}
    if unknown := options.keys() - images.valid_kwargs.__annotations__.keys():
        known = ", ".join(sorted(images.valid_kwargs.__annotations__))
        raise InputError(f"{min(unknown)} under [processor] does not apply to {checkpoint.name}. It takes: {known}.")
    return options


def source_preprocessing(images: Any, size: tuple[int, int], **fields: Any) -> Preprocessing:
    """For a model that is given the source frame. `images` is its image processor."""
    mean, std = normalisation(images)
    resample = int(getattr(images, "resample", None) or 0)
    return Preprocessing(False, None, None, None, resample, size, False, mean, std, from_source=True, **fields)


def greedy(form: PromptFormat, max_new_tokens: int) -> dict[str, Any]:
    """Options for `generate`. The checkpoint's own settings hold, but for those that sample or search in beams."""
    start = {} if form.decoder_start_id is None else {"decoder_start_token_id": form.decoder_start_id}
    return start | {
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "repetition_penalty": form.repetition_penalty,
        "max_new_tokens": max_new_tokens,
        "eos_token_id": list(form.eos_token_ids),
        "pad_token_id": form.eos_token_ids[0],
    }


def bare_tokenizer(tokenizer: Any) -> Tokenizer:
    """A copy that the served model can load without transformers."""
    bare = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    bare.no_padding()
    bare.no_truncation()
    return bare


def end_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    configured = model.generation_config.eos_token_id
    ids = configured if isinstance(configured, list) else [configured]
    first = [tokenizer.eos_token_id] if tokenizer.eos_token_id in ids or configured is None else []
    return tuple(dict.fromkeys(token for token in [*first, *ids] if token is not None)) or (tokenizer.sep_token_id,)


def chat_prompter(model: Any, processor: Any, system_prompt: str | None, image_text: str | None = None) -> Prompter:
    """A prompter from the chat template. `image_text` is the image token with what the processor wraps it in."""
    if not processor.chat_template:
        raise InputError("This model has no chat template. Copy in the one from its base model.")
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT_SLOT}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER_SLOT}]}
    system = [{"role": "system", "content": [{"type": "text", "text": system_prompt}]}] if system_prompt else []
    template = processor.apply_chat_template([*system, question], add_generation_prompt=True)
    before_answer = processor.apply_chat_template([*system, question, answer]).partition(_ANSWER_SLOT)[0]
    tokenizer = processor.tokenizer
    form = PromptFormat(
        template=template.replace(processor.image_token, image_text) if image_text else template,
        add_special_tokens=not (tokenizer.bos_token and template.startswith(tokenizer.bos_token)),
        image_token_id=getattr(model.config, "image_token_id", None),
        answer_separator=before_answer.removeprefix(template) if before_answer.startswith(template) else "",
        eos_token_ids=end_tokens(model, tokenizer),
        max_tokens=getattr(model.config.get_text_config(), "max_position_embeddings", _T5_MAX_TOKENS),
        repetition_penalty=model.generation_config.repetition_penalty or 1.0,
    )
    return Prompter(form, bare_tokenizer(tokenizer))


def plain_prompter(language_model: Any, tokenizer: Any, instruction_tokenizer: Any = None) -> Prompter:
    """A prompter for the BLIP family, whose input is the image and then the prompt as it is."""
    config = language_model.config
    form = PromptFormat(
        template=PROMPT_SLOT,
        add_special_tokens=True,
        image_token_id=None,
        answer_separator="" if config.is_encoder_decoder else " ",
        eos_token_ids=end_tokens(language_model, tokenizer),
        max_tokens=getattr(config, "max_position_embeddings", _T5_MAX_TOKENS),
        decoder_start_id=getattr(config, "pad_token_id", None) if config.is_encoder_decoder else None,
        repetition_penalty=language_model.generation_config.repetition_penalty or 1.0,
    )
    return Prompter(form, bare_tokenizer(tokenizer), instruction_tokenizer and bare_tokenizer(instruction_tokenizer))
