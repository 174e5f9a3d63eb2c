"""One file, or one moment of a recording, to one 8-bit RGB frame."""

import io
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from audit.config.images import PixelSettings
from audit.data import values as scene_values
from audit.data.arrays import decode_array
from audit.data.decoded import Decoded
from audit.data.kinds import ARRAY, TABLE, kind_by_name
from audit.data.pictures import decode_picture
from audit.data.temperatures import decode_table
from audit.data.video import Moment, decode_moment
from audit.data.windows import Window, own_window, to_8_bits
from audit.errors import InputError, one_line
from audit.text import counted


class UnreadableImage(InputError):
    """The file gives no frame. The run records it and goes on."""


class Frame(NamedTuple):
    pixels: np.ndarray
    """uint8 [height, width, 3], upright."""
    window: Window | None = None
    """Set if the values needed one."""
    remarks: tuple[str, ...] = ()
    """What the user should know of how it was read."""
    cut_rows: tuple[int, int] = (0, 0)
    """The telemetry that was cut off the top and the bottom."""


def read_frame(path: Path) -> np.ndarray:
    return read_file(path, PixelSettings()).pixels


def read_file(path: Path, settings: PixelSettings, part: Moment | int | None = None) -> Frame:
    """`part` is a moment of a recording, or a place in a stack. Raises `UnreadableImage`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(part, Moment):
                settings = settings.model_copy(update={"channel": None}) if part.track.is_one_of_several else settings
                return _as_frame(decode_moment(path, part), settings)
            if kind_by_name(path) == ARRAY:
                return _as_frame(decode_array(path, part), settings)
            if kind_by_name(path) == TABLE:
                return _as_frame(decode_table(path), settings)
            return _as_frame(decode_picture(path, settings.radiometric == "preview"), settings)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("the file is not in a known image format") from error
    except Exception as error:  # The decoders raise many types on damaged files.
        raise UnreadableImage(one_line(error)) from error


def _as_frame(decoded: Decoded, settings: PixelSettings) -> Frame:
    if decoded.values.dtype.kind not in "buif":
        raise ValueError(f"its values are of type {decoded.values.dtype}, not real numbers")
    picture, transparent = scene_values.picked_channels(decoded, settings.channel)
    remarks = list(decoded.remarks)
    if picture.ndim == 2 and isinstance(settings.channel, int) and decoded.values.size > picture.size:
        remarks.append(f"channel {settings.channel} alone")
    if decoded.white_is_low:
        remarks.append("white for low values, as the file says")
    if picture.dtype == np.uint8:
        return Frame(_rgb(255 - picture if decoded.white_is_low else picture), None, tuple(remarks))

    picture, was_swapped = scene_values.in_byte_order(picture, settings.byte_order)
    values = picture.astype(np.float64)
    for no_data in {decoded.no_data, settings.no_data} - {None}:
        # A float32 file holds the nearest value that it can.
        values[picture == (picture.dtype.type(no_data) if picture.dtype.kind == "f" else no_data)] = np.nan
    if transparent is not None:
        values[transparent] = np.nan
    top, bottom = scene_values.telemetry_rows(values)
    values = values[top : len(values) - bottom]
    fill = scene_values.undeclared_fill(values)
    scene = np.where(fill, np.nan, values)
    dead = scene_values.dead_pixels(scene)
    scene[dead] = np.nan
    found = {
        "the other byte order": was_swapped,
        "telemetry rows cut off": top or bottom,
        "missing values left out of the window": np.isnan(values).any(),
        "dead pixels or a fill value left out of the window": fill.any() or dead.any(),
    }
    window = settings.window or own_window(scene)
    levels = to_8_bits(values, window, scene)
    if decoded.white_is_low:
        levels = np.where(np.isnan(values), levels, 255 - levels)
    return Frame(_rgb(levels), window, (*remarks, *filter(found.get, found)), (top, bottom))


def _rgb(picture: np.ndarray) -> np.ndarray:
    return np.array(Image.fromarray(picture).convert("RGB"))


def as_sentences(remarks: Iterable[str]) -> list[str]:
    """One for each kind of remark, with the number of frames that have it."""
    return [f"Read {counted(count, 'frame')} with {remark}." for remark, count in sorted(Counter(remarks).items())]


def encode_png(frame: np.ndarray, text: PngInfo | None = None) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=3, pnginfo=text)
    return buffer.getvalue()
