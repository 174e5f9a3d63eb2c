"""Whole operations on the GPU, on small models."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from audit import api
from audit.attacks.fast.attack import FastAttack
from audit.data.frames import read_frame
from audit.pipeline import models
from audit.results.store import RunFolder
from audit.twins.loading import placement
from audit.twins.registry import FAMILIES
from model_repo.runtime import Runtime
from tests.support import diffusion
from tests.support.contexts import make_context, make_trials
from tests.support.decoding import assert_cache_stays_on
from tests.support.listeners import StopsTraining
from tests.support.teaching import write_scenes
from tests.support.tiny import BUILDERS


@pytest.fixture
def audit(tiny, scenes, gpu, tmp_path, any_runtime):
    def run(name, **options):
        defaults = {"data": scenes, "limit": 2, "device": gpu, "precision": "auto", "out": tmp_path / "run"}
        return api.run(tiny(name).run_settings(**defaults | options))

    return run


def assert_fooled(result):
    assert [check.detail for check in result.summary.checks if check.failed] == []
    assert (result.summary.n_success, result.summary.verdict, api.verify(result.folder).problems) == (2, "MEASURED", [])


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family_is_exported_in_fp16_and_audited(audit, gpu, name, monkeypatch, tmp_path):
    """As a large model is by default: the twin in bf16, and its export in fp16."""
    monkeypatch.setattr(placement, "HALF_EXPORT_ABOVE", 0)
    monkeypatch.setenv("AUDIT_CACHE", str(tmp_path / "cache"))
    classes = {"classes": ["cat", "dog"]} if "clip" in name or name in ("siglip", "dual_encoder") else {}
    assert_fooled(audit(name, **classes))
    (export,) = (path for path in (tmp_path / "cache" / "exports").iterdir() if path.is_dir())
    receipt = json.loads((export / "export.json").read_text())
    assert (receipt["device"], receipt["precision"]) == ("cuda", "fp16")
    for path in export.rglob("*"):
        assert not path.is_file() or path.suffix == ".py" or gpu.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit", {"attack": "infrapatch"}),
        ("resnet", {"attack": "infrapatch", "precision": "fp16"}),
        ("llava", {"attack": "infrapatch", "precision": "fp16", "task": "caption"}),
        ("qwen2_5_vl", {"precision": "fp16", "task": "caption"}),
        ("blip2", {"precision": "fp32"}),
    ],
)
def test_other_attacks_tasks_and_precisions(audit, name, options):
    assert_fooled(audit(name, **options))


@pytest.mark.parametrize("name", ["vit", "llava"])
def test_the_consistency_check_is_attacked(audit, name):
    summary = audit(name, consistency=0.01, limit=1).summary
    assert (summary.n_error, {"agreement", "gradient"} & {c.name for c in summary.checks if c.failed}) == (0, set())


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize("name", ["llava", "blip2", "qwen2_5_vl"])
def test_an_export_keeps_its_cache_on_the_gpu(tiny, gpu, name, monkeypatch):
    exported = api.export(tiny(name).settings.model_copy(update={"device": gpu, "precision": "fp16"}))
    assert_cache_stays_on("cuda", Runtime(exported.model_folder), monkeypatch)


def test_transformers_judges_on_the_same_gpu(audit, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llava", replace(FAMILIES["llava"], exports=False))
    result = audit("llava")
    assert_fooled(result)
    assert RunFolder(result.folder).read_info().victim.kind == "transformers"


def test_the_command_picks_the_gpu_by_itself(tiny, scenes, tmp_path):
    model = tiny("vit")
    options = {"model": model.folder, "adapter": model.adapter, "data": scenes, "area": 0.2, "out": tmp_path / "run"}
    command = [sys.executable, "-m", "audit", "run", *(f"--{name}={value}" for name, value in options.items())]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (done.returncode, "in bf16 on cuda" in done.stdout) == (0, True), done.stdout
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["n_success"] == 4


def test_a_twin_that_disagrees_in_half_precision_is_loaded_again_in_fp32(audit, monkeypatch):
    load, loaded = models.load_twin, []

    def coarse(checkpoint, device, precision):
        twin = load(checkpoint, device, precision)
        loaded.append(precision)
        if precision != "fp32":
            twin.std *= 3
        return twin

    monkeypatch.setattr(models, "load_twin", coarse)
    assert_fooled(audit("vit"))
    assert loaded == ["bf16", "fp32"]


def test_a_run_gives_its_memory_back(audit, gpu, monkeypatch):
    load = models.load_twin

    def heavy(*arguments):
        twin = load(*arguments)
        twin.register_buffer("ballast", torch.empty(2**30, dtype=torch.uint8, device=gpu))
        # As hooks and recomputation do.
        twin.cycle = [twin]
        return twin

    monkeypatch.setattr(models, "load_twin", heavy)
    assert_fooled(audit("llava"))
    assert torch.cuda.max_memory_reserved(gpu) > 2**30 > torch.cuda.memory_reserved(gpu)


def test_the_batch_backs_off_when_memory_really_runs_out(tiny, gpu):
    context = make_context(tiny("vit"), exported=False, device=gpu, precision="bf16")
    trials, sizes, scores = make_trials(context, 16), [], context.twin.scores

    def hungry(images, query):
        sizes.append(len(images))
        torch.empty(len(images) * 2**28, dtype=torch.uint8, device=gpu)
        return scores(images, query)

    context.twin.scores = hungry
    placement.release_memory()
    room = torch.cuda.memory_reserved(gpu) + 5 * 2**28
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info(gpu)[1], gpu)
    try:
        done = list(FastAttack(context).run(trials))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)
    assert [(trial.error, trial.last.reading.hit) for trial in done] == [(None, True)] * 16
    assert max(sizes) == 16 and 4 in sizes


@pytest.fixture
def adapt(tiny, gpu, tmp_path):
    data = write_scenes(tmp_path / "data", 20, classes=True)

    def train(name, out="lora", listener=None, **options):
        defaults = {"data": data, "device": gpu, "learning_rate": 0.01, "batch_size": 4, "epochs": 3}
        return api.adapt(api.AdaptSettings(model=tiny(name).folder, out=tmp_path / out, **defaults | options), listener)

    return train


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family_is_adapted(adapt, name):
    training = adapt(name, limit=10)
    assert training.recipe["precision"] == "bf16"
    assert training.losses[-1] < training.losses[0]


@pytest.mark.parametrize(("name", "precision"), [("vit", "fp16"), ("llava", "fp16"), ("clip", "bf16")])
def test_hardening_resumes(adapt, name, precision, tmp_path, monkeypatch):
    monkeypatch.setattr("audit.adapt.progress.SAVE_EVERY", 0)
    options = {"precision": precision, "patch_area": 0.1, "consistency": 0.02}
    whole = adapt(name, "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        adapt(name, listener=StopsTraining("Epoch 2/3, batch 2"), **options)
    assert adapt(name, **options).losses == pytest.approx(whole.losses, rel=0.02)
    assert whole.losses[-1] < whole.losses[0]
    first, second = (load_file(tmp_path / out / "adapter_model.safetensors") for out in ("whole", "lora"))
    print("largest difference", max(float((first[key] - second[key]).abs().max()) for key in first))
    torch.testing.assert_close(first, second, atol=0.01, rtol=0)


def test_translation_gives_the_pictures_of_the_cpu(gpu, tmp_path):
    diffusion.write_diffv2ir(tmp_path / "model.ckpt")
    diffusion.write_captioner(tmp_path / "blip")
    diffusion.write_segmenter(tmp_path / "sam")
    files = {"checkpoint": tmp_path / "model.ckpt", "captioner": tmp_path / "blip", "segmenter": tmp_path / "sam"}
    photos = write_scenes(tmp_path / "photos", 1)

    def picture(device, precision):
        out = tmp_path / f"{device[:4]}-{precision}"
        settings = {"data": photos, "out": out, "steps": 2, "resolution": 64, "device": device, "precision": precision}
        return read_frame(api.translate(api.TranslateSettings(**settings, **files)).data / "000.png").astype(float)

    exact = picture("cpu", "fp32")
    differences = {precision: np.abs(picture(gpu, precision) - exact).mean() for precision in ("fp32", "fp16", "bf16")}
    assert differences["fp32"] < 0.1 and max(differences.values()) < 0.2 * exact.std(), differences
