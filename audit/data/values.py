"""Finding the scene among a file's values: its channel, its byte order, and what is no part of it."""

import numpy as np

from audit.data.decoded import Decoded

MOST_TELEMETRY_ROWS = 4
SWAPPED_ROUGHNESS = 4
"""How many times smoother a frame must become, with its bytes exchanged, to be taken for swapped."""
LEAST_DEAD_SHARE = 0.0005
"""Fewer do not move a window, which leaves out ten times as many at each end."""
FILL_GAP = 0.1
"""How far a fill value lies from every other one, as a share of the scene's range."""
_USUAL_FILLS = {0, 999, 9999, 99999, *(2**bits - 1 for bits in (10, 12, 14, 15, 16, 31, 32))}
_COLDEST, _HOTTEST = -273.0, 1e18


def picked_channels(decoded: Decoded, channel: int | str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The picture, [height, width] or uint8 [height, width, 3], and where an alpha channel makes it transparent.

    Raises `ValueError` where the file leaves the picture's channel in doubt and `channel` does not settle it.
    """
    values = np.atleast_3d(decoded.values)
    count, last = values.shape[2], values[..., -1]
    has_alpha = count in (2, 4) and _is_mask(last)
    transparent = last == 0 if has_alpha and last.any() else None
    if isinstance(channel, int) and count > 1:
        if channel > count:
            raise ValueError(f"it has {count} channels, and --channel is {channel}")
        return values[..., channel - 1], transparent
    shown = values[..., : 3 if channel == "colour" and count > 2 else count - has_alpha]
    is_8_bit = values.dtype == np.uint8
    if is_8_bit and shown.shape[2] == 3 and (decoded.is_colour or channel):
        return shown, transparent
    if all(np.array_equal(shown[..., 0], shown[..., n], equal_nan=True) for n in range(1, shown.shape[2])):
        return shown[..., 0], transparent
    colour = ", or --channel colour to read the first three" * (is_8_bit and count > 2)
    if count == 4 and decoded.is_colour and not has_alpha:
        raise ValueError(
            "its fourth channel, where alpha would be, holds a picture; "
            f"give --channel 4 if that is the thermal one{colour}"
        )
    raise ValueError(
        f"it has {count} different channels of {values.dtype.name}; "
        f"give the thermal one as --channel N, from 1 to {count}{colour}"
    )


def _is_mask(channel: np.ndarray) -> bool:
    """Whether it is flat, or else clear and opaque with no more than soft edges between."""
    opaque = np.count_nonzero(channel == (255 if channel.dtype == np.uint8 else channel.max()))
    between = np.count_nonzero(channel) - opaque
    return bool(channel.min() == channel.max() or (between < channel.size / 3 and between < 2 * opaque))


def in_byte_order(values: np.ndarray, byte_order: str | None) -> tuple[np.ndarray, bool]:
    """The values, and whether their bytes were exchanged. Raises `ValueError` if that is in doubt."""
    if values.dtype.itemsize != 2 or values.dtype.kind == "f" or byte_order == "stored":
        return values, False
    if byte_order == "swapped":
        # A folder can hold files of both orders.
        return (values, False) if looks_swapped(values.byteswap()) else (values.byteswap(), True)
    if looks_swapped(values):
        rough, smooth = _roughness(values), _roughness(values.byteswap())
        raise ValueError(
            f"its bytes look swapped: neighbouring pixels differ by {rough:,.0f} counts, and by {smooth:,.0f} in the "
            "other byte order; give --byte-order swapped, or --byte-order stored to read it as it is"
        )
    return values, False


def looks_swapped(values: np.ndarray) -> bool:
    """For 16-bit integers [height, width]: whether the other byte order gives another, far smoother picture."""
    if _roughness(values) <= SWAPPED_ROUGHNESS * _roughness(values.byteswap()):
        return False
    # With 8 bits in the high byte and nothing in the low one, both orders give the same picture.
    return bool(np.ptp(values[_is_live(values)] & 0xFF))


def _is_live(values: np.ndarray) -> np.ndarray:
    """Where 16-bit values are neither all zeros nor all ones, as dead pixels and fills are in either order."""
    return (values != 0) & (~values != 0)


def _roughness(values: np.ndarray) -> float:
    edge = MOST_TELEMETRY_ROWS * (len(values) > 4 * MOST_TELEMETRY_ROWS)
    rows = values[edge : len(values) - edge : 2]
    live = _is_live(rows)
    steps = abs(np.diff(rows.astype(np.int32)))[live[:, 1:] & live[:, :-1]]
    return float(steps.mean()) if steps.size else 0.0


def telemetry_rows(values: np.ndarray) -> tuple[int, int]:
    """How many rows at the top and at the bottom hold a camera's status words, and not the scene."""
    most = MOST_TELEMETRY_ROWS
    if len(values) < 6 * most:
        return 0, 0
    low, high = _range(_local_median(values[most:-most]))

    def count(rows: np.ndarray) -> int:
        margin = FILL_GAP * (high - low)
        outside = ((rows[:most] < low - margin) | (rows[:most] > high + margin)).mean(1) > 0.5
        steps = np.median(abs(np.diff(rows[: 3 * most], axis=0)), axis=1)
        # A cold sky lies outside the range too, but it does not end in one step.
        ends = np.flatnonzero(outside & (steps[:most] > 10 * np.median(steps[most:])))
        return int(ends[-1]) + 1 if ends.size else 0

    return (count(values), count(values[::-1])) if low < high else (0, 0)


def undeclared_fill(values: np.ndarray) -> np.ndarray:
    """Where the values are one that marks missing data by custom, such as 0 or -9999, and far from all others."""
    rest = values[np.isfinite(values)]
    fill = np.zeros(values.shape, bool)
    if not rest.size:
        return fill
    ends = [end for end in (rest.min(), rest.max()) if end in _USUAL_FILLS or not _COLDEST < end < _HOTTEST]
    ends = [end for end in ends if np.count_nonzero(rest == end) >= LEAST_DEAD_SHARE * values.size]
    if ends and (rest := rest[~np.isin(rest, ends)]).size:
        low, high = np.percentile(rest, [1, 99])
        for end in ends:
            # A drawing of a few levels has gaps everywhere.
            if abs(rest - end).min() > FILL_GAP * (high - low) and len(np.unique(rest)) > 2 / FILL_GAP:
                fill |= values == end
    return fill


def dead_pixels(values: np.ndarray) -> np.ndarray:
    """Where single pixels, rows or columns lie far outside the range of all that is larger."""
    local = _local_median(values)
    low, high = _range(local)
    margin = (high - low) / 2
    dead = ((values < low - margin) | (values > high + margin)) & (abs(values - local) > margin)
    return dead & (low < high and dead.mean() >= LEAST_DEAD_SHARE)


def _range(values: np.ndarray) -> tuple[float, float]:
    some = values[::2, ::2]
    some = some[np.isfinite(some)]
    low, high = np.percentile(some, [0.1, 99.9]) if some.size else (0, 0)
    return float(low), float(high)


def _local_median(values: np.ndarray) -> np.ndarray:
    """The median of three along the rows and then the columns, which is ten times faster than that of nine."""
    for _ in range(2):
        padded = np.pad(values.T, ((1, 1), (0, 0)), "reflect")
        before, own, after = padded[:-2], padded[1:-1], padded[2:]
        values = np.fmax(np.fmin(before, own), np.fmin(np.fmax(before, own), after))
    return values
