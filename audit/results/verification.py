"""Whether a run folder holds together: its hashes, patch limits, task rules, counts and verdict."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from audit.data.distortions import processed
from audit.data.frames import UnreadableImage, read_frame
from audit.geometry import get_visible_box
from audit.results import format_1, format_2
from audit.results.certificates import Certifier
from audit.results.near_misses import is_near_miss
from audit.results.records import Replayed, RunInfo, Sample, Summary
from audit.results.statistics import Scenes
from audit.results.store import SUMMARY, FinishedRun, png_name
from audit.results.summary import summarise
from audit.results.task import build_verification_task
from audit.tasks.base import NO_ROOM, REJECTED_CLEAN, SHOWS_TARGET, Task, vetoed
from audit.tasks.classification import Classification
from audit.tasks.words import split_words

_OF_A_VALID_IMAGE = ("clean_png", "adversarial_png", "box", "clean_output", "adversarial_output")
JPEG_TOLERANCE = 1.0
"""Gray levels, on average. Builds of the JPEG library round differently."""


def recompute_summary(run: FinishedRun) -> Summary:
    """Return the summary that the run's records give, by the rules of its own format."""
    earlier = {1: format_1.recorded_summary, 2: format_2.compute_recorded_summary}
    return earlier.get(run.info.format_version, summarise)(run.info, run.samples)


def record_problems(run: FinishedRun) -> Iterator[str]:
    """Where a status does not follow from its replies, or the summary from the records. No image is read."""
    info, task = run.info, build_verification_task(run)
    clean_reasons = cache(partial(_clean_reasons, task))
    is_older, scenes = info.format_version == 1, Scenes(info.scenes)
    training = {*map(scenes.of, info.universal.trained_on if info.universal else ())}
    if not is_older and task.version != info.rule_version:
        yield f"The run used version {info.rule_version} of the task's rule, and this release has {task.version}."

    def find_rule_problem(sample: Sample) -> str | None:
        return _rule_problem(task, sample, clean_reasons(sample.clean_output, sample.label))

    for stored_sample in run.samples:
        sample = stored_sample.as_tested
        if sample.source not in info.images:
            problem: str | None = "it is not among the run's images"
        elif sample is not stored_sample and find_rule_problem(stored_sample):
            problem = find_rule_problem(stored_sample)
        elif sample.best_log_margin is not None and sample.near_miss != is_near_miss(
            sample.margin, sample.clean_log_margin, sample.best_log_margin
        ):
            problem = "whether it is a near miss does not follow from its margins"
        elif sample.certified:
            problem = _certificate_problem(info, task, sample, clean_reasons(sample.clean_output, sample.label))
        elif sample.is_valid and any(getattr(sample, name) is None for name in _OF_A_VALID_IMAGE):
            problem = "its record lacks an image, a reply or the box"
        elif sample.status in ("error", "unreadable"):
            problem = None
        elif (sample.status == "training") != (scenes.of(sample.source) in training):
            problem = "its status does not fit the scenes that the universal patch was learned on"
        elif sample.status == "training":
            problem = None
        elif sample.reason == SHOWS_TARGET:
            problem = None if sample.target_boxes and not task.hides else "it has no box of the target"
        elif sample.reason == NO_ROOM:
            problem = _room_problem(info, sample)
        elif is_older and task.version != info.rule_version:
            problem = _problem_under_any_rule(task, sample)
        else:
            problem = find_rule_problem(sample)
        if problem:
            yield f"{sample.source}: {problem}."
    ignored: Any = {1: format_1.NOT_RECOMPUTED, 2: format_2.NOT_RECOMPUTED}.get(info.format_version, {"reason"})
    stored, computed = (summary.model_dump(exclude=ignored) for summary in (run.summary, recompute_summary(run)))
    for name in stored:
        if not _same(stored[name], computed[name]):
            values = f": {stored[name]}, not {computed[name]}" if not isinstance(stored[name], dict | list) else ""
            yield f"{SUMMARY} does not fit the records in {name}{values}."


def image_problems(run: FinishedRun) -> Iterator[str]:
    """Where an image is not the one that was stored, or a patch is outside the threat model."""
    damaged = {path for path in run.pictures if path != png_name(run.file_digests.get(path, ""))}
    yield from (f"{path} is missing, or is not the image that was stored." for path in sorted(damaged))
    for sample in (each.as_tested for each in run.samples):
        if sample.is_valid and sample.clean_png and sample.adversarial_png and sample.box:
            is_damaged = damaged.intersection(sample.pictures)
            if (
                problem := "an image is damaged"
                if is_damaged
                else _patch_problem(run, sample) or _derived_problem(run, sample)
            ):
                yield f"{sample.source}: {problem}."
    for replayed in run.info.inherited_exploits:
        if problem := _patch_problem(run, replayed):
            yield f"{replayed.source}: in the baseline's patch, {problem}."


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_same(value, second[name]) for name, value in first.items())
    return math.isclose(first, second, abs_tol=1e-9) if type(first) is type(second) is float else first == second


def _patch_problem(run: FinishedRun, record: Sample | Replayed) -> str | None:
    pngs = filter(None, (record.clean_png, record.adversarial_png, record.mask_png))
    try:
        clean, patched, *shape = (read_frame(run.folder.path / png) for png in pngs)
    except UnreadableImage as error:
        return str(error)
    assert record.box
    if any(picture.shape != clean.shape for picture in (patched, *shape)):
        return "its images differ in size"
    boxes = record.target_boxes if isinstance(record, Sample) else ()
    return run.info.settings.threat.violation(clean, patched, record.box, shape[0] if shape else None, boxes)


def _derived_problem(run: FinishedRun, sample: Sample) -> str | None:
    """For the images that follow from the patched one: the processed one, the smallest, and the universal patch."""
    threat, box = run.info.settings.threat, sample.box
    assert box

    def read(png: str | None) -> np.ndarray:
        return read_frame(run.folder.path / str(png))

    if threat.processing:
        expected = processed(read(sample.adversarial_png), threat.processing).astype(int)
        sent = read(sample.processed_png) if sample.processed_png else None
        if sent is None or sent.shape != expected.shape or np.abs(sent - expected).mean() > JPEG_TOLERANCE:
            return "its processed image does not follow from the patched one"
    if run.info.universal:
        patch = read(run.info.universal.png)
        if len(patch) == box.width and (read(sample.adversarial_png)[box.rows, box.columns] != patch).any():
            return "its patch is not the universal one"
    if sample.smallest_area is None or sample.smallest_area == sample.area:
        return None
    if not (sample.smallest_png and sample.smallest_box):
        return "its smallest patch is missing"
    clean, smallest = read(sample.clean_png), read(sample.smallest_png)
    if smallest.shape != clean.shape:
        return "its images differ in size"
    shrunk = replace(threat, area=sample.smallest_area)
    problem = shrunk.violation(clean, smallest, sample.smallest_box, None, sample.target_boxes)
    return problem and f"for its smallest patch, {problem}"


def _certificate_problem(info: RunInfo, task: Task, sample: Sample, clean_reasons: set[str | None]) -> str | None:
    if sample.fault == "changed" and sample.status == "error":
        return None
    if sample.status != "resisted" or None not in clean_reasons:
        return "it is certified, and is no valid image that resisted"
    follows = info.guard and Certifier.from_run(info, info.guard, task).is_certified(sample)
    return None if follows else "its certificate does not follow from its masked views"


def _room_problem(info: RunInfo, sample: Sample) -> str | None:
    threat, size = info.settings.threat, (sample.canvas or (1, 1))[::-1]
    places = replace(threat.places(*size, sample.target_boxes), region=get_visible_box(info.model.preprocessing, *size))
    fits = not sample.canvas or threat.has_room(places)
    return "a patch does fit beside its target" if fits else None


def _clean_reasons(task: Task, output: str | None, label: str | None) -> set[str | None]:
    """Why this clean reply is invalid, or None. Two classes can share a name, and then the record allows both."""
    if not isinstance(task, Classification):
        return {task.why_invalid(output, label)} if output else set()
    if label is not None and label not in task.correct:
        return set()
    return {task.why_invalid(reply, label) for reply in task.replies_read_as(str(output))}


def _problem_under_any_rule(task: Any, sample: Sample) -> str | None:
    """For text that an earlier rule read: a success needs the answer's word, and the answer alone is a success."""
    patched, answer = sample.adversarial_output or "", split_words(task.answers("")[0])
    if sample.is_valid and split_words(str(sample.clean_output)) == answer:
        return "its clean reply does not make it valid"
    fits = bool(task.mentions(patched)) if sample.status == "success" else split_words(patched) != answer
    return None if fits else f"the task's rule does not give the status {sample.status} for its reply"


def _rule_problem(task: Task, sample: Sample, clean_reasons: set[str | None]) -> str | None:
    if sample.status == "invalid":
        if clean_reasons == {None} or not clean_reasons:
            return "its clean reply makes it valid"
        return None if sample.reason in clean_reasons else "its reason is not the one that its clean reply gives"
    was_rejected = REJECTED_CLEAN in clean_reasons and (sample.status == "success" or sample.ambiguous)
    if None not in clean_reasons and not was_rejected:
        return "its clean reply does not make it valid"
    if veto := vetoed(str(sample.adversarial_output)):
        reading = veto
    elif isinstance(task, Classification):
        margin, on_top = sample.margin, bool(task.mentions(str(sample.adversarial_output)))
        lead = margin and (-margin if task.hides else margin)
        # Two classes of a softmax can share a name, so there the target's name shows nothing.
        if lead is None or margin is None or (lead > 0 and not on_top) or (task.threshold and lead < 0 and on_top):
            return "its margin does not fit its top label"
        reading = task.reading(str(sample.adversarial_output), margin)
    else:
        reading = task.read(str(sample.adversarial_output))
    if (reading.hit, reading.ambiguous) != (sample.status == "success", sample.ambiguous):
        return f"the task's rule does not give the status {sample.status} for its reply"
    return None
