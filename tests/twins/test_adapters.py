import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from audit.errors import InputError
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate


@pytest.fixture
def edited(tiny, tmp_path):
    """Loads LLaVA with an edited copy of its adapter."""

    def load(tensors=lambda weights: weights, base=None, **config):
        folder = shutil.copytree(tiny("llava").adapter, tmp_path / "adapter", dirs_exist_ok=True)
        weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
        save_file(tensors({key: tensor.clone() for key, tensor in load_file(weights).items()}), weights)
        settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
        return load_twin(locate(str(base or tiny("llava").folder), folder))

    return load


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target_modules": ["nothing"]}, "matches nothing"),
        (
            {"tensors": lambda w: {key.replace("model.model", "model.other"): t for key, t in w.items()}},
            "match nothing",
        ),
        ({"tensors": lambda w: dict(list(w.items())[1:])}, "partly missing: it lacks 1 of"),
        ({"tensors": lambda w: {key: torch.cat([t, t]) for key, t in w.items()}}, "base of other sizes"),
        ({"tensors": lambda w: {key: t * ("lora_B" not in key) for key, t in w.items()}}, "changes nothing"),
        ({"tensors": lambda w: {key: t / 0 for key, t in w.items()}}, "NaN or infinity"),
        ({"base_model_name_or_path": "someone/another-model"}, "was made for someone/another-model"),
        ({"peft_type": "IA3"}, "not a peft LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_an_error(edited, changes, cause):
    with pytest.raises(InputError, match=cause):
        edited(**changes)


def test_the_base_is_known_by_content_where_it_is_at_hand(edited, tiny, tmp_path):
    copy = shutil.copytree(tiny("llava").folder, tmp_path / "renamed")
    assert edited(base=copy).checkpoint.adapter_digest
    weights = {key: tensor + 1 for key, tensor in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(InputError, match="was made for"):
        edited(base=copy)


@pytest.mark.parametrize("stated", ["someone/llava", "D:\\models\\LLaVA\\", "/x/models--someone--llava/snapshots/1a2b"])
def test_the_base_is_known_by_name_where_it_is_not(edited, stated):
    assert edited(base_model_name_or_path=stated).checkpoint.adapter_digest


def test_an_adapter_on_open_clips_fused_attention_is_merged(tiny, tmp_path):
    folder = str(tiny("openai_clip").folder)
    before = load_twin(locate(folder)).model.state_dict()
    config = LoraConfig(target_modules=[], target_parameters=["attn.in_proj_weight"], init_lora_weights=False)
    get_peft_model(load_twin(locate(folder)).model, config).save_pretrained(tmp_path)
    after = load_twin(locate(folder, tmp_path)).model.state_dict()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if key.endswith("attn.in_proj_weight")}
