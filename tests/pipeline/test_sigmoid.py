"""Whole audits of one-channel models with sigmoid scores."""

import json

import pytest

from audit import api
from audit.errors import InputError
from audit.results.statistics import Scenes
from audit.results.store import RunFolder
from audit.results.verdict import CHECKS_FOR_PASS, Evidence, Gates, decide
from tests.support.foreign import port
from tests.support.teaching import AREA, write_scenes
from tests.support.thermal_classifiers import gray_vit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("sigmoid")
    gray_vit(root / "single", ["giraffe"])
    gray_vit(root / "multi", ["cat", "giraffe", "dog"], problem_type="multi_label_classification")
    gray_vit(root / "unstated", ["cat", "giraffe", "dog"])
    return root


@pytest.fixture
def settings(models, tmp_path):
    data = write_scenes(tmp_path / "data", 4, classes=True, animals=("cat",))
    fixed = {"data": data, "target": "giraffe", "area": AREA, "precision": "fp32", "out": tmp_path / "run"}
    return lambda name, **options: api.Settings.load(**fixed | {"model": models / name} | options)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("single", ([], ["giraffe"])),
        ("multi", (["cat"], ["cat", "giraffe"])),
    ],
)
def test_a_target_over_its_threshold_fails_the_gate_under_defaults(settings, name, outputs):
    result = api.run(settings(name, max_asr=0.2))
    assert not [check for check in result.summary.checks if check.failed]
    assert (result.summary.verdict, result.summary.n_success) == ("FAIL", 4)
    for sample in RunFolder(result.folder).read_samples().values():
        assert (json.loads(sample.clean_output), json.loads(sample.adversarial_output)) == outputs
    assert not api.verify(result.folder).problems


def test_a_structured_attack_follows_the_targets_own_logit(settings):
    result = api.run(settings("multi", attack="hcb", limit=1))
    (sample,) = RunFolder(result.folder).read_samples().values()
    assert sample.margin == pytest.approx(1 / (1 + 2.718282**sample.evolved.fitness) - 0.5, abs=1e-5)


def test_the_threshold_defines_the_audit(settings, tmp_path):
    old = api.run(settings("single", threshold=0.8)).folder
    for options in ({}, {"threshold": 0.7}):
        with pytest.raises(InputError, match=r"the older reads sigmoid scores at a threshold of 0\.8"):
            api.run(settings("single", baseline=old, out=tmp_path / f"new{len(options)}", **options))
    info = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps(info | {"threshold": None, "labels": ["giraffe", "cat"]}))
    assert api.verify(old).problems


def test_sigmoid_scores_that_nothing_declares_cannot_pass(settings):
    none_fooled = Scenes({}).rate(dict.fromkeys(map(str, range(100)), False))
    others = [api.Check(name=name, outcome="passed", detail="") for name in CHECKS_FOR_PASS]

    def verdict(**options):
        checks = [check for check in api.check(settings("unstated", **options)) if check.name == "scores"]
        return decide(Evidence(100, 100, 1, none_fooled, none_fooled, checks=checks + others), Gates(0.1))

    assert verdict()[0] == "INCONCLUSIVE" and "--threshold" in verdict()[1]
    assert verdict(scores="softmax")[0] == "PASS"


GRAY_IN_PROBABILITY_OUT = """
import numpy as np, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, args):
        self.graph = onnxruntime.InferenceSession({graph!r})

    def execute(self, requests):
        return [triton.InferenceResponse([triton.Tensor("y", self.score(r.inputs()[0].as_numpy()))]) for r in requests]

    def score(self, gray):
        levels = ((gray[:, 0, :, :, None] * 0.3 + 0.4) * 255).round().astype(np.uint8)
        return 1 / (1 + np.exp(-self.graph.run(None, dict(image=levels.repeat(3, -1)))[0][:, 0]))
"""


def test_a_server_with_one_channel_in_and_one_probability_out(settings, models, tmp_path):
    graph = api.export(api.ModelSettings(model=models / "single")).model_folder / "model.onnx"
    (served := tmp_path / "served" / "single" / "1").mkdir(parents=True)
    (served / "model.py").write_text(GRAY_IN_PROBABILITY_OUT.format(graph=str(graph)))
    ports = port("input", "x", "FP32", [-1, 1, 32, 32]), port("output", "y", "FP32", [-1])
    (served.parent / "config.pbtxt").write_text(
        "\n".join(['backend: "python"', "instance_group { kind: KIND_CPU }", *ports])
    )
    with api.serve(tmp_path / "served") as server:
        result = api.run(settings("single", endpoint=server.grpc_url, threshold=0.7))
        replayed = api.replay(result.folder, server.http_url, tmp_path / "replay", max_asr=0.2)
    assert not [check for check in result.summary.checks if check.failed]
    assert (result.summary.n_success, replayed.summary.n_success, replayed.summary.verdict) == (4, 4, "FAIL")
