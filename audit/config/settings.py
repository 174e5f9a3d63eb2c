"""Everything that a user can set, checked before any work starts."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from audit.config.endpoint import PROTOCOLS, EndpointSettings
from audit.config.files import PATHS, check_nothing_misplaced, given, read_settings_file, validated
from audit.config.images import ImageSettings
from audit.config.tables import (
    Area,
    Count,
    DefendedArea,
    GuardSettings,
    LabelMap,
    Location,
    LossWeights,
    ProcessingSettings,
    ProperShare,
    ReplySettings,
    Seed,
    Share,
    Table,
    Templates,
    Text,
)
from audit.errors import InputError
from audit.tasks.base import TaskName
from audit.tasks.labels import plain
from audit.tasks.words import split_words
from audit.threat import Goal, PatchSpace, Processing, Threat

DEFAULT_TARGET = "giraffe"

Precision = Literal["auto", "fp32", "bf16", "fp16"]

_PLACES = {"out", "data", "model", "adapter", "served_model"}
_RESOURCES = {"device", "batch_size", "workers", "ray_address"}
_NETWORK = {"timeout", "retries", "requests_per_second", "trusted_network"}
MAY_CHANGE_ON_RESUME = _PLACES | _RESOURCES | _NETWORK | {"limit", "force"}
"""The images and the weights are compared by content, so their folders may move. The victim is compared as served."""

ATTACK_SETTINGS = {"attack", "area", "loss", "seed", "out"}
TASK_SETTINGS = {"task", "target", "prompt", "max_new_tokens", "classes", "templates"}
"""Runs that differ in no other setting can share a loaded model."""


class Loadable(Table):
    """Settings that come from a file, and from options that override it."""

    device: str = "auto"
    precision: Precision = "auto"

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return device

    @classmethod
    def file_keys(cls) -> Collection[str]:
        return cls.model_fields

    @classmethod
    def load(cls, config: Path | str | None = None, **options: Any) -> Self:
        from_file = read_settings_file(Path(config), cls.file_keys()) if config else {}
        check_nothing_misplaced(from_file, cls.model_fields)
        return validated(cls, {k: v for k, v in from_file.items() if k in cls.model_fields} | given(options))


class ModelSettings(Loadable):
    """The settings that `audit export` and `audit serve` share with a run."""

    model: Location
    adapter: Path | None = None
    system_prompt: Text | None = None
    consistency: DefendedArea | None = None
    guard: GuardSettings = GuardSettings()
    head_labels: list[Text] = []
    scores: Literal["softmax", "sigmoid"] | None = None
    threshold: ProperShare | None = None

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        if self.threshold and self.scores == "softmax":
            raise ValueError("--threshold is for sigmoid scores. A softmax is read by its top class")
        if self.guard != GuardSettings() and not self.consistency:
            raise ValueError("[guard] applies only with --consistency, which gives the patch area to hold off")
        return self

    @classmethod
    def file_keys(cls) -> Collection[str]:
        return Settings.model_fields

    @classmethod
    def load(cls, config: Path | str | None = None, **options: Any) -> Self:
        """Also raises `InputError` for a guard that does not suit the responses which `config` describes."""
        settings = super().load(config, **options)
        if settings.consistency and config:
            stated = read_settings_file(Path(config), cls.file_keys()) | given(options)
            check_guardable(stated.get("task"), validated(ReplySettings, stated.get("reply", {})))
        return settings


def check_guardable(task: str | None, reply: ReplySettings) -> None:
    """Raises `InputError` unless a guard can go around the responses of `task`, read as `reply` says."""
    if reply.form:
        raise InputError("--consistency guards a plain yes or no, so it cannot go with [reply].")
    if task == "caption":
        raise InputError(
            "--consistency is for cls and vqa, because a caption has no one answer to veto. Guard the question about"
            " each thing that raises an alert, with --task vqa."
        )


class Settings(EndpointSettings, ImageSettings, ModelSettings):
    task: TaskName | None = None
    target: Text | None = None
    other_targets: list[Text] = []
    """Where `target` was given as a list: all but its first."""
    goal: Goal = "add"
    prompt: Text | None = None
    max_new_tokens: Annotated[Count, Field(le=1024)] | None = None
    reply: ReplySettings = ReplySettings()
    label_map: LabelMap = {}
    classes: list[Text] = []
    templates: Templates = []

    origin: Literal["measured", "synthetic"] | None = None
    unseen: bool = False
    data_seed: Seed | None = None
    out: Path | None = None

    attack: Text = "infrapatch-fast"
    area: Area = 0.05
    patch_space: PatchSpace | None = None
    """None is "frame", or for a run that is resumed, that of its start."""
    universal: bool = False
    robust: bool = False
    processing: ProcessingSettings | None = None
    shrink: bool = False
    loss: LossWeights = LossWeights()
    batch_size: Count | None = None
    workers: Count | None = None
    ray_address: Text | None = None

    max_asr: ProperShare | None = None
    baseline: Path | None = None
    max_rise: ProperShare = 0.05
    min_valid: Share = 0.4
    min_alert_retention: Share = 0.9
    force: bool = False

    @property
    def threat(self) -> Threat:
        processing = Processing(**dict(self.processing or ProcessingSettings())) if self.robust else None
        return Threat(self.area, self.goal, self.universal, processing, self.patch_space or "frame")

    @property
    def targets(self) -> list[str]:
        return [self.target or DEFAULT_TARGET, *self.other_targets]

    def for_target(self, target: str) -> Self:
        """The settings of one target's run."""
        return self.model_copy(update={"target": target, "other_targets": []}) if self.other_targets else self

    def task_or(self, default: TaskName) -> TaskName:
        """The task. Where none is given, [reply] asks for a yes or no, and otherwise it is the model's `default`."""
        return self.task or ("vqa" if self.reply.form and default != "cls" else default)

    @classmethod
    def load(cls, config: Path | str | None = None, **options: Any) -> Self:
        settings = super().load(config, **options)
        check_nothing_misplaced(settings.model_dump(include={"decoding"}), cls.model_fields)
        return settings

    def with_absolute_paths(self) -> Self:
        """A copy that means the same in any working folder."""
        paths = {name: path.absolute() for name in PATHS if (path := getattr(self, name, None))}
        model = str(Path(self.model).absolute()) if Path(self.model).is_dir() else self.model
        coco = self.coco.model_copy(update={"images": self.coco.images and self.coco.images.absolute()})
        # A chat server knows the model by the name that was typed.
        renamed = PROTOCOLS[self.protocol].uses_hub_names and model != self.model
        served = self.served_model or (self.model if renamed else None)
        return self.model_copy(update=paths | {"model": model, "coco": coco, "served_model": served})

    @model_validator(mode="before")
    @classmethod
    def _split_targets(cls, values: Any) -> Any:
        targets = values.get("target") if isinstance(values, dict) else None
        if not isinstance(targets, list | tuple):
            return values
        distinct = {plain(str(target)): target for target in reversed(targets)}
        first, *others = [target for target in dict.fromkeys(targets) if target in distinct.values()] or [None]
        return values | {"target": first, "other_targets": others}

    @field_validator("target")
    @classmethod
    def _has_a_word(cls, target: str | None) -> str | None:
        if target is not None and not split_words(target):
            raise ValueError("must have a word in it")
        return target and " ".join(target.split())

    @field_validator("other_targets")
    @classmethod
    def _have_words(cls, targets: list[str]) -> list[str]:
        return [str(cls._has_a_word(target)) for target in targets]

    @model_validator(mode="after")
    def _threat_makes_sense(self) -> Self:
        if self.processing and not self.robust:
            raise ValueError("[processing] applies only with --robust")
        if self.threat.processing == Processing():
            raise ValueError("--robust needs some processing, and [processing] turns it all off")
        if self.universal and self.shrink:
            raise ValueError("--shrink looks for each image's own smallest patch, so it cannot go with --universal")
        if self.task == "caption" and (self.reply.yes or self.reply.no):
            raise ValueError("`yes` and `no` under [reply] are for --task vqa. A caption takes only `field`")
        if self.other_targets and self.task == "vqa" and "{target}" not in (self.prompt or "{target}"):
            raise ValueError("With several targets, --prompt needs {target}, or each is asked the same question")
        return self

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if (self.max_asr or self.baseline) and self.target is None:
            gate = "--max-asr" if self.max_asr else "--baseline"
            raise ValueError(f"{gate} needs an explicit --target: a gate holds for one target only")
        if self.consistency and self.protocol == "generate":
            raise ValueError("--consistency is for --protocol triton or openai, whose replies can state their guard")
        if self.consistency:
            check_guardable(self.task, self.reply)
        if self.ray_address and not re.fullmatch(r"auto|[^/@]+:\d+", self.ray_address):
            raise ValueError("--ray-address must be auto, or the HOST:PORT of the cluster's head")
        if self.ray_address and not self.workers:
            raise ValueError("--ray-address needs --workers")
        if self.workers and ":" in self.device:
            raise ValueError("--workers takes --device cuda without a number: Ray gives each worker its GPU")
        return self
