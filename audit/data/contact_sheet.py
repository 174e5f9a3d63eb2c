"""One picture of many frames, with their names, classes and boxes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from audit.data.boxes import LabelledBox
from audit.text import printable

WIDTH, HEIGHT, CAPTION, GAP = 256, 208, 30, 6
MOST_COLUMNS = 6
_PAPER, _INK, _BOX = (236, 240, 246), (20, 20, 20), (0, 230, 90)


class Tile(NamedTuple):
    canvas: np.ndarray
    """uint8 [height, width, 3]."""
    objects: Sequence[LabelledBox]
    captions: tuple[str, str]


def contact_sheet(tiles: Iterable[Tile]) -> np.ndarray:
    """uint8 [height, width, 3], of one tile at least. Each is reduced before the next is asked for."""
    cells = list(map(_cell, tiles))
    columns, (across, down) = min(len(cells), MOST_COLUMNS), (side + GAP for side in cells[0].size)
    sheet = Image.new("RGB", (columns * across + GAP, math.ceil(len(cells) / columns) * down + GAP), _PAPER)
    for number, cell in enumerate(cells):
        sheet.paste(cell, (GAP + number % columns * across, GAP + number // columns * down))
    return np.array(sheet)


def _cell(tile: Tile) -> Image.Image:
    picture = ImageOps.contain(Image.fromarray(tile.canvas), (WIDTH, HEIGHT))
    pen, scale = ImageDraw.Draw(picture), picture.width / tile.canvas.shape[1]
    for _, (left, top, width, height) in tile.objects:
        pen.rectangle([scale * edge for edge in (left, top, left + width, top + height)], outline=_BOX)
    cell = Image.new("RGB", (WIDTH, HEIGHT + CAPTION), _PAPER)
    cell.paste(picture, (0, HEIGHT - picture.height))
    font = ImageFont.load_default(11)
    for row, caption in enumerate(tile.captions):
        text = printable(caption)[-80:]
        # The end of a path says most.
        while font.getlength(text) > WIDTH:
            text = "..." + text[4:]
        ImageDraw.Draw(cell).text((0, HEIGHT + 2 + row * 13), text, _INK, font)
    return cell
