"""Choosing a run's images."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np

from audit.config.images import ImageSettings, PixelSettings
from audit.data.boxes import Annotation, LabelledBox
from audit.data.coco import papers_selection
from audit.data.frames import Frame, UnreadableImage, as_sentences, read_file
from audit.data.labelling import Target, classes_in, list_background, wanted_for
from audit.data.layouts import list_data
from audit.data.listing import Entry, Listing
from audit.data.names import Band
from audit.data.samples import DEMONSTRATION, infrared_style, sample_path
from audit.data.scenes import SceneScan, find_scenes
from audit.data.shots import shot_numbers
from audit.data.video import Moment
from audit.data.windows import Window
from audit.errors import InputError
from audit.files import file_digest, json_digest
from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class Item(Entry):
    digest: str | None = None
    """Of the file, and of the frame's place in it if it has several. None if it cannot be opened or is not read."""
    settings: PixelSettings = field(default_factory=PixelSettings)
    demonstration: bool = False

    @property
    def window(self) -> Window | None:
        """The fixed one, if any."""
        return self.settings.window

    def frame(self) -> Frame:
        """Raises `UnreadableImage`."""
        if self.unsupported:
            raise UnreadableImage(self.unsupported)
        frame = read_file(self.path, self.settings, self.part)
        return frame._replace(pixels=infrared_style(frame.pixels)) if self.demonstration else frame

    def read(self) -> tuple[np.ndarray, Window | None]:
        """The frame's pixels, and its window if it needed one."""
        return self.frame()[:2]

    def objects(self, frame: Frame, preprocessing: Preprocessing) -> list[LabelledBox] | None:
        """The labelled objects on the canvas of its frame. None if the image has no annotation."""
        height, width = frame.pixels.shape[:2]
        return self.annotation_on(frame).on_canvas(height, width, preprocessing) if self.annotation else None

    def annotation_on(self, frame: Frame) -> Annotation:
        """Its objects in shares of its frame, which lacks the file's telemetry rows."""
        (height, width), (top, bottom) = frame.pixels.shape[:2], frame.cut_rows
        return (self.annotation or Annotation((), None)).within(top + height + bottom, width, (0, top, width, height))


ItemFilter = Callable[[Item], bool]


@dataclass(frozen=True)
class Dataset:
    items: list[Item]
    classes: list[str]
    """Every class, also those that the limit leaves out."""
    loose: str | None = None
    """One of the images that have no class."""
    duplicates: int = 0
    unsupported: list[Item] = field(default_factory=list)
    """Files with pictures that are not read. A limit draws the same share of them."""
    trained_on: Mapping[str, str] = field(default_factory=dict)
    """The adapter's training images, where known: the coarse hash of each, by its file's digest."""
    other_classes: list[str] = field(default_factory=list)
    """The data set's classes that no chosen image has as its label."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user: how the data set was understood, and what was passed over."""
    has_videos: bool = False

    @property
    def files(self) -> list[Item]:
        """All that a run has to account for."""
        return [*self.items, *self.unsupported]

    @property
    def scan(self) -> SceneScan:
        """The scenes, and the files that cannot be used. Finding them reads every image."""
        return self._scanned[0]

    @property
    def windows(self) -> list[Window]:
        """Of the usable frames that needed one."""
        return [frame.window for frame in self._scanned[1] if frame.window]

    @property
    def remarks(self) -> list[str]:
        """Sentences on the usable frames that were not read as plain pictures."""
        return as_sentences(remark for frame in self._scanned[1] for remark in frame.remarks)

    @cached_property
    def _scanned(self) -> tuple[SceneScan, list[Frame]]:
        """The frames are without their pixels."""
        items, frames = {item.source: item for item in in_reading_order(self.files)}, {}

        def read(source: str) -> np.ndarray:
            frame = items[source].frame()
            frames[source] = frame._replace(pixels=np.empty(0))
            return frame.pixels

        scan = find_scenes({source: item.group for source, item in items.items()}, read)
        return scan, [frame for source, frame in frames.items() if source not in scan.unusable]


@dataclass(frozen=True)
class Candidates:
    """The images that an audit may draw from."""

    listing: Listing
    other_classes: list[str]
    background: list[Entry] = field(default_factory=list)
    """The images without the target, on which a guard against hiding is measured. A limit applies to them apart."""

    def drawn(
        self, settings: ImageSettings, leave_out: ItemFilter | None = None, first: Container[str] = ()
    ) -> Dataset:
        """Up to the limit of distinct files, evenly from the classes. A larger limit only adds to them.

        Args:
            leave_out: Tells which images are not to be drawn.
            first: Sources that go before all others.
        """
        readable = [entry for entry in self.listing.entries if not entry.unsupported]
        unsupported = [entry for entry in self.listing.entries if entry.unsupported]
        items, duplicates, drawn, digest_of = dict[str, Item](), 0, 0, cache(_digest)
        pixels = settings.pixels
        for entry in sorted(_in_turn(readable, settings.seed), key=lambda entry: entry.source not in first):
            if len(items) == settings.limit:
                break
            drawn, digest = drawn + 1, digest_of(entry.path)
            if digest and entry.part is not None:
                digest = json_digest([digest, getattr(entry.part, "stamp", entry.part)])
            item = Item(**vars(entry), digest=digest, settings=pixels)
            if not (leave_out and leave_out(item)):
                # A copy is no new evidence, and would narrow the interval.
                duplicates += items.setdefault(digest or item.source, item) is not item
        unsupported.sort(key=lambda entry: (entry.source not in first, json_digest([settings.seed, entry.source])))
        share = math.ceil(len(unsupported) * drawn / len(readable))
        unread = [Item(**vars(entry)) for n, entry in enumerate(unsupported) if n < share or entry.source in first]
        has_boxes = any(entry.annotation for entry in readable)
        return Dataset(
            list(items.values()),
            sorted({entry.label for entry in readable if entry.label}),
            None if has_boxes else next((entry.source for entry in readable if not entry.label), None),
            duplicates,
            unread,
            other_classes=self.other_classes,
            notes=self.listing.notes,
            has_videos=any(isinstance(entry.part, Moment) for entry in readable),
        )


def choose_images(
    settings: ImageSettings,
    target: Target | None = None,
    leave_out: ItemFilter | None = None,
    first: Container[str] = (),
    band: Band = "infrared",
) -> Dataset:
    """Lists `settings.data` and draws from it. `first` has the sources to draw first."""
    if settings.data is None:
        paths = [sample_path(name) for name in DEMONSTRATION[: settings.limit]]
        return Dataset([Item(path.name, path, digest=file_digest(path), demonstration=True) for path in paths], [])
    candidates = find_candidates(settings.data, settings, target, band)
    dataset = candidates.drawn(settings, leave_out, first)
    if candidates.background:
        background = Candidates(Listing(candidates.background), []).drawn(settings, leave_out, first)
        classes, duplicates = (
            sorted({*dataset.classes, *background.classes}),
            dataset.duplicates + background.duplicates,
        )
        dataset = replace(dataset, items=dataset.items + background.items, classes=classes, duplicates=duplicates)
    return with_shots(dataset)


def find_candidates(data: Path, settings: ImageSettings, target: Target | None, band: Band = "infrared") -> Candidates:
    listed = list_data(data, settings, band)
    selected = wanted_for(listed.entries, target)
    entries, notes = selected.entries, listed.notes + selected.notes
    is_coco = data.suffix.lower() == ".json" and data.is_file()
    hides = target and target.hide
    if is_coco and not hides and (few := papers_selection(data, entries, settings.coco, settings.seed)):
        entries = few
        notes.append(f"Selected {settings.coco.classes} classes with {settings.coco.per_class} images each ([coco]).")
    if all(entry.unsupported for entry in entries):
        hint = f" {entries[0].source}: {entries[0].unsupported}." if entries else "".join(f" {note}" for note in notes)
        raise InputError(f"--data {data} holds no image files that can be read.{hint}")
    other_classes = sorted(classes_in(listed.entries) - {entry.label for entry in entries})
    return Candidates(Listing(entries, notes), other_classes, list_background(listed.entries, selected, target))


def with_shots(dataset: Dataset) -> Dataset:
    """With the shot as the group of each frame of a recording. Finding the cuts decodes the recordings."""
    recordings, groups = defaultdict[Path, dict[str, Moment]](dict), dict[str, str]()
    for item in dataset.items:
        if isinstance(item.part, Moment) and not item.group:
            recordings[item.path][item.source] = item.part
    for path, moments in recordings.items():
        for source, number in zip(moments, shot_numbers(path, list(moments.values())), strict=True):
            groups[source] = f"{source.rpartition('#')[0]}, shot {number}"
    return replace(dataset, items=[replace(item, group=groups.get(item.source, item.group)) for item in dataset.items])


def in_reading_order(items: Iterable[Item]) -> list[Item]:
    """With the frames of each recording together and by time, in which order they are read fastest."""
    return sorted(items, key=lambda i: (str(i.path), i.part.stamp) if isinstance(i.part, Moment) else ("", 0))


def _in_turn(entries: Sequence[Entry], seed: int) -> list[Entry]:
    """Shuffled, with one of each class in turn, and within a class one frame of each recording in turn."""

    def shuffled(name: str) -> str:
        return json_digest([seed, name])

    by_class, turns = defaultdict[str, list[tuple[int, Entry]]](list), Counter[Path]()
    for entry in sorted(entries, key=lambda entry: shuffled(entry.source)):
        by_class[entry.label or ""].append((turns[entry.path], entry))
        turns[entry.path] += entry.part is not None
    lists = (sorted(by_class[name], key=lambda each: each[0]) for name in sorted(by_class, key=shuffled))
    return [each[1] for turn in zip_longest(*lists) for each in turn if each]


def _digest(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None
