"""Thermal scenes, and the files that cameras keep them in."""

import io
import struct

import av
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter


def celsius(seed=0, height=48, width=64):
    """A smooth scene from 5 to 35 degrees."""
    field = gaussian_filter(np.random.default_rng(seed).random((height, width)), 3)
    return (5 + 30 * (field - field.min()) / np.ptp(field)).round(2)


def counts(seed=0, height=48, width=64):
    return ((celsius(seed, height, width) + 273.15) * 100).round().astype(np.uint16)


def gray(seed=0, height=48, width=64):
    return (celsius(seed, height, width) * 7).astype(np.uint8)


def windowed(values):
    """What a frame of these values must give, worked out apart from the reader."""
    low, high = np.nanpercentile(values, [0.5, 99.5])
    return np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def _jpeg_with(path, marker, parts, make):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x010F] = make
    Image.fromarray(np.dstack([gray(n, 256, 320) for n in (7, 8, 9)])).save(buffer, "JPEG", exif=exif)
    segments = b"".join(struct.pack(">BBH", 0xFF, marker, len(part) + 2) + part for part in parts)
    path.write_bytes(buffer.getvalue()[:2] + segments + buffer.getvalue()[2:])
    return path


def _chunks(content, size=4000):
    return [content[start : start + size] for start in range(0, len(content), size)]


def flir_jpeg(path, plane, order=">", png=None):
    """`order` is the directory's. `png` is the plane as its PNG stores it, if it is in one."""
    buffer = io.BytesIO()
    Image.fromarray(plane if png is None else png).save(buffer, "PNG")
    record = struct.pack("<3H26x", 2, *plane.shape[::-1]) + (plane.tobytes() if png is None else buffer.getvalue())
    directory = struct.pack(f"{order}H10x2I12x", 32, 0, 0) + struct.pack(f"{order}H10x2I12x", 1, 128, len(record))
    chunks = _chunks(struct.pack(f"{order}4s16x3I32x", b"FFF", 100, 64, 2) + directory + record)
    parts = [b"FLIR\0\1" + bytes([n, len(chunks) - 1]) + chunk for n, chunk in enumerate(chunks)]
    return _jpeg_with(path, 0xE1, parts, "FLIR Systems AB")


def dji_jpeg(path, plane, marker=0xE3):
    return _jpeg_with(path, marker, _chunks(plane.tobytes(), 65532), "DJI")


def write_video(path, frames, codec="ffv1", pixel_format=None, rate=10):
    """`frames` are [height, width] of uint8 or uint16."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = None
        for pixels in frames:
            own = "gray16le" if pixels.dtype == np.uint16 else "gray"
            if stream is None:
                stream = container.add_stream(codec, rate)
                (stream.cctx.height, stream.cctx.width), stream.cctx.pix_fmt = pixels.shape, pixel_format or own
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), own)))
        container.mux(stream.encode())
    return path
