"""The paper's ten at their published sizes, on the meta device."""

import json
from pkgutil import resolve_name

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models

from audit.twins.decoders import CausalDecoder
from audit.twins.factory import meta_twin
from audit.twins.families.openflamingo import joined_weights
from audit.twins.loading.checkpoint import Checkpoint, locate
from audit.twins.loading.placement import GB, twin_bytes
from audit.twins.loading.sources import Source
from audit.twins.loading.weights import assign_strictly
from audit.twins.recompute import recompute_activations
from audit.twins.registry import MODELS
from model_repo.tiling import TileLayout
from tests.support import published

pytestmark = pytest.mark.slow

FLAN_T5_XL = {"model_type": "t5", "vocab_size": 32128, "d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32}
FLAN_T5_XL |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
MPT_1B = {"d_model": 2048, "n_heads": 16, "n_layers": 24, "mlp_ratio": 4, "alibi_bias_max": 8, "max_seq_len": 2048}
STOCK = {
    "blip2": lambda: hf.Blip2Config(text_config=FLAN_T5_XL),
    "instructblip": lambda: hf.InstructBlipConfig(text_config=FLAN_T5_XL, qformer_config={"vocab_size": 30523}),
    "llava15": lambda: hf.LlavaConfig(text_config={"model_type": "llama", "vocab_size": 32064}),
    "llava16": lambda: hf.LlavaNextConfig(text_config={"model_type": "mistral", "vocab_size": 32064}),
}
PAPER = [*STOCK, "blip2-vit-l", "openflamingo", *(name for name in MODELS if MODELS[name].family == "open-clip")]


@pytest.fixture
def build(tmp_path):
    def on_meta(name):
        named, language = MODELS[name], tmp_path / "language"
        language.mkdir()
        if name in STOCK:
            STOCK[name]().save_pretrained(tmp_path)
        (language / "config.json").write_text(json.dumps(MPT_1B if name == "openflamingo" else FLAN_T5_XL))
        Tokenizer(models.WordLevel({str(n): n for n in range(50277)}, "0")).save(str(language / "tokenizer.json"))
        parts = {"language": Source("language", language)}
        checkpoint = Checkpoint(name, named.family, named.config, Source(name, tmp_path), parts, None)
        with torch.device("meta"):
            return resolve_name(checkpoint.family.twin).build_model(checkpoint), checkpoint

    return on_meta


def empty(keys):
    return {key: torch.empty(shape, device="meta") for key, shape in keys.items()}


@pytest.mark.parametrize("name", PAPER)
def test_it_builds_at_the_listed_size(build, name):
    assert len(PAPER) == 10
    model, _ = build(name)
    # transformers builds T5 with a tied head, and unties it only on loading a checkpoint that has its own.
    t5_head = FLAN_T5_XL["vocab_size"] * FLAN_T5_XL["d_model"] * ("blip" in name)
    size = sum(parameter.numel() for parameter in model.parameters()) + t5_head
    assert size == pytest.approx(MODELS[name].parameters, rel=0.005)


@pytest.mark.parametrize(
    ("name", "quick"), [("clip-vit-l14", True), ("metaclip-vit-l14", True), ("openclip-vit-b16", False)]
)
def test_the_activation_is_the_one_the_weights_were_trained_with(build, name, quick):
    twin = meta_twin(build(name)[1])
    assert any(type(module).__name__ == "QuickGELU" for module in twin.modules()) == quick
    assert (twin.preprocessing.shortest_edge, twin.preprocessing.size) == (224, (224, 224))


def test_openflamingo_has_the_published_keys_and_shapes(build):
    model, _ = build("openflamingo")
    clip = {f"visual.{key}": shape for key, shape in published.clip_tower().items()}
    tensors = joined_weights(model, empty(clip), empty(published.mpt()), empty(published.flamingo()))
    assert {key: t.shape for key, t in tensors.items()} == {key: t.shape for key, t in model.state_dict().items()}


def test_blip2_vit_l_has_the_published_keys_and_shapes(build):
    model, _ = build("blip2-vit-l")
    del model.t5_model
    tensors = model.from_lavis(empty(published.clip_tower()), empty(published.lavis_blip2()))
    assign_strictly(model, tensors, torch.float32, "meta")
    assert len(model.visual_encoder.transformer.resblocks) == 23


def test_a_step_of_the_largest_model_keeps_what_fits_a_24_gb_card(build, tiny):
    """Counts the tensors that autograd keeps, for LLaVA-1.6 on its largest grid."""
    model = build("llava16")[0].to(torch.bfloat16).requires_grad_(False).eval()
    twin = meta_twin(locate(str(tiny("llava_next").folder)))
    twin.model, twin.decoder, twin.dtype = model, CausalDecoder(model), torch.bfloat16
    recompute_activations(twin)
    weights, kept = {parameter.untyped_storage()._cdata for parameter in model.parameters()}, {}

    def count(tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            kept[storage._cdata] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        views = twin.encode_views(torch.empty(5, 3, 336, 336, dtype=twin.dtype, device="meta", requires_grad=True))
        features = views.flatten(0, 1)[None, TileLayout((672, 672), (672, 672), (672, 672), 336).token_order(577)]
        # Without a mask the library reads the positions, which have no values on this device.
        mask = torch.ones(1, 1, 2928, 2928, dtype=torch.bool, device="meta")
        logits = twin.decoder.run(features, twin.ids([0, 1]), None, attention_mask=mask)[0]
    size = MODELS["llava16"].parameters
    assert features.shape[1] == 2928
    assert logits.requires_grad
    assert 2 * size + sum(kept.values()) < 24 * GB
    assert 2 * size + sum(kept.values()) < twin_bytes(size, "bf16")
