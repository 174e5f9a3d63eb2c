"""The task that the settings ask of a twin."""

from dataclasses import replace
from typing import cast

from audit.config.settings import Settings
from audit.data.dataset import Dataset
from audit.data.samples import DEMONSTRATION_CLASSES
from audit.errors import InputError
from audit.results.task import text_task
from audit.tasks.base import Task
from audit.tasks.classification import classification
from audit.tasks.labels import zero_shot_labels
from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin, FixedLabelClassifier
from audit.twins.generative import GenerativeTwin
from model_repo import RequestError
from model_repo.prompts import PROMPT_SLOT


def task_for(settings: Settings, twin: Twin, dataset: Dataset) -> Task:
    """The twin needs no weights. Raises `InputError` if the prompt, target or classes do not suit it."""
    return _text_task(settings, twin) if isinstance(twin, GenerativeTwin) else _classification(settings, twin, dataset)


def _text_task(settings: Settings, twin: GenerativeTwin) -> Task:
    task = text_task(settings, twin.checkpoint.family.caption_prompt if settings.task == "caption" else None)
    try:
        twin.prompter.prompt_tokens(task.query.prompt or "")
        twin.prompter.text(task.target)
        twin.prompter.text(task.answers("")[0])
    except RequestError as error:
        raise InputError(str(error)) from error
    task.query = replace(task.query, template=twin.processor_text(PROMPT_SLOT))
    return task


def _classification(settings: Settings, twin: Twin, dataset: Dataset) -> Task:
    if dataset.classes and dataset.loose:
        raise InputError(
            f"{settings.data} has both classes and loose images, such as {dataset.loose}."
            " Give every image a class, or none."
        )
    target, query, threshold = str(settings.target), None, None
    if isinstance(twin, ContrastiveTwin):
        classes = settings.classes or (() if settings.data else DEMONSTRATION_CLASSES)
        # The images to hide the target in are all of its class, so the others come from the rest of the data set.
        rivals = dataset.other_classes if settings.threat.hides else ()
        labels = zero_shot_labels(target, [*dataset.classes, *rivals], settings.label_map, classes)
        query = twin.class_query(labels, settings.templates)
    else:
        labels, threshold = cast(FixedLabelClassifier, twin).labels, cast(FixedLabelClassifier, twin).threshold
    if threshold and (unused := {"sup", "orig"} & settings.loss.changed.keys()):
        raise InputError(f"The loss for sigmoid scores has no weight called {min(unused)}: no class is a rival.")
    if (hides := settings.threat.hides) and (unused := {"sup", "orig"} & settings.loss.changed.keys()):
        raise InputError(f"The loss for --goal hide has no weight called {min(unused)}.")
    return classification(target, labels, dataset.classes, settings.label_map, threshold, query, hides)
