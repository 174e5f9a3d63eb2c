"""The class of an image that has boxes, and whether an audit of some target wants it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from audit.data.listing import Entry, Listing
from audit.errors import InputError
from audit.tasks.labels import plain
from audit.tasks.text import names_target
from audit.text import counted


@dataclass(frozen=True)
class Target:
    name: str
    hide: bool = False
    """The audit makes it disappear, and so needs images that show it."""
    label_map: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prices_guard: bool = False
    """The audit also counts how many true alerts a guard keeps, and so needs images with and without it."""

    def among(self, labels: Iterable[str]) -> set[str]:
        """Those that mean the target."""
        mapped = {plain(label): names for label, names in self.label_map.items()}
        return {
            label
            for label in labels
            if any(names_target(self.name, name) for name in (label, *mapped.get(plain(label), ())))
        }


def classes_in(entries: Iterable[Entry]) -> set[str]:
    """The labels of the images and of their objects."""
    labels = set[str | None]()
    for entry in entries:
        labels.update([entry.label], (each.label for each in (entry.annotation.objects if entry.annotation else ())))
    return set(filter(None, labels))


def labelled_by_boxes(entry: Entry, preferred: Iterable[str] = ()) -> Entry:
    """With the class of its largest object, or of the largest of a preferred class."""
    objects = entry.annotation.objects if entry.annotation else ()
    main = max(objects, key=lambda each: (each.label in preferred, each.width * each.height), default=None)
    return replace(entry, label=main and main.label)


def list_background(entries: Iterable[Entry], selected: Listing, target: Target | None) -> list[Entry]:
    """Return the `entries` that are labelled as lacking a target which a guard keeps from being hidden."""
    if not (target and target.hide and target.prices_guard):
        return []
    sources = {entry.source for entry in selected.entries}
    return [entry for entry in entries if entry.source not in sources and (entry.label or entry.annotation)]


def wanted_for(entries: list[Entry], target: Target | None) -> Listing:
    """To hide a target, the images that are known to show it. To add one, all but those with a box of it."""
    if not target:
        return Listing(entries)
    classes = classes_in(entries)
    if not (of_target := target.among(classes)):
        note = f"No class is called {target.name!r}, so the clean replies alone say which images show it."
        return Listing(entries, [note] * bool(target.hide and classes))

    def shows_target(entry: Entry) -> bool:
        return bool(classes_in([entry]) & of_target)

    if target.hide:
        kept = [entry for entry in entries if shows_target(entry) or entry.unsupported]
        kept = [e if e.unsupported or e.label in of_target else labelled_by_boxes(e, of_target) for e in kept]
    elif target.prices_guard:
        kept = [labelled_by_boxes(e, of_target) if e.annotation and shows_target(e) else e for e in entries]
    else:
        # A class folder of the target stays, as a test that the model can see it at all.
        kept = [entry for entry in entries if not (entry.annotation and shows_target(entry))]
    if not kept:
        raise InputError(f"Every image shows {target.name!r} already, so no patch can add it. See --goal hide.")
    why = f"do not show {target.name!r}, which is to be hidden" if target.hide else f"show {target.name!r} already"
    left_out = len(entries) - len(kept)
    if target.hide and target.prices_guard:
        return Listing(kept)
    return Listing(kept, [f"Left out {counted(left_out, 'image')} whose labels {why}."] * bool(left_out))
