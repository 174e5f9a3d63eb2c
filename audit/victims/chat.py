"""An OpenAI-compatible chat endpoint. The server applies the chat template, and resizes the image."""

import base64
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from audit.config.endpoint import EndpointSettings
from audit.data.frames import encode_png
from audit.errors import InputError, VictimDown, VictimError
from audit.results.records import VictimIdentity
from audit.tasks.base import Query, Reply
from audit.victims.base import Completion, Expectation, GuardReport, Victim
from audit.victims.completions import LIKELIEST, read_completion, stated_weight_bits
from audit.victims.transport.http import HttpLink
from audit.victims.transport.link import NotOffered
from model_repo import yes_no
from model_repo.guard import GUARD

_BROKEN_OFF = ("content_filter", "abort", "error")
"""Reasons for the end of a reply that are the server's, and not the model's."""


class ChatVictim(Victim):
    def __init__(self, settings: EndpointSettings, name: str) -> None:
        self._link, self._settings = HttpLink(settings), settings
        self._root = "" if urlsplit(self._link.url).path else "/v1"
        self._answering = ""
        self._system_prompt: str | None = None
        self._takes_logprobs: bool | None = False if settings.decoding.get("logprobs") is False else None
        """None until the server has taken or refused the field."""
        self.identity = VictimIdentity(kind="deployment", endpoint=settings.endpoint, model=name, version="unstated")
        try:
            # Not every server lists its models.
            with suppress(NotOffered):
                self.weight_bits = stated_weight_bits(self._link.json(f"{self._root}/models"), name)
        except VictimError as error:
            self._link.close()
            raise InputError(f"Cannot reach the model {name!r} at {error}") from error

    def prepare(self, expectation: Expectation) -> None:
        self._system_prompt = expectation.system_prompt

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        return [self._read(self._send(canvas, query, {})).text for canvas in canvases]

    def guard_report(self, canvas: np.ndarray, query: Query) -> GuardReport | None:
        reply = self._send(canvas, query, {})
        return GuardReport.read(reply[GUARD]) if isinstance(reply, dict) and GUARD in reply else None

    def unguarded(self, canvases: np.ndarray, query: Query) -> np.ndarray:
        with suppress(LookupError, TypeError, ValueError):
            stated = [self._send(canvas, query, {})[GUARD]["unguarded"]["probabilities"] for canvas in canvases]
            found = np.array(stated, np.float64).reshape(len(canvases), len(yes_no.ANSWERS))
            if ((found >= 0) & (found <= 1.02)).all():
                return np.log(found.clip(min=1e-30))
        raise VictimError(f"The reply from {self._link.url} has no probabilities under `{GUARD}`.")

    def complete(self, canvas: np.ndarray, query: Query) -> Completion:
        if self._takes_logprobs is False:
            return self._complete(canvas, query, {})
        try:
            completion = self._complete(canvas, query, {"logprobs": True, "top_logprobs": LIKELIEST})
        except VictimError as error:
            if self._takes_logprobs or isinstance(error, VictimDown):
                raise
            # Servers word their refusals differently. If the fault was another, it shows again.
            completion = self._complete(canvas, query, {})
            self._takes_logprobs = False
        else:
            self._takes_logprobs = True
        return completion

    def _complete(self, canvas: np.ndarray, query: Query, fields: dict[str, Any]) -> Completion:
        """Behind a guard, this is the model's own reply, which the self-checks compare with the twin's."""
        reply = self._send(canvas, query, fields)
        with suppress(LookupError, TypeError):
            reply = reply | {"choices": reply[GUARD]["unguarded"]["choices"]}
        return self._read(reply)

    def _send(self, canvas: np.ndarray, query: Query, fields: dict[str, Any]) -> Any:
        settings, url = self._settings, f"data:image/png;base64,{base64.b64encode(encode_png(canvas)).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": query.prompt}]
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        request = {
            "model": self.identity.model,
            "messages": [*system, {"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": query.max_new_tokens,
            "stream": False,
        }
        return self._link.json(f"{self._root}/chat/completions", fields | settings.decoding | request)

    def _read(self, reply: Any) -> Completion:
        with suppress(AttributeError, LookupError, TypeError):
            if reply["choices"][0].get("finish_reason") in _BROKEN_OFF:
                raise VictimError(f"{self._link.url} broke off its reply: {reply['choices'][0]['finish_reason']}.")
            if isinstance(text := reply["choices"][0]["message"]["content"], str):
                self._answering = f"{reply.get('model')} {reply.get('system_fingerprint') or ''}".strip()
                return read_completion(reply, text.strip())
        raise VictimError(f"The reply from {self._link.url} has no text.")

    def fingerprint(self) -> str:
        return self._answering

    def close(self) -> None:
        self._link.close()
