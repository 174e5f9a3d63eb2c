"""A run's images, from their files to their canvases."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import get_args

import numpy as np

from audit.data.dataset import Item, in_reading_order
from audit.data.frames import UnreadableImage, encode_png
from audit.data.origin import read_mark
from audit.data.perceptual_hash import HashIndex, perceptual_hash
from audit.data.scenes import check_shows_scene
from audit.data.video import Moment
from audit.geometry import get_canvas_preprocessing
from audit.pipeline.jobs import InputImage, Sink
from audit.pipeline.plan import Plan
from audit.results.canvases import distance
from audit.results.records import Origin, Sample
from audit.results.store import RunFolder
from audit.tasks.base import Reply, Task
from audit.tasks.classification import Classification

SAMPLED_IMAGES = 12
"""The first so many get the extra passes that describe or check a run as a whole."""


def read_images(plan: Plan, items: Iterable[Item], sink: Sink) -> Iterator[InputImage]:
    """Reads each image when it is asked for. One that cannot be used is recorded here, and not given."""
    trained_on = plan.dataset.trained_on
    trained_hashes = HashIndex(trained_on.values())
    sampled = {item.source for item in plan.dataset.items[:SAMPLED_IMAGES]}
    for item in items:
        try:
            sample, canvas = _read(plan, item)
        except UnreadableImage as error:
            sink.record(_blank_record(item).updated(status="unreadable", reason=str(error)))
            continue
        look = str(sample.look)
        sample = sample.updated(
            origin=_origin(item) or plan.settings.origin,
            training="same" if item.digest in trained_on else "alike" if trained_hashes.near(look) else None,
            clean_png=sink.keep_png(encode_png(canvas)),
        )
        yield InputImage(sample, canvas, item.source in sampled)


def read_samples(plan: Plan, items: Iterable[Item]) -> Iterator[tuple[Sample, np.ndarray]]:
    """Yield the unjudged record and the canvas of each of `items` that can be used. Nothing is stored."""
    for item in items:
        with suppress(UnreadableImage):
            yield _read(plan, item)


def records_read_otherwise(plan: Plan, samples: Mapping[str, Sample], folder: RunFolder) -> Iterator[Sample]:
    """For a resumed run: the records whose pixels, class or boxes are others now, as errors, to be made again."""
    for item in in_reading_order(plan.dataset.files):
        if not (was := samples.get(item.source)) or was.status in ("error", "unreadable"):
            continue
        try:
            now, canvas = _read(plan, item)
            labels = (now.label, *(each.label for each in now.objects or ()))
            is_same = was.objects == now.objects and was.label in labels and not distance(folder, was, canvas)
        except UnreadableImage:
            is_same = False
        if not is_same:
            yield was.model_copy(update={"status": "error", "reason": "it was read or labelled otherwise before"})


def label_for(task: Task, clean: Reply, sample: Sample) -> str | None:
    """The image's class. A classifier is right to name any object on the canvas, and that is then its class."""
    if not isinstance(task, Classification):
        return sample.label
    others = (each.label for each in sample.objects or () if task.correct.get(each.label))
    return next((label for label in (sample.label, *others) if not task.why_invalid(clean, label)), sample.label)


def _blank_record(item: Item) -> Sample:
    sample = Sample(source=item.source, label=item.label, group=item.group, status="error")
    return sample.updated(time=item.part.seconds) if isinstance(item.part, Moment) else sample


def _read(plan: Plan, item: Item) -> tuple[Sample, np.ndarray]:
    """What the file alone says of the record, and the canvas. Raises `UnreadableImage`."""
    frame, preprocessing = item.frame(), plan.expectation.preprocessing
    # The model's crop can lose what the frame showed.
    model_input = check_shows_scene(preprocessing.canvas(check_shows_scene(frame.pixels)))
    patch_space = plan.settings.threat.patch_space
    objects = item.objects(frame, get_canvas_preprocessing(patch_space, preprocessing))
    fields = {
        "window": frame.window,
        "read_with": frame.remarks,
        "objects": objects,
        "look": perceptual_hash(model_input),
    }
    return _blank_record(item).updated(**fields), frame.pixels if patch_space == "frame" else model_input


def _origin(item: Item) -> str | None:
    if item.demonstration:
        return "approximation"
    mark = read_mark(item.path)
    return mark and (mark.method if mark.method in get_args(Origin)[1:] else "synthetic")
