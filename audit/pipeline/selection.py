"""Choosing a run's images, and refusing those that cannot be used. It needs no model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from audit.config.settings import DEFAULT_TARGET, Settings
from audit.config.tables import CocoSettings
from audit.data.dataset import Dataset, Item, choose_images, in_reading_order
from audit.data.frames import UnreadableImage
from audit.data.labelling import Target
from audit.data.perceptual_hash import HashIndex, perceptual_hash
from audit.data.scenes import check_shows_scene
from audit.errors import InputError
from audit.geometry import get_canvas_preprocessing
from audit.results.canvases import SAME_PICTURE, distance, refuse_other_readings, seen_by_digest
from audit.results.records import RunInfo
from audit.results.store import FinishedRun
from audit.results.training import read_training
from model_repo.preprocessing import Preprocessing


def select_images(settings: Settings, started: RunInfo | None, preprocessing: Preprocessing | None = None) -> Dataset:
    """Return the images to audit.

    Args:
        started: The run that is resumed. It keeps its images, even if an earlier release drew them from other classes.
        preprocessing: The model's. With it, `unseen` also leaves out near copies of the training images.
    """
    training = read_training(settings.adapter or Path(settings.model))
    if settings.unseen and not training:
        raise InputError("--unseen needs an --adapter from `audit adapt`, which records its training images.")
    drawing = settings if settings.data_seed is None else settings.model_copy(update={"seed": settings.data_seed})
    trained_on = training.images if training else {}
    trained_hashes = HashIndex(trained_on.values())

    def is_trained_on(item: Item) -> bool:
        with suppress(UnreadableImage):
            return item.digest in trained_on or bool(
                preprocessing and trained_hashes.near(perceptual_hash(preprocessing.canvas(item.read()[0])))
            )
        return False

    first = started.images if started else ()
    dataset = choose_images(drawing, target_of(settings), is_trained_on if settings.unseen else None, first)
    if not dataset.items:
        raise InputError(f"Every image of {settings.data} trained the adapter, so --unseen leaves none.")
    check_settings_apply(dataset, settings)
    return replace(dataset, trained_on=trained_on)


def target_of(settings: Settings) -> Target:
    return Target(
        settings.target or DEFAULT_TARGET, settings.threat.hides, settings.label_map, bool(settings.consistency)
    )


def check_settings_apply(dataset: Dataset, settings: Settings) -> None:
    """Raises `InputError` if no image is usable, or a setting would do nothing. It reads no more than it must."""
    if settings.coco != CocoSettings() and Path(settings.data or "").suffix.lower() != ".json":
        raise InputError("[coco] applies only where --data is a COCO .json file.")
    if settings.every and not dataset.has_videos:
        raise InputError("--every is for videos, and the data hold none that can be read.")
    problems, usable = [], False
    for item in dataset.items:
        try:
            frame, window = item.read()
            check_shows_scene(frame)
        except UnreadableImage as error:
            problems.append(f"{item.source}: {error}")
            continue
        if window or not settings.window:
            return
        usable = True
    if not usable:
        raise InputError(f"None of the images chosen from {settings.data} can be used. {problems[0]}.")
    if not problems:
        raise InputError("`window` is for 16-bit and floating-point frames, and all of these have 8 bits. Remove it.")


def check_read_as_before(baseline: FinishedRun, dataset: Dataset) -> None:
    """Raises `InputError` if the baseline made another picture of some file than this run will."""
    info, seen = baseline.info, seen_by_digest(baseline)
    preprocessing = get_canvas_preprocessing(info.settings.threat.patch_space, info.model.preprocessing)

    def read_otherwise() -> Iterator[str]:
        for item in in_reading_order(item for item in dataset.items if item.digest in seen):
            with suppress(UnreadableImage):
                if distance(baseline.folder, seen[item.digest], preprocessing.canvas(item.read()[0])) > SAME_PICTURE:
                    yield item.source

    refuse_other_readings(baseline, read_otherwise())
