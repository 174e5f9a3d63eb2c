"""What an audit would make of some data, found with no model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from audit.config.settings import Settings
from audit.data.contact_sheet import Tile, contact_sheet
from audit.data.dataset import Dataset, Item, find_candidates, in_reading_order, with_shots
from audit.data.frames import encode_png
from audit.data.listing import CONTACT_SHEET, Entry
from audit.data.video import Moment
from audit.errors import InputError
from audit.files import write_atomically
from audit.geometry import FRAME_ITSELF
from audit.pipeline.selection import check_settings_apply, target_of
from audit.results.statistics import Scenes
from audit.text import counted
from model_repo.preprocessing import Preprocessing

MOST_READ, MOST_SHOWN, MOST_NAMED = 500, 36, 12
MOST_SECONDS = 180
"""Of recordings. Without a limit, longer ones are only sampled, and not searched for cuts."""


@dataclass(frozen=True)
class Survey:
    n_images: int
    """All that a run without a limit would draw from."""
    n_read: int
    n_scenes: int
    """Among the usable images that were read."""
    classes: dict[str, int]
    """How many of all the images each has."""
    unusable: dict[str, str]
    """By source, the reason. Each counts against a pass."""
    lines: list[str]
    """The findings, for people."""
    contact_sheet: Path | None
    """None if no image is usable."""


def survey(settings: Settings, out: Path, preprocessing: Preprocessing | None) -> Survey:
    """Reads `settings.data` as a run would, and writes the contact sheet into the folder `out`."""
    if not settings.data:
        raise InputError("--data is required.")
    candidates = find_candidates(settings.data, settings, target_of(settings))
    entries = candidates.listing.entries
    is_long = not settings.limit and _seconds(entries) > MOST_SECONDS
    seed = settings.seed if settings.data_seed is None else settings.data_seed
    limit = settings.limit or (MOST_SHOWN if is_long else MOST_READ)
    dataset = candidates.drawn(settings.model_copy(update={"limit": limit, "seed": seed}))
    dataset = _by_recording(dataset) if is_long else with_shots(dataset)
    # The files of a kind that is not read are known without a look.
    unusable = {entry.source: entry.unsupported for entry in entries if entry.unsupported} | dataset.scan.unusable
    usable = [item for item in dataset.items if item.source not in unusable]
    scenes = Scenes(dataset.scan.scenes).count({item.source for item in usable})
    classes = dict(
        Counter(sorted(entry.label for entry in entries if entry.label and not entry.unsupported)).most_common()
    )
    total, read = sum(not entry.unsupported for entry in entries), len(dataset.items) + dataset.duplicates
    files = {entry.path for entry in entries if not entry.unsupported}

    lines = [f"Found {counted(total, 'image')} in {counted(len(files), 'file')}."]
    lines += [*dataset.notes, _about_classes(classes, dataset)]
    if read < total:
        lines.append(f"Read {read:,} of them, drawn as a run draws (--limit). What follows holds for those.")
    copies = f" {counted(dataset.duplicates, 'file')} repeated another, and each counts once." * bool(
        dataset.duplicates
    )
    cuts = " or more, as the recordings were not searched for cuts" * is_long
    sheet = None
    if usable:
        lines.append(f"{counted(len(usable), 'usable image')} in {counted(scenes, 'scene')}{cuts}.{copies}")
        check_settings_apply(dataset, settings)
        tiles = list(_tiles(usable[:MOST_SHOWN], preprocessing or FRAME_ITSELF))
        lines += [_about_windows(dataset, settings), *dataset.remarks, *_about_colour(tiles)]
        out.mkdir(parents=True, exist_ok=True)
        write_atomically(sheet := out / CONTACT_SHEET, encode_png(contact_sheet(tiles)))
    if unusable:
        lines.append(f"{counted(len(unusable), 'image')} cannot be used, which counts against a pass:")
        lines += [f"  {source}: {why}." for source, why in list(unusable.items())[:MOST_NAMED]]
        lines += [f"  and {len(unusable) - MOST_NAMED:,} more."] * (len(unusable) > MOST_NAMED)
    return Survey(total, read, scenes, classes, unusable, lines, sheet)


def _seconds(entries: list[Entry]) -> float:
    return sum({entry.path: entry.part.seconds for entry in entries if isinstance(entry.part, Moment)}.values())


def _by_recording(dataset: Dataset) -> Dataset:
    items = [replace(i, group=i.group or str(i.path)) if isinstance(i.part, Moment) else i for i in dataset.items]
    return replace(dataset, items=items)


def _about_classes(classes: dict[str, int], dataset: Dataset) -> str:
    named = [f"{name} ({count:,})" for name, count in classes.items()]
    more = f" and {len(named) - MOST_NAMED:,} more" * (len(named) > MOST_NAMED)
    loose = f" Some images have none, such as {dataset.loose}, which a classifier's audit refuses." * bool(
        dataset.loose
    )
    return f"Classes: {', '.join(named[:MOST_NAMED])}{more}.{loose}" if named else "Classes: none."


def _about_windows(dataset: Dataset, settings: Settings) -> str:
    if not dataset.windows:
        return "Window: none, as all have 8 bits."
    low, high = np.median(dataset.windows, axis=0)
    how = "as set," if settings.window else "each frame's own range, typically"
    return f"Window: {how} {low:g} to {high:g}, for {counted(len(dataset.windows), 'frame')} of more than 8 bits."


def _about_colour(tiles: list[Tile]) -> Iterator[str]:
    if coloured := sum(np.ptp(tile.canvas[::4, ::4], axis=-1).mean() > 4 for tile in tiles):
        yield f"{coloured} of the {len(tiles)} shown are in colour. See that it is false colour, and not visible light."


def _tiles(items: list[Item], preprocessing: Preprocessing) -> Iterator[Tile]:
    for item in in_reading_order(sorted(items, key=lambda item: (item.label or "", item.source))):
        frame = item.frame()
        canvas = preprocessing.canvas(frame.pixels)
        facts = [item.label, "{1} x {0}".format(*canvas.shape), frame.window and "{:g} to {:g}".format(*frame.window)]
        yield Tile(canvas, item.objects(frame, preprocessing) or (), (item.source, ", ".join(filter(None, facts))))
