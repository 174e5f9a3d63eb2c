"""Finding a run's images and model files. This is quick, and needs no torch."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from audit.attacks.registry import attack_for
from audit.config.endpoint import PROTOCOLS, EndpointSettings
from audit.config.files import misplaced, setting_called
from audit.config.settings import Settings, check_guardable
from audit.config.tables import ProcessorSettings
from audit.config.training import AdaptSettings
from audit.data.dataset import Dataset
from audit.errors import InputError
from audit.pipeline.selection import select_images
from audit.results.comparison import check_baseline
from audit.results.reading import open_run
from audit.results.records import RunInfo
from audit.results.store import FinishedRun, RunFolder
from audit.results.targets import run_for
from audit.tasks.labels import plain
from audit.twins.loading.checkpoint import Checkpoint, checkpoint_for

_ONLY_FOR = {
    "prompt": ("generator",),
    "max_new_tokens": ("generator",),
    "label_map": ("classifier", "contrastive"),
    "classes": ("contrastive",),
    "templates": ("contrastive",),
    "new_head": ("classifier",),
}


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset
    checkpoint: Checkpoint
    baseline: FinishedRun | None
    started: RunInfo | None
    """The run that `out` already holds."""


def find_inputs(settings: Settings) -> Inputs:
    """Raises `InputError` for all that can be refused without a model."""
    attack_for(settings)
    started = RunFolder(settings.out).read_info() if settings.out and RunFolder(settings.out).started else None
    dataset = select_images(settings, started)
    baseline = open_run(run_for(settings.targets[0], settings.baseline)) if settings.baseline else None
    if baseline:
        check_baseline(baseline)
    checkpoint = deployed_checkpoint(settings)
    check_label_map(settings, [*dataset.classes, *dataset.other_classes])
    check_applies(settings, checkpoint)
    tasks = checkpoint.family.tasks
    if settings.task and settings.task not in tasks:
        raise InputError(f"{checkpoint.name} cannot do the task {settings.task}. It does: {', '.join(tasks)}.")
    task = settings.task_or(checkpoint.family.default_task)
    if settings.reply.form and task == "cls":
        raise InputError(f"[reply] does not apply to {checkpoint.name}, which gives scores and no text.")
    if unused := settings.loss.unused_in(task):
        raise InputError(f"The loss for the task {task} has no weight called {unused[0]}.")
    if settings.consistency:
        check_guardable(task, settings.reply)
    if not PROTOCOLS[settings.protocol].gives_scores and checkpoint.family.kind != "generator":
        raise InputError(f"--protocol {settings.protocol} carries text, and {checkpoint.name} is a classifier.")
    return Inputs(dataset, checkpoint, baseline, started)


def deployed_checkpoint(settings: Settings) -> Checkpoint:
    """With the library's own processor, where the settings or the protocol say that the server runs it."""
    customised, own_processor = settings.processor != ProcessorSettings(), PROTOCOLS[settings.protocol].own_processor
    checkpoint = checkpoint_for(settings, settings.processor if customised or own_processor else None)
    if customised and not checkpoint.family.chats:
        raise InputError(f"[processor] does not apply to {checkpoint.name}. Its own files set its preprocessing.")
    return checkpoint


def check_applies(settings: object, checkpoint: Checkpoint) -> None:
    kind = checkpoint.family.kind
    for name, kinds in _ONLY_FOR.items():
        if getattr(settings, name, None) and kind not in kinds:
            raise InputError(f"The setting {name} does not apply to {checkpoint.name}, a {kind} model.")


def check_label_map(settings: Settings | AdaptSettings, classes: Sequence[str]) -> None:
    """Raises `InputError` for a key that is a slip. A map may cover more classes than these images have."""
    known, keys = {plain(name) for name in classes}, {plain(key): key for key in settings.label_map}
    for name, key in keys.items():
        if name in known:
            continue
        if setting_called(key, type(settings).model_fields):
            raise misplaced(key, "label_map")
        close = difflib.get_close_matches(name, known - keys.keys(), 1, 0.8)
        if close or not known & keys.keys():
            hint = f"Did you mean {close[0]!r}?" if close else f"They have: {', '.join(classes[:10]) or 'none'}."
            raise InputError(f"{key!r} under [label_map] is no class of the images. {hint}")


def served_name(endpoint: EndpointSettings, checkpoint: Checkpoint) -> str:
    """The model's name on the endpoint, where `served_model` does not give it."""
    return checkpoint.name if PROTOCOLS[endpoint.protocol].uses_hub_names else checkpoint.served_name
