"""Which of an endpoint's models is the one to audit. A name that was given is checked, and never replaced."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from audit.config.endpoint import PROTOCOLS, EndpointSettings
from audit.errors import InputError
from audit.secrets import has_digest, matches_stored_text, redact
from audit.victims.discovery.catalog import Catalog, Listed


@dataclass(frozen=True)
class Wanted:
    """All that the user has said of the model."""

    served: str | None = None
    """Its name on the server."""
    names: Sequence[str] = ()
    """What the server may call it, the likeliest first."""
    adapter: str | None = None
    """The adapter's folder, where a request chooses an adapter by the model's name."""


def plain_name(location: str) -> str:
    """The last part of a hub id or path, as `audit export` spells it, and without a GGUF file's type."""
    last = re.split(r"[/\\]", location.rstrip("/\\"))[-1].lower()
    bare = re.sub(r"([-.](b?f\d+|i?q\d\w*))?\.gguf$", "", last)
    return re.sub(r"[^a-z0-9]+", "-", bare).strip("-")


def repository_names(names: Sequence[str]) -> list[str]:
    """What a model repository may call a model of these names. There, a name is a folder's."""
    spellings = (spelling for name in names for spelling in (name, plain_name(name)))
    return [*dict.fromkeys(name for name in spellings if re.fullmatch(r"\w[^/\\]*", name))]


def wanted_of(catalog: Catalog, endpoint: EndpointSettings, names: Sequence[str], adapter: Path | None) -> Wanted:
    """Raises `InputError` for a `lora_name` that a chat server would ignore, and so answer with another model."""
    served = endpoint.served_model and _resolve_stored_name(catalog, endpoint.served_model)
    if not PROTOCOLS[catalog.protocol_of(None)].uses_hub_names:
        return Wanted(served, repository_names(names))
    if (lora := str(endpoint.decoding.get("lora_name") or "")) and (catalog.is_complete or catalog.named(lora)):
        if served not in (None, lora):
            raise InputError(f"A chat API ignores `lora_name` under [decoding]. Give --served-model {lora} instead.")
        served = lora
    return Wanted(served, names, str(adapter.absolute()) if adapter else None)


def choose(catalog: Catalog, wanted: Wanted) -> str | None:
    """The served name, or None if several could be meant. Raises `InputError` for a name that will not do."""
    if wanted.served:
        return _checked(catalog, wanted.served, wanted)
    loras = [model for model in catalog.models if model.base]
    meant = [lora for lora in loras if lora.name in wanted.names] or _own_loras(catalog, wanted) or loras
    if wanted.adapter and meant:
        return _only(meant)
    # On a server with a list, a name that is not in it is tried only where the list is known to leave some out.
    unlisted_first = catalog.loads_on_demand or not catalog.models
    whole = [model for model in catalog.models if not model.base]
    if exact := next(filter(None, map(catalog.named, wanted.names)), None):
        return _checked(catalog, exact.name, wanted)
    if unlisted_first and (taken := _first_served(catalog, wanted.names)):
        return taken
    if wanted.names and not catalog.models:
        return _checked(catalog, wanted.names[0], wanted)
    same_source = [model for model in whole if model.source in wanted.names]
    plain = set(map(plain_name, wanted.names))
    alike = [model for model in whole if plain & {plain_name(model.name), plain_name(model.source or model.name)}]
    if matches := same_source or alike:
        return (name := _only(matches)) and _checked(catalog, name, wanted)
    if only := _only([model for model in catalog.models if not model.unavailable]):
        return only
    return None if unlisted_first or catalog.is_complete else _first_served(catalog, wanted.names)


def undecided(catalog: Catalog, wanted: Wanted) -> str:
    """The error for when `choose` gives None."""
    if wanted.adapter and any(model.base for model in catalog.models):
        problem = f"Cannot tell which LoRA at {catalog.url} is {Path(wanted.adapter).name}"
    elif wanted.names:
        problem = f"Cannot tell which model at {catalog.url} is {wanted.names[0]!r}"
    else:
        problem = f"Cannot tell which model at {catalog.url} to audit"
    return f"{problem}. {catalog.sentence()} Name it with --served-model."


def adapter_notes(catalog: Catalog, chosen: Listed, wanted: Wanted) -> list[str]:
    """Warnings where the chosen model and the twin may differ by an adapter."""
    if chosen.base:
        return [] if wanted.adapter else [redact(f"{chosen.name} is a LoRA, and no --adapter is given.")]
    loras = ", ".join(model.name for model in catalog.models if model.base)
    notes = [f"{chosen.name} is the base model. These LoRAs are served too, and not audited: {loras}."] if loras else []
    if wanted.adapter and chosen not in _own_loras(catalog, wanted):
        notes.append(f"{chosen.name} is not listed as a LoRA, so the server must apply --adapter to every request.")
    return [*map(redact, notes)]


def _resolve_stored_name(catalog: Catalog, name: str) -> str:
    """Return the listed name that `name` stands for, if a run stored it redacted."""
    if not has_digest(name):
        return name
    for listed_name in (alias for model in catalog.models for alias in (model.name, *model.aliases)):
        if matches_stored_text(listed_name, name):
            return listed_name
    raise InputError(f"The stored name {name!r} is redacted, and {catalog.url} does not list it. Give --served-model.")


def _checked(catalog: Catalog, name: str, wanted: Wanted) -> str:
    listed = catalog.named(name)
    if listed and listed.unavailable:
        objection: str | None = listed.unavailable
    elif listed:
        objection = None
    else:
        objection = "it is not in the list" if catalog.is_complete else catalog.why_not_served(name)
    if objection:
        raise InputError(f"{catalog.url} does not serve {name!r}: {objection.rstrip('.')}. {catalog.sentence()}")
    if listed and not listed.base and (own := [lora for lora in _own_loras(catalog, wanted) if lora.base]):
        raise InputError(
            f"{name!r} is the base model, which answers without --adapter. The server has the adapter as a model of"
            f" its own: give --served-model {own[0].name}."
        )
    return name


def _own_loras(catalog: Catalog, wanted: Wanted) -> list[Listed]:
    """The models that go by the adapter's path or name. A gateway does not mark them as LoRAs."""
    if not wanted.adapter:
        return []
    own = plain_name(wanted.adapter)
    alike = [
        model for model in catalog.models if own in (plain_name(model.name), plain_name(model.source or model.name))
    ]
    # An adapter's folder may be called as its base is.
    marked = [model for model in alike if model.base] if any(model.base for model in catalog.models) else alike
    return [model for model in marked if model.source == wanted.adapter] or marked


def _only(models: Sequence[Listed]) -> str | None:
    """The name of the one model among these. vLLM lists a model once for each of its names."""
    return models[0].name if len({model.source or model.name for model in models}) == 1 else None


def _first_served(catalog: Catalog, names: Sequence[str]) -> str | None:
    return next((name for name in names if not catalog.why_not_served(name)), None)
