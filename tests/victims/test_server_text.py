"""vLLM does not run here, so its two ways with a prompt are played by transformers behind a chat API."""

import base64
import io
import json

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from audit import api
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "start_token", "penalty", "counts", "followed"),
    [
        ("llava", False, 1.0, True, "leaving out a start token"),
        ("llava", False, 1.0, False, "leaving out a start token"),
        ("llava", True, 1.0, True, None),
        ("qwen2_5_vl", False, 1.2, True, None),
        ("qwen2_5_vl", False, 1.0, True, "applying no repetition penalty"),
    ],
)
def test_the_twin_follows_the_start_token_and_the_penalty(tiny, name, start_token, penalty, counts, followed):
    folder = tiny(name).folder
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)

    def chat(request):
        if not request.body:
            listed = json.dumps({"object": "list", "data": [{"id": "served"}]}).encode()
            return request.answer(200, listed) if request.path == "/v1/models" else request.answer(404)
        asked = json.loads(request.body)
        picture, text = asked["messages"][0]["content"]
        image = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": [{"type": "image"}, text]}], add_generation_prompt=True
        )
        inputs = processor(images=image, text=prompt, add_special_tokens=start_token, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, do_sample=False, repetition_penalty=penalty, max_new_tokens=asked["max_tokens"])
        choice = {"message": {"content": processor.decode(ids[0, length:], skip_special_tokens=True)}}
        usage = {"usage": {"prompt_tokens": length}} if counts else {}
        return request.answer(200, json.dumps({"choices": [choice]} | usage).encode())

    with gateway(None) as server:
        server.intercept = chat
        checks = api.check(
            api.Settings(
                model=folder, endpoint=f"{server.url}/v1", protocol="openai", served_model="served", precision="fp32"
            )
        )
    (agreement,) = (check for check in checks if check.name == "agreement")
    assert agreement.outcome == "passed", agreement.detail
    assert followed in agreement.detail if followed else "follows" not in agreement.detail
