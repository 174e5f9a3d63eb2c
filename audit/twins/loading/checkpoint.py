"""From `--model` and `--adapter` to a family and its files, before any weights are read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from audit.config.settings import ModelSettings
from audit.config.tables import ProcessorSettings
from audit.errors import InputError
from audit.files import json_digest
from audit.results.training import read_training
from audit.twins.loading.adapter_folder import CONFIG, open_adapter
from audit.twins.loading.head import Head, read_head
from audit.twins.loading.processor_files import processor_folder
from audit.twins.loading.sources import Source, WebSource, open_part, open_source
from audit.twins.registry import FAMILIES, MODELS, Family

_OF_A_HEAD = ("head_labels", "scores", "threshold")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files and adapter, with the way that it is served."""

    name: str
    family_name: str
    config: Mapping[str, Any]
    source: Source
    parts: Mapping[str, Source]
    adapter: Source | None
    system_prompt: str | None = None
    processor: ProcessorSettings | None = None
    """Set where the deployment runs the library's own processor."""
    labels: Sequence[str] | None = None
    """Of a classifier's new head, whose weights the adapter holds."""
    head: Head = field(default_factory=Head)

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def served_name(self) -> str:
        """A name for the model that is safe in a path, a URL and Triton's config."""
        return re.sub(r"[^a-z0-9]+", "-", Path(self.name).absolute().name.lower()).strip("-") or "model"

    @property
    def processor_folder(self) -> Path:
        """Where to load the processor from: the base's files, with those that were saved beside the adapter."""
        return processor_folder(self.source, self.adapter)

    def download(self) -> list[Path]:
        return [path for source in (self.source, *self.parts.values()) for path in source.weights]

    @property
    def digest(self) -> str:
        """A hash of the base model's weights and settings files. Asking for it downloads them."""
        return json_digest([self.config, *(source.digest for source in (self.source, *self.parts.values()))])

    @property
    def adapter_digest(self) -> str | None:
        return self.adapter.digest if self.adapter else None


def locate(model: str, adapter: Path | None = None) -> Checkpoint:
    """Finds a name, hub id or folder, and its family. Only its settings files are fetched."""
    named = MODELS.get(model) or next((known for known in MODELS.values() if known.repo == model), None)
    source = (
        WebSource(named.repo, named.files) if named and named.files else open_source(named.repo if named else model)
    )
    config = source.read_json("config.json") | dict(named.config if named else {})
    family = named.family if named else _detect_family(source, _with_adapters_class(config, adapter))
    source.weight_patterns = FAMILIES[family].weights
    parts = {}
    for name, part in FAMILIES[family].parts.items():
        location = str(config.get(name, part.default))
        beside = source.folder / location
        parts[name] = open_part(str(beside) if beside.is_dir() else location, part.weights)
    lora, training = open_adapter(adapter, source) if adapter else None, read_training(adapter)
    labels = training.classes if training and training.new_head else None
    return Checkpoint(model, family, config, source, parts, lora, labels=labels, head=read_head(config, lora, training))


def checkpoint_for(settings: ModelSettings, processor: ProcessorSettings | None = None) -> Checkpoint:
    """The model as it is deployed. `processor` is given where the server runs the library's own."""
    checkpoint = locate(settings.model, settings.adapter)
    if settings.system_prompt and not checkpoint.family.chats:
        raise InputError(f"{checkpoint.name} has no chat template, so it takes no system prompt.")
    if checkpoint.family.kind != "classifier" and (given := [name for name in _OF_A_HEAD if getattr(settings, name)]):
        raise InputError(f"The setting {given[0]} is for fixed-label classifiers, and {checkpoint.name} is not one.")
    return replace(
        checkpoint,
        head=checkpoint.head.overridden_by(settings),
        system_prompt=settings.system_prompt,
        processor=processor,
    )


def family_of(model: str) -> Family:
    """For a named model, without reading any file."""
    return FAMILIES[MODELS[model].family] if model in MODELS else locate(model).family


def _with_adapters_class(config: Mapping[str, Any], adapter: Path | None) -> Mapping[str, Any]:
    """The config as a classifier's, where the adapter was trained on a backbone with a new head."""
    saved = Source(str(adapter), adapter).read_json(CONFIG) if adapter else {}
    trained = str((saved.get("auto_mapping") or {}).get("base_model_class") or "")
    has_head = "ForImageClassification" in trained or "classifier" in (saved.get("modules_to_save") or ())
    return {"architectures": "ForImageClassification"} if config and has_head else config


def _detect_family(source: Source, config: Mapping[str, Any]) -> str:
    # With its own weights as well, transformers would load the adapter over them unchecked.
    if source.read_json(CONFIG):
        raise InputError(f"{source.location} is an adapter. Give it as --adapter, and its base as --model.")
    by_type = [name for name, family in FAMILIES.items() if config.get("model_type") in family.model_types]
    # Only as far as the first, because the last test imports transformers.
    recognised = (name for name, family in FAMILIES.items() if family.recognises(config, source.folder))
    if found := next(chain(by_type, recognised), None):
        return found
    if not config:
        raise InputError(f"{source.location} has no config.json, so its family is unknown.")
    remote = " Its own code is never run: take the checkpoint in transformers' format." * ("auto_map" in config)
    raise InputError(
        f"{source.location} is a {config.get('model_type')!r} model with no image classification head. The other"
        f" supported types are CLIP-like models, and the image-text-to-text models of transformers.{remote}"
    )
