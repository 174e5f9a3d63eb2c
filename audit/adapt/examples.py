"""The images to learn from, and those that are held out to measure what was learned."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from audit.config.training import AdaptSettings
from audit.data.dataset import Dataset, Item, choose_images, in_reading_order
from audit.data.frames import UnreadableImage, as_sentences
from audit.data.perceptual_hash import HashIndex, perceptual_hash
from audit.errors import InputError
from audit.files import json_digest
from audit.text import counted
from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class Examples:
    training: list[Item]
    held_out: list[Item]
    classes: list[str]
    """Empty where the images have captions."""
    hashes: dict[str, str]
    """By the digest of each file."""

    @property
    def held_out_lookalikes(self) -> int:
        seen = HashIndex(self.hashes[str(item.digest)] for item in self.training)
        return sum(bool(seen.near(self.hashes[str(item.digest)])) for item in self.held_out)


def list_examples(
    settings: AdaptSettings, can_read_captions: bool, say: Callable[[str], None]
) -> tuple[list[Item], list[Item]]:
    """The images of `--data` and of `--held-out`. No image is in both."""

    def teaching(dataset: Dataset) -> list[Item]:
        for note in dataset.notes:
            say(note)
        for item in dataset.unsupported:
            say(f"Left out {item.source}: {item.unsupported}.")
        has_boxes = any(item.annotation for item in dataset.items)
        kept = [item for item in dataset.items if item.label or item.captions or not has_boxes]
        if empty := len(dataset.items) - len(kept):
            say(f"Left out {counted(empty, 'image')} with no box to give a class.")
        return kept

    apart = []
    if settings.held_out:
        whole = settings.model_copy(update={"data": settings.held_out, "limit": None, "split": None})
        apart = teaching(choose_images(whole))
    held_out_digests = {item.digest for item in apart}
    items = teaching(choose_images(settings, leave_out=lambda item: item.digest in held_out_digests))
    if not _captioned([*items, *apart], can_read_captions):
        unlabelled = [item for item in (*items, *apart) if item.label is None]
        if unlabelled:
            item = min(unlabelled, key=lambda item: bool(item.captions))
            source = "a `caption` column in a manifest, or " * can_read_captions
            raise InputError(f"{item.source} has nothing to learn from. Give every image {source}a class.")
    return items, apart


def read_examples(
    settings: AdaptSettings,
    listed: tuple[list[Item], list[Item]],
    can_read_captions: bool,
    preprocessing: Preprocessing,
    say: Callable[[str], None],
) -> Examples:
    hashes, remarks = {}, list[str]()
    for item in in_reading_order([*listed[0], *listed[1]]):
        try:
            frame = item.frame()
            hashes[str(item.digest)] = perceptual_hash(preprocessing.canvas(frame.pixels))
            remarks += frame.remarks
        except UnreadableImage as error:
            say(f"Left out {item.source}: {error}.")
    for sentence in as_sentences(remarks):
        say(sentence)
    items, apart = ([item for item in part if item.digest in hashes] for part in listed)
    training, held_out = (items, apart) if settings.held_out else _split(items, settings)
    if len(training) < 2 or not held_out:
        raise InputError(
            f"There are {len(training)} images to train on and {len(held_out)} to hold out, and it takes 2 and 1."
            " The images of a group stay together."
        )
    if _captioned([*training, *held_out], can_read_captions):
        return Examples(training, held_out, [], hashes)
    classes = sorted({str(item.label) for item in training})
    if unknown := {str(item.label) for item in held_out} - set(classes):
        raise InputError(f"The held-out class {min(unknown)!r} has no image to train on.")
    if len(classes) < 2:
        raise InputError(f"All the images are of one class, {classes[0]!r}. It takes two to learn from.")
    return Examples(training, held_out, classes, hashes)


def _captioned(items: list[Item], can_read_captions: bool) -> bool:
    return can_read_captions and all(item.captions for item in items)


def _split(items: list[Item], settings: AdaptSettings) -> tuple[list[Item], list[Item]]:
    """About the same share of each class, in whole groups. Every class keeps an image to train on."""
    groups = defaultdict(list)
    for item in items:
        groups[json_digest([settings.seed, item.group or item.digest])].append(item)
    totals, held = Counter(item.label for item in items), Counter[str | None]()
    training, held_out = list[Item](), list[Item]()
    for _, group in sorted(groups.items()):
        labels = Counter(item.label for item in group)
        wanted = all(
            held[label] < settings.held_out_share * totals[label] and held[label] + count < totals[label]
            for label, count in labels.items()
        )
        (held_out if wanted else training).extend(group)
        held.update(labels if wanted else ())
    return training, held_out
