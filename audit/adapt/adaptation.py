"""From a base model and its examples to a folder with a peft adapter, its record and its card."""

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from audit.adapt.examples import Examples
from audit.adapt.lora import add_lora
from audit.adapt.objectives import objective_for
from audit.adapt.progress import Progress, resumable_folder
from audit.adapt.trainer import Trainer, accuracy, images_of
from audit.config.files import given
from audit.config.training import AdaptSettings
from audit.files import json_digest
from audit.results.training import TRAINING, Training
from audit.text import printable
from audit.twins.factory import load_twin
from audit.twins.loading.adapter_folder import open_adapter
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.head import Head
from audit.twins.loading.placement import Placement, release_memory

MOST_CLASSES_SHOWN = 50
_MAY_CHANGE_ON_RESUME = {"model", "data", "held_out", "out", "device", "precision"}
"""What they lead to is compared in their place."""


def write_adapter(
    checkpoint: Checkpoint,
    examples: Examples,
    settings: AdaptSettings,
    placement: Placement,
    out: Path,
    say: Callable[[str], None],
) -> Training:
    """Trains, or goes on where the same training stopped. `out` comes to be only when the adapter is whole."""
    images = [
        [(i.digest, i.label, i.captions, repr(i.window)) for i in s] for s in (examples.training, examples.held_out)
    ]
    recipe = settings.model_dump(mode="json", exclude=_MAY_CHANGE_ON_RESUME), placement.precision
    libraries = [version(name) for name in ("infrapatch-audit", "peft", "transformers")]
    with resumable_folder(out, json_digest([checkpoint.digest, images, recipe, libraries])) as (folder, progress):
        if progress.has_others and not progress.state:
            say("The training that was stopped had other settings, images or weights, so this one starts afresh.")
        return _train_into(checkpoint, examples, settings, placement, folder, progress, say)


def _train_into(
    checkpoint: Checkpoint,
    examples: Examples,
    settings: AdaptSettings,
    placement: Placement,
    folder: Path,
    progress: Progress,
    say: Callable[[str], None],
) -> Training:
    source = checkpoint.source
    base = str(source.folder.absolute()) if Path(source.location).is_dir() else source.location
    say(f"Loading {checkpoint.name} in {placement.precision} on {placement.device}.")
    twin = load_twin(checkpoint, placement.device, placement.precision)
    objective = objective_for(twin, examples, settings)
    taught = f"of {len(examples.classes)} classes" if examples.classes else "and their captions"
    say(f"Training on {len(examples.training)} images {taught}, with {len(examples.held_out)} held out.")
    before = None if settings.new_head else accuracy(twin, objective, examples.held_out, progress, "before")

    torch.manual_seed(settings.seed)
    first = examples.training[:1]
    images = images_of(twin, [first[0].read()[0]])
    adapted, layers = add_lora(twin, settings.rank, partial(objective.loss, images, first, np.random.default_rng(0)))
    trainer = Trainer(twin, objective, examples.training, settings)
    losses = trainer.train(progress, say)
    adapted.peft_config["default"].base_model_name_or_path = base
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
    recipe = settings.model_dump(
        include={"rank", "epochs", "batch_size", "seed", "patch_area", "consistency", "prompt"}
    )
    recipe |= {"learning_rate": trainer.learning_rate, "precision": placement.precision}
    del twin, objective, adapted, trainer
    release_memory()

    # Measured on the stored files, loaded as an audit loads them.
    say("Measuring the stored adapter.")
    head = Head(scores="softmax") if settings.new_head else checkpoint.head
    stored = replace(checkpoint, adapter=open_adapter(folder, source), head=head)
    twin = load_twin(stored, placement.device, placement.precision)
    objective = objective_for(twin, examples, settings)
    training = Training(
        model=Path(base).name if Path(base).is_absolute() else base,
        weights=checkpoint.digest,
        objective=objective.objective,
        measure=objective.measure,
        recipe=given(recipe),
        layers=layers,
        classes=list(checkpoint.labels or examples.classes),
        new_head=settings.new_head,
        before=before,
        after=accuracy(twin, objective, examples.held_out, progress, "after"),
        held_out_lookalikes=examples.held_out_lookalikes,
        losses=losses,
        images={str(item.digest): examples.hashes[str(item.digest)] for item in examples.training},
    )
    (folder / TRAINING).write_text(training.model_dump_json(indent=2), encoding="utf-8")
    (folder / "README.md").write_text(model_card(training), encoding="utf-8")
    return training


def model_card(training: Training) -> str:
    rows = {
        "Base model": _literal(training.model),
        "Weights hash": training.weights,
        "Objective": training.objective,
        "Training images": len(training.images),
        "Classes": ", ".join(map(_literal, training.classes[:MOST_CLASSES_SHOWN]))
        + ", and more" * (len(training.classes) > MOST_CLASSES_SHOWN),
        "Head": "new, with these classes in this order" * training.new_head,
        "Adapted layers": ", ".join(map(_literal, training.layers)),
        **{name.replace("_", " ").capitalize(): _literal(str(value)) for name, value in training.recipe.items()},
        "Loss by epoch": ", ".join(f"{loss:.3f}" for loss in training.losses),
    }
    limits = ["Accuracy says nothing of robustness. Audit the adapter with `audit run --unseen`."]
    if training.held_out_lookalikes:
        limits.append(
            f"{training.held_out_lookalikes} held-out images nearly repeat training images, so the accuracy may be"
            " too high. A manifest's `group` column keeps such frames on one side."
        )
    return "\n".join(
        [
            f"---\nlibrary_name: peft\nbase_model: {json.dumps(training.model)}\ntags: [lora, infrared]\n---\n",
            "# Infrared LoRA adapter\n",
            f"## Held-out accuracy\n\nAn image counts as right if {training.measure}.\n",
            f"- Before: {training.before or 'none, because the base model has other labels'}",
            f"- After: {training.after}",
            "\n## Training\n",
            *(f"- {name}: {value}" for name, value in rows.items() if value),
            "\n## Limits\n",
            *(f"- {limit}" for limit in limits),
            "",
        ]
    )


def _literal(text: str) -> str:
    """As Markdown code, which no text can break out of."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " * ("`" in text)
    return f"{fence}{space}{printable(text)}{space}{fence}"
