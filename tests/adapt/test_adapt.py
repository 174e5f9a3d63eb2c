"""On small random models, which have to learn that dark scenes are cats and light ones dogs."""

import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageClassification

from audit import api
from audit.adapt.examples import list_examples, read_examples
from audit.adapt.objectives import CrossEntropy
from audit.adapt.trainer import PatchAugmentation
from audit.results.store import RunFolder
from audit.tasks.base import Query
from audit.threat import Threat
from audit.twins.factory import load_twin, meta_twin
from audit.twins.loading.checkpoint import locate
from model_repo.guard import GuardRule
from tests.support.listeners import StopsTraining
from tests.support.synthetic import STORED_RUN, sample, summary_of
from tests.support.teaching import write_scenes
from tests.support.tiny import BUILDERS

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    return write_scenes(tmp_path / "data", 20, classes=True)


@pytest.fixture
def adapt(tiny, data, tmp_path):
    def train(name="vit", listener=None, **options):
        defaults = {"model": tiny(name).folder, "data": data, "out": tmp_path / "lora", "precision": "fp32"}
        settings = api.AdaptSettings.load(**defaults | {"learning_rate": 0.01, "batch_size": 4} | options)
        return api.adapt(settings, listener)

    return train


def swap_classes(data):
    for old, new in (("cat", "was-cat"), ("dog", "cat"), ("was-cat", "dog")):
        (data / old).rename(data / new)


def write_manifest(data, column, value):
    rows = [f"{path},{path.parent.name},{value(n, path)}" for n, path in enumerate(sorted(data.glob("*/*")))]
    (manifest := data.with_suffix(".csv")).write_text("\n".join([f"file,label,{column}", *rows]))
    return manifest


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family_trains_its_image_side_and_loads_again(adapt, tiny, tmp_path, name):
    training = adapt(name, epochs=2, limit=10)
    assert training.losses[1] < training.losses[0]
    before, after = (load_twin(locate(str(tiny(name).folder), a)).model.state_dict() for a in (None, tmp_path / "lora"))
    # The first layer of the tower. Qwen's is a 3-D convolution, which gets no LoRA.
    first = next(key for key, weight in before.items() if weight.ndim == 4 or "visual.blocks.0.attn.qkv.w" in key)
    assert not torch.equal(before[first], after[first])
    fused = [key for key in before if key.startswith("visual.") and key.endswith(("in_proj_weight", "qkv.weight"))]
    assert bool(fused) == (name in ("openai_clip", "eva_clip"))
    for key in fused:
        assert all(change.abs().max() > 1e-4 for change in (after[key] - before[key]).chunk(3))


@pytest.mark.parametrize(
    ("name", "objective"), [("vit", "cross-entropy"), ("clip", "InfoNCE"), ("llava", "next-token prediction")]
)
def test_held_out_accuracy_rises(adapt, data, tmp_path, name, objective):
    if adapt(name, epochs=1, out=tmp_path / "first").before.right == 4:
        swap_classes(data)
    training = adapt(name, epochs=8)
    assert (training.objective, training.after.right, training.after.total) == (objective, 4, 4)
    assert training.before.right < 4
    assert all(str(part) in (tmp_path / "lora" / "README.md").read_text() for part in (training.before, training.after))


@pytest.mark.parametrize("name", ["clip", "blip2"])
def test_captions_are_learned(adapt, data, name):
    manifest = write_manifest(
        data, "caption", lambda _, path: {"cat": "stop sign", "dog": "a giraffe"}[path.parent.name]
    )
    training = adapt(name, data=manifest, epochs=8)
    assert (training.classes, training.after.right) == ([], 4)
    assert training.losses[-1] < 0.7 * training.losses[0]


def test_stock_peft_loads_it_and_a_seed_repeats_it(adapt, tiny, tmp_path):
    adapt(), adapt(out=tmp_path / "again")
    weights = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("lora", "again")]
    assert weights[0] == weights[1]
    stock = PeftModel.from_pretrained(
        AutoModelForImageClassification.from_pretrained(tiny("vit").folder), tmp_path / "lora"
    )
    twin, images = load_twin(locate(str(tiny("vit").folder), tmp_path / "lora")), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(stock(twin.normalise(images)).logits, twin.logits(images), atol=1e-4, rtol=0)
    assert str(tmp_path) not in "".join(path.read_text() for path in (tmp_path / "lora").glob("*.[jm]*"))


def test_a_new_head_is_trained_exported_and_audited_on_unseen_images(adapt, tiny, data, tmp_path):
    (data / "cat").rename(data / "cold_spot")
    with pytest.raises(api.InputError, match="--new-head"):
        adapt("timm_vit")
    training = adapt("timm_vit", new_head=True, precision="bf16", patch_area=0.1)
    assert (training.before, training.after.right, training.classes) == (None, 4, ["cold spot", "dog"])
    Image.open(data / "dog" / "001.png").save(data / "dog" / "copy-1.bmp")
    Image.open(data / "dog" / "003.png").save(data / "dog" / "copy-3.bmp")
    Image.open(data / "dog" / "005.png").save(data / "dog" / "copy-5.bmp")

    def audit(out, **options):
        model = {"model": tiny("timm_vit").folder, "adapter": tmp_path / "lora", "precision": "fp32"}
        return api.run(
            api.Settings(**model, data=data, target="dog", attack="center-gray", out=tmp_path / out, **options)
        )

    everything, unseen = audit("all"), audit("unseen", unseen=True)
    assert (everything.summary.n_trained_on, unseen.summary.n_trained_on, unseen.summary.n_total) == (19, 0, 4)
    assert "trained on 19 of these images" in everything.report.read_text()
    samples = RunFolder(unseen.folder).read_samples().values()
    assert {sample.clean_output for sample in samples} == {"cold spot", "dog"}
    assert not any("copy" in sample.source for sample in samples)


def test_groups_stay_on_one_side_and_every_class_on_both(tiny, data, tmp_path):
    manifest = write_manifest(data, "group", lambda n, _: f"video {n // 2}")
    preprocessing = meta_twin(locate(str(tiny("vit").folder))).preprocessing
    for seed in range(5):
        settings = api.AdaptSettings(model="any", data=manifest, out=tmp_path, seed=seed)
        examples = read_examples(settings, list_examples(settings, False, print), False, preprocessing, print)
        assert not {item.group for item in examples.training} & {item.group for item in examples.held_out}
        assert Counter(item.label for item in examples.held_out) == {"cat": 2, "dog": 2}


def test_images_given_as_held_out_are_never_trained_on(adapt, data, tmp_path):
    held_out = shutil.copytree(data, tmp_path / "held", ignore=shutil.ignore_patterns("01*"))
    training = adapt(held_out=held_out, epochs=1)
    assert (len(training.images), training.after.total) == (10, 10)


def test_training_patches_are_gray_squares_that_raise_the_loss(tiny):
    twin, images = load_twin(locate(str(tiny("vit").folder))), torch.rand(16, 3, 32, 32)

    def loss(images, rows):
        return -twin.scores(images, Query()).logits.log_softmax(1)[:, 0].mean()

    patched, unguided = (
        PatchAugmentation(Threat(0.1), np.random.default_rng(0))(images, guide)
        for guide in (loss, lambda *_: torch.zeros(()))
    )
    changed = (patched != images).any(1)
    assert set(changed.sum((1, 2)).tolist()) == {0, 100}
    assert (patched[:, 0] == patched[:, 2])[changed].all()
    assert loss(patched, None) > loss(unguided, None) + 0.01


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        (lambda data: shutil.rmtree(data / "dog"), {}, "one class"),
        (lambda data: (data / "cat" / "000.png").rename(data / "loose.png"), {}, "loose.png has nothing to learn"),
        (lambda data: (data.parent / "lora" / "kept").mkdir(parents=True), {}, "not empty"),
        (None, {"limit": 2}, "0 to hold out"),
        (None, {"prompt": "Hello"}, "prompt does not apply"),
        (None, {"epochs": 0}, "epochs should be"),
    ],
)
def test_bad_input_is_named(adapt, data, damage, options, cause):
    if damage:
        damage(data)
    with pytest.raises(api.InputError, match=cause):
        adapt(**options)


def test_training_that_diverges_leaves_no_adapter(adapt, tmp_path):
    with pytest.raises(api.AuditError, match="not finite"):
        adapt(learning_rate=1e30)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_training_for_a_consistency_check_shows_its_masks(adapt, monkeypatch):
    seen, loss = [], CrossEntropy.loss
    monkeypatch.setattr(
        CrossEntropy, "loss", lambda self, images, *rest: seen.extend(images) or loss(self, images, *rest)
    )
    adapt(consistency=0.05)
    gray = [(image == 128 / 255).all(0).numpy() for image in seen]
    # The masks lie on the 48 x 40 frames. Resizing blurs their edges.
    views = GuardRule(0.05, 0.5).views(np.zeros((40, 48), np.uint8))
    masks = [np.zeros((32, 32), bool), *(np.array(Image.fromarray(view).resize((32, 32), 2)) == 128 for view in views)]
    shown = {next(n for n in range(9, -1, -1) if each[masks[n]].all()) for each in gray}
    assert shown == set(range(10))


@pytest.mark.parametrize("training", ["same", "alike"])
def test_a_run_on_training_images_cannot_pass(training):
    samples = [sample(number, "resisted") for number in range(40)]
    assert summary_of(samples, max_asr=0.1).verdict == "PASS"
    summary = summary_of([*samples, sample(40, "resisted", training=training)], max_asr=0.1)
    assert (summary.verdict, "--unseen" in summary.reason) == ("INCONCLUSIVE", True)


def test_a_stored_adapter_still_opens(tiny, tmp_path):
    base = shutil.copytree(tiny("resnet").folder, tmp_path / "resnet")
    twin = load_twin(locate(str(base), STORED_RUN.with_name("adapter-format-1")))
    assert twin.labels == ["cat", "dog"]


class Said(api.Listener):
    def __init__(self):
        self.text = ""

    def say(self, message):
        self.text += message


def files_of(folder):
    """But for peft's config, which lists the layers in the order of a set."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "adapter_config.json"}


@pytest.fixture
def stop(adapt, monkeypatch):
    monkeypatch.setattr("audit.adapt.progress.SAVE_EVERY", 0)

    def train(at="Epoch 2/3, batch 2", **options):
        with pytest.raises(KeyboardInterrupt):
            adapt(listener=StopsTraining(at), **options)

    return train


@pytest.mark.parametrize(
    ("options", "at", "batches"),
    [
        ({"new_head": True, "patch_area": 0.1, "consistency": 0.02}, "Epoch 2/3, batch 2", 6),
        ({"name": "llava", "precision": "fp16"}, "Epoch 1/3, batch 4", 4),
        ({"name": "clip"}, "Measuring", 12),
    ],
)
def test_a_stopped_training_goes_on_to_the_same_adapter(adapt, stop, tmp_path, options, at, batches):
    adapt(out=tmp_path / "whole", **options)
    stop(at, **options)
    assert not (tmp_path / "lora").exists()
    adapt(listener=(said := Said()), **options)
    assert f"Resuming after {batches} of 12 batches." in said.text
    assert files_of(tmp_path / "lora") == files_of(tmp_path / "whole")
    assert not (tmp_path / "lora.partial").exists()


def test_a_killed_command_goes_on_to_the_same_adapter(adapt, tiny, data, tmp_path):
    options = {"model": tiny("vit").folder, "data": data, "out": tmp_path / "lora", "precision": "fp32", "epochs": 20}
    code = "import audit.adapt.progress as p, audit.cli.main as m; p.SAVE_EVERY = 0.1; m.main()"
    arguments = [f"--{name}={value}" for name, value in options.items()] + ["--learning-rate=0.01", "--batch-size=4"]
    with subprocess.Popen([sys.executable, "-c", code, "adapt", *arguments], stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"Epoch 10/20" in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    adapt(listener=(said := Said()), **options)
    adapt(**options | {"out": tmp_path / "whole"})
    assert "Resuming" in said.text
    assert files_of(tmp_path / "lora") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("change", ["seed", "labels"])
def test_the_progress_of_another_training_is_not_used(adapt, stop, data, change):
    stop()
    if change == "labels":
        swap_classes(data)
    adapt(listener=(said := Said()), seed=int(change == "seed"))
    assert "starts afresh" in said.text and "Resuming" not in said.text


def test_damaged_progress_is_refused(adapt, stop, tmp_path):
    stop()
    (path,) = (tmp_path / "lora.partial").glob("*.pt")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(api.InputError, match=r"Cannot resume from .* Delete it"):
        adapt()


def test_another_folder_of_that_name_is_left_alone(adapt, tmp_path):
    (tmp_path / "lora.partial").mkdir()
    (tmp_path / "lora.partial" / "README.txt").write_text("mine")
    with pytest.raises(api.InputError, match="holds other files"):
        adapt()
    assert (tmp_path / "lora.partial" / "README.txt").read_text() == "mine"


def test_boxes_give_the_classes_and_frames_without_any_are_left_out(adapt, data):
    for path in sorted(data.glob("*/*.png")):
        (folder := data / "images").mkdir(exist_ok=True)
        path.rename(folder / path.name)
        (folder / f"{path.stem}.txt").write_text(f"{int(path.parent.name == 'dog')} 0.5 0.5 0.5 0.5")
    (folder / "000.txt").write_text("")
    (data / "data.yaml").write_text("names: [cat, dog]")
    training = adapt(listener=(said := Said()), new_head=True, epochs=1)
    assert (training.classes, "Left out 1 image with no box" in said.text) == (["cat", "dog"], True)
