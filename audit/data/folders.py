"""What a data set's folders are: the band to use, other pictures of the same frames, splits, or classes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from audit.data import names
from audit.data.listing import Entry, Listing
from audit.data.names import Band
from audit.text import counted

Folder = tuple[str, ...]


class Folders:
    """The folders that hold some entries, at any depth."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._children: dict[Folder, set[str]] = defaultdict(set)
        self._stems: dict[Folder, set[str]] = defaultdict(set)
        self._hold_files = set[Folder]()
        for entry in entries:
            folder, stem = entry.folders, names.without_band(entry.path.stem)
            self._hold_files.add(folder)
            for depth, name in enumerate(folder):
                self._children[folder[:depth]].add(name)
                self._stems[folder[: depth + 1]].add(stem)
        self._bands = {names.band_of(folder[-1]) for folder in self._stems}

    def in_band(self, band: Band, wants_sensor_values: bool) -> Listing:
        """One picture of each frame: in this band where there are two, and with 8 bits unless the others are wanted."""
        reasons = {folder: self._why_passed_over(folder, band, wants_sensor_values) for folder in list(self._stems)}
        kept, passed = [], defaultdict[str, Counter[str]](Counter)
        for entry in self._entries:
            if above := next((folder for folder in _down_to(entry.folders) if reasons[folder]), None):
                passed[str(reasons[above])][f"{above[-1]}/"] += 1
            else:
                kept.append(entry)
        if counterparts := _counterparts(kept, band):
            passed[_other_band(band)][f"such as {min(counterparts)}"] = len(counterparts)
        notes = [
            f"Passed over {counted(places.total(), 'file')} ({', '.join(sorted(places)[:4])}): {why}."
            for why, places in passed.items()
        ]
        return Listing([entry for entry in kept if entry.source not in counterparts], notes)

    def _why_passed_over(self, folder: Folder, band: Band, wants_sensor_values: bool) -> str | None:
        name, own = folder[-1], names.band_of(folder[-1])
        siblings = [other for other in self._children[folder[:-1]] if other != name]
        siblings = [other for other in siblings if names.is_structural(other) or names.band_of(other)]
        siblings = [other for other in siblings if not names.holds_derived_pictures(other)]
        twins = [other for other in siblings if self._show_the_same(folder, (*folder[:-1], other))]
        if names.holds_derived_pictures(name) and (twins or any(map(names.is_structural, siblings))):
            return "masks or other pictures made from the frames"
        if own and own != band and (twins or (names.is_structural(name) and band in self._bands)):
            return _other_band(band) if band in self._bands or names.is_structural(name) else None
        if not own and names.is_structural(name) and band in map(names.band_of, twins):
            return f"other pictures of the {band} frames beside them"
        is_raw = names.holds_sensor_values(name)
        others = [other for other in twins if names.band_of(other) == own]
        if is_raw != wants_sensor_values and any(names.holds_sensor_values(other) != is_raw for other in others):
            return "the same frames " + ("as raw values, which --radiometric sensor uses" if is_raw else "in 8 bits")
        return None

    def _show_the_same(self, first: Folder, second: Folder) -> bool:
        if names.splits_of(first[-1]) != names.splits_of(second[-1]) or names.is_numbered(first[-1]):
            return False
        one, other = self._stems[first], self._stems[second]
        return len(one & other) > min(len(one), len(other)) / 2

    def with_classes(self, entries: Sequence[Entry]) -> list[Entry]:
        """Each with the first of its folders that is a class as its label."""
        classes = {folder for folder in list(self._stems) if self._is_class(folder)}
        return [
            replace(entry, label=next((each[-1] for each in _down_to(entry.folders) if each in classes), None))
            for entry in entries
        ]

    def _is_class(self, folder: Folder) -> bool:
        name, below = folder[-1], self._children.get(folder, ())
        siblings = self._children[folder[:-1]]
        if names.is_structural(name):
            # Beside `bus` and `car`, `train` is a vehicle.
            alone = len(siblings) > 1 and sum(map(names.is_structural, siblings)) == 1
            return names.may_be_a_thing(name) and alone and not below
        if (band := names.band_of(name)) and {*map(names.band_of, siblings)} - {band, None}:
            return False
        # An archive unpacks into a folder with the data set's name.
        wraps = len(siblings) == 1 and folder not in self._hold_files
        return not (wraps and any(not self._is_class((*folder, child)) for child in below))


def _down_to(folder: Folder) -> Iterator[Folder]:
    return (folder[: depth + 1] for depth in range(len(folder)))


def _other_band(band: Band) -> str:
    return f"{'visible' if band == 'infrared' else 'infrared'} frames. The {band} ones beside them are used"


def _counterparts(entries: Sequence[Entry], band: Band) -> set[str]:
    """The files whose names put them in the other band, beside one whose name puts it in this band."""
    marks = [(entry, *names.band_of_file(entry.path.stem)) for entry in entries]
    wanted = {(entry.folders, shared) for entry, own, shared in marks if own == band}
    return {entry.source for entry, own, shared in marks if own and own != band and (entry.folders, shared) in wanted}
