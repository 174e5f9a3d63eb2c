"""Completing the settings from what the endpoint says of itself. This takes seconds, and needs no torch."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from audit.config.endpoint import EndpointSettings
from audit.config.files import validated
from audit.config.settings import Settings
from audit.results.store import RunFolder
from audit.secrets import has_digest
from audit.twins.registry import MODELS
from audit.victims.connections import Served, discover
from audit.victims.discovery.choice import plain_name
from audit.victims.transport.link import is_loopback

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)")


def names_of(model: str | None) -> list[str]:
    """What a server may call the model: as it was typed, and by its hub id, our name or its whole path."""
    if not model:
        return []
    known = [(name, named.repo) for name, named in MODELS.items() if model in (name, named.repo)]
    folder = [str(Path(model).absolute())] if not known and _is_folder(model) else []
    return [*dict.fromkeys([model, *(known[0] if known else folder)])]


def model_behind(served: Served, endpoint: EndpointSettings) -> str | None:
    """The --model that the served model's name or source gives away, if any. For a LoRA it is the base's."""
    chosen = served.chosen
    listed = next((model for model in served.models if model.name == chosen.base), chosen) if chosen else None
    # A path on another machine says nothing about the folder of that name on this one.
    is_here = is_loopback(urlsplit(str(endpoint.endpoint)).hostname or "")
    # A server that says where it loaded a model from may call it anything.
    location = listed and (listed.source or listed.name)
    if not location or (listed and listed.base):
        return None
    if is_here and Path(location).is_absolute() and _is_folder(location):
        return location
    for name, named in MODELS.items():
        if location == named.repo:
            return name
    if _HUB_ID.fullmatch(location):
        return None if _is_folder(location) else location
    plain = plain_name(location)
    return next((name for name, named in MODELS.items() if plain in map(plain_name, (name, named.repo))), None)


def with_served_model(settings: Settings, say: Callable[[str], None]) -> Settings:
    """The settings with their protocol and served model. Raises `InputError` unless the endpoint serves it."""
    # A cluster's machines may have a way to the victim that this one lacks.
    if not settings.is_deployment or settings.ray_address:
        return _with(settings, {})
    if begun := _as_begun(settings):
        settings = _with(settings, begun)
        # A redacted name is resolved from the server's list.
        if not has_digest(str(settings.served_model)):
            return settings
    served = discover(settings, names_of(settings.model), settings.adapter)
    found = _with(settings, served.settings())
    if served.chosen and not settings.served_model and plain_name(served.chosen.name) != plain_name(settings.model):
        say(f"Auditing the served model {served.chosen}.")
    for note in served.notes:
        say(note)
    return found


def _as_begun(settings: Settings) -> dict[str, Any]:
    """A run that is resumed keeps its victim, whatever the endpoint has gained since."""
    if not settings.out or not (folder := RunFolder(settings.out)).started:
        return {}
    info = folder.read_info()
    if info.settings.endpoint != settings.without_secrets().endpoint:
        return {}
    protocol = settings.protocol if settings.states_protocol else info.settings.protocol
    return {"protocol": protocol, "served_model": settings.served_model or info.victim.model}


def _with(settings: Settings, changes: dict[str, Any]) -> Settings:
    """Validated again, because what applies depends on the protocol."""
    return validated(Settings, dict(settings) | changes)


def _is_folder(location: str) -> bool:
    return os.path.isdir(location)  # noqa: PTH112 - Path.is_dir raises on an over-long name
