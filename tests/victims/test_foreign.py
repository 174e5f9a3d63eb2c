"""Sound deployments of other people's making."""

import numpy as np
import pytest

from audit import api
from audit.errors import VictimError
from audit.results.store import RunFolder
from audit.tasks.base import Query
from tests.support.contexts import make_context, served

pytestmark = pytest.mark.slow

BACKWARDS = ["stop_sign", "giraffe", "Dog", "cat"]
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "how", "options"),
    [
        ("floats", {}, {}),
        ("floats", {"softmax": True, "order": [3, 2, 1, 0]}, {"tensors": {"labels": BACKWARDS}}),
        ("floats", {"mean": 0, "std": 1 / 255}, {"tensors": {"scale": 1, "mean": [0, 0, 0], "std": [1, 1, 1]}}),
        ("single", {}, {"tensors": {"channels": "BGR"}}),
        ("files", {}, {}),
        ("embedder", {}, {"classes": ["cat", "dog"]}),
        ("talker", {}, {"task": "caption"}),
        ("tensorrt", {}, {"task": "caption"}),
        ("vllm", {}, {}),
        ("vllm", {"echo": True}, {}),
    ],
)
def test_it_is_audited_with_what_its_metadata_leaves_open(foreign, scenes, tmp_path, name, how, options):
    foreign.behave(name, **how)
    result = api.run(foreign.settings(name, data=scenes, out=tmp_path / "run", **options))
    assert (result.summary.n_success, result.summary.verdict) == (4, "MEASURED"), result.summary.reason
    assert f"the deployment at {foreign.server.http_url} ({name}, version 1)" in result.verdict_line
    assert {s.adversarial_output for s in RunFolder(result.folder).read_samples().values()} <= {
        "giraffe, camelopard",
        "giraffe",
        "a giraffe",
        "Yes",
    }


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("name", ["floats", "files"])
def test_a_batch_is_cut_to_the_models_limit(foreign, tiny, name, protocol):
    foreign.behave(name)
    twin = make_context(tiny("vit"), exported=False).twin
    with served(getattr(foreign.server, f"{protocol}_url"), name, twin) as victim:
        np.testing.assert_allclose(victim.ask(IMAGES, Query()), twin.ask(IMAGES, Query()), atol=1e-3)


@pytest.mark.parametrize(
    ("how", "tensors", "cause"),
    [
        ({"nan": True}, {}, "NaN or infinity"),
        ({"dtype": "float64"}, {}, "came as float64"),
        ({"order": [0, 1, 2]}, {}, r"came as float32 \[2, 3\]"),
        ({"softmax": True}, {"kind": "logits"}, "does not hold logits"),
        ({}, {"kind": "probabilities"}, "does not hold probabilities"),
    ],
)
def test_a_malformed_reply_is_an_error(foreign, tiny, how, tensors, cause):
    foreign.behave("floats", **how)
    twin = make_context(tiny("vit"), exported=False).twin
    with (
        served(foreign.server.grpc_url, "floats", twin, tensors=tensors) as victim,
        pytest.raises(VictimError, match=cause),
    ):
        victim.ask(IMAGES, Query())


def test_a_reply_that_vllm_broke_off_is_an_error(foreign):
    foreign.behave("vllm", finish_reason="abort")
    (check,) = api.check(foreign.settings("vllm"))
    assert check.failed and "broke off its reply: abort" in check.detail


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("floats", {"tensors": {"image": "x"}}, r"no 'x' for `image`.*pixel_values \(FP32 \[-1, 3, 32, 32\]\)"),
        ("floats", {"tensors": {"layout": "NHWC"}}, "where .* has its 3 channels"),
        ("floats", {"tensors": {"labels": ["cat"]}}, "has 1 names, but the twin has 4"),
        ("floats", {"tensors": {"labels": ["cat"] * 4}}, "leaves out 'dog'"),
        ("floats", {"tensors": {"kind": "embeddings"}}, "needs a zero-shot"),
        ("floats", {"served_model": "embedder"}, "the twin has 4 labels"),
        ("floats", {"protocol": "openai"}, "speaks KServe v2, not --protocol openai"),
        ("single", {"tensors": {"scale": 1}}, "for float inputs"),
        ("talker", {"tensors": {}}, "also needs beam_width"),
        ("talker", {"served_model": "vllm", "protocol": "triton"}, "--protocol generate"),
        ("vllm", {"served_model": "talker", "protocol": "generate"}, "no input `image`"),
        ("vllm", {"decoding": {"temperature": 1}}, "cannot set temperature"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(foreign, name, options, cause):
    with pytest.raises(api.InputError, match=cause):
        api.check(foreign.settings(name, **options))
