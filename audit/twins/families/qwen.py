"""Qwen2.5-VL and Qwen3-VL: one view at the frame's own resolution, whose tokens have positions in two dimensions."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, scaled_dot_product_attention
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from audit.twins.base import Tower
from audit.twins.decoders import MarkedDecoder, distances
from audit.twins.families.image_text import ImageTextTwin, chat_prompter, deployed_processor, source_preprocessing
from audit.twins.loading.checkpoint import Checkpoint


class QwenVl(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor, visual = deployed_processor(checkpoint), model.model.visual
        images = processor.image_processor
        cell, pixels = images.patch_size * images.merge_size, (images.size.shortest_edge, images.size.longest_edge)
        decoder = QwenDecoder(model, len(_deepstack_layers(visual)) * model.config.text_config.hidden_size)
        prompter = chat_prompter(model, processor, checkpoint.system_prompt)
        super().__init__(
            model, checkpoint, source_preprocessing(images, (cell, cell), pixel_range=pixels), prompter, decoder
        )
        self.processor, self.blocks = processor, VisionBlocks(visual)
        self.check_source_views(copies=images.temporal_patch_size)

    def tower(self) -> Tower:
        stride = self.model.model.visual.patch_size
        return Tower([self.blocks], stride, self.preprocessing.size[0], self.blocks.key_marks)

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        """Each token has its embedding, those that Qwen3-VL adds after the decoder's first layers, and its marks."""
        visual, batch = self.model.model.visual, pixels.shape[0]
        merge, stem = visual.spatial_merge_size, visual.patch_embed.proj
        rows, columns = (side // self.preprocessing.size[0] for side in pixels.shape[2:])
        # A still image fills every frame of the stem's kernel.
        hidden = conv2d(pixels, stem.weight.sum(2), stem.bias, visual.patch_size)
        if hasattr(visual, "pos_embed"):
            table = visual.pos_embed.weight.T.float().unflatten(1, (visual.num_grid_per_side, -1))[None]
            hidden = hidden + interpolate(table, hidden.shape[2:], mode="bilinear", align_corners=True)
        stages = self.blocks(_with_places(hidden.permute(0, 2, 3, 1), first=0))
        stages = stages.reshape(batch, rows, merge, columns, merge, -1).transpose(2, 3).flatten(0, 4)
        mergers = [visual.merger, *getattr(visual, "deepstack_merger_list", ())]
        merged = [
            merger(stage.contiguous()) for merger, stage in zip(mergers, stages.chunk(len(mergers), -1), strict=True)
        ]
        return _with_places(torch.cat(merged, -1).reshape(batch, rows, columns, -1), first=1)


class VisionBlocks(nn.Module):
    """The tower's blocks over a batch, with tokens in any order. The library's take one image's, in its own order."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.visual, self.key_marks = visual, nn.Identity()
        self.layers = nn.ModuleList(map(_VisionBlock, visual.blocks))

    def forward(self, marked: Tensor) -> Tensor:
        """From [batch, tokens, width + 2], ending in row and column, to the last and deepstack layers' outputs."""
        visual, places = self.visual, marked[..., -2:].detach().long()
        hidden, deep, same_window = marked[..., :-2].to(visual.patch_embed.proj.weight.dtype), [], None
        cos, sin = (part.reshape(*hidden.shape[:2], -1) for part in visual.rotary_emb(hidden, places.flatten(0, 1)))
        if hasattr(visual, "window_size"):
            merge = visual.spatial_merge_size
            windows = places[:, None] // (visual.window_size // visual.patch_size // merge * merge)
            same_window = (windows[:, :, :, None] == self.key_marks(windows)[:, :, None]).all(-1)
        for number, layer in enumerate(self.layers):
            mask = None if number in getattr(visual, "fullatt_block_indexes", ()) else same_window
            hidden = layer(hidden, cos, sin, mask)
            deep += [hidden] * (number in _deepstack_layers(visual))
        return torch.cat([hidden, *deep], dim=-1)


class _VisionBlock(GradientCheckpointingLayer):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        block, attention = self.block, self.block.attn
        queries, keys, values = attention.qkv(block.norm1(hidden)).unflatten(-1, (3, attention.num_heads, -1)).unbind(2)
        queries, keys, values = (
            part.transpose(1, 2) for part in (*apply_rotary_pos_emb_vision(queries, keys, cos, sin), values)
        )
        attended = scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        hidden = hidden + attention.proj(attended.transpose(1, 2).flatten(2))
        return hidden + block.mlp(block.norm2(hidden))


class QwenDecoder(MarkedDecoder):
    def run_marked(
        self, embeds: Tensor, positions: Tensor, past: Sequence[Tensor] | None, marks: Tensor, order: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        is_image = marks[..., 0] > 0
        start = torch.where(is_image, order, order.shape[1]).amin(1, keepdim=True)
        # The image takes up as many positions as its longer side has tokens.
        text = order + (order > start) * (marks.amax((1, 2))[:, None] - is_image.long().sum(1, keepdim=True))
        axes = [torch.where(is_image, start + offset, text) for offset in (0, marks[..., 0] - 1, marks[..., 1] - 1)]
        place, visible = torch.stack(axes)[..., -embeds.shape[1] :], distances(order, embeds) >= 0
        hidden, *deep = embeds.split(self.body.config.hidden_size, dim=-1)
        with ExitStack() as hooks:
            for layer, features in zip(self.body.layers, deep, strict=False):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output, added=features: output + added))
            return self.run(hidden, positions, past, position_ids=place, attention_mask=visible)


def _deepstack_layers(visual: Any) -> Sequence[int]:
    return getattr(visual, "deepstack_visual_indexes", ())


def _with_places(grid: Tensor, first: int) -> Tensor:
    """From [batch, rows, columns, width] to fp32 [batch, tokens, width + 2], with each token's row and column."""
    ones = grid.new_ones((*grid.shape[:3], 1), dtype=torch.float32)
    return torch.cat([grid.float(), ones.cumsum(1) + (first - 1), ones.cumsum(2) + (first - 1)], dim=-1).flatten(1, 2)
