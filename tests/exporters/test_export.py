import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from safetensors.torch import load_file, save_file
from tritonclient.grpc import model_config_pb2

from audit import api
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from audit.twins.loading.placement import Placement
from exporters import export as exporting
from exporters import making
from model_repo.runtime import Runtime
from tests.support import teaching
from tests.support.decoding import assert_cache_stays_on

pytestmark = pytest.mark.slow

ANSWER_ALONE = """
import sys
sys.modules.update(audit=None, torch=None, transformers=None)
import pathlib, numpy, model_repo.runtime
request = dict(prompt=numpy.array([b"Describe the image"], object), max_new_tokens=numpy.array([5]))
request["image"] = numpy.full((1, 32, 32, 3), 35, numpy.uint8)
print(model_repo.runtime.Runtime(pathlib.Path()).infer(request, "text")[0].decode())
print(pathlib.Path(model_repo.__path__[0]).absolute())
"""


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "exports"


def test_exports_are_cached_by_content_and_a_damaged_one_is_made_again(tiny, tmp_path, fresh_cache):
    folder = shutil.copytree(tiny("resnet").folder, tmp_path / "a" / "resnet")
    first = api.export(api.ModelSettings(model=folder))
    weights = first.model_folder / "model.onnx.data"
    content, written = weights.read_bytes(), weights.stat().st_mtime_ns
    assert api.export(api.ModelSettings(model=tiny("resnet").folder)).root == first.root
    assert weights.stat().st_mtime_ns == written

    weights.write_bytes(content[:-1] + b"?")
    assert api.export(api.ModelSettings(model=folder)).root == first.root
    assert weights.read_bytes() == content

    config = folder / "preprocessor_config.json"
    config.write_text(config.read_text().replace("0.5", "0.4"))
    assert api.export(api.ModelSettings(model=folder)).root != first.root


def test_an_export_that_differs_from_pytorch_fails_and_leaves_nothing(tiny, fresh_cache, monkeypatch):
    graphs_of = making.graphs_of

    def mirrored(twin):
        (spec,) = graphs_of(twin)
        return [replace(spec, function=lambda image: spec.function(image.flip(2)))]

    monkeypatch.setattr(making, "graphs_of", mirrored)
    with pytest.raises(api.AuditError, match="differ from PyTorch"):
        api.export(tiny("resnet").settings)
    assert not [path for path in fresh_cache.iterdir() if path.is_dir()]


def test_a_decoder_that_is_wrong_only_after_its_first_step_is_caught(tiny, monkeypatch):
    from exporters.parity import check_parity, take_reference
    from model_repo.generator import Generator

    model, decode = tiny("llava"), Generator._decode
    reference = take_reference(load_twin(locate(str(model.folder), model.adapter)))

    def forgetful(self, embeds, last, past, context):
        arrays = [tensor.numpy() if isinstance(tensor, onnxruntime.OrtValue) else tensor for tensor in past]
        return decode(self, embeds, last, [-9 * array for array in arrays], context)

    folder = api.export(model.settings).model_folder
    monkeypatch.setattr(Generator, "_decode", forgetful)
    with pytest.raises(api.AuditError, match="The export decodes"):
        check_parity(folder, reference, "fp32")


def test_a_repository_is_portable(tiny, tmp_path):
    exported = api.export(tiny("llava").settings, tmp_path / "repository")
    graphs = {path.name: onnx.load(path, load_external_data=False) for path in exported.model_folder.glob("*.onnx")}
    assert set(graphs) == {"vision.onnx", "embedding.onnx", "decoder.onnx"}
    for graph in graphs.values():
        assert (graph.ir_version, [(o.domain, o.version) for o in graph.opset_import]) == (10, [("", 20)])
        assert b"site-packages" not in graph.SerializeToString()
    assert "'numpy<2'" in (exported.root / "Dockerfile").read_text()
    files = [path.read_bytes() for path in exported.root.rglob("*") if path.is_file()]
    for folder in (os.environ["AUDIT_CACHE"], tiny("llava").folder, Path(api.__file__).parents[2], sys.prefix):
        assert not any(os.fsencode(folder) in content for content in files)
    # It answers from its own files, with none of our installed packages and no torch.
    answer = subprocess.run(
        [sys.executable, "-B", "-c", ANSWER_ALONE], cwd=exported.model_folder, capture_output=True, text=True
    )
    assert answer.stdout.split("\n")[:2] == ["a cat", str(exported.model_folder / "model_repo")], answer.stderr
    with pytest.raises(api.InputError, match="not empty"):
        api.export(tiny("llava").settings, exported.root)


@pytest.mark.parametrize("name", ["llava", "blip2"])
def test_half_precision_graphs_give_the_same_replies(tiny, name):
    model = tiny(name)
    half = api.export(model.settings.model_copy(update={"precision": "fp16"}))
    decoder = onnx.load(half.model_folder / "decoder.onnx", load_external_data=False)
    assert decoder.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    images = np.stack([teaching.scene(np.random.default_rng(0), animal, 32, 32) for animal in ("cat", "dog")])
    request = {"image": images, "prompt": np.array([b"Describe the image"], object), "max_new_tokens": np.array([5])}
    assert Runtime(half.model_folder).infer(request, "text").tolist() == [b"a cat", b"a dog"]


def test_the_cache_is_not_copied_between_steps(tiny, monkeypatch):
    assert_cache_stays_on("cpu", Runtime(api.export(tiny("llava").settings).model_folder), monkeypatch)


def test_a_model_that_overflows_in_fp16_is_exported_in_fp32_unless_fp16_was_asked_for(
    tiny, tmp_path, fresh_cache, monkeypatch
):
    folder = shutil.copytree(tiny("vit").folder, tmp_path / "vit")
    weights = load_file(folder / "model.safetensors")
    weights["classifier.bias"][0] = 1e5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    # As for a large model on a GPU.
    monkeypatch.setattr(exporting, "export_placement", lambda *_, **__: Placement("cpu", "fp16"))
    assert api.export(api.ModelSettings(model=folder)).receipt.precision == "fp32"

    monkeypatch.setattr(making, "_write", lambda *_: pytest.fail("exported again"))
    assert api.export(api.ModelSettings(model=folder)).receipt.precision == "fp32"
    with pytest.raises(api.AuditError, match=r"differ from PyTorch.*--precision fp32"):
        api.export(api.ModelSettings(model=folder, precision="fp16"))


def test_a_classifier_for_the_native_backend(tiny, tmp_path):
    root = api.export(tiny("vit").settings, tmp_path / "native", backend="onnxruntime").root
    config = text_format.Parse((root / "vit" / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    session = onnxruntime.InferenceSession(root / "vit" / "1" / "model.onnx" / "model.onnx")
    assert config.backend == "onnxruntime"
    for declared, actual in zip(
        [*config.input, *config.output], session.get_inputs() + session.get_outputs(), strict=True
    ):
        assert (declared.name, list(declared.dims)) == (actual.name, [-1, *actual.shape[1:]])
    with pytest.raises(api.InputError, match="single graph"):
        api.export(tiny("llava").settings, tmp_path / "other", backend="onnxruntime")


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="needs the CPU build")
def test_cuda_that_is_asked_for_and_not_used_is_an_error(tiny, monkeypatch):
    from model_repo import graphs

    path = api.export(tiny("vit").settings).model_folder / "model.onnx"
    with pytest.raises(RuntimeError, match="Install onnxruntime-gpu"):
        graphs.Graph(path, "cuda")
    # The GPU build lists CUDA even without a driver, and then falls back to the CPU.
    monkeypatch.setattr(graphs, "_providers", lambda device: ["CPUExecutionProvider"])
    with pytest.raises(RuntimeError, match="could not use it"):
        graphs.Graph(path, "cuda")
