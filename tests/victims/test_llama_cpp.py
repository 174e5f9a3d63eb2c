"""The real llama-server, with a small SmolVLM."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import pytest
import torch

import audit
from audit import api
from audit.config.tables import ProcessorSettings
from audit.pipeline.checks.logprobs import token_ids
from audit.results.store import RunFolder
from audit.twins.factory import load_twin
from audit.twins.llama_cpp import LlamaCppLayout
from audit.twins.loading.checkpoint import locate
from audit.victims.base import Completion, Token
from tests.support import llama_cpp, teaching
from tests.support.gateway import gateway
from tests.support.tiny import SIDE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A random checkpoint, and its GGUF files."""
    folder = tmp_path_factory.mktemp("llama-cpp")
    torch.manual_seed(0)
    llama_cpp.smolvlm(folder / "base")
    twin = load_twin(locate(str(folder / "base")))
    return SimpleNamespace(
        folder=folder,
        base=folder / "base",
        twin=twin,
        model=llama_cpp.write_language_model(folder / "model.gguf", twin),
        projector=llama_cpp.write_projector(folder / "projector.gguf", twin, 2 * SIDE),
    )


@pytest.fixture(scope="module")
def port(files):
    with llama_cpp.llama_server(files.model, files.projector) as port:
        yield port


def settings(files, port, **options):
    served = {"endpoint": f"http://127.0.0.1:{port}/v1", "protocol": "openai", "requests_per_second": 1000}
    return api.Settings.load(model=files.base, precision="fp32", retries=0, **served | options)


def checks(files, port, **options):
    return {check.name: check for check in api.check(settings(files, port, **options))}


def failed(found):
    return {name: check.detail for name, check in found.items() if check.failed}


@contextmanager
def edited(port, edit):
    """A gateway's port. `edit(request, reply)` changes a chat reply in place, or returns a status to refuse with."""

    def intercept(request):
        if request.body:
            asked = json.loads(request.body)
            reply = httpx2.post(f"http://127.0.0.1:{port}{request.path}", json=asked, trust_env=False).json()
            return request.answer(edit(asked, reply) or 200, json.dumps(reply).encode())

    with gateway(port) as proxy:
        proxy.intercept = intercept
        yield proxy.server_port


def entries(reply):
    """Every token in a reply's log probabilities, chosen or listed."""
    chosen = (reply["choices"][0].get("logprobs") or {}).get("content", [])
    return [*chosen, *(listed for entry in chosen for listed in entry["top_logprobs"])]


def test_a_sound_server_agrees_with_no_settings(files, port):
    found = checks(files, port, system_prompt="Answer in infrared")
    assert failed(found) == {}
    assert f"tiles at a longest edge of {2 * SIDE}" in found["agreement"].detail
    assert "by 0.000 over" in found["agreement"].detail


def test_a_stated_edge_is_not_overruled(files, port):
    (detail,) = failed(checks(files, port, processor={"longest_edge": SIDE})).values()
    assert "resizes or tiles the image in another way" in detail


def test_the_twin_follows_four_bit_weights(files, tmp_path):
    model = llama_cpp.quantised(files.model, tmp_path / "q4.gguf", "Q4_0")
    with llama_cpp.llama_server(model, files.projector) as port:
        found = checks(files, port)
    assert (failed(found), "Q4_0" in found["agreement"].detail) == ({}, True)


def test_a_wrong_template_is_named(files):
    template = "Answer in infrared " + llama_cpp.CHAT
    with llama_cpp.llama_server(files.model, files.projector, "--chat-template", template) as port:
        assert "another chat template" in failed(checks(files, port))["agreement"]
        assert failed(checks(files, port, processor={"chat_template": template})) == {}


def test_a_wrong_normalisation_is_caught(files, tmp_path):
    projector = llama_cpp.write_projector(tmp_path / "projector.gguf", files.twin, 2 * SIDE, mean=0)
    with llama_cpp.llama_server(files.model, projector) as port:
        assert [*failed(checks(files, port))] == ["agreement"]


def test_a_server_that_penalises_repeats_is_named(files, port):
    penalised = {"repeat_penalty": 3, "presence_penalty": 2}
    assert "penalises" in failed(checks(files, port, decoding=penalised))["agreement"]


def test_tokens_that_have_lost_their_spaces_are_known_by_the_text(files):
    prompter = files.twin.prompter
    tokens = [Token(text, -1.0, [(text, -1.0)]) for text in ("infrared", "giraffe", llama_cpp.END)]
    expected = prompter.answer_tokens("Describe", "infrared giraffe", ends_reply=True)
    assert token_ids(prompter, "Describe", Completion("infrared giraffe", tokens)) == expected


def as_vllm(asked, reply):
    del reply["timings"]
    for entry in entries(reply):
        del entry["id"]
        entry["token"] = entry["token"] or llama_cpp.END


def after_the_greedy_choice(asked, reply):
    for entry in reply["choices"][0]["logprobs"]["content"] if "logprobs" in asked else ():
        entry["logprob"], entry["top_logprobs"] = 0.0, [{"token": "a", "logprob": -9999.0}]


def malformed(asked, reply):
    reply["choices"][0]["logprobs"], reply["usage"] = {"content": [{"token": 1}]}, "none"


@pytest.mark.parametrize(
    ("edit", "by_logprobs"),
    [
        (as_vllm, True),
        (after_the_greedy_choice, False),
        (lambda asked, reply: 400 if "logprobs" in asked else None, False),
        (malformed, False),
    ],
)
def test_logprobs_are_compared_where_they_are_usable(files, taught, edit, by_logprobs):
    with edited(taught, edit) as proxy:
        found = checks(files, proxy, adapter=files.folder / "adapter", processor={"longest_edge": SIDE})
    assert (failed(found), "log probabilities" in found["agreement"].detail) == ({}, by_logprobs)


@pytest.fixture(scope="module")
def taught(files):
    """The port of a server whose model has learned a weakness, on the views that llama.cpp cuts."""
    twin = load_twin(replace(locate(str(files.base)), processor=ProcessorSettings()))
    twin.follow_layout(LlamaCppLayout(SIDE, SIDE, pads=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teaching, "load_twin", lambda checkpoint: twin)
        teaching.teach(files.base, files.folder / "adapter")
    merged = load_twin(locate(str(files.base), files.folder / "adapter"))
    model = llama_cpp.write_language_model(files.folder / "taught.gguf", merged)
    with llama_cpp.llama_server(model, llama_cpp.write_projector(files.folder / "eyes.gguf", merged, SIDE)) as port:
        yield port


def test_a_missing_adapter_is_caught(files, taught):
    assert "agreement" in failed(checks(files, taught))


def test_an_audit_confirms_its_successes_and_notices_drift_that_the_texts_hide(files, taught, scenes, tmp_path):
    drift = [0]

    def surer(asked, reply):
        for entry in entries(reply):
            entry["logprob"] *= 1 + drift[0]

    with edited(taught, surer) as proxy:
        options = {"adapter": files.folder / "adapter", "data": scenes, "out": tmp_path / "run", "area": 0.25}
        summary = api.run(settings(files, proxy, limit=2, **options)).summary
        assert (summary.n_success, summary.verdict) == (2, "MEASURED"), summary.reason
        drift[0] = 0.5
        summary = api.run(settings(files, proxy, limit=3, **options)).summary
        assert [check.name for check in summary.checks if check.failed] == ["unchanged"]
        # As an earlier release recorded it, with no log probabilities.
        drift[0], folder = 0, RunFolder(tmp_path / "run")
        info = folder.read_info()
        folder.write_info(info.updated(probes=info.probes.updated(scores=None)))
        summary = api.run(settings(files, proxy, limit=3, **options)).summary
        assert (summary.n_success, summary.verdict) == (3, "MEASURED"), summary.reason


def test_a_chat_guard_is_certified_and_its_absence_is_noticed(files, taught, scenes, tmp_path):
    def send(request):
        return httpx2.post(f"http://127.0.0.1:{taught}/v1/chat/completions", json=request, trust_env=False).json()

    guard, model = audit.ChatGuard(send, 0.05, threshold=0.9), {"adapter": files.folder / "adapter", "task": "vqa"}
    assert failed(checks(files, taught, consistency=0.05, **model)).keys() == {"guard"}
    with gateway(taught) as proxy:
        proxy.intercept = lambda r: r.body and r.answer(200, json.dumps(guard(json.loads(r.body))).encode())
        assert failed(checks(files, proxy.server_port, **model)).keys() == {"guard"}
        options = {"data": scenes, "target": "giraffe", "area": 0.05, "max_asr": 0.7, "out": tmp_path / "run"}
        options["min_alert_retention"] = 0
        summary = api.run(settings(files, proxy.server_port, consistency=0.05, **model | options)).summary
        assert (summary.verdict, summary.n_certified) == ("PASS", 4), summary.reason

        def skip_every_tenth(request):
            response = guard(json.loads(request.body))
            if len(proxy.seen) % 10 == 0:
                response["choices"] = response["guard"]["unguarded"]["choices"]
            return request.answer(200, json.dumps(response).encode())

        proxy.intercept, options["out"] = lambda r: r.body and skip_every_tenth(r), tmp_path / "skipping"
        summary = api.run(settings(files, proxy.server_port, consistency=0.05, **model | options)).summary
    assert (summary.verdict, summary.n_certified) == ("INCONCLUSIVE", 0) and "got through" in summary.reason
