"""The optional parts of a chat server's replies. What is missing or malformed is left out."""

import math
from contextlib import suppress
from typing import Any

from audit.victims.base import Completion, Token

LIKELIEST = 5
"""How many tokens are asked for at each place. Some hosted APIs allow no more."""
_RULED_OUT = -100.0
"""vLLM writes -9999 for minus infinity, and llama.cpp the lowest float."""
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError)


def read_completion(reply: Any, text: str) -> Completion:
    """`reply` is the server's JSON, and `text` its message."""
    tokens, length = [], None
    with suppress(*_MALFORMED):
        tokens = [_token(entry) for entry in reply["choices"][0]["logprobs"]["content"]]
    with suppress(*_MALFORMED):
        length = max(int(reply["usage"]["prompt_tokens"]), 0) or None
    # Log probabilities taken after a greedy choice make every token certain, and so tell nothing.
    informative = any(token.logprob < 0 or len(token.likeliest) > 1 for token in tokens)
    # A filter behind the model may have replaced the text that they describe.
    of_text = _letters(text) in _letters("".join(token.text for token in tokens))
    from_llama_cpp = isinstance(timings := reply.get("timings"), dict) and "prompt_n" in timings
    return Completion(text, tokens if informative and of_text else (), length, from_llama_cpp)


def stated_weight_bits(models: Any, name: str) -> float | None:
    """The mean bits of a weight, from llama.cpp's list of models. It answers to any name if it has one model."""
    with suppress(*_MALFORMED):
        (stated,) = (model["meta"] for model in models["data"] if model["id"] == name or len(models["data"]) == 1)
        return 8 * stated["size"] / stated["n_params"]
    return None


def _token(entry: Any) -> Token:
    text, logprob = own = _scored(entry)
    listed = [pair for pair in map(_scored, entry.get("top_logprobs") or ()) if pair[1] > _RULED_OUT]
    if text not in dict(listed):
        listed.append(own)
    return Token(text, logprob, sorted(listed, key=lambda pair: -pair[1]), entry.get("id"))


def _scored(entry: Any) -> tuple[str, float]:
    text, logprob = entry["token"], -math.inf if entry["logprob"] is None else float(entry["logprob"])
    if not isinstance(text, str) or not logprob < 1e-3:
        raise ValueError("not a token with a log probability")
    return text, min(max(logprob, _RULED_OUT), 0.0)


def _letters(text: str) -> str:
    """The ASCII letters and digits. Servers differ in how they write spaces, and parts of a character."""
    return "".join(letter for letter in text if letter.isascii() and letter.isalnum())
