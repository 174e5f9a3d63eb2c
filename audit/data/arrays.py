"""NumPy's `.npy` files: one frame, or a stack of them."""

from pathlib import Path

import numpy as np

from audit.data.decoded import MAX_CHANNELS, Decoded, check_size

_SENSOR_ASPECTS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9)


def stack_length(path: Path) -> int | None:
    """The number of frames, or None if the file is no stack."""
    array = _mapped(path)
    return len(array) if _is_stack(array.shape) else None


def decode_array(path: Path, index: int | None) -> Decoded:
    """`index` is the frame's place in a stack."""
    array = _mapped(path) if index is None else _mapped(path)[index]
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"an array of shape {array.shape} is no frame")
    channels_first = array.ndim == 3 and len(array) <= MAX_CHANNELS < array.shape[2]
    array = np.moveaxis(array, 0, -1) if channels_first else array
    check_size(array.shape[1], array.shape[0], array[0, 0].size)
    # Three planes may be three frames as well as three colours.
    return Decoded(np.array(array), is_colour=not channels_first)


def _mapped(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, "r").squeeze()


def _is_stack(shape: tuple[int, ...]) -> bool:
    """Whether the first axis counts frames, unlike that of [height, width, channels] or [channels, height, width]."""
    if len(shape) != 3 or min(shape[0], shape[2]) <= MAX_CHANNELS:
        return len(shape) == 4
    first, second, third = shape
    if third / second in _SENSOR_ASPECTS or second / first in _SENSOR_ASPECTS:
        return third / second in _SENSOR_ASPECTS
    return first < third
