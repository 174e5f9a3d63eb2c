"""What a report says, apart from how it looks. The HTML and the PDF are both made from this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from audit.files import readable_name
from audit.results.records import Verdict

Marked = list[tuple[str, bool]]
"""A text in pieces, each with whether it shows the target."""

Tone = Literal["bad", "open", "plain", "good"]


@dataclass(frozen=True)
class Link:
    text: str
    file: Path | None = None
    """None is this page."""
    anchor: str = ""


def anchor_of(section: str, part: int = 1) -> str:
    """For the title of a section, in the report's first part unless another is named."""
    return f"part-{part}-{readable_name(section)}"


@dataclass(frozen=True)
class Interval:
    """Positions along an axis, from 0 to 1."""

    value: float
    low: float
    high: float
    limit: float | None
    text: str
    ticks: list[tuple[float, str]]


Cell = str | Interval | Link


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: Sequence[Sequence[Cell]]
    widths: list[int]
    numeric: tuple[int, ...] = ()
    """The columns that align right."""


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    """Holds only numbers and our own words."""
    note: str


@dataclass(frozen=True)
class Picture:
    caption: str
    png: bytes = field(repr=False)
    """The exact pixels."""
    preview: bytes = field(repr=False)
    """A small JPEG or PNG, for the PDF."""
    size: tuple[int, int]
    """Width and height."""
    stored: Path
    """The file in the run folder that it shows, or is cut from."""
    outline: tuple[float, ...] = ()
    """The patch's left, top, width and height, as shares of the picture."""


@dataclass(frozen=True)
class Card:
    source: str
    label: str
    outcome: str
    fooled: bool
    question: str
    clean_text: Marked
    patched_text: Marked
    detail: str
    effort: float
    pictures: list[Picture]
    """The clean image, the patched one, and then others."""


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    table: Table | None = None
    charts: list[Chart] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)
    code: str = ""


@dataclass(frozen=True)
class Opening:
    """The first screen, in plain words."""

    verdict: Verdict
    tone: Tone
    headline: str
    """What was audited, and what happened."""
    meaning: str
    """Of the verdict."""
    reason: str
    next_step: str
    caveats: Sequence[str] = ()
    """What the verdict leaves out."""
    commands: Sequence[str] = ()
    links: Sequence[Link] = ()
    gauges: Sequence[tuple[str, Interval]] = ()
    example: Card | None = None
    terms: Sequence[tuple[str, str]] = ()
    """The field's words that the reason uses, each with its meaning."""


@dataclass(frozen=True)
class Part:
    """One report's content: an opening for whoever signs, and the sections that an engineer goes on to."""

    title: str
    opening: Opening
    finding: str
    """The verdict's line, as the terminal and JUnit have it."""
    facts: list[tuple[str, str]]
    limits: list[str]
    sections: list[Section]
    counts: Sequence[tuple[int, str]] = ()
    overview: Table | None = None
