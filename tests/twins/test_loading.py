import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from audit import api
from audit.errors import InputError
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from audit.twins.loading.placement import GB, Placement, check_fits, export_placement
from audit.twins.loading.sources import WebSource
from tests.support import teaching
from tests.support.tiny import BUILDERS


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny(name).folder, tmp_path / name)


def test_a_missing_weight_is_not_made_up(copy_of):
    path = copy_of("vit") / "model.safetensors"
    save_file({key: t.clone() for key, t in load_file(path).items() if "classifier" not in key}, path)
    with pytest.raises(InputError, match=r"lacks 2 of the model's weights, such as classifier\.bias"):
        load_twin(locate(str(path.parent)))


@pytest.mark.parametrize(("name", "file"), [("openflamingo", "checkpoint.pt"), ("blip2_vit_l", "pretrained.pth")])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.popitem(), "are missing"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "belong to no part"),
        (lambda tensors: tensors.update({next(iter(tensors)): torch.zeros(1)}), "wrong shape"),
        (lambda tensors: tensors.update(code=Path("anything")), "not unpickled"),
    ],
)
def test_published_layouts_load_strictly_and_safely(copy_of, name, file, edit, cause):
    path = copy_of(name) / file
    content = torch.load(path)
    edit(*content.values())
    torch.save(content, path)
    with pytest.raises(InputError, match=cause):
        load_twin(locate(str(path.parent)))


def test_a_processor_that_we_cannot_follow_is_refused(copy_of):
    config = copy_of("vit") / "preprocessor_config.json"
    config.write_text(config.read_text().replace('"do_rescale": true', '"do_rescale": false'))
    with pytest.raises(InputError, match="image processor does more"):
        load_twin(locate(str(config.parent)))


def test_a_publishers_files_are_fetched_once(tiny):
    folder = tiny("blip2_vit_l").folder
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever).start()
        sources = [WebSource(f"http://127.0.0.1:{site.server_port}", ["clip_vit_L.pth"]) for _ in range(2)]
        for source in sources:
            source.weight_patterns = ["*.pth"]
        try:
            (path,) = sources[0].weights
        finally:
            site.shutdown()
    assert sources[1].weights == [path]
    assert path.read_bytes() == (folder / "clip_vit_L.pth").read_bytes()


def gradient(twin):
    image = twin.to_images(twin.preprocessing.canvas(teaching.scene(np.random.default_rng(0), "cat"))[None])
    image.requires_grad_()
    query = teaching.queries(twin)[0]
    if query.prompt:
        loss = twin.answer_nll(twin.image_features(image, query.prompt), query.prompt, [[4, 9]])[0]
    else:
        loss = twin.scores(image, query).logits[:, 2]
    return torch.autograd.grad(loss.sum(), image)[0].flatten()


@pytest.mark.parametrize("name", BUILDERS)
def test_half_precision_twins_give_nearly_the_same_gradient(tiny, name):
    checkpoint = locate(str(tiny(name).folder))
    full, half = load_twin(checkpoint), load_twin(checkpoint, precision="bf16")
    assert half.dtype == torch.bfloat16
    assert torch.cosine_similarity(gradient(full), gradient(half), dim=0) > 0.9


def test_a_model_that_cannot_fit_is_refused_with_what_would(monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (24 * GB, 24 * GB))
    card = Placement("cuda", "bf16")
    check_fits("llava16", 7.57e9, card, None)
    with pytest.raises(InputError, match=r"on cuda, and 24 GB is free\. What would fit: a remote --endpoint \(22 GB\)"):
        check_fits("llava16", 7.57e9, card, Placement("cuda", "fp32"))


@pytest.mark.parametrize(
    ("providers", "precision", "parameters", "expected"),
    [
        (["CUDAExecutionProvider"], "auto", 7e9, Placement("cuda", "fp16")),
        (["CUDAExecutionProvider"], "bf16", 7e9, Placement("cuda", "fp16")),
        (["CUDAExecutionProvider"], "fp32", 7e9, Placement("cuda", "fp32")),
        (["CUDAExecutionProvider"], "auto", 3e8, Placement("cuda", "fp32")),
        ([], "auto", 7e9, Placement("cpu", "fp32")),
    ],
)
def test_a_large_model_is_exported_in_fp16_for_a_gpu(monkeypatch, providers, precision, parameters, expected):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    assert export_placement("auto", precision, parameters) == expected


def test_memory_is_checked_before_any_weights_are_read(copy_of, monkeypatch, tmp_path):
    folder = copy_of("llava")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=GB))
    with pytest.raises(InputError, match="needs about"):
        api.run(api.Settings(model=folder, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()
