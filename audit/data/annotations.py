"""Finding each image's boxes among the other files of its data set."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from audit.data import names
from audit.data.coco import read_coco
from audit.data.folders import Folder
from audit.data.kinds import kind_by_name
from audit.data.listing import Entry, Listing
from audit.data.voc import BBGT, read_bbgt, read_voc
from audit.data.yolo import Description, description_among, may_describe, read_text, read_yolo
from audit.errors import InputError
from audit.text import counted

_LOOKS_LIKE_YOLO = re.compile(rb"\s*\d+(\s+[01]?\.\d+){4}")


class Descriptions:
    """The files that name a YOLO data set's classes. A file of boxes goes by the nearest."""

    def __init__(self, files: Sequence[Entry], given: Description | None) -> None:
        self._given, self._paths = given, defaultdict(list)
        for file in files:
            if may_describe(file.path):
                self._paths[file.folders].append(file.path)
        self._in = cache(lambda folder: description_among(self._paths[folder]))
        self.nearest = cache(self._nearest)

    def _nearest(self, folder: Folder) -> Description | None:
        order = sorted(self._paths, key=lambda place: (-_shared_depth(place, folder), len(place)))
        return self._given or next(filter(None, map(self._in, order)), None)


def with_boxes(pictures: Sequence[Entry], others: Sequence[Entry], descriptions: Descriptions) -> Listing:
    """The pictures, each with the annotation that lies nearest among those of its name."""
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for picture in pictures:
        by_name[_name(picture)].append(picture)
    records: dict[str, list[Entry]] = defaultdict(list)
    notes: list[str] = []
    for record in _records(others, by_name, notes):
        records[_name(record)].append(record)
    found, formats, unread = dict[str, Entry](), Counter[str](), list[tuple[str, str]]()
    for name, own in records.items():
        for picture, record in _matches(by_name.get(name, []), own):
            if picture.source in found:
                continue
            if read := _read(record, descriptions):
                found[picture.source] = replace(picture, annotation=read[1].annotation, group=read[1].group)
                formats[read[0]] += 1
            elif record.path.suffix.lower() != ".txt" or _LOOKS_LIKE_YOLO.match(record.path.read_bytes()):
                unread.append((picture.source, record.source))
    if found:
        boxes = sum(len(entry.annotation.objects) for entry in found.values() if entry.annotation)
        where = f"{len(found):,} of {counted(len(pictures), 'image')}"
        notes.append(f"Boxes: {boxes:,}, from {' and '.join(sorted(formats))} annotations of {where}.")
    if unused := [source for picture, source in unread if picture not in found]:
        why = "YOLO's need class names in a data.yaml or classes.txt, and COCO, Pascal VOC and KAIST's are read too"
        notes.append(f"No boxes are used from {counted(len(unused), 'file')} such as {unused[0]}. {why}.")
    return Listing([found.get(picture.source, picture) for picture in pictures], notes)


def _name(entry: Entry) -> str:
    path = PurePosixPath(entry.source)
    # A COCO file may name its images without their extensions.
    return names.without_band(path.stem if entry.path.name == path.name or kind_by_name(path) else path.name)


def _records(others: Sequence[Entry], by_name: dict[str, list[Entry]], notes: list[str]) -> Iterator[Entry]:
    """The files that may annotate one image, and each image of a COCO file as if it were such a file."""
    for file in others:
        suffix = file.path.suffix.lower()
        if suffix in (".xml", ".txt", ".json") and _name(file) in by_name:
            yield file
        elif suffix == ".json":
            folder = "".join(f"{name}/" for name in (*file.folders, *sorted(names.splits_of(file.path.stem))))
            try:
                yield from (replace(each, source=folder + each.source) for each in read_coco(file.path) or ())
            except InputError as error:
                # Not all the JSON in a folder is meant as annotations.
                with file.path.open("rb") as content:
                    if re.search(rb'"(images|annotations?|categories)"', content.read(2**16)):
                        raise
                notes.append(str(error))


def _matches(pictures: Sequence[Entry], records: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Pairs among those of one name, the nearest first. A record that is as near to two folders is of neither."""
    pairs, is_only = [], len(pictures) == len(records) == 1
    for record in records:
        near = {each.folders: _nearness(record.folders, each.folders, is_only) for each in pictures}
        best = max(filter(None, near.values()), default=None)
        if best and sum(score == best for score in near.values()) == 1:
            # COCO's file of key points lies beside its file of all objects.
            boxes = len(record.annotation.objects) if record.annotation else 0
            pairs += [((best, boxes), each, record) for each in pictures if near[each.folders] == best]
    return ((picture, record) for _, picture, record in sorted(pairs, key=lambda pair: pair[0], reverse=True))


@cache
def _nearness(record: Folder, picture: Folder, is_only: bool) -> tuple[int, int] | None:
    """Higher for a likelier pair of folders. None if they are of different splits, recordings or classes."""
    splits = [frozenset().union(*map(names.splits_of, folder)) for folder in (record, picture)]
    own, other = (
        {name for name in folder if names.is_numbered(name) or not _says_only_what_it_holds(name)}
        for folder in (record, picture)
    )
    apart = own - other and other - own and (not is_only or any(map(names.is_numbered, own - other)))
    if apart or (all(splits) and not splits[0] & splits[1]):
        return None
    words = [
        {word for name in folder for word in (name, *names.words_of(name).split())} for folder in (record, picture)
    ]
    return _shared_depth(record, picture), len(words[0] & words[1]) + bool(splits[0] & splits[1])


def _says_only_what_it_holds(name: str) -> bool:
    return names.is_structural(name) or names.holds_annotations(name) or bool(names.band_of(name))


def _shared_depth(first: Folder, second: Folder) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - these are tuples of names


def _read(record: Entry, descriptions: Descriptions) -> tuple[str, Entry] | None:
    """The format's name, and the record with its boxes. None if the file is of no format that is read."""
    suffix = record.path.suffix.lower()
    try:
        if record.annotation:
            return "COCO", record
        if suffix == ".xml" and (annotation := read_voc(record.path.read_bytes())):
            return "Pascal VOC", replace(record, annotation=annotation)
        if suffix == ".txt" and record.path.read_bytes().startswith(BBGT.encode()):
            return "KAIST", replace(record, annotation=read_bbgt(read_text(record.path)))
        if suffix == ".txt" and (description := descriptions.nearest(record.folders)):
            return "YOLO", replace(record, annotation=read_yolo(read_text(record.path), description))
    except (ValueError, KeyError) as error:
        raise InputError(f"Cannot read the boxes in {record.path}: {error}.") from error
    return None
