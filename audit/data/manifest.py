"""A CSV manifest, as spreadsheets save one: a column of files, and optionally their labels, groups and captions."""

import csv
import os
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from audit.data.kinds import ARRAY, IMAGE, VIDEO, kind_by_name
from audit.data.listing import Entry
from audit.errors import InputError

COLUMNS = {
    "file": ("file", "filename", "filepath", "path", "image", "imagepath"),
    "label": ("label", "class"),
    "group": ("group",),
    "caption": ("caption",),
}
SYNONYMS = {
    "file": "file|image|img|picture|photo|path|fname|relpath|relativepath",
    "label": "label|class|category|categories|classification|cls|lbl",
    "group": "group|grp|video|vid|clip|sequence|seq|scene|recording|flight|session|episode|burst",
    "caption": "caption",
}
"""Read, with a plural or one of the role's ENDINGS, where no column has a name from COLUMNS."""
ENDINGS = {
    "file": "name|file|filename|path|filepath",
    "label": "name|label|text",
    "group": "id|name|no|nr|num|number|index|idx|key|uid|uuid|file|filename|path",
    "caption": "text",
}


@dataclass(frozen=True)
class _Table:
    """The text as one delimiter splits it."""

    delimiter: str
    rows: list[list[str]]
    lines: list[list[str]]
    """Each row's lines of text."""
    closed: bool
    """False if a quote that opens after these rows never closes."""

    def line(self, row: int) -> int:
        return 1 + sum(map(len, self.lines[:row]))


def list_manifest(manifest: Path) -> list[Entry]:
    """One entry for each file, in order. Files are relative to the manifest."""
    try:
        text = manifest.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{manifest} is not CSV in UTF-8: {error}.") from error
    table, start = _find_header(manifest, [_split(text, delimiter) for delimiter in ",;\t"])
    header = table.rows[start]
    places = [_place(manifest, header, role) for role in COLUMNS]
    _check_no_row_is_lost(manifest, table, start)
    entries, known, spellings = dict[str, Entry](), dict[Path, Entry](), dict[tuple[str, str], str]()
    for number, row in enumerate(table.rows[start + 1 :], start + 2):
        if not "".join(row).strip() or row == header:
            continue
        if any(map(str.strip, row[len(header) :])):
            raise InputError(f"Row {number} of {manifest} has more cells than the header.")
        file, label, group, caption = (_cell(row, place) for place in places)
        source = file.replace("\\", "/")
        if not _exists(manifest, source):
            if '"' in source or "\n" in source:
                raise _stray_quote(manifest, table.line(number - 1))
            raise InputError(f"Row {number} of {manifest} names no file that exists: {file!r}.")
        # After a number, a lone quote is an inch mark.
        if any(re.sub(r'\b\d+"', "", name).count('"') % 2 for name in (label, group)):
            raise _stray_quote(manifest, table.line(number - 1))
        label = spellings.setdefault(("label", _fold(label)), label)
        group = spellings.setdefault(("group", _fold(group)), group)
        entry = entries.setdefault(source, Entry(source, manifest.parent / source, label or None, group or None))
        earlier = known.setdefault(entry.path, entry)
        if (earlier.label or "", earlier.group or "") != (label, group):
            raise InputError(f"Row {number} of {manifest} gives {source} another label or group than before.")
        if caption:
            entries[source] = replace(entry, captions=(*entry.captions, caption))
    _check_not_merged(manifest, "group", [entry.group for entry in entries.values()], least=1)
    _check_not_merged(manifest, "label", [entry.label for entry in entries.values()], least=2)
    return list(entries.values())


def _split(text: str, delimiter: str) -> _Table:
    # The empty line at the end comes back as an empty row, unless an open quote takes it in.
    lines = [f"{line}\n" for line in [*text.split("\n"), ""]]
    reader, rows, spans, read = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], [], 0
    try:
        for row in reader:
            rows.append(row)
            spans.append(lines[read : reader.line_num])
            read = reader.line_num
    except csv.Error:  # An open quote ran into the limit on a cell's length.
        return _Table(delimiter, rows, spans, closed=False)
    return _Table(delimiter, rows[:-1], spans[:-1], closed=not rows[-1])


def _find_header(manifest: Path, tables: list[_Table]) -> tuple[_Table, int]:
    """The table with the manifest's delimiter, and its header's row."""
    found = []
    for table in tables:
        images = (n for n, row in enumerate(table.rows) if any(_is_image(manifest, cell) for cell in row))
        first_image = next(images, None)
        headers = (n for n, row in enumerate(table.rows) if _candidates(row, "file"))
        if (start := next(headers, None)) is None:
            continue
        # A title such as "Images" reads as a header too. The real one is the last before the data.
        for later in (n for n, row in enumerate(table.rows[: first_image or 0]) if _candidates(row, "file")):
            start = table.rows.index(table.rows[later])
        found.append(((first_image is None, start, -len(table.rows[start])), table, start))
    if found:
        return min(found, key=lambda each: each[0])[1:]
    table = max(tables, key=lambda table: sum(map(len, table.rows)))
    if not table.closed:
        raise _stray_quote(manifest, table.line(len(table.rows)))
    widest = max(table.rows[:5], key=lambda row: sum(map(bool, row)), default=[])
    hint = f"Add one, or rename one of {widest!s:.200}." if widest else "It is empty."
    raise InputError(f"{manifest} has no header with a column called `file`. {hint}")


def _candidates(header: list[str], role: str) -> list[int]:
    names = ["".join(_words(cell)) for cell in header]
    synonym = f"({SYNONYMS[role]})(e?s)?({ENDINGS[role]})?s?"
    exact = [n for n, name in enumerate(names) if name in COLUMNS[role]]
    return exact or [n for n, name in enumerate(names) if re.fullmatch(synonym, name)]


def _place(manifest: Path, header: list[str], role: str) -> int | None:
    """The column that has the role, if any. Refuses a header that leaves this in doubt."""
    found = _candidates(header, role)
    if len(found) > 1:
        names = ", ".join(repr(header[n]) for n in found)
        raise InputError(
            f"{manifest} has several columns that could be `{role}`: {names}. "
            f"Call the right one `{role}`, and the others something else."
        )
    if found and (role == "file" or "".join(_words(header[found[0]])) in COLUMNS[role]):
        return found[0]
    taken = {n for other in COLUMNS for n in _candidates(header, other)}
    for n, name in enumerate(header):
        if n not in taken and (_misspells(name, role) or (not found and _mentions(name, role))):
            raise InputError(
                f"{manifest} has a column {name!r}, which may mean `{role}`. If it does, call it `{role}`. "
                f"If not, rename it or add a `{role}` column, which may be empty."
            )
    return found[0] if found else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).casefold())


def _mentions(name: str, role: str) -> bool:
    """`subgroup`, `class_id` and `source_video` do; `flight_altitude` does not."""
    words = _words(name)
    last = rf"\b({SYNONYMS[role]})(e?s)?( ?({ENDINGS['group']}|code|\d+)s?)?$"
    return role in "".join(words) or bool({*words} & {*COLUMNS[role]} or re.search(last, " ".join(words)))


def _misspells(name: str, role: str) -> bool:
    """Whether a letter was added, dropped, changed or moved in one of the role's longer words."""

    def shortened(word: str) -> set[str]:
        return {word[:n] + word[n + 1 :] for n in range(len(word) + 1)}

    right = SYNONYMS[role].split("|")
    stem = re.sub(f"({ENDINGS['group']})?s?$", "", joined := "".join(_words(name)))
    if not stem or re.fullmatch(f"({SYNONYMS[role]})(e?s)?\\d*", stem) or f"{stem}s" in right:
        return False
    near = shortened(stem) | shortened(joined)
    return any(len(word) > 4 and word[0] == stem[0] and shortened(word) & near for word in right)


def _check_no_row_is_lost(manifest: Path, table: _Table, start: int) -> None:
    (place,) = _candidates(table.rows[start], "file")
    for n, (row, lines) in enumerate(zip(table.rows, table.lines, strict=True)):
        if n < start and _is_image(manifest, _cell(row, place)):
            raise InputError(f"Row {n + 1} of {manifest} names an image above the header. Move the header to the top.")
        # One line of a row names its file. If more do, two stray quotes have joined several rows.
        if len(lines) > 1 and sum(_reads_as_row(manifest, line, table.delimiter, place) for line in lines) > (
            n > start
        ):
            raise _stray_quote(manifest, table.line(n))
    if not table.closed:
        raise _stray_quote(manifest, table.line(len(table.rows)))


def _reads_as_row(manifest: Path, line: str, delimiter: str, place: int) -> bool:
    readings = line.replace('"', "").split(delimiter), *_split(line, delimiter).rows
    names = (_cell(cells, place) for cells in readings if len(cells) > 1)
    return any(_exists(manifest, name) or (_has_image_suffix(name) and " " not in name) for name in names)


def _check_not_merged(manifest: Path, role: str, values: list[str | None], least: int) -> None:
    """A spreadsheet saves a merged cell as its value and then blanks, so no value comes twice."""
    named = list(filter(None, values))
    if values and values[0] and least <= len(named) == len(set(named)) and values.count(None) > 1:
        raise InputError(
            f"{manifest} gives each {role} once, with blanks below {values[values.index(None) - 1]!r}, as merged cells "
            f"are saved. Fill in the {role} on every row."
        )


def _stray_quote(manifest: Path, line: int) -> InputError:
    return InputError(
        f"The row at line {line} of {manifest} has an unclosed or stray quote. "
        'Close or remove it; inside a quoted cell, write a quote as "".'
    )


def _cell(row: list[str], place: int | None) -> str:
    return row[place].strip() if place is not None and place < len(row) else ""


def _fold(name: str) -> str:
    """Without case, a final period or spacing, except for a space between two digits."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "").rstrip(".").split()
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))


def _exists(manifest: Path, name: str) -> bool:
    # Path.is_file raises on a name that is too long.
    return os.path.isfile(manifest.parent / name.replace("\\", "/"))  # noqa: PTH113


def _has_image_suffix(name: str) -> bool:
    return kind_by_name(Path(name)) in (IMAGE, ARRAY, VIDEO)


def _is_image(manifest: Path, cell: str) -> bool:
    return _has_image_suffix(cell.strip()) and _exists(manifest, cell.strip())
