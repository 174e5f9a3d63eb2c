"""Whether a stored run saw a file as it is read now. A file's digest says nothing of how it was read."""

from collections.abc import Iterable

import numpy as np

from audit.data.frames import read_frame
from audit.errors import InputError
from audit.results.records import Sample
from audit.results.store import FinishedRun, RunFolder
from audit.text import counted

SAME_PICTURE = 8
"""Gray levels, on average. Another decoder or a slightly moved window stays within it."""


def distance(folder: RunFolder, sample: Sample, canvas: np.ndarray) -> float:
    """The mean difference, in gray levels, between the sample's stored canvas and this one."""
    stored = read_frame(folder.path / str(sample.clean_png))
    return float(abs(stored.astype(np.int16) - canvas).mean()) if stored.shape == canvas.shape else np.inf


def seen_by_digest(run: FinishedRun) -> dict[str | None, Sample]:
    """The records that have a canvas, by the digests of their files."""
    return {run.info.images[sample.source]: sample for sample in run.samples if sample.clean_png}


def check_read_alike(old: FinishedRun, new: FinishedRun) -> None:
    """Raises `InputError` if the two runs made different pictures of one file."""

    def differ(was: Sample, now: Sample) -> bool:
        is_resized = new.info.settings.patch_space == "model-input"
        if is_resized and old.info.model.preprocessing != new.info.model.preprocessing:
            return (was.window is None) != (now.window is None)
        if was.clean_png == now.clean_png:
            return False
        return distance(old.folder, was, read_frame(new.folder.path / str(now.clean_png))) > SAME_PICTURE

    before, after = seen_by_digest(old), seen_by_digest(new)
    refuse_other_readings(old, (now.source for key, now in after.items() if key in before and differ(before[key], now)))


def refuse_other_readings(old: FinishedRun, sources: Iterable[str]) -> None:
    """Raises `InputError` if there is any source that the older run read otherwise."""
    if found := sorted(sources):
        raise InputError(
            f"{old.folder.path} made other pictures of {counted(len(found), 'file')}, such as {found[0]}, so the two"
            " runs cannot be compared. If it read previews or dropped a fourth channel, give --radiometric preview or"
            " --channel colour. Otherwise, make a new baseline."
        )
