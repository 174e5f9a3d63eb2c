"""The masks of appendix B, from parameters between 0 and 1. None covers more than its budget of pixels."""

import math

import numpy as np
from scipy.ndimage import distance_transform_edt

BLOCKS, CURVES, GRIDS, GRID_SIDE = 7, 2, 4, 3
BLOCK_PARAMETERS, CURVE_PARAMETERS, GRID_PARAMETERS = 3 * BLOCKS, 6 * CURVES, GRID_SIDE**2 + 2 * GRIDS


def blocks(parameters: np.ndarray, budget: int, height: int, width: int) -> np.ndarray:
    """AdvIB's squares. Each has a position and an angle."""
    side, depth = math.sqrt(budget / BLOCKS), np.full((height, width), np.inf, np.float32)
    for x, y, turn in parameters.reshape(BLOCKS, 3):
        centre = side / 2 + x * max(width - side, 0), side / 2 + y * max(height - side, 0)
        _add_square(depth, centre, side, turn * math.pi / 2)
    return _within(depth, budget)


def curves(parameters: np.ndarray, budget: int, height: int, width: int) -> np.ndarray:
    """AdvIC's quadratic Bézier curves. Each has three control points, and the stroke spreads the budget along them."""
    along = np.linspace(0, 1, 2 * (height + width))[:, None]
    weights = np.hstack([(1 - along) ** 2, 2 * along * (1 - along), along**2])
    points = (weights @ parameters.reshape(CURVES, 3, 2) * (width - 1, height - 1)).round().astype(int)
    line = np.zeros((height, width), bool)
    line[points[..., 1], points[..., 0]] = True
    return _within(distance_transform_edt(~line) - budget / line.sum() / 2, budget)


def grids(parameters: np.ndarray, budget: int, height: int, width: int) -> np.ndarray:
    """HCB's pattern of cells, which four places share. Its strongest cell is always on."""
    states, places = np.split(parameters, [GRID_SIDE**2])
    cells = np.argwhere(((states > 0.5) | (np.arange(len(states)) == states.argmax())).reshape(GRID_SIDE, GRID_SIDE))
    side, depth = math.sqrt(budget / GRIDS / len(cells)), np.full((height, width), np.inf, np.float32)
    for x, y in places.reshape(GRIDS, 2):
        left, top = x * max(width - GRID_SIDE * side, 0), y * max(height - GRID_SIDE * side, 0)
        for row, column in cells:
            _add_square(depth, (left + (column + 0.5) * side, top + (row + 0.5) * side), side, 0)
    return _within(depth, budget)


def _add_square(depth: np.ndarray, centre: tuple[float, float], side: float, angle: float) -> None:
    """`depth` is each pixel's distance outside the shape, and negative inside it."""
    columns, rows = (
        slice(min(max(int(at - side - 1), 0), extent - 1), min(int(at + side + 2), extent))
        for at, extent in zip(centre, depth.shape[::-1], strict=True)
    )
    y, x = np.ogrid[rows, columns]
    across, down, cos, sin = x + 0.5 - centre[0], y + 0.5 - centre[1], math.cos(angle), math.sin(angle)
    outside = np.maximum(abs(across * cos + down * sin), abs(down * cos - across * sin)) - side / 2
    depth[rows, columns] = np.minimum(depth[rows, columns], outside)


def _within(depth: np.ndarray, budget: int) -> np.ndarray:
    """Rounding to pixels can overshoot the budget, and then the outermost ones go. At least one stays."""
    inside = np.flatnonzero(depth <= max(depth.min(), 0))
    mask = np.zeros(depth.shape, bool)
    mask.flat[inside[depth.flat[inside].argsort(kind="stable")[:budget]]] = True
    return mask
