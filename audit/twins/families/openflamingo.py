"""OpenFlamingo-3B from its three published checkpoints: CLIP, MPT-1B, and the layers that join them."""

import re
from collections.abc import Mapping
from dataclasses import fields

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from audit.errors import InputError
from audit.twins.families.flamingo_model import FlamingoModel, MptSizes
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.weights import assign_strictly, read_tensors
from model_repo.manifest import TOKENIZER, read_tokenizer
from model_repo.prompts import PROMPT_SLOT, Prompter, PromptFormat

_END = "<|endofchunk|>"
# Settings that would change MPT's arithmetic and none of its keys, so strict loading would not notice them.
_MPT_1B = {"alibi": True, "attn_clip_qkv": None, "softmax_scale": None, "logit_scale": None, "prefix_lm": False}


class OpenFlamingo(GenerativeTwin):
    def __init__(self, model: FlamingoModel, checkpoint: Checkpoint) -> None:
        tokenizer = _tokenizer(checkpoint)
        ends = (tokenizer.token_to_id(token) for token in (_END, "<|endoftext|>"))
        form = PromptFormat(
            template=f"<image>Question:{PROMPT_SLOT} Short answer:",
            add_special_tokens=False,
            image_token_id=None,
            answer_separator="",
            eos_token_ids=tuple(token for token in ends if token is not None),
            max_tokens=checkpoint.parts["language"].read_json("config.json")["max_seq_len"],
            image_in_context=True,
        )
        preprocessing = model.sizes.preprocessing(squash=False)
        super().__init__(model, checkpoint, preprocessing, Prompter(form, tokenizer), model.lang_encoder)

    @classmethod
    def build_model(cls, checkpoint: Checkpoint) -> FlamingoModel:
        language = checkpoint.parts["language"]
        config = language.read_json("config.json")
        names = [field.name for field in fields(MptSizes)]
        if not set(names) <= set(config) or any(config.get(key, value) != value for key, value in _MPT_1B.items()):
            raise InputError(f"{language.location} is not built like MPT-1B, the one language model supported here.")
        sizes = MptSizes(**{name: config[name] for name in names})
        return FlamingoModel(checkpoint.config, sizes, _tokenizer(checkpoint).get_vocab_size())

    @classmethod
    def load_model(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> nn.Module:
        with torch.device("meta"):
            model = cls.build_model(checkpoint)
        sources = (checkpoint.parts["vision"], checkpoint.parts["language"], checkpoint.source)
        assign_strictly(
            model, joined_weights(model, *(read_tensors(source.weights) for source in sources)), dtype, device
        )
        return model

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        return self.model.perceiver(self.model.vision_encoder(pixels)[:, 1:])

    @torch.no_grad()
    def generate(self, canvas: np.ndarray, prompt: str, max_new_tokens: int) -> list[int]:
        # With no cache, so that it is a second opinion on the served decoder.
        features = self.image_features(self.to_images(canvas[None]), prompt)
        ids: list[int] = []
        while len(ids) < max_new_tokens and not (ids and ids[-1] in self.prompter.form.eos_token_ids):
            ids.append(int(self.answer_logits(features, prompt, self.ids([*ids, 0])[None])[0, -1].argmax()))
        return ids


def joined_weights(
    model: FlamingoModel, clip: Mapping[str, Tensor], mpt: Mapping[str, Tensor], trained: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    tower = {key.removeprefix("visual."): tensor for key, tensor in clip.items() if key.startswith("visual.")}
    tensors = model.sizes.used_weights(tower, "vision_encoder.")
    for key, tensor in mpt.items():
        # The embedding was trained too, with the added tokens, and must come from `trained`.
        if key != "transformer.wte.weight":
            tensors["lang_encoder." + re.sub(r"(blocks\.\d+\.)", r"\1decoder_layer.", key)] = tensor
    for key, tensor in trained.items():
        alias = r"gated_cross_attn_layers\.(\d+)\."
        tensors[re.sub(alias, r"transformer.blocks.\1.gated_cross_attn_layer.", key)] = tensor
    return tensors


def _tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    language = checkpoint.parts["language"]
    tokenizer = read_tokenizer(language.folder / TOKENIZER)
    has_padding = language.read_json("tokenizer_config.json").get("pad_token")
    tokenizer.add_special_tokens([_END, "<image>", *([] if has_padding else ["<PAD>"])])
    return tokenizer
