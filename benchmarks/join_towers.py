"""Join DINOv2-small and MiniLM into a small contrastive model, for `audit adapt` to align.

    python -m benchmarks.join_towers FOLDER

Both towers are pretrained. What joins them is not, so the model classifies at chance until it has an adapter.
"""

import math
import sys

import torch
import transformers as hf

VISION, TEXT = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT, LOGIT_SCALE = 32, 50


@torch.no_grad()
def main(folder: str) -> None:
    torch.manual_seed(0)
    vision, text = hf.AutoModel.from_pretrained(VISION), hf.AutoModel.from_pretrained(TEXT)
    config = hf.VisionTextDualEncoderConfig(
        vision_config=vision.config,
        text_config=text.config,
        projection_dim=text.config.hidden_size,
        logit_scale_init_value=math.log(LOGIT_SCALE),
    )
    model = hf.VisionTextDualEncoderModel(config, vision, text)
    # MiniLM was trained without its pooler, so pass its first token on unchanged.
    text.pooler.dense.weight.copy_(torch.eye(config.projection_dim) / 10)
    text.pooler.dense.bias.zero_()
    model.text_projection.weight.copy_(torch.eye(config.projection_dim))
    model.visual_projection.weight.normal_(std=0.002)
    model.save_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(TEXT, model_max_length=CONTEXT)
    images = hf.AutoImageProcessor.from_pretrained(VISION, backend="pil")
    hf.VisionTextDualEncoderProcessor(images, tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
