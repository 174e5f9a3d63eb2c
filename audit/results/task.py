"""A run's task, from its folder alone, and what the task says of its classes and its question."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from audit.config.settings import Settings
from audit.results.store import FinishedRun
from audit.tasks.base import Query, Task
from audit.tasks.classification import Classification, classification
from audit.tasks.text import TEXT_TASKS, Caption, TextRule, Vqa, asks_about


def task_of(run: FinishedRun) -> Task:
    info, settings = run.info, run.info.settings
    if info.labels:
        folders = {sample.label for sample in run.samples if sample.label is not None and sample.clean_png}
        arrays = run.folder.read_classes()
        query = Query(class_tokens=arrays.get("class_tokens"), class_weights=arrays.get("class_weights"))
        target, hides = str(settings.target), settings.threat.hides
        return classification(target, info.labels, folders, settings.label_map, info.threshold, query, hides)
    task = text_task(settings)
    task.query = replace(task.query, template=info.template)
    return task


def build_verification_task(run: FinishedRun) -> Task:
    """Return the run's task for re-reading its stored texts, which may be redacted."""
    if isinstance(task := task_of(run), TextRule):
        task.reads_stored_text = True
    return task


def text_task(settings: Settings, prompt: str | None = None) -> Caption | Vqa:
    """The rule of the settings' task. `prompt` stands in where they have none."""
    rule, form = TEXT_TASKS[str(settings.task)], settings.reply.form
    return rule(settings.targets[0], settings.prompt or prompt, settings.max_new_tokens, settings.threat.hides, form)


def task_fields(task: Task, classes: Sequence[str]) -> dict[str, Any]:
    """The fields of a `RunInfo` that come from the task, for images of these classes."""
    return {
        "rule_version": task.version,
        "threshold": task.threshold if isinstance(task, Classification) else None,
        "classes": list(classes),
        "target_classes": [*filter(task.is_target, classes)],
        "asks_about_target": task.name != "vqa" or asks_about(task.target, str(task.query.prompt)),
    }
