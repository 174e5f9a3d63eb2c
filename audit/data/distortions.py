"""What a camera or a video link may do to a patched image before the model sees it."""

import io
import zlib

import numpy as np
from PIL import Image

from audit.config.tables import ProcessingSettings
from audit.geometry import PROCESSING_FILTER, get_scaled_size
from audit.threat import Processing

_USUAL = ProcessingSettings()
DISTORTIONS = {
    "jpeg": Processing(jpeg=_USUAL.jpeg),
    "resize": Processing(scale=_USUAL.scale),
    "noise": Processing(noise=_USUAL.noise),
}
"""Each is tried on its own, on a success that was not made to survive it."""
OTHER_NOISE = "other noise"
"""What is tried on a success that was: the same processing, with another draw."""


def processed(canvas: np.ndarray, processing: Processing | None, draw: int = 0) -> np.ndarray:
    """The uint8 canvas [height, width, 3] after the processing. Its noise follows from its pixels and from `draw`."""
    if not processing:
        return canvas
    image = Image.fromarray(canvas)
    if processing.scale != 1:
        scaled = image.resize(get_scaled_size(processing, *canvas.shape[:2])[::-1], PROCESSING_FILTER)
        image = scaled.resize(image.size, PROCESSING_FILTER)
    if processing.noise:
        # A thermal sensor has one channel, so all three get the same noise.
        rng = np.random.default_rng(zlib.crc32(canvas.tobytes()) + draw)
        noise = rng.normal(0, processing.noise, (*canvas.shape[:2], 1)).round().astype(np.int16)
        image = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    if processing.jpeg:
        image.save(buffer := io.BytesIO(), "JPEG", quality=processing.jpeg)
        image = Image.open(buffer)
    return np.array(image)
