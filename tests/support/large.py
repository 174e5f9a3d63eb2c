"""LLaVA-1.5-7B and Qwen2.5-VL-7B at their published sizes, with random weights and the small tokenizer."""

from itertools import count

import torch
import transformers as hf

from tests.support.tiny import CHAT, WORDS, tokenizer

_ENDS = {"bos_token_id": 3, "eos_token_id": 1, "pad_token_id": 0}


def llava15():
    # The library's defaults are this model's sizes.
    text = {"model_type": "llama", "vocab_size": 32064, "max_position_embeddings": 4096} | _ENDS
    config = hf.LlavaConfig(text_config=text, image_token_index=len(WORDS))
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, hf.LlavaProcessor(images, tokenizer(added=["<image>"]), chat_template=CHAT, **options)


def qwen2_5_vl():
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584, "depth": 32, "num_heads": 16}
    text = _ENDS | {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    ids = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = hf.Qwen2_5_VLConfig(vision_config=vision, text_config=text, **dict(zip(ids, count(len(WORDS)))))
    words = tokenizer("$A", ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    images = hf.Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 12845056})
    chat = CHAT.replace("<image>\n", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, hf.Qwen2_5_VLProcessor(images, words, hf.Qwen2VLVideoProcessor(), chat_template=chat)


LARGE = {"llava15": llava15, "qwen2.5-vl": qwen2_5_vl}


def write(name, folder, device):
    """Saves the checkpoint in bf16. The weights are drawn on `device`."""
    config, processor = LARGE[name]()
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    processor.save_pretrained(folder)
