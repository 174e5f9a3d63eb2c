"""Triton's vLLM backend, through the generate extension. It takes the model's whole input as text."""

import base64
import json
from typing import cast

import numpy as np

from audit.config.endpoint import EndpointSettings
from audit.data.frames import encode_png
from audit.errors import InputError, VictimError
from audit.tasks.base import Query, Reply
from audit.victims.base import Victim
from audit.victims.kserve.client import model_path
from audit.victims.kserve.tensors import without_echo
from audit.victims.kserve.triton import ServedModel
from audit.victims.transport.http import HttpLink
from model_repo.prompts import PROMPT_SLOT

VLLM_INPUTS = {"text_input", "image", "sampling_parameters"}


class GenerateVictim(Victim):
    def __init__(self, settings: EndpointSettings, name: str) -> None:
        self._model, self._decoding = ServedModel(settings, name), settings.decoding
        self._link = cast(HttpLink, self._model.server.link)
        self._inputs = {port.name for port in self._model.signature.inputs}
        self.identity = self._model.identity
        # Triton would pass an unknown `image` on as a parameter, and the model would answer without seeing it.
        if missing := VLLM_INPUTS - self._inputs:
            self.close()
            raise InputError(f"The served model has no input `{min(missing)}`, as the vLLM backend would.")

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        return [self._ask_one(canvas, query) for canvas in canvases]

    def _ask_one(self, canvas: np.ndarray, query: Query) -> str:
        text = str(query.template).replace(PROMPT_SLOT, str(query.prompt))
        switches = {"stream": False, "exclude_input_in_output": True, "return_finish_reason": True}
        request = {
            "text_input": text,
            "image": base64.b64encode(encode_png(canvas)).decode(),
            "sampling_parameters": json.dumps(self._decoding | {"temperature": 0, "max_tokens": query.max_new_tokens}),
            **{name: value for name, value in switches.items() if name in self._inputs},
        }
        reply = self._link.json(f"{model_path(self._model.name, self._model.version)}/generate", request)
        if not isinstance(reply, dict) or not isinstance(reply.get("text_output"), str):
            raise VictimError(f"The reply from {self._link.url} has no `text_output`.")
        # The text so far comes with it, and would read as the model's whole answer.
        if reply.get("finish_reason") in ("abort", "error"):
            raise VictimError(f"{self._link.url} broke off its reply: {reply['finish_reason']}.")
        self._model.check_version(reply.get("model_version", ""))
        return without_echo(reply["text_output"], text, str(query.prompt))

    def fingerprint(self) -> str:
        return self._model.fingerprint()

    def close(self) -> None:
        self._link.close()
