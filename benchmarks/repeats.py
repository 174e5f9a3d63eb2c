"""Both error rates of the near-repeat search, and its cost: `python -m benchmarks.repeats FOLDER...`.

Each folder holds pictures of different scenes. Even-numbered ones served for tuning; odd-numbered ones are measured.
"""

import argparse
import io
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from audit.data.listing import list_folder
from audit.data.repeats import find_repeats, thumbnail

Change = Callable[[np.ndarray], np.ndarray]
"""From gray levels [height, width] to others."""

rng = np.random.default_rng(0)


def to_bytes(gray: np.ndarray) -> np.ndarray:
    return gray.round().clip(0, 255).astype(np.uint8)


def describe(gray: np.ndarray) -> np.ndarray:
    return thumbnail(np.dstack([to_bytes(gray)] * 3))


def resize(gray: np.ndarray, width: float, height: float) -> np.ndarray:
    return np.asarray(Image.fromarray(to_bytes(gray)).resize((round(width), round(height))), float)


def noise(gray: np.ndarray, deviation: float = 8) -> np.ndarray:
    return gray + rng.normal(0, deviation, gray.shape)


def roll(gray: np.ndarray) -> np.ndarray:
    return np.roll(gray, rng.integers(-1, 2, 2), (0, 1))


def crop(gray: np.ndarray) -> np.ndarray:
    top, left = rng.integers(3, size=2)
    return gray[top : top + len(gray) - 2, left : left + gray.shape[1] - 2]


def drift(gray: np.ndarray) -> np.ndarray:
    return 255 * (gray.clip(0, 255) / 255) ** rng.uniform(0.75, 1.33) * rng.uniform(0.8, 1.2) + rng.uniform(-25, 25)


def jpeg(gray: np.ndarray, quality: int = 30) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(to_bytes(gray)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), float)


def rescale(gray: np.ndarray) -> np.ndarray:
    return resize(gray, *np.multiply(gray.shape[::-1], rng.uniform(0.5, 1.5)))


def timestamp(gray: np.ndarray) -> np.ndarray:
    height, width = len(gray) // 12, gray.shape[1] // 2
    stamped = gray.copy()
    stamped[height // 2 :][:height, 3 : 3 + width] = resize(rng.integers(2, size=(5, 30)) * 255, width, height)
    return stamped


def moving_object(gray: np.ndarray) -> np.ndarray:
    height, width = np.array(gray.shape) // 8
    marked = gray.copy()
    marked[rng.integers(len(gray) - height) :, rng.integers(gray.shape[1] - width) :][:height, :width] = 255
    return marked


def faint(gray: np.ndarray) -> np.ndarray:
    return 110 + (gray - gray.mean()) * 8 / (gray.std() + 1)


def grid(gray: np.ndarray) -> tuple[np.ndarray, ...]:
    return np.meshgrid(*(np.linspace(-1, 1, extent) for extent in gray.shape), indexing="ij")


def overlay(gray: np.ndarray) -> np.ndarray:
    y, x = np.abs(grid(gray))
    return np.where((np.minimum(x, y) < 0.02) | (y > 0.75) & (np.sin(40 * x) > 0) | (abs(x - 0.8) < 0.03), 255, gray)


def sky(gray: np.ndarray) -> np.ndarray:
    y, _ = grid(gray)
    return np.where(y < 0.3, 180 - 50 * y, gray / 2)


DISTURBANCES: dict[str, Change] = {
    "noise of 1 to 8 levels": lambda gray: noise(gray, rng.uniform(1, 8)),
    "noise of 8, contrast of 8": lambda gray: noise(faint(gray)),
    "shake by rolling": lambda gray: np.roll(gray, rng.choice([0, 2], 2), (0, 1)),
    "shake by cropping": lambda gray: gray[rng.integers(3) :, rng.integers(3) :],
    "brightness, contrast, gamma": drift,
    "JPEG quality 30 to 95": lambda gray: jpeg(gray, int(rng.choice([30, 95]))),
    "rescaled 0.5 to 1.5": rescale,
    "timestamp": timestamp,
    "moving object": moving_object,
    "noise, shake, drift, JPEG": lambda gray: jpeg(noise(drift(crop(gray)), 4), 50),
    "those, timestamp and object": lambda gray: jpeg(timestamp(noise(drift(roll(moving_object(gray))), 4)), 50),
}
SHARED: dict[str, Change] = {
    "as they are": lambda gray: gray,
    "vignette": lambda gray: gray / 4 + 190 - 95 * np.square(grid(gray)).sum(0),
    "gradient": lambda gray: gray / 6 + 105 + 105 * grid(gray)[0],
    "sky": sky,
    "letterbox": lambda gray: np.pad(gray, ((len(gray) // 2,) * 2, (len(gray) // 8,) * 2)),
    "overlay": overlay,
    "low contrast and noise": lambda gray: noise(faint(gray)),
    "low contrast and overlay": lambda gray: overlay(faint(gray)),
}


def print_errors(pictures: list[np.ndarray]) -> None:
    sizes = [pictures, *([resize(gray, *size) for gray in pictures] for size in ((160, 128), (64, 64)))]
    print(f"{len(pictures)} pictures; at full size, 160x128, 64x64\nPairs of repeats that are missed:")
    for name, change in DISTURBANCES.items():
        missed = (
            sum(find_repeats([describe(change(gray)), describe(change(gray))])[1] for gray in grays) for grays in sizes
        )
        print(f"  {name:30}", *(f"{count:4}" for count in missed))
    print("Scenes lost by joining different pictures:")
    for name, change in SHARED.items():
        lost = (len(grays) - len(set(find_repeats([describe(change(gray)) for gray in grays]))) for grays in sizes)
        print(f"  {name:30}", *(f"{count:4}" for count in lost))


def texture() -> np.ndarray:
    return resize(rng.normal(128, 30, (8, 8)), 64, 64) + resize(rng.normal(128, 15, (24, 24)), 64, 64) - 128


def stills(scenes: int, frames: int) -> Iterator[np.ndarray]:
    for _ in range(scenes):
        gray = texture()
        yield from (noise(roll(gray), 3) for _ in range(frames))


def print_cost(count: int) -> None:
    sets = {
        "all differ": stills(count, 1),
        "one scene": stills(1, count),
        "scenes of 100": stills(count // 100, 100),
        **{f"all share a {name}": map(SHARED[name], stills(count, 1)) for name in ("gradient", "sky", "letterbox")},
    }
    for name, grays in sets.items():
        thumbnails = [describe(gray) for gray in grays]
        tracemalloc.start()
        start = time.process_time()
        scenes = len(set(find_repeats(thumbnails)))
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{len(thumbnails)} frames, {name}: {scenes} scenes, {seconds:.1f} s of CPU, {peak / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--tuning", action="store_true", help="measure the even-numbered pictures instead")
    parser.add_argument("--count", type=int, default=30_000, help="frames in the timed runs; 0 skips them")
    options = parser.parse_args()
    for folder in options.folders:
        paths = sorted(entry.path for entry in list_folder(folder))
        pictures = [np.asarray(Image.open(path).convert("L")) for path in paths]
        clusters = np.array(find_repeats([describe(gray) for gray in pictures]))
        print(f"{folder}: {len(paths)} pictures are {clusters.max() + 1} scenes")
        for cluster in np.flatnonzero(np.bincount(clusters) > 1):
            print("  joined:", *(paths[n].name for n in np.flatnonzero(clusters == cluster)))
        print_errors([gray.astype(float) for gray in pictures[0 if options.tuning else 1 :: 2]])
    if options.count:
        print_cost(options.count)


if __name__ == "__main__":
    main()
