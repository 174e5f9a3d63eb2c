"""SmolVLM (Idefics3): as one view, which our export serves, and split into tiles, as other servers run it."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed
from transformers.image_utils import SizeDict

from audit.config.tables import ProcessorSettings
from audit.twins.base import Tower
from audit.twins.decoders import CausalDecoder
from audit.twins.families.image_text import ImageTextTwin, chat_prompter, deployed_processor, greedy
from audit.twins.families.tiling import smooth_views
from audit.twins.llama_cpp import MOST_TILES_ACROSS, LlamaCppLayout, llama_cpp_template
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.processors import from_transformers
from audit.twins.views import to_frames
from model_repo.prompts import PROMPT_SLOT
from model_repo.tiling import TileLayout

VIEWS_IN_MEMORY = 5
"""With more, each view's activations are computed again for the backward pass."""


class SmolVlm(ImageTextTwin):
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        processor = deployed_processor(checkpoint)
        images = processor.image_processor
        images.do_image_splitting = False
        # The published setting first enlarges to 2048, which would blur a canvas that already fits.
        images.size = SizeDict(longest_edge=images.max_image_size["longest_edge"])
        fence = processor.fake_image_token
        self.image_text = f"{fence}{processor.global_image_tag}{processor.image_token}{fence}"
        prompter = chat_prompter(model, processor, checkpoint.system_prompt, self.image_text)
        super().__init__(model, checkpoint, from_transformers(images), prompter, CausalDecoder(model))
        self.processor = processor

    def tower(self) -> Tower | None:
        tower = super().tower()
        return tower and replace(tower, feature_stride=tower.stride * self.model.config.scale_factor)

    def encode_views(self, pixels: Tensor, instruction: Tensor | None = None) -> Tensor:
        # No view is padded. The tower's own forward would trace a 1024 x 1024 mask into every layer.
        tower = self.model.model.vision_model
        patches = tower.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        hidden = tower.encoder(patches + tower.embeddings.position_embedding.weight).last_hidden_state
        return self.model.model.connector(tower.post_layernorm(hidden))


class SplitSmolVlm(SmolVlm):
    """Its processor enlarges the source image, and cuts it into tiles and an overview. Or llama.cpp does."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        super().__init__(model, checkpoint)
        self.processor = deployed_processor(checkpoint)
        images = self.processor.image_processor
        self.preprocessing = replace(
            self.preprocessing, split_edge=images.size.longest_edge, splits=images.do_image_splitting
        )
        # Here the image's features bring the text around them.
        self._own_template, self.image_text = self.processor_text(PROMPT_SLOT), None
        self.follow_layout(None)

    def tower(self) -> None:
        """None, because a patch is in several views at once."""

    def llama_cpp_layouts(self) -> list[LlamaCppLayout]:
        """The ways that llama.cpp may cut an image, within what [processor] says."""
        tile, stated = self.preprocessing.size[0], cast(ProcessorSettings, self.checkpoint.processor)
        edge = tile if stated.image_splitting is False else stated.longest_edge
        own = self.processor.image_processor.size.longest_edge
        edges = [edge] if edge else dict.fromkeys([own, *range(tile, (MOST_TILES_ACROSS + 1) * tile, tile)])
        return [LlamaCppLayout(tile, each, pads) for each in edges for pads in (False, True)]

    def follow_layout(self, layout: LlamaCppLayout | None) -> None:
        """From now on sees images and prompts as llama.cpp does, or with None as the processor does."""
        template = llama_cpp_template(self.processor, self.checkpoint.system_prompt) if layout else self._own_template
        self._llama_cpp, self.prompter.form = layout, replace(self.prompter.form, template=template)

    def prompt_length(self, canvas: np.ndarray, prompt: str) -> int:
        grid = self._llama_cpp.grid(*canvas.shape[:2]) if self._llama_cpp else self._processed(canvas)[1]
        tokens = self.prompter.prompt_tokens(prompt)
        return len(tokens.before_image) + len(self._image_ids(*grid)) + len(tokens.after_image)

    @torch.no_grad()
    def generate(self, canvas: np.ndarray, prompt: str, max_new_tokens: int) -> list[int]:
        if not self._llama_cpp:
            return super().generate(canvas, prompt, max_new_tokens)
        embeds, _ = self.open(self.image_features(self.to_images(canvas[None]), prompt), prompt)
        options = greedy(self.prompter.form, max_new_tokens)
        mask = embeds.new_ones(embeds.shape[:2], dtype=torch.long)
        return self.model.generate(inputs_embeds=embeds, attention_mask=mask, **options)[0].tolist()

    def image_features(self, images: Tensor, prompt: str) -> Tensor:
        """All the views' tokens, with the text that the processor puts between them."""
        return torch.stack([self._features_of(image) for image in images])

    def _features_of(self, image: Tensor) -> Tensor:
        views, grid = self._views(image)
        saves_memory = image.requires_grad and len(views) > VIEWS_IN_MEMORY
        features = [
            recomputed(self.encode_views, view, use_reentrant=False) if saves_memory else self.encode_views(view)
            for view in views.split(1)
        ]
        if grid == (1, 1) and len(features) == 1:
            features *= 2
        ids = self.ids(self._image_ids(*grid))
        is_image = ids.eq(self.model.config.image_token_id)
        return self.decoder.embedding(ids).masked_scatter(is_image[:, None], torch.cat(features))

    def _views(self, image: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """The normalised views, and the rows and columns of tiles. A lone tile that is its own overview comes once."""
        layout = self._llama_cpp
        if layout and layout.pads:
            return self.normalise(layout.padded_views(image)), layout.grid(*image.shape[1:])
        views, grid = self._processed(to_frames(image[None])[0])
        if image.requires_grad:
            # The values are the processor's, and the gradient is that of a plain resize.
            smooth = self.normalise(self._smooth_views(image, *grid))
            views = views + (smooth - smooth.detach())
        return views, max(grid, (1, 1)) if layout else grid

    def _processed(self, frame: np.ndarray) -> tuple[Tensor, tuple[int, int]]:
        """The processor's views, and its rows and columns, which are 0 where it cuts no tiles."""
        layout = self._llama_cpp
        options = {"size": {"longest_edge": layout.longest_edge}, "do_image_splitting": True} if layout else {}
        cut = self.processor.image_processor(Image.fromarray(frame), return_row_col_info=True, **options)
        views = torch.as_tensor(cut["pixel_values"][0], device=self.device).to(self.dtype)
        return views, (int(cut["rows"][0][0]), int(cut["cols"][0][0]))

    def _image_ids(self, rows: int, columns: int) -> list[int]:
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return self.prompter.tokenizer.encode(text, add_special_tokens=False).ids

    def _smooth_views(self, image: Tensor, rows: int, columns: int) -> Tensor:
        tile = self.preprocessing.size[0]
        grid = max(rows, 1) * tile, max(columns, 1) * tile
        layout = TileLayout((image.shape[1], image.shape[2]), grid, grid, tile)
        views = smooth_views(image[None], layout, self.preprocessing.resample)[0]
        return views.roll(-1, 0) if rows else views[:1]
