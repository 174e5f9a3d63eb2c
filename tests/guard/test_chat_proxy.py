"""The proxy from docs/guard.md, between the OpenAI client and an upstream server that caches images as vLLM does."""

import json
import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import fastapi
import httpx2
import numpy as np
import openai
import pytest
import uvicorn

import audit
from tests.guard.test_chat import endpoint, image_part, request
from tests.support.gateway import gateway

PATCHED_IMAGE = image_part(np.pad(np.full((5, 5), 255, np.uint8), (0, 35)))
VETO = "[look here: 0, 0, 19, 19]"
USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}


@contextmanager
def serve_app(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def upstream():
    requests, image_cache = [], {}

    def complete(handler):
        requests.append(json.loads(handler.body))
        body = json.loads(handler.body)
        part = body["messages"][0]["content"][0]
        if key := part.get("uuid") or part["image_url"].get("content_hash"):
            part["image_url"] = image_cache.setdefault(key, part["image_url"])
        return handler.answer(200, json.dumps(endpoint(body) | {"usage": USAGE}).encode())

    with gateway(None) as server:
        server.intercept = complete
        guard = audit.ChatGuard(lambda body: httpx2.post(server.url, json=body, trust_env=False).json())
        yield SimpleNamespace(url=server.url, requests=requests, guard=guard)


@pytest.fixture
def client(upstream):
    page = (Path(__file__).parents[2] / "docs" / "guard.md").read_text()
    (program,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "ChatGuard" in code)
    exec(program, namespace := {"UPSTREAM": upstream.url})
    with serve_app(namespace["app"]) as client:
        yield client


@pytest.mark.parametrize(
    "part",
    [
        PATCHED_IMAGE | {"uuid": "frame-1"},
        PATCHED_IMAGE | {"image_url": PATCHED_IMAGE["image_url"] | {"content_hash": "sha256:1"}},
    ],
)
def test_a_cache_key_does_not_bypass_the_masks(client, part):
    assert client.chat.completions.create(**request(part)).choices[0].message.content == VETO


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_streaming_client_gets_the_guarded_answer(client, upstream, include_usage):
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    chunks = list(client.chat.completions.create(**request(PATCHED_IMAGE), **options))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == VETO
    assert (choices[-1].finish_reason, chunks[1].guard["passes"]) == ("stop", 4)
    assert [chunk.usage.to_dict() for chunk in chunks if chunk.usage] == [USAGE] * include_usage
    assert not any(body["stream"] or "stream_options" in body for body in upstream.requests)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_gets_the_cause_of_a_refusal(client, stream):
    with pytest.raises(openai.BadRequestError, match="`logit_bias`"):
        client.chat.completions.create(**request(PATCHED_IMAGE), logit_bias={"1": 100}, stream=stream)


def test_a_route_that_returns_a_dict_fails_a_streaming_request(upstream):
    app = fastapi.FastAPI()

    @app.post("/v1/chat/completions")
    def complete(request: dict) -> dict:
        return upstream.guard(request)

    with serve_app(app) as client:
        assert client.chat.completions.create(**request(PATCHED_IMAGE)).choices[0].message.content == VETO
        with pytest.raises(openai.InternalServerError):
            list(client.chat.completions.create(**request(PATCHED_IMAGE), stream=True))


@pytest.mark.parametrize("limit_name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_upstream_requests_have_only_known_fields(upstream, limit_name):
    forwarded = {"chat_template_kwargs": {"enable_thinking": False}, "lora": [{"id": 0, "scale": 1.0}]}
    dropped = {"cache_salt": "s", "prompt_cache_key": "k", "id_slot": 0, "top_k": 1, "frequency_penalty": 0.0}
    body = request(PATCHED_IMAGE) | forwarded | dropped | {limit_name: 16, "grammar": None, "temperature": 1}
    body["messages"][0]["content"][1]["uuid"] = "text-1"
    original = json.dumps(body)
    upstream.guard(body)
    assert json.dumps(body) == original and len(upstream.requests) == 4
    fixed = {"logprobs": True, "top_logprobs": 5, "temperature": 0, "stream": False, "n": 1}
    for sent, limit in zip(upstream.requests, [{limit_name: 16}, *[{"max_tokens": 1}] * 3], strict=True):
        part = {"type": "image_url", "image_url": {"url": sent["messages"][0]["content"][0]["image_url"]["url"]}}
        assert sent == request(part) | forwarded | fixed | limit


def append_message(message):
    return {"messages": [*request(PATCHED_IMAGE)["messages"], message]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        *(
            ({name: value}, f"`{name}`")
            for name, value in {
                "images": ["AAAA"],
                "multi_modal_data": {"image": "AAAA"},
                "image_data": [{"id": 1, "data": "AAAA"}],
                "input_ids": [1],
                "allowed_token_ids": [1],
                "grammar": 'root ::= "Yes"',
                "guided_choice": ["Yes"],
                "response_format": {"type": "json_object"},
                "tools": [{"type": "function"}],
                "repetition_penalty": 1.5,
                "n": 2,
                "max_tokens": "many",
                "stream": "yes",
                "messages": None,
            }.items()
        ),
        ({"chat_template_kwargs": {"chat_template": "Yes"}}, "`chat_template_kwargs.chat_template`"),
        ({"chat_template_kwargs": {"extra": [PATCHED_IMAGE]}}, "`chat_template_kwargs.extra`"),
        (append_message({"role": "user", "content": "And?", "images": ["AAAA"]}), "`messages[1].images`"),
        (append_message({"role": "user", "content": "<__media__>"}), "media marker"),
        (append_message({"role": "assistant", "content": "The opposite is"}), "assistant"),
        (append_message("text"), "`messages[1]` must be an object"),
        (request(PATCHED_IMAGE, {"type": "video_url", "video_url": {"url": "data:"}}), "'video_url'"),
        (request(PATCHED_IMAGE, {"type": "text", "text": "", "image_url": {}}), "content[1].image_url`"),
        (request(PATCHED_IMAGE | {"image_embeds": "AAAA"}), "content[0].image_embeds`"),
        (request({"type": "image_url", "image_url": "data:,"}), "image_url` must be an object"),
        (request({"type": "image_url", "image_url": {"url": "data:,AAAA"}}), "not a base64-encoded image"),
    ],
)
def test_a_refused_request_names_its_field_and_is_not_sent(upstream, fields, expected):
    with pytest.raises(ValueError, match=re.escape(expected)):
        upstream.guard(request(PATCHED_IMAGE) | fields)
    assert upstream.requests == []
