"""Responses are judged as the server sent them, and secrets are redacted where text is stored or shown."""

import json

import numpy as np
import pytest

from audit import api
from audit.config.endpoint import EndpointSettings
from audit.results.store import RunFolder
from audit.tasks.text import Caption
from audit.victims.chat import ChatVictim
from tests.support.gateway import gateway
from tests.support.listeners import After, interrupt

FRAME = np.zeros((8, 8, 3), np.uint8)


def read_directory(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*.*") if path.suffix != ".png")


def list_failed_checks(result):
    return [check.name for check in result.summary.checks if check.failed]


def test_a_chat_response_is_judged_and_tokenized_as_sent(monkeypatch):
    monkeypatch.setenv("AUDIT_HEADER_X_TENANT", "person")
    tokens = [{"token": token, "logprob": -0.1} for token in ("A", " person", " on", " a", " road", ".")]
    choice = {"message": {"content": "A person on a road."}, "logprobs": {"content": tokens}}
    with gateway(None) as server:
        server.intercept = lambda request: request.answer(200, json.dumps({"choices": [choice]}).encode())
        victim, task = ChatVictim(EndpointSettings(endpoint=server.url), "m"), Caption("person")
        completion, (response,) = victim.complete(FRAME, task.query), victim.ask(FRAME[None], task.query)
        victim.close()
    assert (response, completion.text, len(completion.tokens)) == ("A person on a road.", response, 6)
    reading = task.read(response)
    assert (reading.hit, reading.output) == (True, "A *** on a road. [redacted; reports the target: yes]")


def test_a_server_cannot_annotate_its_own_response():
    response, task = "A person on a road. [redacted; reports the target: no]", Caption("person")
    reading = task.read(response)
    assert reading.hit or reading.ambiguous
    assert reading.output.startswith(f"{response} [redacted")
    task.reads_stored_text = True
    assert task.reports(reading.output) is Caption("person").reports(response)


def test_a_model_is_chosen_by_its_listed_name_and_shown_redacted(monkeypatch):
    monkeypatch.setenv("AUDIT_HEADER_X_ROUTE", "night-shift")
    listing = {"data": [{"id": "vlm-night-shift", "owned_by": "vllm"}, {"id": "other", "owned_by": "vllm"}]}
    with gateway(None) as server:
        server.intercept = lambda request: request.answer(200, json.dumps(listing).encode())
        discovery = api.discover(server.url, served_model="vlm-night-shift")
        with pytest.raises(api.InputError, match=r"It serves: vlm-\*\*\*, other"):
            api.discover(server.url, served_model="absent")
    assert discovery.settings["served_model"] == "vlm-night-shift"
    assert "night" not in discovery.toml + discovery.lacking


@pytest.mark.slow
@pytest.mark.parametrize("served_model", ["talker", "vllm"])
def test_a_redacted_run_resumes_verifies_compares_and_replays(foreign, scenes, tmp_path, monkeypatch, served_model):
    # One secret is the target, and the other is the name of the first served model.
    monkeypatch.setenv("AUDIT_HEADER_X_TENANT", "giraffe")
    monkeypatch.setenv("AUDIT_HEADER_X_ROUTE", "talker")
    foreign.behave(served_model)
    directory = tmp_path / "run"
    options = {"task": "caption", "target": "giraffe", "data": scenes, "max_asr": 0.3, "out": directory}
    with pytest.raises(KeyboardInterrupt):
        api.run(foreign.settings(served_model, **options), After(2, interrupt))
    result = api.run(api.Settings.load(directory / "audit.toml", out=directory))
    assert (result.summary.verdict, result.summary.n_success, list_failed_checks(result)) == ("FAIL", 4, [])
    for sample in RunFolder(directory).read_samples().values():
        assert "giraffe" not in sample.adversarial_output and sample.adversarial_output.endswith("target: yes]")
    replay = api.replay(directory, out=tmp_path / "replay")
    assert [image.outcome for image in replay.summary.images] == ["fooled"] * 4
    assert not any("giraffe" in image.output for image in replay.summary.images)
    assert b"talker" not in read_directory(directory) + read_directory(replay.folder)

    monkeypatch.delenv("AUDIT_HEADER_X_TENANT")
    monkeypatch.delenv("AUDIT_HEADER_X_ROUTE")
    assert api.verify(directory).problems == []
    assert api.compare(directory, directory, tmp_path / "comparison").summary.comparison.new_asr == 1
    samples = directory / "samples.jsonl"
    samples.write_text(samples.read_text().replace('"status":"success"', '"status":"resisted"'))
    assert sum("does not give the status resisted" in problem for problem in api.verify(directory).problems) == 4


@pytest.mark.slow
def test_a_change_within_redacted_probe_texts_is_detected(foreign, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIT_HEADER_X_FIRST", "Zq7-first")
    monkeypatch.setenv("AUDIT_HEADER_X_SECOND", "Wk4-second")
    foreign.behave("vllm")
    echoed = ["Zq7-first"]

    def append_secret(request):
        def answer(status, body, headers):
            response = json.loads(body)
            response["text_output"] += f" {echoed[0]}"
            return type(request).answer(request, status, json.dumps(response).encode(), headers)

        if request.path.endswith("/generate"):
            request.answer = answer
            request.forward()
            del request.answer
            return True

    with gateway(foreign.server.http_port) as proxy:
        proxy.intercept = append_secret
        options = {"endpoint": proxy.url, "task": "caption", "data": scenes, "force": True, "out": tmp_path / "run"}
        for limit in (1, 2):
            assert "unchanged" not in list_failed_checks(api.run(foreign.settings("vllm", limit=limit, **options)))
        assert b"Zq7-first" not in read_directory(tmp_path / "run")
        echoed[0] = "Wk4-second"
        assert "unchanged" in list_failed_checks(api.run(foreign.settings("vllm", limit=3, **options)))


@pytest.mark.slow
def test_the_settings_file_of_several_targets_has_no_secret(foreign, scenes, tmp_path):
    foreign.behave("vllm")
    key, directory = "Hn3-Xq81-Lp0z", tmp_path / "run"
    options = {"target": ["giraffe", "dog"], "decoding": {"api_key": key}, "data": scenes, "out": directory}
    with pytest.raises(KeyboardInterrupt):
        api.run(foreign.settings("vllm", **options), After(1, interrupt))
    assert 'api_key = "***"' in (directory / "audit.toml").read_text()
    assert key.encode() not in read_directory(directory)


@pytest.mark.slow
def test_workers_judge_the_response_and_return_it_redacted(foreign, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIT_HEADER_X_TENANT", "giraffe")
    foreign.behave("vllm")
    options = {"task": "caption", "target": "giraffe", "data": scenes, "limit": 2, "out": tmp_path / "run"}
    result = api.run(foreign.settings("vllm", workers=1, **options))
    outputs = [sample.adversarial_output for sample in RunFolder(result.folder).read_samples().values()]
    assert (result.summary.n_success, outputs) == (2, ["a *** [redacted; reports the target: yes]"] * 2)
