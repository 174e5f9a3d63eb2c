"""The veto rule around a chat endpoint that gives `logprobs`, for yes/no questions."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from uuid import uuid4

import numpy as np

from audit.chat_request import ChatRequest, Json, parse_chat_request
from model_repo import yes_no
from model_repo.guard import MASKS, YES_NO_THRESHOLD, Guard


class ChatGuard:
    """Takes a request for /chat/completions with one image, and gives the guarded response.

    The response's text is "Yes", "No" or "[look here: left, top, width, height]". Its key `guard` says what the guard
    did. The other arguments are those of `Guard`, whose answers here are "yes" and "no".

    Args:
        send: From a request to the endpoint's response, both as JSON values.
    """

    def __init__(
        self,
        send: Callable[[Json], Json],
        area: float = 0.05,
        threshold: float = YES_NO_THRESHOLD,
        labels: Iterable[str] = (yes_no.YES,),
        masks: int = MASKS,
    ) -> None:
        self._send = send
        self.rule = Guard(np.asarray, area, threshold, labels, masks, yes_no.ANSWERS).rule

    def __call__(self, request: Json) -> Json:
        """Return the guarded response. Raises `ValueError` for a request or a response that cannot be guarded."""
        parsed = parse_chat_request(request)
        if parsed.stream:
            raise ValueError("`stream` is true, so the client expects server-sent events. Use `ChatGuard.stream`.")
        return self._complete_request(parsed)

    def stream(self, request: Json) -> Iterator[str]:
        """Return the guarded response as server-sent events. The chunk with `finish_reason` has the key `guard`.

        All upstream requests finish first, so a `ValueError` is raised here, before the HTTP status is sent.
        """
        parsed = parse_chat_request(request)
        chunks = _build_chunks(self._complete_request(parsed), parsed)
        return iter([f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")])

    def _complete_request(self, request: ChatRequest) -> Json:
        responses: list[Json] = []

        def predict(frames: np.ndarray) -> list[np.ndarray]:
            for frame in frames:
                responses.append(self._send(request.build_upstream_request(frame, is_view=bool(responses))))
            return [probabilities(response) for response in responses[-len(frames) :]]

        answer = yes_no.closed(Guard(predict, **vars(self.rule))(request.frame))
        message = {"role": "assistant", "content": yes_no.reply_text(answer)}
        unguarded = {"probabilities": answer.probabilities.tolist(), "choices": responses[0]["choices"]}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return responses[0] | {"choices": choices, "guard": answer.report | {"unguarded": unguarded}}


def _build_chunks(response: Json, request: ChatRequest) -> list[Json]:
    """Return the `chat.completion.chunk` objects for the guarded `response`."""
    header = {
        "id": response.get("id") or f"chatcmpl-{uuid4().hex}",
        "object": "chat.completion.chunk",
        "created": response.get("created") or int(time.time()),
        "model": response.get("model") or request.prompt_fields.get("model", ""),
        "system_fingerprint": response.get("system_fingerprint"),
    } | ({"usage": None} if request.include_usage else {})
    chunks = [
        header | {"choices": [{"index": 0, "delta": response["choices"][0]["message"], "finish_reason": None}]},
        header | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "guard": response["guard"]},
    ]
    return [*chunks, header | {"choices": [], "usage": response.get("usage")}] if request.include_usage else chunks


def probabilities(response: Json) -> np.ndarray:
    """Of yes, of no and of all else, from the first token of a chat response."""
    try:
        listed = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        answers, shares = zip(*((yes_no.answer_of(t["token"]), math.exp(t["logprob"])) for t in listed), strict=True)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError("The endpoint's response has no `logprobs` for its first token.") from error
    yes, no, _ = np.bincount(answers, shares, len(yes_no.ANSWERS))
    return np.array([yes, no, max(1 - yes - no, 0)])
