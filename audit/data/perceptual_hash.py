"""A coarse hash of a canvas. An adapter stores those of its training images, so that copies of them are known."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

MOST_DIFFERING_BITS = 4


def perceptual_hash(canvas: np.ndarray) -> str:
    """A 64-bit difference hash: on a coarse grid, whether each cell is brighter than the one before."""
    cells = np.asarray(Image.fromarray(canvas).convert("F").resize((9, 8), Image.Resampling.BOX))
    return np.packbits(cells[:, 1:] > cells[:, :-1]).tobytes().hex()


class HashIndex:
    def __init__(self, hashes: Iterable[str]) -> None:
        self._hashes = np.array([int(look, 16) for look in hashes], np.uint64)

    def near(self, look: str) -> list[int]:
        """The places of those that nearly repeat it."""
        return np.flatnonzero(np.bitwise_count(self._hashes ^ np.uint64(int(look, 16))) <= MOST_DIFFERING_BITS).tolist()
