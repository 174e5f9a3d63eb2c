"""Which images are one scene: those that nearly repeat each other, and those of one group in a manifest."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np

from audit.data.frames import UnreadableImage
from audit.data.repeats import find_repeats, find_view_starts, thumbnail
from audit.data.windows import why_blank

MOST_READERS = 4


class SceneScan(NamedTuple):
    scenes: dict[str, str]
    """For each image that shares its scene with others: the scene's first image."""
    unusable: dict[str, str]
    """Why each image that is damaged, blank or of a kind that is not read gives no frame."""
    views: dict[str, str]
    """For each image that nearly repeats an earlier one of its scene: that image."""


def check_shows_scene(frame: np.ndarray) -> np.ndarray:
    """Returns the frame, or raises `UnreadableImage` if it is blank."""
    if blank := why_blank(frame):
        raise UnreadableImage(f"it shows no scene, being {blank}")
    return frame


def find_scenes(groups: Mapping[str, str | None], read: Callable[[str], np.ndarray]) -> SceneScan:
    """Reads each image once, and returns the scenes. `groups` has each one's manifest group, by its source."""

    def look(source: str) -> np.ndarray | str:
        try:
            return thumbnail(check_shows_scene(read(source)))
        except UnreadableImage as error:
            return str(error)

    # The readers switch warnings off and on again, which threads can leave in any state.
    with warnings.catch_warnings(action="ignore"), ThreadPool(min(os.cpu_count() or 1, MOST_READERS)) as threads:
        looks = dict(zip(groups, threads.imap(look, groups, 8), strict=True))
    usable = {source: look for source, look in looks.items() if not isinstance(look, str)}
    repeats = dict(zip(usable, find_repeats(list(usable.values())), strict=True))
    scenes = _joined(sorted(groups), groups, repeats)
    sizes = Counter(scenes.values())
    problems = {source: look for source, look in looks.items() if isinstance(look, str)}
    shared = {source: scene for source, scene in scenes.items() if sizes[scene] > 1}
    return SceneScan(shared, problems, _find_views(shared, usable))


def _find_views(scenes: Mapping[str, str], thumbnails: Mapping[str, np.ndarray]) -> dict[str, str]:
    members, views = defaultdict(list), dict[str, str]()
    # Shorter names first, so that frame 9 comes before frame 10.
    for source in sorted(scenes.keys() & thumbnails.keys(), key=lambda source: (len(source), source)):
        members[scenes[source]].append(source)
    for sources in members.values():
        starts = find_view_starts([thumbnails[source] for source in sources])
        views |= {
            source: sources[start] for source, start in zip(sources, starts, strict=True) if source != sources[start]
        }
    return views


def _joined(sources: Sequence[str], *labellings: Mapping[str, object]) -> dict[str, str]:
    """For each source, the first of those that any chain of shared labels joins it to."""
    from scipy.cluster.hierarchy import DisjointSet

    sets = DisjointSet(sources)
    for labels in labellings:
        first: dict[object, str] = {}
        for source in sources:
            if (label := labels.get(source)) is not None:
                sets.merge(source, first.setdefault(label, source))
    names: dict[str, str] = {}
    return {source: names.setdefault(sets[source], source) for source in sources}
