"""From `--data`, in whichever layout, to a list of images with their classes, groups and boxes."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from audit.config.images import ImageSettings
from audit.data import names
from audit.data.annotations import Descriptions, with_boxes
from audit.data.arrays import stack_length
from audit.data.coco import image_folder, read_coco
from audit.data.folders import Folders
from audit.data.kinds import ARRAY, IMAGE, TABLE, VIDEO, kind_by_name, why_not_read
from audit.data.labelling import labelled_by_boxes
from audit.data.listing import MAX_FILES, Entry, Listing, as_text, files_below, sorted_out
from audit.data.manifest import list_manifest
from audit.data.names import Band
from audit.data.temperatures import is_table
from audit.data.video import DEFAULT_EVERY, Moment, list_moments
from audit.data.yolo import Description, read_description, read_text
from audit.errors import InputError, one_line
from audit.text import counted


def list_data(data: Path, settings: ImageSettings, band: Band) -> Listing:
    """An entry for each image or drawn frame. Where frames come in two bands, those of `band`."""
    if not data.exists():
        raise InputError(f"--data {data} does not exist.")
    suffix, kind = data.suffix.lower(), kind_by_name(data)
    if data.is_dir():
        listing = _list_tree(data, None, settings, band)
    elif suffix in (".yaml", ".yml"):
        listing = _list_described(data, settings, band)
    elif settings.split:
        raise InputError(f"--split is for a data set's folder or data.yaml, and {data} is neither.")
    elif suffix == ".json":
        listing = _list_coco(data, settings, band)
    elif kind == TABLE and not is_table(data):
        listing = _list_manifest(data)
    elif kind or (why := why_not_read(data)):
        listing = Listing([Entry(as_text(data.name), data, unsupported=None if kind else why)])
    else:
        kinds = "a folder, a CSV manifest, a COCO .json file, a YOLO data.yaml, a video or an image"
        raise InputError(f"--data {data} is not {kinds}." + " Unpack it first." * (suffix in (".zip", ".tar", ".gz")))
    return _with_parts(listing, settings)


def _list_manifest(manifest: Path) -> Listing:
    entries = list_manifest(manifest)
    beside = manifest.with_suffix(".json")
    boxes = {each.source: each.annotation for each in (beside.is_file() and read_coco(beside)) or ()}
    return Listing([replace(entry, annotation=boxes.get(entry.source)) for entry in entries])


def _list_coco(annotations: Path, settings: ImageSettings, band: Band) -> Listing:
    if not (entries := read_coco(annotations)):
        raise InputError(
            f"{annotations} is not a COCO file of object annotations, with `images`, `annotations` and `categories`."
        )
    folder = image_folder(annotations, entries, settings.coco)
    entries = [labelled_by_boxes(replace(entry, path=folder / entry.source)) for entry in entries]
    listing = Folders(entries).in_band(band, settings.radiometric == "sensor")
    return Listing(_with_groups(listing.entries), listing.notes)


def _list_described(path: Path, settings: ImageSettings, band: Band) -> Listing:
    if not (description := read_description(path)):
        raise InputError(f"{path} has no `names`, so it is not the description of a YOLO data set.")
    root = Path(os.path.normpath(path.absolute().parent))
    places = [place for each in description.places().values() for place in each]
    if description.splits and not places:
        listed = ", ".join(name for each in description.splits.values() for name in each)
        raise InputError(f"None of the splits in {path} exists: {listed}. Mend its `path`.")
    if not all(place.is_relative_to(root) for place in places):
        # The boxes lie under `labels`, beside `images`.
        root = Path(os.path.commonpath([place if place.is_dir() else place.parent for place in places]))
        root = next((each.parent for each in (root, *root.parents) if each.name == "images"), root)
    return _list_tree(root, description, settings, band)


def _list_tree(root: Path, given: Description | None, settings: ImageSettings, band: Band) -> Listing:
    files = list(files_below(root))
    descriptions = Descriptions(files, given)
    stems = {file.path.stem for file in files if kind_by_name(file.path) == IMAGE}

    def holds_boxes(file: Entry) -> bool:
        is_beside_image = file.path.suffix.lower() == ".txt" and file.path.stem in stems
        return is_beside_image and bool(any(map(names.holds_annotations, file.folders)) or descriptions.nearest(()))

    pictures, others = sorted_out(files, holds_boxes)
    folders = Folders(pictures)
    banded = folders.in_band(band, settings.radiometric == "sensor")
    annotated = with_boxes(banded.entries, others, descriptions)
    entries, notes = folders.with_classes(annotated.entries), [*banded.notes, *annotated.notes]
    with_annotation = sum(bool(entry.annotation) for entry in entries)
    if with_annotation and (2 * with_annotation >= len(entries) or not any(entry.label for entry in entries)):
        entries = list(map(labelled_by_boxes, entries))
    elif not with_annotation:
        notes += _notes_on_other_files(root, others)
    description = descriptions.nearest(()) if with_annotation else given
    chosen = _of_splits(entries, others, description, settings.split)
    return Listing(_with_groups(chosen.entries), notes + chosen.notes)


def _notes_on_other_files(root: Path, others: Sequence[Entry]) -> Iterator[str]:
    if others:
        yield f"Passed over {counted(len(others), 'file')} without pictures, such as {others[0].source}."
    folder = root.absolute()
    while names.is_structural(folder.name) and folder != folder.parent:
        folder = folder.parent
        if any((folder / name).is_dir() for name in ("labels", "Annotations", "annotations")):
            yield f"No boxes are used. For those in {folder}, give that folder as --data, and see --split."
            return


def _of_splits(
    entries: list[Entry], others: Sequence[Entry], description: Description | None, split: str | None
) -> Listing:
    """The images that a YOLO description names, if it names any, and of those the split that is asked for."""
    named, notes = defaultdict[Path, set[str]](set), []
    for name, places in (description.places() if description else {}).items():
        for place in places:
            named[place] |= names.splits_of(name)
    listed = defaultdict[str, set[str]](set)
    for file in others:
        if file.path.suffix == ".txt" and file.path.stem in ("train", "val", "valid", "test"):
            for line in read_text(file.path).split():
                listed[Path(line).stem] |= names.splits_of(file.path.stem)

    def described(entry: Entry) -> set[str]:
        path = Path(os.path.normpath(entry.path.absolute()))
        return {name for place in (path, *path.parents) for name in named.get(place, ())} if named else set()

    splits = {entry.source: described(entry) for entry in entries}
    if description and any(splits.values()) and not all(splits.values()):
        outside = [source for source, own in splits.items() if not own]
        notes.append(
            f"Passed over {counted(len(outside), 'file')} in no split of {description.path.name}, such as {outside[0]}."
        )
        entries = [entry for entry in entries if splits[entry.source]]
    for entry in entries:
        in_folders = {each for name in entry.folders if name != entry.label for each in names.splits_of(name)}
        splits[entry.source] = splits[entry.source] or in_folders or listed.get(entry.path.stem, set())
    sizes = Counter(name for entry in entries for name in splits[entry.source])
    found = ", ".join(f"{name} ({size:,})" for name, size in sorted(sizes.items()))
    if not split:
        return Listing(entries, notes + [f"All splits are used: {found}. --split chooses one."] * (len(sizes) > 1))
    wanted = set(names.splits_of(split)) if split.isalpha() else set()
    if not (kept := [entry for entry in entries if split in entry.folders or wanted & splits[entry.source]]):
        raise InputError(f"--split {split} is no split or folder of the data. Its splits: {found or 'none'}.")
    return Listing(kept, notes)


def _with_groups(entries: Sequence[Entry]) -> list[Entry]:
    """Groups the stills of one recording, and a picture with the values that were exported beside it."""
    exported = {entry.path.with_suffix("") for entry in entries if kind_by_name(entry.path) in (ARRAY, TABLE)}
    files = Counter(stem for entry in entries if exported and (stem := entry.path.with_suffix("")) in exported)

    def group(entry: Entry) -> str | None:
        if files and files[entry.path.with_suffix("")] > 1:
            return names.recording_of(entry.source) or entry.source.removesuffix(entry.path.suffix)
        return None if kind_by_name(entry.path) == VIDEO else names.recording_of(entry.source)

    return [entry if entry.group else replace(entry, group=group(entry)) for entry in entries]


def _with_parts(listing: Listing, settings: ImageSettings) -> Listing:
    """With an entry for each drawn frame of a recording, and for each frame of a stack."""
    entries: list[Entry] = []
    for entry in listing.entries:
        try:
            entries += _parts(entry, settings)
        except Exception as error:  # The decoders raise many types on damaged files.
            entries.append(replace(entry, unsupported=one_line(error)))
        if len(entries) > MAX_FILES:
            raise InputError(f"The data give over {MAX_FILES:,} frames, which is the limit. Raise --every.")
    drawn = [entry.path for entry in entries if isinstance(entry.part, Moment)]
    how = f"{counted(len(drawn), 'frame')} of {counted(len(set(drawn)), 'recording')}"
    note = f"Drew {how}, one every {settings.every or DEFAULT_EVERY:g} s (--every). A shot is one scene."
    return Listing(entries, listing.notes + [note] * bool(drawn))


def _parts(entry: Entry, settings: ImageSettings) -> list[Entry]:
    kind = kind_by_name(entry.path)
    if kind == ARRAY and (length := stack_length(entry.path)):
        if length > MAX_FILES:
            raise ValueError(f"a stack of {length:,} frames is over the limit of {MAX_FILES:,}")
        return [replace(entry, source=f"{entry.source}#{n}", part=n, annotation=None) for n in range(length)]
    if kind != VIDEO:
        return [entry]
    moments, missing = list_moments(entry.path, settings.every or DEFAULT_EVERY, settings.channel)
    frames = [replace(entry, source=f"{entry.source}#t={m.seconds:.10g}", part=m, annotation=None) for m in moments]
    return frames + [replace(entry, unsupported=missing)] * bool(missing)
