"""From a sensor's 16-bit or floating-point values to 8 bits, and whether a scene is left in them."""

import numpy as np
from PIL import Image

LEAST_CONTRAST = 8
"""Gray levels between a frame's darkest and brightest part."""
NEARLY_BLACK, NEARLY_WHITE = 24, 240
BLOCK = 5
"""Pixels. A block's median ignores hot pixels and a camera's two telemetry rows, and keeps a small object."""
Window = tuple[float, float]
"""The values that become black and white, in the file's own unit."""
CLIPPED_PERCENT = 0.5
"""At each end, so that a few dead or hot pixels cannot flatten the picture."""
MOST_OUTSIDE = 0.9
"""The share of a frame that a window may turn into plain black or white."""
LEAST_LEVELS = 16
"""The gray levels that a window must leave of a frame that has many more values."""


def why_blank(frame: np.ndarray, least_contrast: int = LEAST_CONTRAST) -> str | None:
    """For uint8 [height, width] or [height, width, 3]: how it is blank, or None if it shows something."""
    counts = np.array(Image.fromarray(frame).histogram()).reshape(-1, 256).cumsum(1)
    darkest, brightest = ((counts < share * counts[0, -1]).sum(1) for share in (0.1, 0.9))
    if not _fault(darkest, brightest, least_contrast):
        return None
    # Most of it is flat, but an aircraft in an empty sky is a scene.
    side = min(BLOCK, *frame.shape[:2])
    rows, columns = (extent // side for extent in frame.shape[:2])
    blocks = np.median(frame[: rows * side, : columns * side].reshape(rows, side, columns, side, -1), axis=(1, 3))
    return _fault(blocks.min((0, 1)), blocks.max((0, 1)), least_contrast)


def _fault(darkest: np.ndarray, brightest: np.ndarray, least_contrast: int) -> str | None:
    """How a frame is blank, or None, from the darkest and brightest level of each channel."""
    levels = f"gray levels {darkest.min():.0f} to {brightest.max():.0f} of 255"
    if brightest.max() < NEARLY_BLACK:
        return f"nearly black ({levels})"
    if darkest.min() > NEARLY_WHITE:
        return f"nearly white ({levels})"
    return f"nearly flat ({levels})" if (brightest - darkest).max() < least_contrast else None


def own_window(values: np.ndarray) -> Window:
    finite = values[np.isfinite(values)]
    if not finite.size or finite.min() == finite.max():
        raise ValueError("the frame has no two different values")
    low, high = np.percentile(finite, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT])
    return (float(low), float(high)) if low < high else (float(finite.min()), float(finite.max()))


def to_8_bits(values: np.ndarray, window: Window, scene: np.ndarray) -> np.ndarray:
    """The values as uint8, with NaN black. `scene` is the same values, with NaN wherever they are no part of it.

    Raises `ValueError` if the window leaves no scene.
    """
    low, high = window
    levels = np.nan_to_num(((values - low) / (high - low)).clip(0, 1) * 255).round().astype(np.uint8)
    if loss := _scene_lost(scene, window, levels):
        span = "{:g} to {:g}".format(*own_window(scene))
        raise ValueError(f"the window {low:g} to {high:g} leaves no scene: the frame spans {span}, and {loss}")
    return levels


def _scene_lost(scene: np.ndarray, window: Window, levels: np.ndarray) -> str | None:
    known = np.isfinite(scene)
    values, shown = scene[known], levels[known]
    # A black border must not pass for contrast.
    if blank := why_blank(
        np.where(known, levels, np.median(shown) if shown.size else 0).astype(np.uint8), LEAST_LEVELS
    ):
        return f"becomes {blank}"
    if (outside := ((values < window[0]) | (values > window[1])).mean()) > MOST_OUTSIDE:
        return f"{outside:.0%} of it lies outside the window"
    kept = np.count_nonzero(np.bincount(shown))
    if kept < LEAST_LEVELS and len(np.unique(values)) > 2 * LEAST_LEVELS:
        return f"keeps only {kept} gray levels (--no-data names a value that is no part of it)"
    return None
