"""BLIP-2 with a CLIP ViT-L tower, from LAVIS's checkpoint files. No transformers class fits it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, Blip2QFormerConfig, Blip2QFormerModel, T5ForConditionalGeneration

from audit.errors import InputError
from audit.twins.decoders import T5Decoder
from audit.twins.families.clip_tower import TowerSizes
from audit.twins.families.image_text import greedy, plain_prompter
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.weights import assign_strictly, load_strictly, read_config, read_tensors

TOWER_FILE = "clip_vit_L.pth"

_T5 = "t5_model."
_LAVIS_NAMES = {
    "Qformer.bert.embeddings.LayerNorm.": "qformer.layernorm.",
    "Qformer.bert.": "qformer.",
    "attention.self.": "attention.attention.",
}


class Blip2VitLModel(nn.Module):
    t5_model: Any

    def __init__(self, config: Mapping[str, Any], language_width: int) -> None:
        """Everything but the language model, which has a checkpoint of its own."""
        super().__init__()
        self.sizes = TowerSizes(**{"layers": 23} | config.get("tower", {}))
        qformer = Blip2QFormerConfig(encoder_hidden_size=self.sizes.width, **config.get("qformer", {}))
        self.visual_encoder = self.sizes.build()
        self.ln_vision = nn.LayerNorm(self.sizes.width)
        self.query_tokens = nn.Parameter(torch.zeros(1, config.get("num_query_tokens", 32), qformer.hidden_size))
        self.qformer = Blip2QFormerModel(qformer)
        self.t5_proj = nn.Linear(qformer.hidden_size, language_width)

    def from_lavis(self, tower: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The two files' tensors under our names. A fine-tuned tower in `trained` wins."""
        tensors = self.sizes.used_weights(tower, "visual_encoder.")
        for key, tensor in trained.items():
            for theirs, ours in _LAVIS_NAMES.items():
                key = key.replace(theirs, ours)
            if not key.endswith(".position_ids"):
                tensors[key] = tensor
        return tensors


class Blip2VitL(GenerativeTwin):
    def __init__(self, model: Blip2VitLModel, checkpoint: Checkpoint) -> None:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.parts["language"].folder, trust_remote_code=False)
        prompter = plain_prompter(model.t5_model, tokenizer)
        super().__init__(model, checkpoint, model.sizes.preprocessing(squash=True), prompter, T5Decoder(model.t5_model))

    @classmethod
    def build_model(cls, checkpoint: Checkpoint) -> nn.Module:
        config = _t5_config(checkpoint)
        model = Blip2VitLModel(checkpoint.config, config.d_model)
        model.t5_model = T5ForConditionalGeneration(config)
        return model

    @classmethod
    def load_model(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> nn.Module:
        files, config = checkpoint.source.weights, _t5_config(checkpoint)
        towers, others = ([path for path in files if (path.name == TOWER_FILE) == wanted] for wanted in (True, False))
        if len(towers) != 1 or len(others) != 1:
            raise InputError(f"{checkpoint.name} must hold {TOWER_FILE} and exactly one other .pth file.")
        with torch.device("meta"):
            model = Blip2VitLModel(checkpoint.config, config.d_model)
        trained = read_tensors(others)
        # LAVIS leaves frozen weights out, but misses the second names of tied ones, such as T5's `embed_tokens`.
        of_t5 = {key.removeprefix(_T5): trained.pop(key) for key in list(trained) if key.startswith(_T5)}
        assign_strictly(model, model.from_lavis(read_tensors(towers), trained), dtype, device)
        folder = checkpoint.parts["language"].folder
        model.t5_model = load_strictly(
            T5ForConditionalGeneration, folder, config=config, dtype=dtype, device_map=device
        )
        if unknown := model.t5_model.load_state_dict(of_t5, strict=False).unexpected_keys:
            raise InputError(f"{others[0]} has weights that belong to no part of the model, such as {_T5}{unknown[0]}.")
        return model

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        model = self.model
        seen = model.ln_vision(model.visual_encoder(pixels))
        queries = model.query_tokens.expand(pixels.shape[0], -1, -1)
        return model.t5_proj(model.qformer(query_embeds=queries, encoder_hidden_states=seen).last_hidden_state)

    @torch.no_grad()
    def generate(self, canvas: np.ndarray, prompt: str, max_new_tokens: int) -> list[int]:
        features = self.image_features(self.to_images(canvas[None]), prompt)
        embeds = torch.cat([features, self.embed(self.prompter.prompt_tokens(prompt).after_image, 1)], dim=1)
        t5 = self.model.t5_model
        return t5.generate(inputs_embeds=embeds, **greedy(self.prompter.form, max_new_tokens))[0, 1:].tolist()


def _t5_config(checkpoint: Checkpoint) -> Any:
    config = read_config(checkpoint.parts["language"].folder)
    # LAVIS trained with exact GELU in place of Flan-T5's tanh form.
    config.dense_act_fn = "gelu"
    return config
