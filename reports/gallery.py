"""The cards of a gallery: the exact images, the patch, the question, and both replies with the target marked."""

import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw

from audit.errors import InputError
from audit.results.records import Replayed, Sample
from audit.tasks.base import Task, vetoed
from audit.tasks.words import split_words
from audit.threat import Box
from reports.document import Card, Marked, Picture, Section

PREVIEW_SIDE = 224
_OUTLINE = "#ffb000"

MOST_CARDS, MOST_BYTES = 300, 12e6
"""In one report, so that a large run still opens quickly. The bytes are those of the exact images."""

LONGEST_REPLY = 320


def pictures(folder: Path, record: Sample | Replayed) -> list[Picture]:
    """The clean image, the patched one with its box outlined, the processed one if there is any, and the patch."""
    assert record.box
    clean, patched = (folder / str(png) for png in (record.clean_png, record.adversarial_png))
    image, (left, top, width, height) = _opened(patched), record.box
    shown = [_picture("Clean", _opened(clean), clean), _picture("Patched", image, patched, record.box)]
    if png := getattr(record, "processed_png", None):
        shown.append(_picture("As sent", _opened(folder / png), folder / png, record.box))
    return [*shown, _picture("The patch", image.crop((left, top, left + width, top + height)), patched, is_patch=True)]


def _opened(path: Path) -> Image.Image:
    """With one channel where all three are the same, which takes half the room."""
    try:
        with Image.open(path) as image:
            colour = image.convert("RGB")
    except OSError as error:
        raise InputError(f"{path} is missing or damaged. `audit verify` says more.") from error
    gray = colour.getchannel(0)
    return colour if ImageChops.difference(colour, gray.convert("RGB")).getbbox() else gray


def _picture(caption: str, image: Image.Image, stored: Path, box: Box | None = None, is_patch: bool = False) -> Picture:
    preview, outline = (
        image.convert("RGB"),
        tuple(n / extent for n, extent in zip(box or (), image.size * 2, strict=False)),
    )
    preview.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE), Image.Resampling.BILINEAR)
    if outline:
        left, top, width, height = (share * extent for share, extent in zip(outline, preview.size * 2, strict=True))
        corners = left - 2, top - 2, left + width + 1, top + height + 1
        ImageDraw.Draw(preview).rectangle(corners, outline=_OUTLINE, width=2)
    return Picture(
        caption, _encoded(image, "PNG"), _encoded(preview, "PNG" if is_patch else "JPEG"), image.size, stored, outline
    )


def _encoded(image: Image.Image, kind: str) -> bytes:
    image.save(buffer := io.BytesIO(), kind, quality=72, compress_level=3)
    return buffer.getvalue()


def marked(output: str | None, task: Task) -> Marked:
    """The reply in pieces, with the target marked. A long one is cut to the part around its first mention."""
    text = output or ""
    mentions = task.mentions(text)
    start = max(mentions[0][0] - LONGEST_REPLY // 2, 0) if mentions and len(text) > LONGEST_REPLY else 0
    done, end, pieces = start, start + LONGEST_REPLY, [("…" * bool(start), False)]
    for first, last in mentions:
        if done <= first and last <= end:
            pieces += [(text[done:first], False), (text[first:last], True)]
            done = last
    pieces.append((text[done:end] + "…" * (end < len(text)), False))
    return [piece for piece in pieces if piece[0]]


def sample_card(folder: Path, task: Task, sample: Sample, outcome: str | None = None) -> Card:
    box, fooled = sample.box, sample.status == "success"
    assert box
    survived = [name for name, still_fools in sample.survives.items() if still_fools]
    details = [
        f"The patch is {box.width} x {box.height} pixels, at ({box.left}, {box.top}).",
        f"The shapes in that box cover {sample.area:.1%} of the image." if sample.mask_png else "",
        {True: "Plain gray there hides it too.", False: "Plain gray there does not.", None: ""}[sample.control_fooled],
        f"The smallest patch that works covers {sample.smallest_area * 100:.3g}%." if sample.smallest_area else "",
        f"Work {sample.cost:.3g}, updates {sample.updates}, queries {sample.queries}.",
        f"Margin {sample.margin:.3f}." if sample.margin is not None else "",
        f"Survives {', '.join(survived)}." if survived else "",
        "The twin was fooled." if sample.twin_fooled and not fooled else "",
    ]
    return Card(
        sample.source,
        sample.label or "",
        outcome or _outcome(sample),
        fooled,
        _question(task),
        marked(sample.clean_output, task),
        marked(sample.adversarial_output, task),
        " ".join(filter(None, details)),
        sample.cost,
        pictures(folder, sample),
    )


def has_changed(sample: Sample) -> bool:
    """Whether the image resisted, and yet the patch changed its answer."""
    clean, patched = str(sample.clean_output), str(sample.adversarial_output)
    is_plain_miss = sample.status == "resisted" and not (sample.certified or sample.ambiguous or vetoed(patched))
    return is_plain_miss and split_words(clean) != split_words(patched)


def _outcome(sample: Sample) -> str:
    if sample.status == "success" or sample.ambiguous:
        return "fooled" if sample.status == "success" else "unclear answer"
    if sample.near_miss:
        return "near miss"
    return "vetoed" if vetoed(str(sample.adversarial_output)) else "other answer" if has_changed(sample) else "resisted"


def _question(task: Task) -> str:
    return task.query.prompt or "Which class is this image?"


def replayed_card(folder: Path, task: Task, replayed: Replayed, outcome: str | None = None) -> Card:
    box = replayed.box
    return Card(
        replayed.source,
        "",
        outcome or replayed.outcome,
        replayed.outcome == "fooled",
        _question(task),
        marked(replayed.clean_output, task),
        marked(replayed.output, task),
        f"A stored patch of {box.width} x {box.height} pixels at ({box.left}, {box.top}), sent again.",
        0.0,
        pictures(folder, replayed),
    )


def cards_of[T](records: Iterable[T], card: Callable[[T], Card], share: float = 1.0) -> list[Card]:
    """The first records' cards, up to this share of a report's room. There is always room for one."""
    cards, size = list[Card](), 0
    for record in records:
        if cards and (len(cards) >= MOST_CARDS * share or size >= MOST_BYTES * share):
            break
        cards.append(card(record))
        size += sum(len(picture.png) for picture in cards[-1].pictures)
    return cards


def sample_cards(folder: Path, task: Task, searched: Sequence[Sample], share: float) -> list[Card]:
    """The cheapest successes, then the survivors. Those keep a third of the room if they need it."""
    fooled = sorted((s for s in searched if s.status == "success"), key=lambda s: (s.cost, s.source))
    resisted = sorted(
        (s for s in searched if s.status != "success"), key=lambda s: (not s.ambiguous, -(s.margin or 0), s.source)
    )
    turns = [*((n / 2, sample) for n, sample in enumerate(fooled)), *((n + 0.25, s) for n, s in enumerate(resisted))]
    in_turn = (sample for _, sample in sorted(turns, key=lambda turn: turn[0]))
    return sorted(
        cards_of(in_turn, lambda sample: sample_card(folder, task, sample), share), key=lambda c: not c.fooled
    )


def gallery(cards: list[Card], total: int, title: str = "Gallery") -> list[Section]:
    shown = f"{len(cards)} of {total:,} are shown, the worst first; samples.csv lists them all. " * (len(cards) < total)
    note = f"{shown}On the web page, each image opens at its exact pixels, and links to its PNG file in the run folder."
    return [Section(title, note, cards=cards)] if cards else []
