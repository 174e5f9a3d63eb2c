"""The shots of a recording. A cut that is missed only joins two scenes, so the test for one is strict."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from audit.data.video import Moment, Track, frames_from, packed_counts

SIDE = 18
LEAST_CHANGE = 0.5
"""At a cut: one less the correlation of the two frames."""
SUDDENNESS, NEIGHBOURS = 2.5, 3
"""A cut is so many times the change between any of so many frames on either side, unlike a fast pan or a flash."""
STILL, LONGEST_PAUSE = 1e-3, 60
"""The change of a repeated frame, and how many there may be."""


def shot_numbers(path: Path, moments: Sequence[Moment]) -> list[int]:
    """For moments of one recording, the shot of each, counted from 1. It is decoded up to the last of them."""
    if len(moments) < 2:
        return [1] * len(moments)
    cuts = _cuts(path, path.stat().st_mtime_ns, moments[0].track, max(moment.stamp for moment in moments))
    return [1 + bisect_right(cuts, moment.stamp) for moment in moments]


@lru_cache(1024)
def _cuts(path: Path, _modified: int, track: Track, last: int) -> list[int]:
    """The stamp of each shot's first frame, but for the first. Every run of a study asks for the same."""
    stamps, changes, before = list[int](), list[float](), None
    for stamp, outline in _outlines(path, track):
        # A change of palette can invert the picture.
        changes.append(0 if before is None or outline is None else 1 - abs(float(outline @ before)))
        stamps.append(stamp)
        before = before if outline is None else outline
        if len(stamps) > NEIGHBOURS and stamps[-1 - NEIGHBOURS] >= last:
            break
    return [stamp for n, stamp in enumerate(stamps) if changes[n] > LEAST_CHANGE and _is_sudden(changes, n)]


def _is_sudden(changes: list[float], n: int) -> bool:
    before, after = max(changes[max(n - NEIGHBOURS, 0) : n]), max(changes[n + 1 : n + 1 + NEIGHBOURS], default=0)
    # While its shutter is closed, a camera repeats one frame, and may move on.
    paused = next((back for back in range(1, min(n, LONGEST_PAUSE)) if changes[n - back] > STILL), 0)
    drift = paused * min(changes[n - paused], after)
    return changes[n] > SUDDENNESS * max(before, after, drift)


def _outlines(path: Path, track: Track) -> Iterator[tuple[int, np.ndarray | None]]:
    """For each frame, a unit vector of its coarse detail, whatever its brightness and contrast. None if it is blank."""
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

    scaler = VideoReformatter()
    for stamp, frame in frames_from(path, track):
        if (counts := packed_counts(frame)) is not None:
            frame = VideoFrame.from_ndarray(counts, "gray16le")
        small = scaler.reformat(frame, SIDE, SIDE, "gray16le", interpolation="AREA").to_ndarray()
        # The edges may hold telemetry, and the horizon is much the same in every shot.
        cells = small[1:-1, 1:-1].astype(np.float32)
        detail = (cells - cells.mean(1, keepdims=True)).ravel()
        one_level = 2 ** max(16 - frame.format.components[0].bits, 0)
        yield stamp, detail / np.linalg.norm(detail) if detail.std() > one_level else None
