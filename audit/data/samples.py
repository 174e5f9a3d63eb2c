"""Public-domain photos that scikit-image ships, for demonstrations and probes."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from audit.data.frames import read_frame

DEMONSTRATION = ("camera.png", "chelsea.png", "coffee.png", "rocket.jpg")
DEMONSTRATION_CLASSES = ("person", "cat", "cup", "rocket")
PROBES = ("astronaut.png", "coins.png", "clock_motion.png")


def sample_path(name: str) -> Path:
    return Path(str(files("skimage") / "data" / name))


def infrared_style(frame: np.ndarray) -> np.ndarray:
    """The frame made gray, soft and stretched. It has the look of a thermal frame and none of the physics."""
    gray = Image.fromarray(frame).convert("L").filter(ImageFilter.GaussianBlur(1))
    return np.array(ImageOps.autocontrast(gray, cutoff=1).convert("RGB"))


def probe_frames() -> list[np.ndarray]:
    """Fixed images that are not the user's: one square and in colour, two neither."""
    return [read_frame(sample_path(name)) for name in PROBES]


def fixed_frame() -> np.ndarray:
    """A square infrared-style frame that shows no object."""
    return infrared_style(read_frame(sample_path("moon.png")))


def check_frames() -> list[np.ndarray]:
    """The self-checks' four frames: one in colour, and three infrared-style. The last two are not square."""
    colour, *others = probe_frames()
    return [colour, fixed_frame(), *map(infrared_style, others)]
