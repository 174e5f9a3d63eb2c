"""Language models as functions of flat tensors. The twin runs these, and the exporter traces them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache


class Decoder(nn.Module):
    embedding: nn.Module

    def forward(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, context: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits at `positions` of `embeds`, and each layer's keys and values with the past's.

        `past` is None where no later step will follow. `context` is whatever the decoder attends to
        besides its own tokens.
        """
        raise NotImplementedError


class CausalDecoder(Decoder):
    """Any decoder-only model of transformers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embedding = model.get_input_embeddings()
        self.body = model.get_decoder()
        self.head = model.get_output_embeddings()

    def forward(
        self,
        embeds: Tensor,
        positions: Tensor,
        past: Sequence[Tensor] | None,
        context: Sequence[Tensor],
        order: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """`order` [batch, past + new] has each token's place in the text, where the new do not follow the past."""
        layout = (
            {}
            if order is None
            else {"position_ids": order[:, -embeds.shape[1] :], "attention_mask": distances(order, embeds) >= 0}
        )
        return self.run(embeds, positions, past, **layout)

    def run(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, **layout: Any
    ) -> tuple[Tensor, list[Tensor]]:
        cache = None if past is None else to_cache(past)
        hidden = self.body(inputs_embeds=embeds, cache=cache, use_cache=past is not None, **layout).last_hidden_state
        return self.head(hidden.index_select(1, positions)).float(), [] if past is None else flatten_cache(cache)


class MarkedDecoder(CausalDecoder):
    """A decoder that treats image tokens apart, by their positions or by its mask.

    Its inputs are fp32 and end in extra channels, which are zero for text. The last two, the marks, are an image
    token's row and column, from 1. They are cached after the keys and values, so an export needs no other input.
    """

    def __init__(self, model: Any, extra_channels: int = 0) -> None:
        super().__init__(model)
        self.embedding = _Widened(self.embedding, extra_channels + 2)

    def forward(
        self,
        embeds: Tensor,
        positions: Tensor,
        past: Sequence[Tensor] | None,
        context: Sequence[Tensor],
        order: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        marks = torch.cat([*(past or ())[-1:], embeds[:, None, :, -2:].detach()], dim=2)
        if order is None:
            order = torch.arange(marks.shape[2], device=embeds.device).expand(embeds.shape[0], -1)
        inputs = embeds[..., :-2].to(self.head.weight.dtype)
        logits, present = self.run_marked(inputs, positions, past and past[:-1], marks[:, 0].long(), order)
        return logits, [] if past is None else [*present, marks]

    def run_marked(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, marks: Tensor, order: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """`marks` [batch, keys, 2] and `order` [batch, keys] are of the past tokens and then the new ones."""
        raise NotImplementedError


class _Widened(nn.Module):
    def __init__(self, embedding: nn.Module, channels: int) -> None:
        super().__init__()
        self.embedding, self.channels = embedding, channels

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.pad(self.embedding(ids).float(), (0, self.channels))


def distances(order: Tensor, embeds: Tensor) -> Tensor:
    """[batch, 1, new, keys]: how far each key lies before each of the new tokens, which are the last of `order`."""
    return order[:, None, -embeds.shape[1] :, None] - order[:, None, None, :]


class T5Decoder(Decoder):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embedding = model.get_input_embeddings()
        self.t5 = model

    def encode(self, embeds: Tensor) -> list[Tensor]:
        """The decoder's context: each layer's cross-attention keys and values."""
        hidden = self.t5.encoder(inputs_embeds=embeds).last_hidden_state
        attentions = [block.layer[1].EncDecAttention for block in self.t5.decoder.block]
        return [
            projection(hidden).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
            for attention in attentions
            for projection in (attention.k, attention.v)
        ]

    def forward(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, context: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        cache = EncoderDecoderCache(to_cache(past or ()), to_cache(context))
        # With its keys and values cached, only the shape of the encoder's output is read.
        stand_in = context[0][:, 0]
        output = self.t5(encoder_outputs=(stand_in,), decoder_inputs_embeds=embeds, cache=cache, use_cache=True)
        return output.logits.index_select(1, positions).float(), flatten_cache(cache.self_attention_cache)


def to_cache(tensors: Sequence[Tensor]) -> DynamicCache:
    # Given the config, the cache would trim to a sliding window, which does not survive export.
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def flatten_cache(cache: DynamicCache) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
