"""The twin for any transformers model, on architectures that have no family, and against those that have one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from audit import api
from audit.config.tables import ProcessorSettings
from audit.results.store import RunFolder
from audit.twins.factory import load_twin
from audit.twins.families.generic import GenericTwin
from audit.twins.loading.checkpoint import locate
from audit.twins.registry import FAMILIES, GENERIC
from model_repo.preprocessing import Preprocessing
from model_repo.tiling import resized_sizes
from tests.support.tiny import CHAT, LLAMA, SIDE, SQUASH, TOWER, VISION, WORDS, save, tokenizer

pytestmark = pytest.mark.slow
PROMPT = "Is there a dog in the image ?"
FRAME = np.random.default_rng(0).integers(0, 256, (40, 70, 3), dtype=np.uint8)
BERT = TOWER | {"vocab_size": 48, "bos_token_id": 3, "eos_token_id": 1, "pad_token_id": 0}


def paligemma():
    """No chat template, and a prompt whose tokens all see each other."""
    words = tokenizer(added=["<image>"])
    text = LLAMA | {"head_dim": 16, "vocab_size": 1250}
    config = hf.PaliGemmaConfig(vision_config=VISION, text_config=text, image_token_index=len(WORDS), projection_dim=32)
    images = hf.SiglipImageProcessor(**SQUASH, image_seq_length=64)
    return hf.PaliGemmaForConditionalGeneration(config), hf.PaliGemmaProcessor(images, words)


def onevision():
    """Tiles."""
    grids, words = {"image_grid_pinpoints": [[32, 64], [64, 32]]}, tokenizer(added=["<image>", "<video>"])
    vision, text = VISION | {"model_type": "siglip_vision_model", "patch_size": 8}, LLAMA | {"model_type": "qwen2"}
    config = hf.LlavaOnevisionConfig(vision_config=vision, text_config=text, image_token_index=len(WORDS), **grids)
    images, videos = hf.LlavaOnevisionImageProcessor(**SQUASH, **grids), hf.LlavaOnevisionVideoProcessor()
    processor = hf.LlavaOnevisionProcessor(images, words, videos, 16, "full", chat_template=CHAT)
    return hf.LlavaOnevisionForConditionalGeneration(config), processor


def blip():
    """Its own `generate`, around that of a decoder with cross-attention."""
    config = hf.BlipConfig(vision_config=VISION, text_config=BERT | {"sep_token_id": 1, "encoder_hidden_size": 32})
    processor = hf.BlipProcessor(hf.BlipImageProcessor(**SQUASH), tokenizer("<s> $A </s>"))
    return hf.BlipForConditionalGeneration(config), processor


def joined():
    """An encoder and a decoder, which take no prompt."""
    decoder = hf.TrOCRConfig(vocab_size=48, d_model=32, decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=64)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**VISION), decoder)
    model = hf.VisionEncoderDecoderModel(config)
    model.generation_config.update(
        decoder_start_token_id=3, eos_token_id=1, forced_bos_token_id=3, no_repeat_ngram_size=2
    )
    return model, hf.TrOCRProcessor(hf.ViTImageProcessor(**SQUASH), tokenizer())


def logits_and_gradient(twin, answer):
    images = twin.to_images(FRAME[None]).requires_grad_()
    logits = twin.answer_logits(twin.image_features(images, PROMPT), PROMPT, twin.ids(answer)[None])[0]
    return logits.detach(), torch.autograd.grad(logits[:, 5].sum(), images)[0].flatten()


@pytest.mark.parametrize("build", [paligemma, onevision, blip, joined])
def test_a_model_with_no_family_writes_and_scores_as_its_library(build, tmp_path):
    torch.manual_seed(0)
    model, processor = build()
    save(tmp_path, model, processor)
    twin = load_twin(locate(str(tmp_path)))
    assert twin.checkpoint.family_name == GENERIC
    message = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(message, add_generation_prompt=True) if processor.chat_template else PROMPT
    inputs = processor(images=Image.fromarray(FRAME), text=text, return_tensors="pt")
    inputs.pop("labels", None)
    stock = model.eval().generate(**inputs, max_new_tokens=6, output_scores=True, return_dict_in_generate=True)
    ids = twin.generate(FRAME, PROMPT, 6)
    assert ids == stock.sequences[0, -len(stock.scores) :].tolist()
    forced = build is joined
    logits, gradient = logits_and_gradient(twin, ids[forced:])
    torch.testing.assert_close(logits, torch.cat(stock.scores[forced:]).clamp(min=-1e4), atol=1e-4, rtol=0)
    assert gradient.isfinite().all() and (gradient != 0).float().mean() > 0.5


@pytest.mark.parametrize("name", ["llava_padded", "qwen2_5_vl", "qwen3_vl", "internvl", "gemma3"])
def test_a_family_has_the_logits_and_the_gradient_of_the_library(tiny, name):
    twin = load_twin(locate(str(tiny(name).folder)))
    generic = GenericTwin(twin.model, twin.checkpoint)
    (ours, our_gradient), (theirs, gradient) = (logits_and_gradient(each, [4, 7, 4, 12]) for each in (twin, generic))
    # Pillow and torchvision round a resize differently.
    assert (ours - theirs).abs().max() < 0.04 * theirs.std()
    assert torch.cosine_similarity(our_gradient, gradient, dim=0) > 0.98
    assert twin.prompt_length(FRAME, PROMPT) == generic.prompt_length(FRAME, PROMPT)


@given(st.integers(30, 1500), st.integers(30, 1500), st.integers(1, 12))
def test_frames_are_resized_and_tiled_as_the_library_does(height, width, most):
    base = Preprocessing(False, None, None, None, 3, (28, 28), False, (0,), (1,), from_source=True)
    pixels = 200**2, 50_000 * most
    assert resized_sizes(replace(base, pixel_range=pixels), height, width) == [smart_resize(height, width, 28, *pixels)]
    across, down = get_optimal_tiled_canvas((height, width), (448, 448), 1, most)
    assert resized_sizes(replace(base, size=(448, 448), tile_range=(1, most)), height, width)[0] == (
        448 * down,
        448 * across,
    )


def test_with_no_export_transformers_judges_and_the_report_says_so(tiny, scenes, tmp_path, monkeypatch):
    model = tiny("qwen2_5_vl")
    settings = model.run_settings(data=scenes, limit=2, out=tmp_path / "run")
    monkeypatch.delitem(FAMILIES, "qwen-vl")
    result = api.run(settings)
    assert (result.summary.n_success, result.summary.verdict, api.verify(result.folder).problems) == (2, "MEASURED", [])
    assert "judged by stock transformers in this process" in result.report.read_text()
    for sample in RunFolder(result.folder).read_samples().values():
        assert (sample.canvas, sample.box.width, sample.box.height) == ((48, 40), 20, 20)
    with pytest.raises(api.InputError, match="has no ONNX export"):
        api.export(model.settings)
    with pytest.raises(api.InputError, match="--consistency is part of an ONNX export"):
        api.check(model.run_settings(consistency=0.01))


def test_generation_settings_that_our_decoder_lacks_are_not_dropped(tiny, tmp_path):
    folder = shutil.copytree(tiny("llava").folder, tmp_path / "llava")
    (banned,) = load_twin(locate(str(folder))).generate(FRAME[:SIDE, :SIDE], PROMPT, 1)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [banned], "eos_token_id": 1}))
    assert banned not in load_twin(locate(str(folder))).generate(FRAME[:SIDE, :SIDE], PROMPT, 8)
    with pytest.raises(api.InputError, match="generation settings have suppress_tokens"):
        api.export(api.ModelSettings(model=folder))


@pytest.mark.parametrize(
    ("name", "changes", "tokens"),
    [
        ("qwen3_vl", {"max_pixels": 32**2}, 15 - 45),
        ("internvl", {"max_patches": 1}, -32),
        ("internvl", {"crop_to_patches": False}, -32),
        ("llava", {"add_special_tokens": False}, -1),
        ("llava", {"chat_template": "photo of " + CHAT}, 2),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}, 36 + 15),
    ],
)
def test_the_twin_follows_what_a_server_changes(tiny, name, changes, tokens):
    checkpoint = locate(str(tiny(name).folder))
    plain, changed = (load_twin(replace(checkpoint, processor=ProcessorSettings(**given))) for given in ({}, changes))
    canvas = plain.preprocessing.canvas(FRAME)
    assert changed.prompt_length(canvas, PROMPT) - plain.prompt_length(canvas, PROMPT) == tokens
    ids = changed.generate(canvas, PROMPT, 3)
    features = changed.image_features(changed.to_images(canvas[None]), PROMPT)
    assert changed.answer_logits(features, PROMPT, changed.ids(ids)[None])[0].argmax(-1).tolist() == ids


def test_a_setting_that_the_processor_lacks_is_refused(tiny):
    checkpoint = replace(locate(str(tiny("gemma3").folder)), processor=ProcessorSettings(max_pixels=9))
    with pytest.raises(api.InputError, match=r"max_pixels under .processor. does not apply"):
        load_twin(checkpoint)
