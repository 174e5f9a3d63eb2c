"""Finding a model's class by the name that a user gave it."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

from audit.errors import InputError


def plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _aliases(label: str) -> list[str]:
    # ImageNet writes "Arabian camel, dromedary, Camelus dromedarius".
    return [plain(alias) for alias in label.split(",")]


def find_label(name: str, labels: Sequence[str]) -> int:
    """The class called `name` in full, by one of its comma-separated names, or as "#index"."""
    wanted = plain(name)
    found = [i for i, label in enumerate(labels) if wanted in (plain(label), f"#{i}")]
    found = found or [i for i, label in enumerate(labels) if wanted in _aliases(label)]
    if len(found) == 1:
        return found[0]
    if found:
        choices = "; ".join(f"#{i} ({labels[i]})" for i in found)
        raise InputError(f"{name!r} names several of the model's labels. Use one of: {choices}.")
    close = difflib.get_close_matches(wanted, {alias for label in labels for alias in _aliases(label)})
    hint = f"Closest: {', '.join(close)}." if close else f"Its labels begin: {'; '.join(labels[:3])}."
    if labels[0] == "LABEL_0":
        hint = "They have no names: list them as `head_labels` in the settings file, or use '#0' for the first."
    raise InputError(f"{name!r} is not one of the model's {len(labels)} labels. {hint}")


def order_of(labels: Sequence[str], served: Sequence[str]) -> list[int]:
    """For each of the twin's labels, its place among the served ones."""
    if len(served) != len(labels):
        raise InputError(f"`labels` under [tensors] has {len(served)} names, but the twin has {len(labels)} labels.")
    places = {}
    for place, name in enumerate(served):
        # Some names, such as ImageNet's "crane", stand twice and can only be told by their place.
        in_place = plain(name) in (plain(labels[place]), *_aliases(labels[place]))
        places[place if in_place else find_label(name, labels)] = place
    if missing := [label for index, label in enumerate(labels) if index not in places]:
        raise InputError(f"`labels` under [tensors] leaves out {missing[0]!r}.")
    return [places[index] for index in range(len(labels))]


def map_folders(
    folders: Iterable[str], labels: Sequence[str], label_map: Mapping[str, Sequence[str]], may_show_none: bool = False
) -> dict[str, set[int]]:
    """The classes that count as correct for each class folder.

    If an image `may_show_none` of the labels, a folder that is not mapped and names no label is of such images.
    """
    mapped = {plain(folder): names for folder, names in label_map.items()}
    known = {name for index, label in enumerate(labels) for name in (plain(label), f"#{index}", *_aliases(label))}
    correct: dict[str, set[int]] = {}
    for folder in folders:
        if may_show_none and plain(folder) not in known | mapped.keys():
            correct[folder] = set()
            continue
        try:
            correct[folder] = {find_label(name, labels) for name in mapped.get(plain(folder), [folder])}
        except InputError as error:
            raise InputError(
                f"Class folder {folder!r}: {error} Map the folder under [label_map] in the settings file."
            ) from error
    return correct


def zero_shot_labels(
    target: str | None, folders: Iterable[str], label_map: Mapping[str, Sequence[str]], classes: Sequence[str]
) -> list[str]:
    """The given classes or else the folders' names, and the target, each once."""
    mapped = {plain(folder): names for folder, names in label_map.items()}
    names = classes or [name for folder in folders for name in mapped.get(plain(folder), [folder])]
    labels: dict[str, str] = {}
    for name in filter(None, (*names, target)):
        labels.setdefault(plain(name), name.replace("_", " "))
    if len(labels) < 2:
        raise InputError(
            "A zero-shot model needs class names: use class folders, or list `classes` in the settings file."
        )
    return list(labels.values())
