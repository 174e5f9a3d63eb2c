"""OpenFlamingo on MPT-1B, for one image at the start of the text. Attribute names are the published keys."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from audit.twins.decoders import Decoder
from audit.twins.families.clip_tower import TowerSizes

# Of the perceiver and the gated cross-attention, whatever the model's width.
_HEADS, _HEAD_WIDTH = 8, 64


@dataclass(frozen=True)
class MptSizes:
    """Named as in MPT's config.json."""

    d_model: int
    n_heads: int
    n_layers: int
    mlp_ratio: int
    alibi_bias_max: int


def _split_heads(hidden: Tensor, heads: int) -> Tensor:
    return hidden.unflatten(-1, (heads, -1)).transpose(1, 2)


def _join_heads(hidden: Tensor) -> Tensor:
    return hidden.transpose(1, 2).flatten(2)


def _feed_forward(width: int) -> nn.Module:
    up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
    return nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)


class _CrossAttention(nn.Module):
    def __init__(self, width: int, source_width: int) -> None:
        super().__init__()
        self.to_q = nn.Linear(width, _HEADS * _HEAD_WIDTH, bias=False)
        self.to_kv = nn.Linear(source_width, 2 * _HEADS * _HEAD_WIDTH, bias=False)
        self.to_out = nn.Linear(_HEADS * _HEAD_WIDTH, width, bias=False)

    def attend(self, hidden: Tensor, source: Tensor) -> Tensor:
        queries, keys, values = (_split_heads(x, _HEADS) for x in (self.to_q(hidden), *self.to_kv(source).chunk(2, -1)))
        return self.to_out(_join_heads(scaled_dot_product_attention(queries, keys, values)))


class _PerceiverAttention(_CrossAttention):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)
        self.norm_media, self.norm_latents = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, latents: Tensor, patches: Tensor) -> Tensor:
        latents = self.norm_latents(latents)
        return self.attend(latents, torch.cat([self.norm_media(patches), latents], dim=1))


class _Perceiver(nn.Module):
    def __init__(self, width: int, depth: int = 6, latents: int = 64) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.zeros(latents, width))
        self.layers: Any = nn.ModuleList(
            nn.ModuleList([_PerceiverAttention(width), _feed_forward(width)]) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        latents = self.latents.expand(patches.shape[0], -1, -1)
        for attention, feed_forward in self.layers:
            latents = latents + attention(latents, patches)
            latents = latents + feed_forward(latents)
        return self.norm(latents)


class _GatedCrossAttention(nn.Module):
    def __init__(self, width: int, image_width: int) -> None:
        super().__init__()
        self.attn: Any = _CrossAttention(width, image_width)
        self.attn.norm = nn.LayerNorm(width)
        self.ff = _feed_forward(width)
        self.attn_gate, self.ff_gate = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor, image: Tensor) -> Tensor:
        hidden = hidden + self.attn_gate.tanh() * self.attn.attend(self.attn.norm(hidden), image)
        return hidden + self.ff_gate.tanh() * self.ff(hidden)


class _MptAttention(nn.Module):
    """transformers' MPT accepts `qk_ln` and never applies it. This model needs it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.Wqkv, self.out_proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.q_ln, self.k_ln = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)

    def forward(self, hidden: Tensor, bias: Tensor, past: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        queries, keys, values = self.Wqkv(hidden).chunk(3, -1)
        queries, keys, values = (_split_heads(x, self.heads) for x in (self.q_ln(queries), self.k_ln(keys), values))
        if past:
            keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
        return self.out_proj(_join_heads(scaled_dot_product_attention(queries, keys, values, bias))), [keys, values]


class _MptBlock(nn.Module):
    def __init__(self, sizes: MptSizes) -> None:
        super().__init__()
        width, inner = sizes.d_model, sizes.mlp_ratio * sizes.d_model
        self.ln_1, self.ln_2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.attn = _MptAttention(width, sizes.n_heads)
        up, down = nn.Linear(width, inner, bias=False), nn.Linear(inner, width, bias=False)
        self.mlp = nn.Sequential(OrderedDict(mlp_up=up, mlp_act=nn.GELU(), mlp_down=down))

    def forward(self, hidden: Tensor, bias: Tensor, past: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        attended, present = self.attn(self.ln_1(hidden), bias, past)
        hidden = hidden + attended
        return hidden + self.mlp(self.ln_2(hidden)), present


class FlamingoDecoder(Decoder):
    def __init__(self, sizes: MptSizes, vocabulary: int, image_width: int) -> None:
        super().__init__()
        self.sizes = sizes
        blocks = (
            {
                "gated_cross_attn_layer": _GatedCrossAttention(sizes.d_model, image_width),
                "decoder_layer": _MptBlock(sizes),
            }
            for _ in range(sizes.n_layers)
        )
        self.transformer: Any = nn.ModuleDict(
            {
                "wte": nn.Embedding(vocabulary, sizes.d_model),
                "blocks": nn.ModuleList(map(nn.ModuleDict, blocks)),
                "ln_f": nn.LayerNorm(sizes.d_model, bias=False),
            }
        )

    @property
    def embedding(self) -> nn.Module:  # type: ignore[override]
        return self.transformer.wte

    def forward(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, context: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        past = past or ()
        hidden, present = embeds, []
        bias = self._causal_alibi(embeds, past[0].shape[2] if past else 0)
        for layer, block in enumerate(self.transformer.blocks):
            hidden = block.gated_cross_attn_layer(hidden, context[0])
            hidden, cached = block.decoder_layer(hidden, bias, past[2 * layer : 2 * layer + 2])
            present += cached
        hidden = self.transformer.ln_f(hidden.index_select(1, positions))
        return linear(hidden, self.transformer.wte.weight).float(), present

    def _causal_alibi(self, embeds: Tensor, seen: int) -> Tensor:
        heads = self.sizes.n_heads
        keys = torch.arange(seen + embeds.shape[1], device=embeds.device)
        distance = (torch.arange(embeds.shape[1], device=embeds.device) + seen)[:, None] - keys
        slopes = [2 ** (-self.sizes.alibi_bias_max * head / heads) for head in range(1, heads + 1)]
        bias = -distance.to(embeds.dtype) * embeds.new_tensor(slopes).view(1, heads, 1, 1)
        return bias.masked_fill(distance < 0, -torch.inf)


class FlamingoModel(nn.Module):
    def __init__(self, config: Mapping[str, Any], language: MptSizes, vocabulary: int) -> None:
        super().__init__()
        self.sizes = TowerSizes(**config.get("tower", {}))
        self.vision_encoder = self.sizes.build()
        self.perceiver = _Perceiver(self.sizes.width, **config.get("perceiver", {}))
        self.lang_encoder = FlamingoDecoder(language, vocabulary, self.sizes.width)
