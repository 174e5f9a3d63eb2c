"""The models of an OpenAI-compatible API."""

import base64
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from audit.config.endpoint import EndpointSettings
from audit.data.frames import encode_png
from audit.errors import VictimDown, VictimError
from audit.victims.discovery.catalog import Catalog, Listed
from audit.victims.transport.http import HttpLink
from audit.victims.transport.link import Refused, Unauthenticated

_LIST_ALL = ("vllm", "sglang", "llamacpp")
"""By `owned_by`, the servers that load nothing on demand. llama.cpp answers under any name, so only its list tells."""


class ChatCatalog(Catalog):
    api = "a chat API"

    def __init__(self, settings: EndpointSettings) -> None:
        self._link, self._decoding = HttpLink(settings), settings.decoding
        self.url, self._root = self._link.url, "" if urlsplit(self._link.url).path else "/v1"

    def read(self, name: str | None) -> None:
        reply = self._link.json(f"{self._root}/models")
        try:
            cards = list(reply["data"])
            self.models = [*map(self._listed, cards)]
        except AttributeError, LookupError, TypeError:
            raise VictimError(f"{self.url} does not list models as a chat API would.") from None
        self.is_complete = any(card.get("owned_by") in _LIST_ALL for card in cards)
        # `transformers serve` lists the hub's cache, with each model's publisher as its owner.
        self.loads_on_demand = not self.is_complete and any(
            "status" in card or str(card["id"]).startswith(f"{card.get('owned_by')}/") for card in cards
        )
        self._check_key()

    def why_not_served(self, name: str) -> str | None:
        text = {"type": "text", "text": "Hello"}
        gray = base64.b64encode(encode_png(np.full((64, 64, 3), 128, np.uint8))).decode()
        # Text alone is far quicker, but some servers fail on a request with no image.
        for content in [text], [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{gray}"}}, text]:
            request = {"model": name, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
            try:
                reply = self._link.json(f"{self._root}/chat/completions", self._decoding | request | {"temperature": 0})
            except VictimDown, Refused:
                raise
            except VictimError as error:
                objection = str(error).removeprefix(f"{self.url}: ")
                continue
            other = self.named(str(reply.get("model"))) if isinstance(reply, dict) else None
            return f"{other.name!r} answers in its place" if other and not self.loads_on_demand else None
        return objection

    def protocol_of(self, name: str | None) -> str:
        return "openai"

    def close(self) -> None:
        self._link.close()

    def _listed(self, card: dict[str, Any]) -> Listed:
        def text(value: object) -> str:
            return str(value or "")

        aliases = tuple(map(text, card.get("aliases") or ()))
        return Listed(text(card["id"]), text(card.get("root")) or None, text(card.get("parent")) or None, aliases)

    def _check_key(self) -> None:
        """llama.cpp may list its models to anyone, but looks at the key before it finds that a GET has no route."""
        try:
            self._link.send(f"{self._root}/chat/completions")
        except Unauthenticated:
            raise
        except VictimError:
            return
