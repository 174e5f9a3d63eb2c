"""The guard around a chat endpoint. A function stands in for it, so that its answers are known."""

import base64
import io
import math

import numpy as np
import pytest
from PIL import Image

import audit
from audit.data.frames import encode_png


def image_part(frame):
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(encode_png(frame)).decode()},
    }


def request(*parts):
    return {"model": "m", "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "A person?"}]}]}


def endpoint(asked):
    """Says yes to any white pixel, and starts a sentence for any of level 7."""
    url = asked["messages"][0]["content"][0]["image_url"]["url"]
    frame = np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
    shares = {" Yes": 0.4, "yes": 0.2, " No": 0.3} if (frame == 255).any() else {" No": 0.8, " Yes": 0.1}
    shares = {" There": 0.9} if (frame == 7).any() else shares
    listed = [{"token": token, "logprob": math.log(share)} for token, share in shares.items()]
    logprobs = {"content": [listed[0] | {"top_logprobs": listed}]} if asked.get("logprobs") else None
    return {"choices": [{"message": {"content": f"{listed[0]['token']}, a person"}, "logprobs": logprobs}]}


@pytest.mark.parametrize(
    ("level", "side", "text", "passes"),
    [
        (0, 1, "No", 1),
        (255, 40, "Yes", 10),
        (255, 5, "[look here: 0, 0, 19, 19]", 4),
        (7, 5, "[look here: 0, 0, 40, 40]", 1),
    ],
)
def test_the_reply_is_yes_no_or_look_here(level, side, text, passes):
    frame = np.pad(np.full((side, side), level, np.uint8), (0, 40 - side))
    response = audit.ChatGuard(endpoint)(request(image_part(frame)))
    assert (response["choices"][0]["message"]["content"], response["guard"]["passes"]) == (text, passes)


def test_what_cannot_be_guarded_is_an_error():
    part = image_part(np.zeros((9, 9), np.uint8))
    for parts in ([], [part, part], [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]):
        with pytest.raises(ValueError, match="exactly one image"):
            audit.ChatGuard(endpoint)(request(*parts))
    with pytest.raises(ValueError, match="no `logprobs`"):
        audit.ChatGuard(lambda asked: endpoint(asked | {"logprobs": False}))(request(part))
