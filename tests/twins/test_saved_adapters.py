"""Adapters as trainers save them. The reference is peft's own model, unmerged, or the weights that were trained."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file

from audit import api
from audit.errors import InputError
from audit.files import file_digest, json_digest
from audit.twins.factory import load_twin, meta_twin
from audit.twins.loading.adapter import merge_adapter
from audit.twins.loading.checkpoint import checkpoint_for, locate
from audit.twins.loading.sources import Source
from tests.support import tiny as builders

PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
IMAGE = len(builders.WORDS)
ATTENTION = ["q_proj", "v_proj"]


def trained(model, folder, embeddings=False, **config):
    """Saves an adapter whose every trainable weight has moved, and returns peft's model."""
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ATTENTION} | config))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=embeddings)
    return adapted.eval()


@torch.no_grad()
def logits(model, *tokens):
    if not hasattr(model.config, "text_config"):
        return model(pixel_values=PIXELS).logits
    return model(input_ids=torch.tensor([[3, *[IMAGE] * 16, 7, 9, *tokens]]), pixel_values=PIXELS[:1]).logits


def assert_same(model, reference, *tokens):
    torch.testing.assert_close(logits(model, *tokens), logits(reference, *tokens), atol=2e-4, rtol=1e-4)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, names, without="^$", **config):
    """Renames the tensors by regular expressions, as another release or trainer would have saved them."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "adapter_model.safetensors").items()}
    for now, then in names.items():
        tensors = {re.sub(now, then, key): tensor for key, tensor in tensors.items()}
    save_file({k: t for k, t in tensors.items() if not re.search(without, k)}, folder / "adapter_model.safetensors")
    edit_json(folder / "adapter_config.json", **config)


def classifier(folder, **options):
    return hf.AutoModelForImageClassification.from_pretrained(folder, ignore_mismatched_sizes=True, **options)


def generator(folder):
    return hf.AutoModelForImageTextToText.from_pretrained(folder)


def loaded(base, adapter):
    return load_twin(locate(str(base), adapter))


@pytest.fixture
def vit(tiny):
    return tiny("vit").folder


@pytest.fixture
def llava(tiny):
    return tiny("llava").folder


@pytest.fixture
def tied(llava, tmp_path_factory):
    folder = shutil.copytree(llava, tmp_path_factory.mktemp("tied") / "llava")
    config = hf.AutoConfig.from_pretrained(llava)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    model = builders.redrawn(hf.LlavaForConditionalGeneration(config))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"layers\.1\..*q_proj": 32}},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"target_modules": r".*layers\.1\..*(q_proj|fc1)"},
        {"target_modules": "all-linear", "modules_to_save": ["classifier"]},
        {"layers_to_transform": [1], "modules_to_save": ["layernorm"]},
        {"exclude_modules": r".*\.0\..*"},
    ],
    ids=str,
)
def test_each_kind_of_lora_gives_pefts_logits(vit, tmp_path, config):
    reference = trained(classifier(vit), tmp_path, **config)
    assert_same(loaded(vit, tmp_path).model, reference)


VIT_4 = {
    r"layers\.(\d)": r"encoder.layer.\1",
    "q_proj": "attention.query",
    "v_proj": "attention.value",
    "mlp.fc2": "output.dense",
}


@pytest.mark.parametrize("targets", [["query", "value"], r".*encoder\.layer\.\d+\.attention\.attention\.(query|value)"])
def test_vit_names_of_transformers_4_keep_their_ranks_and_alphas(vit, tmp_path, targets):
    reference = trained(classifier(vit), tmp_path, rank_pattern={"v_proj": 4}, alpha_pattern={"q_proj": 32}, bias="all")
    rewrite(tmp_path, VIT_4, target_modules=targets, rank_pattern={"value": 4}, alpha_pattern={"query": 32})
    assert_same(loaded(vit, tmp_path).model, reference)


@pytest.mark.parametrize(("without", "named"), [(r"layer\.1\..*value", r"layer\.1\..*value"), ("value", "value")])
def test_an_older_adapter_that_lacks_whole_layers_is_refused(vit, tmp_path, without, named):
    trained(classifier(vit), tmp_path)
    rewrite(tmp_path, VIT_4, without, target_modules=["query", "value"])
    with pytest.raises(InputError, match=f"partly missing: it targets .*{named}"):
        loaded(vit, tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"without": r"layers\.1\."}, "partly missing: it targets"),
        ({"without": "classifier.bias"}, "lacks classifier.bias"),
        ({"without": "classifier"}, "lacks classifier.weight"),
        ({"target_modules": ["q_proj"]}, "config does not target.*v_proj"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed its base's weights"),
        ({"layer_replication": [[0, 2]]}, "uses layer_replication"),
    ],
)
def test_what_would_be_half_loaded_is_refused(vit, tmp_path, changes, cause):
    trained(classifier(vit), tmp_path, modules_to_save=["classifier"])
    rewrite(tmp_path, {}, **changes)
    with pytest.raises(InputError, match=cause):
        loaded(vit, tmp_path)


LLAVA_4_51 = {
    r"model\.model\.language_model": "model.language_model.model",
    r"model\.model\.vision_tower": "model.vision_tower.vision_model",
    r"model\.model\.multi_modal": "model.multi_modal",
    r"model\.lm_head": "model.language_model.lm_head",
}


@pytest.mark.parametrize("names", [LLAVA_4_51, {"vision_tower": "vision_tower.vision_model"}], ids=["4.51", "4.57"])
def test_llava_names_of_transformers_4(llava, tmp_path, names):
    reference = trained(generator(llava), tmp_path, modules_to_save=["multi_modal_projector", "lm_head"])
    rewrite(tmp_path, names, target_modules=r".*(vision_model|language_model).*\.[qv]_proj")
    assert_same(loaded(llava, tmp_path).model, reference)


@pytest.mark.parametrize("older", [False, True])
def test_qwen2_vl_names(llava, tmp_path, older):
    def build():
        torch.manual_seed(0)
        vision = {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
        return hf.Qwen2VLForConditionalGeneration(hf.Qwen2VLConfig(text_config=builders.LLAMA, vision_config=vision))

    expected = trained(build(), tmp_path, target_modules=["q_proj", "qkv"]).merge_and_unload().state_dict()
    if older:
        rewrite(tmp_path, {r"model\.model\.visual": "model.visual", r"\.language_model": ""})
    checkpoint = replace(locate(str(llava), tmp_path), config={"model_type": "qwen2_vl"})
    torch.testing.assert_close(merge_adapter(build(), checkpoint).state_dict(), expected)


def test_a_head_of_its_own_size_takes_its_labels_from_the_settings_or_the_config_beside_it(vit, tmp_path):
    model = classifier(vit, id2label={0: "car", 1: "person"})
    reference = trained(model, tmp_path, modules_to_save=["classifier"])
    twin = loaded(vit, tmp_path)
    assert_same(twin.model, reference)
    assert twin.labels == ["LABEL_0", "LABEL_1"]
    model.config.problem_type = "multi_label_classification"
    model.config.save_pretrained(tmp_path)
    outline = meta_twin(locate(str(vit), tmp_path))
    assert (outline.labels, outline.threshold) == (["car", "person"], 0.5)
    settings = api.ModelSettings(model=vit, adapter=tmp_path, head_labels=["bus", "dog"])
    assert meta_twin(checkpoint_for(settings)).labels == ["bus", "dog"]
    with pytest.raises(InputError, match=r"has 2 logits.*has 1 label"):
        meta_twin(checkpoint_for(settings.model_copy(update={"head_labels": ["bus"]})))


def test_a_backbone_gets_its_head_from_the_adapter_and_never_at_random(vit, tmp_path):
    base, adapter = shutil.copytree(vit, tmp_path / "backbone"), tmp_path / "adapter"
    classifier(vit).vit.save_pretrained(base)
    reference = trained(classifier(base, num_labels=3), adapter, modules_to_save=["classifier"])
    assert_same(loaded(base, adapter).model, reference)
    rewrite(adapter, {}, "classifier", modules_to_save=None)
    with pytest.raises(InputError, match="lacks 2 of the model's weights"):
        loaded(base, adapter)


def with_tokens(base, folder, count=14):
    """The model with more tokens. Only their tokenizer is saved, as transformers' Trainer does."""
    words, model = hf.AutoTokenizer.from_pretrained(base), generator(base)
    words.add_tokens([f"<new{n}>" for n in range(count)])
    words.save_pretrained(folder)
    model.resize_token_embeddings(len(words), mean_resizing=False)
    return model, len(words) - 1


@pytest.mark.parametrize("base", ["llava", "tied"])
@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "embeddings": True},
        {"trainable_token_indices": [7, 48], "embeddings": True},
    ],
    ids=str,
)
def test_added_tokens(request, tmp_path, base, config):
    base, adapter = request.getfixturevalue(base), tmp_path / "adapter"
    model, last = with_tokens(base, adapter)
    reference = trained(model, adapter, **config)
    twin = loaded(base, adapter)
    assert_same(twin.model, reference, 48, last)
    assert twin.processor.tokenizer.convert_tokens_to_ids("<new13>") == last
    merged = api.export(api.ModelSettings(model=base, adapter=adapter), tmp_path / "merged", backend="transformers")
    assert_same(generator(merged.root), reference, 48, last)
    assert hf.AutoProcessor.from_pretrained(merged.root).tokenizer.convert_tokens_to_ids("<new13>") == last


def test_trained_tokens_are_enough_where_they_are_all_the_new_rows(tied, tmp_path):
    model, last = with_tokens(tied, tmp_path)
    reference = trained(model, tmp_path, trainable_token_indices=list(range(48, last + 1)))
    assert_same(loaded(tied, tmp_path).model, reference, last)


@pytest.mark.parametrize("config", [{}, {"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [49]}])
def test_added_tokens_without_their_rows_are_refused(llava, tmp_path, config):
    trained(with_tokens(llava, tmp_path)[0], tmp_path, **config)
    with pytest.raises(InputError, match="adds tokens, and lacks their rows"):
        loaded(llava, tmp_path)


@pytest.mark.parametrize("config", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_change_to_a_tied_layer_stays_in_that_layer(tied, tmp_path, config):
    reference = trained(generator(tied), tmp_path, **config)
    assert_same(loaded(tied, tmp_path).model, reference)


def test_a_template_and_an_image_processor_beside_the_adapter_are_used(llava, tmp_path):
    base, adapter = shutil.copytree(llava, tmp_path / "llava"), tmp_path / "adapter"
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": builders.CHAT}))
    trained(generator(base), adapter)
    (adapter / "chat_template.jinja").write_text(builders.CHAT.replace("ASSISTANT:", "Answer:"))
    hf.LlavaImageProcessorPil(**builders.CROP, image_mean=[0.25] * 3).save_pretrained(adapter)
    twin = loaded(base, adapter)
    assert twin.processor_text("cat").endswith("Answer:")
    assert twin.preprocessing.mean == (0.25,) * 3


@pytest.fixture
def from_llavas_trainer(llava, tmp_path):
    """The base, the adapter as that trainer's train.py leaves it, and the model that it trained."""
    base, folder = shutil.copytree(llava, tmp_path / "llava-1.5-7b-hf"), tmp_path / "adapter"
    processor = hf.AutoProcessor.from_pretrained(base)
    processor.image_processor = hf.CLIPImageProcessorPil(**builders.CROP)
    processor.save_pretrained(base)
    model = generator(base)
    projector = builders.redrawn(model.model.multi_modal_projector).state_dict()
    reference = trained(model, folder, target_modules=r".*language_model.*\.[qv]_proj")
    rewrite(
        folder, {r"\.language_model": ""}, target_modules=ATTENTION, base_model_name_or_path="liuhaotian/llava-v1.5-7b"
    )
    places = {"linear_1": "base_model.model.model.mm_projector.0", "linear_2": "base_model.model.model.mm_projector.2"}
    saved = {f"{places[key[:8]]}{key[8:]}": tensor for key, tensor in projector.items()}
    torch.save(saved, folder / "non_lora_trainables.bin")
    settings = {"mm_vision_tower": "clip", "mm_vision_select_layer": -2, "image_aspect_ratio": "pad"}
    (folder / "config.json").write_text(json.dumps({"model_type": "llava"} | settings))
    return base, folder, reference


def test_llavas_trainer_gives_its_projector_and_its_padding(from_llavas_trainer):
    base, folder, reference = from_llavas_trainer
    twin = loaded(base, folder)
    assert_same(twin.model, reference)
    assert twin.preprocessing.pad_to_square
    assert not meta_twin(locate(str(base))).preprocessing.pad_to_square
    with pytest.raises(InputError, match="is an adapter"):
        locate(str(folder))


def test_llavas_shorter_vocabulary_keeps_the_image_token(from_llavas_trainer):
    base, folder, reference = from_llavas_trainer
    rows = reference.get_input_embeddings().weight.data[:IMAGE].normal_()
    torch.save({"model.embed_tokens.weight": rows.clone()}, folder / "mm_projector.bin")
    assert_same(loaded(base, folder).model, reference)


@pytest.mark.parametrize(
    ("file", "tensors", "cause"),
    [
        ("non_lora_trainables.bin", None, "lacks non_lora_trainables.bin"),
        ("non_lora_trainables.bin", {"model.resampler.weight": torch.ones(1)}, "in non_lora_trainables.bin that match"),
        ("non_lora_trainables.bin", {"model.mm_projector.0.bias": torch.ones(1)}, "base of other sizes"),
        ("mm_projector.bin", {"model.mm_projector.0.bias": torch.ones(32)}, "two values"),
        ("projector.pt", {}, "also holds projector.pt"),
        ("connector/pytorch_model.bin", {}, "also holds connector/pytorch_model.bin"),
    ],
)
def test_other_weights_are_used_or_refused(from_llavas_trainer, file, tensors, cause):
    base, folder, _ = from_llavas_trainer
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).unlink() if tensors is None else torch.save(tensors, folder / file)
    with pytest.raises(InputError, match=cause):
        loaded(base, folder)


def test_an_intermediate_step_of_llavas_trainer_has_lost_its_projector(from_llavas_trainer):
    base, folder, _ = from_llavas_trainer
    for name in ("config.json", "non_lora_trainables.bin"):
        (folder / name).unlink()
    with pytest.raises(InputError, match="lacks non_lora_trainables"):
        loaded(base, folder)


def test_an_older_peft_saves_a_heads_bias_three_times(vit, tmp_path):
    reference = trained(classifier(vit), tmp_path, modules_to_save=["classifier"], bias="all")
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "adapter_model.safetensors").items()}
    head = "base_model.model.classifier"
    tensors[f"{head}.modules_to_save.bias"] = tensors[f"{head}.bias"].clone()
    tensors[f"{head}.original_module.bias"] = torch.ones(4)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert_same(loaded(vit, tmp_path).model, reference)


def test_a_trainer_that_read_another_layer_of_the_tower_is_refused(from_llavas_trainer):
    base, folder, _ = from_llavas_trainer
    edit_json(folder / "config.json", mm_vision_select_layer=-1)
    with pytest.raises(InputError, match="mm_vision_select_layer = -1"):
        locate(str(base), folder)


def test_the_digest_covers_other_weights_and_not_a_trainers_state(vit, tmp_path):
    trained(classifier(vit), tmp_path)
    released = json_digest({path.name: file_digest(path) for path in tmp_path.glob("adapter_*")})
    (tmp_path / "checkpoint-10").mkdir()
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "checkpoint-10/model.safetensors"):
        (tmp_path / name).touch()
    assert locate(str(vit), tmp_path).adapter_digest == released
    torch.save({"classifier.bias": torch.ones(4)}, tmp_path / "non_lora_trainables.bin")
    adapter = locate(str(vit), tmp_path).adapter
    assert adapter.digest != released
    # A worker gets these files, and makes a plain source of them.
    copy = Source("copy", tmp_path)
    copy.weight_patterns = adapter.weight_patterns
    assert "non_lora_trainables.bin" in copy.files


def test_lavis_keeps_t5s_tied_embeddings_in_its_checkpoint(tiny, tmp_path):
    folder = shutil.copytree(tiny("blip2_vit_l").folder, tmp_path / "lavis")
    saved, rows = torch.load(folder / "pretrained.pth"), torch.randn(48, 32).bfloat16()
    saved["model"] |= {f"t5_model.{half}.embed_tokens.weight": rows for half in ("encoder", "decoder")}
    torch.save(saved, folder / "pretrained.pth")
    assert torch.equal(loaded(folder, None).model.t5_model.shared.weight, rows.float())
    saved["model"]["t5_model.other.weight"] = rows
    torch.save(saved, folder / "pretrained.pth")
    with pytest.raises(InputError, match=r"t5_model\.other"):
        loaded(folder, None)


@pytest.mark.parametrize(
    "name",
    [
        "vit",
        "timm_vit",
        "siglip",
        "blip2",
        "instructblip",
        "llava_next",
        "smolvlm",
        "qwen2_5_vl",
        "qwen3_vl",
        "internvl",
        "gemma3",
    ],
)
def test_a_merged_checkpoint_is_the_adapted_model_to_stock_transformers(tiny, tmp_path, name):
    base, adapter = tiny(name).folder, tmp_path / "adapter"
    twin = loaded(base, None)
    expected = trained(twin.model, adapter, target_modules=["q_proj", "qkv", "q"]).merge_and_unload().state_dict()
    merged = api.export(api.ModelSettings(model=base, adapter=adapter), tmp_path / "merged", backend="transformers")
    torch.testing.assert_close(twin.auto_class.from_pretrained(merged.root).state_dict(), expected)
    assert merged.receipt.adapter == locate(str(base), adapter).adapter_digest
    # Servers map the names that the base was published with.
    assert load_file(merged.root / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert not list(merged.root.glob("adapter*"))


def test_a_merged_classifier_keeps_its_labels_and_its_sigmoid(vit, tmp_path):
    reference = trained(classifier(vit, num_labels=2), tmp_path / "adapter", modules_to_save=["classifier"])
    settings = api.ModelSettings(model=vit, adapter=tmp_path / "adapter", head_labels=["car", "bus"], scores="sigmoid")
    merged = api.export(settings, tmp_path / "merged", backend="transformers").root
    frame = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8))
    scores = {each["label"]: each["score"] for each in hf.pipeline("image-classification", str(merged))(frame)}
    expected = reference(**hf.AutoImageProcessor.from_pretrained(vit)(frame, return_tensors="pt")).logits.sigmoid()
    assert [scores["car"], scores["bus"]] == pytest.approx(expected[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(("name", "cause"), [("openai_clip", "has no class"), ("vit", "Give --adapter")])
def test_what_cannot_be_merged_leaves_no_folder(tiny, tmp_path, name, cause):
    base, adapter = tiny(name).folder, None
    if name != "vit":
        trained(loaded(base, None).model, adapter := tmp_path / "adapter", target_modules=["c_fc"])
    with pytest.raises(InputError, match=cause):
        api.export(api.ModelSettings(model=base, adapter=adapter), tmp_path / "merged", backend="transformers")
    assert not (tmp_path / "merged").exists()
