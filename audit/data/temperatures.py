"""A frame as text: a table with a number for each pixel, as camera programs and scripts export it."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audit.data.decoded import Decoded
from audit.data.pictures import FIRST_ONLY

MAX_BYTES = 100_000_000
LEAST_SIDE = 12
MAX_ASPECT = 3
"""A longer table is a log with a frame in each row, or frames with nothing between them."""
_START_BYTES = 2**18
_DELIMITERS = ";\t,| "
# Cameras mark a value beyond their range with <, > or ~, and some programs write the unit into each cell.
_NUMBER = re.compile(r"[<>~*']?\s*([-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|inf|nan))(?:\s*[^\d\s]{0,2}[CFK]|\s*°)?", re.I)
_MISSING = re.compile(r"|-+|#?n/?a|none|null", re.I)
_TOTAL = re.compile(r"(grand |sub)?(total|sum|mean|av|min|max|std)", re.I)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def is_table(path: Path) -> bool:
    """Whether the file begins as a frame does, and not as a manifest, a log or a list of polygons."""
    with suppress(OSError, csv.Error), path.open("rb") as file:
        wide, above = 0, None
        for row in _split(file.read(_START_BYTES)):
            if _is_wide(row) and not wide and _lists_things(above, row):
                return False
            wide, above = wide + _is_wide(row), row
            if wide == LEAST_SIDE:
                return True
    return False


def decode_table(path: Path) -> Decoded:
    """The table's first frame as float64, without its title, footer, and row and column numbers."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{size:,} bytes are over the limit of {MAX_BYTES:,} for a table")
    rows = list(_split(path.read_bytes()))
    body = list(_without_labels(_data_rows(rows)))
    decimal = _decimal_mark(body)
    values = np.array([_numbers(row, decimal) for row in body])
    frames = np.split(values, _frame_starts(values, body, rows))
    values = _without_numbering(_without_numbering(frames[0]).T).T
    height, width = values.shape
    _check_cells_are_whole(values)
    if max(height, width) > MAX_ASPECT * min(height, width):
        raise ValueError(f"a table of {height} rows and {width} columns is not one frame; save each as its own file")
    return Decoded(values, remarks=(FIRST_ONLY,) * (len(frames) > 1))


def _split(content: bytes) -> Iterator[_Row]:
    """The rows that are not empty, under the delimiter that gives the most numbers."""
    text = content.decode(json.detect_encoding(content), "replace").replace("\u2212", "-").replace("\xa0", " ")
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip(_DELIMITERS + '"')]

    def cells(line: str, delimiter: str) -> list[str]:
        line = line.strip() if delimiter == " " else line
        return list(map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))

    longest = [line[:400] for line in sorted((line for _, line in lines[:200]), key=len)[-4:]]
    delimiter = max(_DELIMITERS, key=lambda mark: sum(_count(cells(line, mark)) for line in longest))
    return (_Row(number, cells(line, delimiter)) for number, line in lines)


def _count(cells: list[str]) -> int:
    # Without the limit on commas, a whole row would pass for one number.
    return sum(bool(_NUMBER.fullmatch(cell)) and cell.count(",") < 3 for cell in cells)


def _is_wide(row: _Row) -> bool:
    return _count(list(filter(None, row.cells))[: 2 * LEAST_SIDE]) >= LEAST_SIDE


def _lists_things(header: _Row | None, first: _Row) -> bool:
    """Whether the first row names a file, or the columns have names of their own, unlike `V1`, `V2` and so on."""
    if not header or len(header.cells) != len(first.cells):
        return False
    names = {re.sub(r"\d+", "", cell) for cell in header.cells}
    return len(names) > LEAST_SIDE / 2 or any(re.search(r"(?i)\.[a-z]{2}\w{1,2}$", cell) for cell in first.cells)


def _data_rows(rows: list[_Row]) -> list[_Row]:
    """The rows of numbers. Within the table, one that is cut short or nearly empty is among them too."""
    wide = [n for n, row in enumerate(rows) if _is_wide(row)]
    if len(wide) < LEAST_SIDE:
        raise ValueError(f"it is not a table of at least {LEAST_SIDE} by {LEAST_SIDE} numbers")

    def is_data(row: _Row) -> bool:
        numeric = all(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell) for cell in row.cells)
        return numeric and (len(row.cells) == len(rows[wide[0]].cells) or row.line > rows[wide[0]].line)

    known = set(wide)
    return [row for n, row in enumerate(rows) if n in known or is_data(row)]


def _without_labels(rows: list[_Row]) -> Iterator[_Row]:
    """The rows at one width, without a first column of names, empty columns at the sides, and rows of totals."""
    rows = [row for row in rows if not _TOTAL.match(row.cells[0])]
    start = min(next((n for n, cell in enumerate(row.cells) if _NUMBER.fullmatch(cell)), 1) for row in rows)
    width = max(len(row.cells) - next((n for n, cell in enumerate(reversed(row.cells)) if cell), 0) for row in rows)
    for row in rows:
        cells = row.cells
        if row is rows[0] and len(cells) == width - 1 and _counts_up(np.array(_numbers(row, "."))):
            cells = ["", *cells]  # R numbers the columns, and leaves out the corner.
        if len(cells) < width:
            widest = next(other.line for other in rows if len(other.cells) >= width)
            raise ValueError(f"line {row.line} has {len(cells)} cells, and line {widest} has {width}")
        yield _Row(row.line, cells[start:width])


def _decimal_mark(rows: list[_Row]) -> str:
    """Raises `ValueError` where a point or a comma could be a decimal mark in one cell and not in another."""
    text = " ".join(" ".join(row.cells) for row in rows)
    marks = [mark for mark in ".," if mark in text]
    if both := len(marks) == 2 and re.search(r"\d[.,]\d{3}([.,])\d", text):
        return both[1]
    if len(marks) == 2:
        rare = min(marks, key=text.count)
        line, cell = next((row.line, cell) for row in rows for cell in row.cells if rare in cell)
        raise ValueError(f"it mixes points and commas, as in {cell!r} at line {line}; save it with one decimal mark")
    mark = marks[0] if marks else "."
    in_threes = marks and not re.search(rf"\{mark}(?!\d{{3}}(?!\d))|\d{{3}}\{mark}", text)
    if in_threes and (bare := re.search(r"(?<![\d.,])\d{3}(?![\d.,])", text)):
        raise ValueError(f"beside {bare[0]}, its {mark!r} may part thousands; save it without such separators")
    return mark


def _numbers(row: _Row, decimal: str) -> list[float]:
    def plain(text: str) -> str:
        return text.replace(".", "").replace(",", ".") if decimal == "," else text.replace(",", "")

    def number(cell: str) -> float:
        with suppress(ValueError):
            return float(plain(cell))
        with suppress(ValueError):
            if found := _NUMBER.fullmatch(cell):
                return float(plain(found[1]))
        if _MISSING.fullmatch(cell):
            return np.nan
        raise ValueError(f"line {row.line} has {cell[:40]!r} where a number should be")

    try:
        return list(map(float, plain("\n".join(row.cells)).split("\n")))
    except ValueError:
        return list(map(number, row.cells))


def _frame_starts(values: np.ndarray, body: list[_Row], rows: list[_Row]) -> list[int]:
    """Where a frame follows another: at a line that says so, or at a gap across which the picture does not go on."""
    titled = [row.line for row in rows if re.match(r"(?i)\W*(frame|image)", row.cells[0]) and row.line > body[1].line]
    steps = np.nan_to_num(np.nanmean(abs(np.diff(values, axis=0)), axis=1))
    return [
        n
        for n, (before, row) in enumerate(pairwise(body), 1)
        if LEAST_SIDE <= n <= len(body) - LEAST_SIDE
        and (
            any(before.line < line <= row.line for line in titled)
            or (row.line > before.line + 1 and len(body) % n == 0 and steps[n - 1] > 2 * max(steps[[n - 2, n]]))
        )
    ]


def _without_numbering(values: np.ndarray) -> np.ndarray:
    return values[1:] if _counts_up(values[0, 1:]) and not _counts_up(values[1, 1:]) else values


def _counts_up(line: np.ndarray) -> bool:
    """Whether it goes in equal steps, as numbers and positions do."""
    steps = np.diff(line)
    return bool(steps[0] and np.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _check_cells_are_whole(values: np.ndarray) -> None:
    """Raises `ValueError` if decimal commas between commas have cut each number in two."""
    whole = np.diff(values[:, ::2])
    if (values == values.round()).all() and np.median(abs(np.diff(values))) > 4 * (abs(whole).mean() + 1):
        raise ValueError("commas seem to part both its cells and its decimals; export it with semicolons or points")
