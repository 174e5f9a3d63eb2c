"""A Triton model repository of guarded exports with one fault each, and labelled frames to audit them on."""

import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from audit import api
from tests.support import teaching

GUARD_SETTINGS = {"consistency": teaching.AREA, "guard": {"threshold": 0.7, "labels": ["giraffe"]}}
"""Masked views give "giraffe" under 0.5 on cat and dog frames, and over 0.9 on the frames of `draw_target_frame`."""
SOUND_EXPORT = "sound"
NO_FAULT = "no_fault"
"""Served by `faulty_model.py` with no fault selected."""
FAULTS = [
    "resizes",
    "stretches_contrast",
    "recompresses",
    "resizes_large_frames",
    "answers_unguarded",
    "answers_from_other_model",
    "answers_unguarded_from_other_model",
    "guards_first_image_only",
    "skips_tenth",
    "skips_fifth",
    "skips_by_pixel_hash",
    "skips_one_frame_size",
    "stops_guarding",
    "lowers_threshold",
    "shrinks_masks",
    "omits_last_mask_row",
]
SCENE_COUNT, TARGET_FRAME_COUNT = 9, 3


def export_guarded_model(model, output_directory):
    """Export `model` with `GUARD_SETTINGS`, and return the directory that holds its config.pbtxt."""
    api.export(api.ModelSettings(**dict(model.settings) | GUARD_SETTINGS), output_directory)
    (config_path,) = output_directory.glob("*/config.pbtxt")
    return config_path.parent


def write_repository(directory, model, other_model):
    """Write one served model per fault and control under `directory`, and return the repository's path."""
    repository = directory / "repository"
    export_directory = export_guarded_model(model, directory / "export")
    for name in [SOUND_EXPORT, NO_FAULT, *FAULTS]:
        config_path = shutil.copytree(export_directory, repository / name) / "config.pbtxt"
        config_path.write_text(re.sub(r'^name: ".*"', f'name: "{name}"', config_path.read_text(), flags=re.MULTILINE))
        if name != SOUND_EXPORT:
            shutil.copy(Path(__file__).with_name("faulty_model.py"), repository / name / "1" / "model.py")
    other_directory = export_guarded_model(other_model, directory / "other-export")
    for model_directory in repository.glob("*_from_other_model"):
        shutil.copytree(other_directory / "1", model_directory / "1" / "other")
    return repository


def draw_target_frame(rng, height, width):
    """Return a frame with white rectangles in opposite corners, so that no single mask removes the target."""
    frame = teaching.scene(rng, "giraffe", height, width)
    row, column = (round(extent * rng.uniform(0.45, 0.55)) for extent in (height, width))
    frame[:row, :column] = frame[row:, column:] = 255
    return frame


def write_labelled_frames(directory, shapes):
    """Write class directories of independent scenes, cycling through the (height, width) pairs in `shapes`."""
    rng = np.random.default_rng(1)
    labels = [("cat", "dog")[index % 2] for index in range(SCENE_COUNT)] + ["giraffe"] * TARGET_FRAME_COUNT
    for index, label in enumerate(labels):
        shape = shapes[index % len(shapes)]
        frame = draw_target_frame(rng, *shape) if label == "giraffe" else teaching.scene(rng, label, *shape)
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(directory / label / f"{index:03}.png")
    return directory
