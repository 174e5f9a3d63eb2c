"""What every decoder gives: a file's values as they are stored, with what the file says of them."""

from dataclasses import dataclass

import numpy as np

MAX_PIXELS = 50_000_000
MAX_CHANNELS = 4
"""At the largest size. A smaller frame may have more."""
MAX_ASPECT = 50


@dataclass(frozen=True)
class Decoded:
    values: np.ndarray
    """Upright, [height, width] or [height, width, channels], of the file's own type."""
    no_data: float | None = None
    white_is_low: bool = False
    is_colour: bool = True
    """If there are three or four channels, the first three are red, green and blue."""
    remarks: tuple[str, ...] = ()
    """What the user should know of how it was read."""


def check_size(width: int, height: int, channels: int = 1) -> None:
    """Raises `ValueError` for a frame beyond the limits. Decoders call it before they decode."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")
    if width * height * channels > MAX_PIXELS * MAX_CHANNELS:
        raise ValueError(f"{channels} channels of {width} x {height} are over the limit of values in a frame")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"{width} x {height} is narrower than the limit of {MAX_ASPECT} to 1")


def upright(values: np.ndarray, orientation: object) -> np.ndarray:
    """The values turned as an EXIF or TIFF orientation says."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values
