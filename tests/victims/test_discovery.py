"""Finding the protocol and the model. Triton is real. The chat lists are as each server's source writes them."""

import json
import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager

import pytest

from audit import api
from audit.results.store import RunFolder
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

HUB_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"


def vllm(name, root=None, parent=None):
    return {"id": name, "object": "model", "owned_by": "vllm", "root": root or name, "parent": parent}


def llama_cpp(name, *aliases):
    return {"id": name, "object": "model", "owned_by": "llamacpp", "aliases": aliases}


def cached(name):
    return {"id": name, "object": "model", "owned_by": name.split("/")[0], "status": {"value": "unloaded"}}


BASE, NIGHT, DAY = vllm(HUB_ID), vllm("night", "/loras/ir-v3", HUB_ID), vllm("day", "/loras/rgb", HUB_ID)


@contextmanager
def chat_server(cards, takes=None, key=None, needs_image=False):
    """It answers under the names in `takes`, or under any. As llama.cpp does, it lists its models without the key."""

    def answer(request):
        if request.path == "/v1/models" and cards is not None:
            return request.answer(200, json.dumps({"data": cards}).encode())
        if key and request.headers["authorization"] != f"Bearer {key}":
            return request.answer(401, f"Invalid API Key {request.headers['authorization']}".encode())
        name = request.body and request.path == "/v1/chat/completions" and json.loads(request.body).get("model")
        if not name:
            return request.answer(404)
        # As `transformers serve` fails on a model that it cannot load.
        if (takes is not None and name not in takes) or (needs_image and b"image_url" not in request.body):
            return request.answer(500, b"Internal Server Error")
        return request.answer(200, json.dumps({"model": name}).encode())

    with gateway(None) as server:
        server.intercept = answer
        yield server.url


@pytest.mark.parametrize(
    ("cards", "options", "served", "model"),
    [
        ([BASE], {}, HUB_ID, "smolvlm"),
        ([vllm("prod", "acme/thermal-7b"), vllm("alias", "acme/thermal-7b")], {}, "prod", "acme/thermal-7b"),
        ([vllm("smolvlm", "/models/tuned")], {}, "smolvlm", None),
        ([llama_cpp("SmolVLM-256M-Instruct-Q4_K_M.gguf")], {}, "SmolVLM-256M-Instruct-Q4_K_M.gguf", "smolvlm"),
        ([llama_cpp("models/x.gguf", "ir")], {"served_model": "ir"}, "ir", None),
        ([llama_cpp("x.gguf")], {"model": "smolvlm"}, "x.gguf", "smolvlm"),
        ([vllm("other/model"), BASE], {"model": "smolvlm"}, HUB_ID, "smolvlm"),
        ([vllm("other/model"), vllm("prod", HUB_ID)], {"model": "smolvlm"}, "prod", "smolvlm"),
        ([vllm("other/model"), BASE], {}, None, None),
        ([BASE, NIGHT], {}, None, None),
        ([BASE, NIGHT], {"model": "smolvlm"}, HUB_ID, "smolvlm"),
        ([BASE, NIGHT], {"adapter": "lora"}, "night", "smolvlm"),
        ([BASE, NIGHT, DAY], {"model": "smolvlm", "adapter": "my/ir-v3"}, "night", "smolvlm"),
        ([BASE, NIGHT, DAY], {"model": HUB_ID, "adapter": "lora"}, None, HUB_ID),
        ([BASE, NIGHT], {"model": HUB_ID, "adapter": "SmolVLM-256M-Instruct"}, "night", HUB_ID),
        ([BASE, NIGHT, DAY], {"model": HUB_ID, "decoding": {"lora_name": "day"}}, "day", HUB_ID),
        ([{"id": HUB_ID}, {"id": "night"}], {"model": HUB_ID, "adapter": "night"}, "night", HUB_ID),
        ([cached(HUB_ID)], {"model": "/my/tuned"}, "/my/tuned", "/my/tuned"),
        ([], {"model": "smolvlm"}, HUB_ID, "smolvlm"),
        (None, {"model": "smolvlm", "protocol": "openai"}, HUB_ID, "smolvlm"),
    ],
)
def test_a_chat_servers_model_is_picked_only_where_one_fits(cards, options, served, model):
    with chat_server(cards, takes=[HUB_ID, "/my/tuned"]) as url:
        found = api.discover(url, **options)
    expected = {"endpoint": url, "protocol": "openai", "served_model": served, "model": model}
    assert found.settings == tomllib.loads(found.toml) == {key: value for key, value in expected.items() if value}
    assert bool(found.lacking) == (not served or not model)


@pytest.mark.parametrize(
    ("cards", "options", "cause"),
    [
        ([BASE, NIGHT], {"served_model": "nihgt"}, rf"does not serve 'nihgt'.*{HUB_ID}, night \(a LoRA of"),
        ([llama_cpp("x.gguf")], {"served_model": "y"}, "does not serve 'y'.*It serves: x.gguf"),
        ([BASE, NIGHT], {"served_model": HUB_ID, "adapter": "ir-v3"}, "is the base model.*--served-model night"),
        ([BASE, NIGHT], {"served_model": HUB_ID, "decoding": {"lora_name": "night"}}, "ignores `lora_name`"),
        ([BASE], {"decoding": {"lora_name": "night"}}, "does not serve 'night'"),
        ([BASE], {"protocol": "triton"}, "speaks a chat API, not --protocol triton"),
        (None, {}, "Neither KServe v2 nor a list of chat models"),
    ],
)
def test_a_server_that_would_answer_with_another_model_is_refused(cards, options, cause):
    with chat_server(cards) as url, pytest.raises(api.InputError, match=cause):
        api.discover(url, **options)


@pytest.mark.parametrize("cards", [[cached(HUB_ID)], [], None])
def test_a_name_outside_a_partial_list_is_tried(cards):
    with chat_server(cards, takes=["/my/tuned"], needs_image=True) as url:
        assert api.discover(url, protocol="openai", served_model="/my/tuned").settings["served_model"] == "/my/tuned"
        with pytest.raises(api.InputError, match="does not serve '/my/typo': HTTP 500"):
            api.discover(url, protocol="openai", served_model="/my/typo")


def test_a_lora_is_not_checked_against_its_base():
    with chat_server([BASE, NIGHT]) as url:
        assert "Give its folder as --adapter" in api.discover(url, served_model="night").lacking


def test_a_servers_names_stay_text():
    name = 'x"\nmodel = "evil\x1b[2J'
    with chat_server([llama_cpp(name)]) as url:
        toml = api.discover(url).toml
    assert (tomllib.loads(toml)["served_model"], "model" in tomllib.loads(toml), "\x1b" in toml) == (name, False, False)


@pytest.mark.parametrize(("token", "cause"), [("", "wants a key: set AUDIT_TOKEN"), ("wrong-key", "does not accept")])
@pytest.mark.parametrize("protocol", [None, "openai"])
def test_a_wrong_key_is_named_though_the_list_is_public(monkeypatch, token, cause, protocol):
    with chat_server([llama_cpp("x.gguf")], key="right-key") as url:
        monkeypatch.setenv("AUDIT_TOKEN", token)
        with pytest.raises(api.InputError, match=cause) as caught:
            api.discover(url, protocol=protocol)
        assert "wrong-key" not in str(caught.value)
        monkeypatch.setenv("AUDIT_TOKEN", "right-key")
        assert api.discover(url, protocol=protocol).settings["served_model"] == "x.gguf"


def test_wrong_input_is_named_before_torch_is_imported(vit_server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        http, grpc, nothing = vit_server.http_port, vit_server.grpc_port, closed.getsockname()[1]
        cases = [
            ({"endpoint": f"http://127.0.0.1:{nothing}"}, "Nothing listens there"),
            ({"endpoint": f"grpc://127.0.0.1:{nothing}"}, "Nothing listens there"),
            ({"endpoint": f"http://127.0.0.1:{grpc}"}, f"give --endpoint {vit_server.grpc_url}"),
            ({"endpoint": f"grpc://127.0.0.1:{http}"}, f"give --endpoint {vit_server.http_url}"),
            ({"endpoint": f"https://127.0.0.1:{http}"}, "whether it uses TLS"),
            ({"endpoint": f"{vit_server.http_url}/v2"}, "it ends before /v2"),
            ({"endpoint": vit_server.http_url, "protocol": "openai"}, "speaks KServe v2"),
            ({"endpoint": vit_server.grpc_url, "served_model": "vti"}, "It serves: vit (version 1)."),
        ]
        script = (
            "import json, sys\nfrom audit import api\nfor options in json.loads(sys.argv[1]):\n"
            "  try: api.run(api.Settings.load(model='smolvlm', **options))\n"
            "  except api.InputError as error: print(error)\n"
            "assert 'torch' not in sys.modules"
        )
        given = json.dumps([options for options, _ in cases])
        done = subprocess.run([sys.executable, "-c", script, given], capture_output=True, text=True, check=True)
    for line, (_, cause) in zip(done.stdout.splitlines(), cases, strict=True):
        assert cause in line


def test_the_only_model_needs_no_name_and_is_kept_on_resuming(tiny, vit_server, scenes, tmp_path):
    renamed = tmp_path / "another-name"
    renamed.symlink_to(tiny("vit").folder)
    with gateway(vit_server.http_port) as proxy:
        options = {"model": renamed, "endpoint": proxy.url, "data": scenes, "out": tmp_path / "run"}
        result = api.run(tiny("vit").run_settings(limit=2, **options))
        assert RunFolder(result.folder).read_info().settings.served_model == "vit"
        index = json.dumps([{"name": name, "version": "1", "state": "READY"} for name in ("vit", "new")]).encode()
        proxy.intercept = lambda request: request.path.endswith("index") and request.answer(200, index)
        assert api.run(tiny("vit").run_settings(limit=4, **options)).summary.n_success == 4
        with pytest.raises(api.InputError, match=r"Cannot tell which model.*new \(version 1\), vit"):
            api.run(tiny("vit").run_settings(**options | {"out": tmp_path / "other"}))


@pytest.mark.parametrize("status", [403, 404])
def test_a_gateway_may_pass_on_only_the_models_own_routes(tiny, vit_server, status):
    with gateway(vit_server.http_port) as proxy:
        proxy.intercept = lambda request: not request.path.startswith("/v2/models/vit") and request.answer(status)
        assert not any(check.failed for check in api.check(tiny("vit").run_settings(endpoint=proxy.url)))


def test_tritons_vllm_backend_is_told_from_its_other_models(foreign):
    protocols = {name: api.discover(foreign.server.http_url, served_model=name).settings for name in ("vllm", "talker")}
    assert {name: found["protocol"] for name, found in protocols.items()} == {"vllm": "generate", "talker": "triton"}
