"""The allow-list from which a chat guard builds each upstream request.

No object of the client's request is forwarded as a whole. A field is copied, dropped because the guarded answer does
not depend on it, or refused. A field that is not listed here is refused.
"""

import base64
import copy
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

TOP_LOGPROBS = 5
"""It is fixed, because the guard's probabilities are sums over these tokens."""

Json = dict[str, Any]

_FIXED_FIELDS = {"logprobs": True, "top_logprobs": TOP_LOGPROBS, "temperature": 0, "stream": False, "n": 1}
_TEXT_FIELDS = ("model", "lora_path", "reasoning_effort")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_CACHE_FIELDS = {
    "uuid", "content_hash", "cache_control", "cache_salt", "extra_key", "prompt_cache_key", "prompt_cache_retention",
    "prompt_cache_options", "prompt_cache_breakpoint", "cache_prompt", "n_cache_reuse", "id_slot", "slot_id",
    "session_id", "request_id", "rid",
}  # fmt: skip
"""Dropped at every level: a server that finds its cache entry by one of these never decodes the masked view."""
_DROPPED_FIELDS = {
    # Greedy decoding gives the same token without these, and some servers renormalize `logprobs` after them.
    "temperature", "top_k", "top_p", "min_p", "typical_p", "seed",
    # The guard writes the response's text and chooses its details.
    "logprobs", "top_logprobs", "n_probs", "post_sampling_probs", "return_tokens_as_token_ids", "stop",
    "skip_special_tokens", "timings_per_token", "parallel_tool_calls",
    # Accounting and credentials. The guard's `send` function authenticates to the server.
    "user", "safety_identifier", "metadata", "store", "service_tier", "priority", "keep_alive", "api_key",
}  # fmt: skip
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "logit_bias": ({}, []),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
}
"""Defaults that clients send. The field is dropped with such a value, and refused with any other."""
_RESERVED_TEMPLATE_VARIABLES = {
    "chat_template", "messages", "conversation", "tools", "documents", "tokenize", "add_generation_prompt",
    "continue_final_message", "image", "images", "video", "videos", "audio", "audios",
}  # fmt: skip
"""In `chat_template_kwargs`, these would replace the template or its input."""
_ROLES = ("system", "developer", "user", "assistant")
_MEDIA_MARKER = re.compile(r"<__(?:media|image)|\[img-\d|<img src=.?data:")
"""Where llama.cpp, Ollama and their wrappers insert an image into the prompt."""
_ONE_IMAGE = "A guarded request has exactly one image, as a data URL"
_JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean"}


@dataclass(frozen=True, eq=False)
class ChatRequest:
    """A validated request for /chat/completions."""

    frame: np.ndarray
    """uint8 [height, width, 3]."""
    prompt_fields: Json
    """The fields that select the model and the prompt. The image part has an empty `url`."""
    token_limits: Json
    stream: bool
    include_usage: bool

    def build_upstream_request(self, image: np.ndarray, *, is_view: bool) -> Json:
        """Return the request for `image`. A view generates one token, and the full frame has the client's limit."""
        request = copy.deepcopy(self.prompt_fields)
        Image.fromarray(image).save(png := io.BytesIO(), "PNG", compress_level=1)
        (image_url,) = _list_image_urls(request["messages"])
        image_url["url"] = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return request | _FIXED_FIELDS | ({"max_tokens": 1} if is_view else self.token_limits)


def parse_chat_request(request: object) -> ChatRequest:
    """Validate a client's `request`. Raises `ValueError` that names the malformed or refused field."""
    fields = {
        name: value
        for name, value in _check_type(request, dict, "request").items()
        if name not in _DROPPED_FIELDS and value not in _NEUTRAL_VALUES.get(name, ())
    }
    allowed = ("messages", "chat_template_kwargs", "lora", "stream", "stream_options", *_TEXT_FIELDS, *_TOKEN_LIMITS)
    fields = _select_fields(fields, allowed, "")
    prompt_fields: Json = {name: _parse_text(fields[name], name) for name in _TEXT_FIELDS if name in fields}
    prompt_fields["messages"] = _parse_messages(fields.get("messages"))
    if "chat_template_kwargs" in fields:
        prompt_fields["chat_template_kwargs"] = _parse_template_variables(fields["chat_template_kwargs"])
    if "lora" in fields:
        adapters = _check_type(fields["lora"], list, "lora")
        prompt_fields["lora"] = [_parse_adapter(adapter, f"lora[{index}]") for index, adapter in enumerate(adapters)]
    if len(image_urls := _list_image_urls(prompt_fields["messages"])) != 1:
        raise ValueError(f"{_ONE_IMAGE}; got {len(image_urls)} `image_url` parts.")
    frame, image_urls[0]["url"] = _decode_frame(image_urls[0]["url"]), ""
    stream_options = _check_type(fields.get("stream_options", {}), dict, "stream_options")
    return ChatRequest(
        frame,
        prompt_fields,
        {name: _parse_token_limit(fields[name], name) for name in _TOKEN_LIMITS if name in fields},
        _check_type(fields.get("stream", False), bool, "stream"),
        _check_type(stream_options.get("include_usage") or False, bool, "stream_options.include_usage"),
    )


def _check_type[T](value: object, expected_type: type[T], path: str) -> T:
    if not isinstance(value, expected_type):
        actual = "null" if value is None else type(value).__name__
        raise ValueError(f"`{path}` must be {_JSON_TYPES[expected_type]}; got {actual}.")
    return value


def _select_fields(value: object, allowed: Collection[str], path: str) -> Json:
    """Return the object's non-null fields without its cache keys. Raises `ValueError` for any not in `allowed`."""
    items = _check_type(value, dict, path).items()
    fields = {name: field for name, field in items if field is not None and name not in _CACHE_FIELDS}
    if refused := [f"`{path}.{name}`" if path else f"`{name}`" for name in fields if name not in allowed]:
        raise ValueError(
            f"A guarded request cannot have {', '.join(refused)}, which could change the model's input or its"
            " probabilities."
        )
    return fields


def _parse_text(value: object, path: str) -> str:
    if marker := _MEDIA_MARKER.search(text := _check_type(value, str, path)):
        raise ValueError(f"`{path}` contains the media marker {marker[0]!r}, which refers to an unguarded image.")
    return text


def _parse_token_limit(value: object, path: str) -> int:
    # llama.cpp takes -1 for no limit.
    if type(value) is not int or (value < 1 and value != -1):
        raise ValueError(f"`{path}` must be a positive integer or -1; got {value!r}.")
    return value


def _parse_template_variables(value: object) -> Json:
    variables = _check_type(value, dict, "chat_template_kwargs")
    for name, variable in variables.items():
        path = f"chat_template_kwargs.{name}"
        if name in _RESERVED_TEMPLATE_VARIABLES:
            raise ValueError(f"A guarded request cannot have `{path}`, which replaces the template or its input.")
        if not isinstance(variable, bool | int | float | None):
            _parse_text(variable, path)
    return dict(variables)


def _parse_adapter(value: object, path: str) -> Json:
    adapter = _select_fields(value, ("id", "scale"), path)
    if type(adapter.get("id")) is not int or type(adapter.get("scale")) not in (int, float):
        raise ValueError(f"`{path}` must have an integer `id` and a numeric `scale`.")
    return adapter


def _parse_messages(value: object) -> list[Json]:
    items = enumerate(_check_type(value, list, "messages"))
    messages = [_parse_message(message, f"messages[{index}]") for index, message in items]
    if messages and messages[-1]["role"] == "assistant":
        raise ValueError("The last of `messages` has the `role` assistant, so the first token would not be the answer.")
    return messages


def _parse_message(value: object, path: str) -> Json:
    fields = _select_fields(value, ("role", "content", "name"), path)
    if fields.get("role") not in _ROLES:
        raise ValueError(f"`{path}.role` must be one of {', '.join(_ROLES)}; got {fields.get('role')!r}.")
    message: Json = {name: _parse_text(fields[name], f"{path}.{name}") for name in ("role", "name") if name in fields}
    if isinstance(content := fields.get("content"), str):
        return message | {"content": _parse_text(content, f"{path}.content")}
    items = enumerate(_check_type(content, list, f"{path}.content"))
    parts = [_parse_part(part, f"{path}.content[{index}]") for index, part in items]
    # A template may concatenate adjacent text parts.
    _parse_text("".join(part.get("text", "") for part in parts), f"{path}.content")
    return message | {"content": parts}


def _parse_part(value: object, path: str) -> Json:
    if (part_type := _check_type(value, dict, path).get("type")) not in ("text", "image_url"):
        raise ValueError(f"{_ONE_IMAGE}, and text; `{path}.type` is {part_type!r}.")
    payload, path = _select_fields(value, ("type", part_type), path).get(part_type), f"{path}.{part_type}"
    if part_type == "text":
        return {"type": "text", "text": _parse_text(payload, path)}
    image_url = _select_fields(payload, ("url", "detail"), path)
    if not _check_type(image_url.get("url"), str, f"{path}.url").startswith("data:"):
        raise ValueError(f"{_ONE_IMAGE}; `{path}.url` does not start with `data:`.")
    if image_url.get("detail", "auto") not in ("auto", "low", "high", "original"):
        raise ValueError(f"`{path}.detail` must be auto, low, high or original; got {image_url['detail']!r}.")
    return {"type": "image_url", "image_url": image_url}


def _list_image_urls(messages: list[Json]) -> list[Json]:
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part["image_url"] for content in contents for part in content if part["type"] == "image_url"]


def _decode_frame(data_url: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))) as image:
            if not image.mode.startswith(("I", "F")):
                return np.array(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"`image_url.url` is not a base64-encoded image: {error}") from error
    raise ValueError("A guarded image has 8 bits. Map it to those with a fixed window first.")
