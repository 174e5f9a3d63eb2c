"""KServe v2 as MLServer speaks it: JSON tensors, metadata that may be empty, and versions that are not numbers."""

import numpy as np
import pytest

from audit import api
from audit.tasks.base import Query
from tests.support.contexts import make_context, served
from tests.support.gateway import gateway
from tests.support.mlserver import mlserver, write_documented, write_model

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), dtype=np.uint8)
FLOATS = {"name": "x", "datatype": "FP32", "shape": [-1, 3, 32, 32]}
FRAME = {"name": "frame", "datatype": "UINT8", "shape": [-1, 32, 32, 3]}
SCORES = {"name": "scores", "datatype": "FP32", "shape": [-1, 4]}
TALKER = {"image": "picture", "prompt": "question", "max_tokens": "limit"}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    root, vit = tmp_path_factory.mktemp("mlserver"), api.export(tiny("vit").settings).model_folder
    write_documented(root / "served", vit)
    write_model(root, "stated", "Floats", vit, inputs=[FLOATS], outputs=[SCORES], versions=["onnxruntime/1.23"])
    for name in ("Floats", "Unnormalised", "Gray", "Named", "Files"):
        write_model(root, name.lower(), name, vit)
    write_model(root, "talker", "Talker", api.export(tiny("llava").settings).model_folder)
    for name, versions in (("releases", ["v1.9", "v1.10"]), ("stages", ["canary", "prod"])):
        for version, kind in zip(versions, ["Unnormalised", "Floats"], strict=True):
            write_model(root, name, kind, vit, version)
    # Nine of the images, as floats, are over this.
    with mlserver(root, grpc_max_message_length=60_000) as urls:
        yield urls


@pytest.fixture(params=["http", "grpc"])
def url(server, request):
    return getattr(server, request.param)


@pytest.fixture(scope="module")
def twin(tiny):
    return make_context(tiny("vit"), exported=False).twin


def failures(model, url, name, **options):
    return [c.name for c in api.check(model.run_settings(endpoint=url, served_model=name, **options)) if c.failed]


def test_the_documented_model_is_audited_and_replayed(tiny, url, scenes, tmp_path):
    result = api.run(tiny("vit").run_settings(endpoint=url, served_model="thermal", data=scenes, out=tmp_path / "run"))
    assert (result.summary.n_success, result.summary.verdict) == (4, "MEASURED"), result.summary.reason
    assert "(thermal, version v1.2.0)" in result.verdict_line
    assert api.verify(result.folder).problems == []
    assert api.replay(result.folder, out=tmp_path / "replay").summary.n_success == 4


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("stated", {}),
        ("floats", {}),
        ("files", {}),
        ("named", {"image": "frame"}),
        ("named", {"inputs": [FRAME]}),
        ("named", {"inputs": [FRAME], "outputs": [SCORES]}),
        ("unnormalised", {"mean": [0, 0, 0], "std": [1, 1, 1]}),
    ],
)
def test_tensors_are_stated_declared_or_found(url, twin, name, tensors):
    with served(url, name, twin, tensors=tensors) as victim:
        np.testing.assert_allclose(victim.ask(IMAGES, Query()), twin.ask(IMAGES, Query()), atol=1e-3)


def test_a_model_of_one_channel_is_found_too(server, twin):
    gray = IMAGES[..., :1].repeat(3, -1)
    with served(server.http, "gray", twin) as victim:
        np.testing.assert_allclose(victim.ask(gray, Query()), twin.ask(gray, Query()), atol=1e-3)


def test_a_form_that_is_taken_but_wrong_fails_the_checks(tiny, server):
    assert "agreement" in failures(tiny("vit"), server.http, "unnormalised")


def test_where_no_form_is_taken_the_error_says_what_to_declare(url, twin):
    with pytest.raises(api.InputError, match=r"took none of pixel_values \(FP32 \[1, 3, 32, 32\]\).*inputs = \["):
        served(url, "named", twin)


def test_a_generator_needs_only_the_names_of_its_inputs(tiny, url):
    with pytest.raises(api.InputError, match=r'image = "...", prompt = "..."'):
        failures(tiny("llava"), url, "talker")
    assert failures(tiny("llava"), url, "talker", tensors=TALKER) == []


def test_a_version_may_be_a_name(url, twin):
    for name, given, expected in [
        ("releases", None, "v1.10"),
        ("stages", "prod", "prod"),
        ("stated", None, "unstated"),
    ]:
        with served(url, name, twin, served_version=given) as victim:
            assert victim.identity.version == expected
            np.testing.assert_allclose(victim.ask(IMAGES[:1], Query()), twin.ask(IMAGES[:1], Query()), atol=1e-3)
    with pytest.raises(api.InputError, match=r"versions canary, prod\. Choose one with --served-version"):
        served(url, "stages")
    with pytest.raises(api.InputError, match="version v2 not found"):
        served(url, "releases", served_version="v2")


@pytest.mark.parametrize("hides_metadata", [False, True])
def test_binary_tensors_are_tried_only_where_the_server_does_not_say(server, twin, hides_metadata):
    with gateway(server.http_port) as proxy:
        proxy.intercept = lambda request: hides_metadata and request.path == "/v2" and request.answer(404)
        with served(proxy.url, "stated", twin) as victim:
            assert len(victim.ask(IMAGES, Query())) == len(victim.ask(IMAGES, Query())) == 9
    in_json = [headers["content-type"] == "application/json" for _, path, headers in proxy.seen if "infer" in path]
    assert in_json == [False] * hides_metadata + [True, True]


def test_the_models_are_listed(url):
    found = api.discover(url)
    assert {"thermal (version v1.2.0)", "stages (version canary, prod)", "floats"} <= set(map(str, found.models))
    assert (found.settings, "--served-model" in found.lacking) == ({"endpoint": url, "protocol": "triton"}, True)
