"""A small random checkpoint of every family, saved by the real library classes or in the published layout."""

import json
import re
from itertools import count

import open_clip
import timm
import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import published

SIDE = 32
LABELS = ["cat", "dog", "giraffe, camelopard", "stop sign"]
VOCABULARY = (
    "<pad> </s> <unk> <s> a an the cat dog giraffe stop sign Yes No yes no . ? : Is there in image Answer only or"
    " Describe What is USER ASSISTANT Question Short answer photo of infrared thermal"
)
WORDS = VOCABULARY.split()

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = TOWER | {"image_size": SIDE, "patch_size": 4}
LLAMA = TOWER | {"num_key_value_heads": 1, "vocab_size": 48, "bos_token_id": 3, "eos_token_id": 1, "pad_token_id": 0}
T5 = {"model_type": "t5", "vocab_size": 48, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
T5 |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
CLIP_TOWER = {"layers": 2, "width": 32, "heads": 2, "patch_size": 4, "image_size": SIDE}
SQUASH = {"size": {"height": SIDE, "width": SIDE}}
CROP = {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}}
CHAT = (
    "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)


def tokenizer(template="<s> $A", added=(), **options):
    bare = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="<unk>"))
    bare.pre_tokenizer = pre_tokenizers.Whitespace()
    bare.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 3), ("</s>", 1)])
    named = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    wrapped = hf.PreTrainedTokenizerFast(tokenizer_object=bare, **named, **options)
    wrapped.add_tokens(list(added), special_tokens=True)
    return wrapped


def draw(name, shape):
    """At the libraries' own small scale, a tiny model ignores its image and every check would pass for nothing."""
    if len(shape) > 1:
        return torch.randn(shape) / max(torch.Size(shape[1:]).numel(), 16) ** 0.5 * (1 if len(shape) != 3 else 4)
    is_scale = name.endswith(("weight", "gate")) or "running_var" in name
    return torch.randn(shape) * 0.05 + is_scale


def redrawn(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "logit_" not in name:
                parameter.copy_(draw(name, parameter.shape))
    return model


def drawn(keys):
    return {name: draw(name, shape) for name, shape in keys.items()}


def save(folder, model, processor):
    redrawn(model).save_pretrained(folder)
    processor.save_pretrained(folder)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def vit(folder):
    model = hf.ViTForImageClassification(hf.ViTConfig(**VISION, id2label=dict(enumerate(LABELS))))
    save(folder, model, hf.ViTImageProcessorPil(**SQUASH))


def resnet(folder):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    config.id2label = dict(enumerate(LABELS))
    save(folder, hf.ResNetForImageClassification(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": SIDE}))


def timm_vit(folder):
    sizes = {"img_size": SIDE, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = redrawn(timm.create_model("vit_tiny_patch16_224", num_classes=len(LABELS), **sizes))
    model.pretrained_cfg["input_size"] = (3, SIDE, SIDE)
    timm.models.save_for_hf(model, folder, {"label_names": LABELS}, model_args=sizes, safe_serialization=True)


def _open_clip(folder, **settings):
    text = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
    write_json(folder / "open_clip_config.json", {"model_cfg": {"embed_dim": 32, "text_cfg": text} | settings})
    model = redrawn(open_clip.create_model(f"local-dir:{folder}", load_weights=False))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")


def openai_clip(folder):
    vision = {"image_size": SIDE, "layers": 2, "width": 32, "head_width": 16, "patch_size": 4}
    _open_clip(folder, vision_cfg=vision, quick_gelu=True)


def eva_clip(folder):
    sizes = {"img_size": SIDE, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    vision = {"image_size": SIDE, "timm_model_name": "eva_giant_patch14_224", "timm_model_kwargs": sizes}
    _open_clip(folder, vision_cfg=vision | {"timm_pool": "token", "timm_proj": None}, custom_text=True)


def clip(folder):
    text = TOWER | {"vocab_size": 48, "max_position_embeddings": 16, "eos_token_id": 1}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=32))
    save(folder, model, hf.CLIPProcessor(hf.CLIPImageProcessorPil(**CROP), tokenizer("<s> $A </s>")))


def siglip(folder):
    text = TOWER | {"vocab_size": 48, "max_position_embeddings": 16}
    model = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=VISION))
    model.logit_scale.data.fill_(3)
    model.logit_bias.data.fill_(-5)
    save(folder, model, hf.SiglipProcessor(hf.SiglipImageProcessorPil(**SQUASH), tokenizer("$A </s>")))


def dual_encoder(folder):
    text = hf.BertConfig(**TOWER, vocab_size=48, max_position_embeddings=16)
    config = hf.VisionTextDualEncoderConfig(
        vision_config=hf.Dinov2Config(**VISION), text_config=text, projection_dim=32
    )
    processor = hf.VisionTextDualEncoderProcessor(hf.BitImageProcessorPil(**CROP), tokenizer("<s> $A </s>"))
    save(folder, hf.VisionTextDualEncoderModel(config), processor)


def blip2(folder):
    config = hf.Blip2Config(vision_config=VISION, qformer_config=TOWER, text_config=T5, num_query_tokens=4)
    # Saved without num_query_tokens, as the first published processors were.
    processor = hf.Blip2Processor(hf.BlipImageProcessorPil(**SQUASH), tokenizer("$A </s>"))
    save(folder, hf.Blip2ForConditionalGeneration(config), processor)


def instructblip(folder):
    qformer = TOWER | {"vocab_size": 48}
    config = hf.InstructBlipConfig(vision_config=VISION, qformer_config=qformer, text_config=T5, num_query_tokens=4)
    images = hf.BlipImageProcessorPil(**SQUASH)
    processor = hf.InstructBlipProcessor(images, tokenizer("$A </s>"), tokenizer("<s> $A </s>"), num_query_tokens=4)
    save(folder, hf.InstructBlipForConditionalGeneration(config), processor)


def blip2_vit_l(folder):
    t5 = hf.T5Config(**{key: value for key, value in T5.items() if key != "model_type"})
    save(folder / "t5", hf.T5ForConditionalGeneration(t5), tokenizer("$A </s>"))
    sizes = {"tower": CLIP_TOWER, "qformer": TOWER, "num_query_tokens": 4}
    write_json(folder / "config.json", {"model_type": "blip2-vit-l", "language": "t5"} | sizes)
    torch.save(drawn(published.clip_tower(**CLIP_TOWER | {"layers": 3})), folder / "clip_vit_L.pth")
    torch.save({"model": drawn(published.lavis_blip2(32, 32, 64, 2, 4, 32))}, folder / "pretrained.pth")


def openflamingo(folder):
    sizes = {"tower": CLIP_TOWER, "perceiver": {"depth": 1, "latents": 4}}
    write_json(folder / "config.json", {"model_type": "openflamingo", "vision": "clip", "language": "mpt"} | sizes)
    mpt = {"d_model": 32, "n_heads": 2, "n_layers": 2, "mlp_ratio": 4, "alibi_bias_max": 8, "max_seq_len": 128}
    write_json(folder / "mpt" / "config.json", mpt)
    tokenizer("$A").backend_tokenizer.save(str(folder / "mpt" / "tokenizer.json"))
    torch.save(drawn(published.mpt(2, 32, 64)), folder / "mpt" / "pytorch_model.bin")
    (folder / "clip").mkdir()
    tower = {f"visual.{key}": shape for key, shape in published.clip_tower(**CLIP_TOWER).items()}
    save_file(drawn(tower | {"token_embedding.weight": (8, 8)}), folder / "clip" / "open_clip_model.safetensors")
    trained = drawn(published.flamingo(2, 32, 32, 1, 4, len(WORDS) + 3))
    # The other spellings that checkpoints use: a wrapper, a prefix and an alias.
    alias = r"transformer\.blocks\.(1)\.gated_cross_attn_layer", r"gated_cross_attn_layers.\1"
    renamed = {f"module.{re.sub(*alias, key)}": tensor for key, tensor in trained.items()}
    torch.save({"model_state_dict": renamed}, folder / "checkpoint.pt")


def save_llava(folder, kind, text, images, **settings):
    vision = VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 3, "patch_size": 8}
    config = getattr(hf, f"{kind}Config")(
        vision_config=vision, text_config=text, image_token_index=len(WORDS), **settings
    )
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = getattr(hf, f"{kind}Processor")(images, tokenizer(added=["<image>"]), chat_template=CHAT, **options)
    save(folder, getattr(hf, f"{kind}ForConditionalGeneration")(config), processor)


def llava(folder):
    save_llava(folder, "Llava", LLAMA | {"model_type": "llama"}, hf.LlavaImageProcessorPil(**CROP, do_pad=False))


def llava_padded(folder):
    save_llava(folder, "Llava", LLAMA | {"model_type": "llama"}, hf.LlavaImageProcessorPil(**CROP, do_pad=True))


def llava_next(folder):
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
    text = LLAMA | {"model_type": "mistral", "sliding_window": None}
    save_llava(folder, "LlavaNext", text, hf.LlavaNextImageProcessorPil(**CROP, **grids), **grids)


def smolvlm(folder):
    words = tokenizer(added=["<image>", "<fake_token_around_image>", "<global-img>"])
    text = LLAMA | {"model_type": "llama"}
    config = hf.Idefics3Config(vision_config=VISION, text_config=text, image_token_id=len(WORDS), pad_token_id=0)
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 4 * SIDE}, max_image_size={"longest_edge": SIDE})
    processor = hf.Idefics3Processor(images, words, image_seq_len=16, chat_template=CHAT)
    save(folder, hf.Idefics3ForConditionalGeneration(config), processor)


def save_qwen(folder, kind, vision, text, videos):
    words = tokenizer("$A", ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    ids = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    vision |= {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 4,
    }
    text |= LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    config = getattr(hf, f"{kind}Config")(vision_config=vision, text_config=text, **dict(zip(ids, count(len(WORDS)))))
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 24**2, "longest_edge": 56**2})
    chat = CHAT.replace("<image>\n", "<|vision_start|><|image_pad|><|vision_end|>")
    model = getattr(hf, f"{kind}ForConditionalGeneration")(config)
    # As Qwen2.5-VL's published settings do.
    model.generation_config.update(repetition_penalty=1.2, do_sample=True, temperature=0.7)
    save(folder, model, getattr(hf, f"{kind}Processor")(images, words, videos, chat_template=chat))


def qwen2_5_vl(folder):
    save_qwen(folder, "Qwen2_5_VL", {"window_size": 16, "fullatt_block_indexes": [1]}, {}, hf.Qwen2VLVideoProcessor())


def qwen3_vl(folder):
    vision = {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
    save_qwen(folder, "Qwen3VL", vision, {"head_dim": 16, "num_hidden_layers": 3}, hf.Qwen3VLVideoProcessor())


def internvl(folder):
    named = {
        "context_image_token": "<image>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<video>",
    }
    words, text = tokenizer("$A", extra_special_tokens=named), LLAMA | {"model_type": "qwen2"}
    config = hf.InternVLConfig(vision_config=VISION, text_config=text, image_token_id=words.context_image_token_id)
    images = hf.GotOcr2ImageProcessorPil(**SQUASH, max_patches=4)
    processor = hf.InternVLProcessor(
        images, words, hf.InternVLVideoProcessor(), image_seq_length=16, chat_template=CHAT
    )
    save(folder, hf.InternVLForConditionalGeneration(config), processor)


def gemma3(folder):
    words = tokenizer(extra_special_tokens={"boi_token": "<image>", "eoi_token": "<end>", "image_token": "<soft>"})
    # The window is shorter than the image, so that both masks matter.
    text = LLAMA | {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    ids = {
        "boi_token_index": words.boi_token_id,
        "eoi_token_index": words.eoi_token_id,
        "image_token_index": words.image_token_id,
    }
    config = hf.Gemma3Config(
        text_config=text, vision_config=VISION | {"vision_use_head": False}, mm_tokens_per_image=16, **ids
    )
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(**SQUASH), words, "<s>" + CHAT, image_seq_length=16)
    save(folder, hf.Gemma3ForConditionalGeneration(config), processor)


CLASSIFIERS = (vit, resnet, timm_vit, openai_clip, eva_clip, clip, siglip, dual_encoder)
GENERATORS = (blip2, instructblip, blip2_vit_l, openflamingo, llava, llava_next, smolvlm)
GENERATORS += (llava_padded, qwen2_5_vl, qwen3_vl, internvl, gemma3)
BUILDERS = {builder.__name__: builder for builder in CLASSIFIERS + GENERATORS}
