"""The views that a model makes of a source frame: tiles, an overview, or one view of the frame's own shape."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class TileLayout:
    """Sizes are (height, width) in pixels."""

    source: tuple[int, int]
    grid: tuple[int, int]
    fitted: tuple[int, int]
    """The image, scaled to fit the grid. Black fills the rest."""
    tile: int

    @property
    def padding(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """(top, bottom), (left, right)."""
        spare_y, spare_x = self.grid[0] - self.fitted[0], self.grid[1] - self.fitted[1]
        return (spare_y // 2, spare_y - spare_y // 2), (spare_x // 2, spare_x - spare_x // 2)

    def token_order(self, tokens_per_view: int) -> np.ndarray:
        """The tokens that the language model reads, as indices into all the views' tokens end to end.

        A view's last token is the row separator. After the overview, the tiles are read as one
        picture, row by row, without the rows or columns that hold only padding.
        """
        separator = tokens_per_view - 1
        side = math.isqrt(separator)
        rows, columns = self.grid[0] // self.tile, self.grid[1] // self.tile
        index = np.arange((1 + rows * columns) * tokens_per_view).reshape(-1, tokens_per_view)[:, :-1]
        picture = index[1:].reshape(rows, columns, side, side).swapaxes(1, 2).reshape(rows * side, -1)
        scale = min(full / source for full, source in zip(picture.shape, self.source, strict=True))
        top, left = (
            (full - int(round(source * scale, 7))) // 2 for full, source in zip(picture.shape, self.source, strict=True)
        )
        picture = picture[top : picture.shape[0] - top, left : picture.shape[1] - left]
        lines = np.pad(picture, ((0, 0), (0, 1)), constant_values=separator)
        return np.concatenate([index[0], lines.ravel()])


def plan_tiles(preprocessing: Preprocessing, height: int, width: int) -> TileLayout:
    def scale_into(grid: tuple[int, int]) -> float:
        return min(grid[0] / height, grid[1] / width)

    def detail_then_thrift(grid: tuple[int, int]) -> tuple[int, int]:
        scale = scale_into(grid)
        return min(int(height * scale) * int(width * scale), height * width), -grid[0] * grid[1]

    grid = max(preprocessing.tile_grids, key=detail_then_thrift)
    scale = scale_into(grid)
    fitted = min(math.ceil(height * scale), grid[0]), min(math.ceil(width * scale), grid[1])
    return TileLayout((height, width), grid, fitted, preprocessing.size[0])


def cut_views(frame: np.ndarray, layout: TileLayout, resample: int) -> np.ndarray:
    """uint8 [views, tile, tile, 3], the overview first."""
    image, tile = Image.fromarray(frame), layout.tile
    overview = np.asarray(image.resize((tile, tile), resample))
    padded = np.pad(np.asarray(image.resize(layout.fitted[::-1], resample)), (*layout.padding, (0, 0)))
    tiles = padded.reshape(-1, tile, layout.grid[1] // tile, tile, 3).swapaxes(1, 2)
    return np.concatenate([overview[None], tiles.reshape(-1, tile, tile, 3)])


def resized_sizes(preprocessing: Preprocessing, height: int, width: int) -> list[tuple[int, int]]:
    """The sizes that a `from_source` model resizes a frame to. With `tile_range`, each is then cut into tiles."""
    rows, columns = preprocessing.size
    if preprocessing.pixel_range:
        least, most = preprocessing.pixel_range
        down, across = round(height / rows), round(width / columns)
        if not least <= (pixels := down * rows * across * columns) <= most:
            shrink = math.sqrt(height * width / most) if pixels > most else 1 / math.sqrt(least / (height * width))
            whole = math.floor if pixels > most else math.ceil
            down, across = max(whole(height / shrink / rows), 1), max(whole(width / shrink / columns), 1)
        return [(down * rows, across * columns)]
    if not preprocessing.tile_range:
        return [(rows, columns)]
    least, most = preprocessing.tile_range
    grids = [(down, n // down) for n in range(least, most + 1) for down in range(n, 0, -1) if n % down == 0]
    nearest = min(abs(width / height - across / down) for down, across in grids)
    first, *larger = (grid for grid in grids if abs(width / height - grid[1] / grid[0]) == nearest)
    # Of grids of one shape, the largest that the frame fills by more than half.
    down, across = [first, *(grid for grid in larger if 2 * height * width > math.prod((*grid, rows, columns)))][-1]
    return [(down * rows, across * columns), *[(rows, columns)] * (down * across > 1)]


def tiles_of(preprocessing: Preprocessing, height: int, width: int) -> list[tuple[slice, slice]]:
    """The rows and columns of each view within a resized frame, row by row."""
    rows, columns = preprocessing.size if preprocessing.tile_range else (height, width)
    return [
        (slice(y, y + rows), slice(x, x + columns)) for y in range(0, height, rows) for x in range(0, width, columns)
    ]


def source_views(frame: np.ndarray, preprocessing: Preprocessing) -> list[np.ndarray]:
    """What the tower of a `from_source` model sees of a frame: views of uint8 [height, width, 3], in their order."""
    image = Image.fromarray(frame)
    image = preprocessing.padded(image) if preprocessing.pad_to_square else image
    sizes = resized_sizes(preprocessing, image.height, image.width)
    resized = (np.asarray(image.resize(size[::-1], preprocessing.resample)) for size in sizes)
    return [picture[tile] for picture in resized for tile in tiles_of(preprocessing, *picture.shape[:2])]
