"""The sensor's counts that FLIR and DJI cameras store in a JPEG's segments, beside the coloured preview."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image

from audit.data.decoded import check_size
from audit.data.values import looks_swapped

PREVIEW = "the coloured preview of a radiometric JPEG"
_DJI_SENSOR, _DJI_WIDEST = (640, 512), 1280
_DJI_LEAST_BYTES = 2**16
"""The calibration beside the plane is shorter."""
_FLIR_RAW_DATA = 1


def camera_of(image: Image.Image) -> str | None:
    """The maker, if the image is a radiometric JPEG."""
    if _flir_segments(image):
        return "FLIR"
    is_dji = hasattr(image, "applist") and str(image.getexif().get(ExifTags.Base.Make)).startswith("DJI")
    return "DJI" if is_dji and image.width <= _DJI_WIDEST and len(_dji_bytes(image)) >= _DJI_LEAST_BYTES else None


def sensor_plane(image: Image.Image) -> np.ndarray:
    """A radiometric JPEG's counts, uint16 [height, width]. Raises `ValueError` if they cannot be had."""
    try:
        plane = _flir_plane(segments) if (segments := _flir_segments(image)) else _dji_plane(image)
        if (plane.shape[1] - plane.shape[0]) * (image.width - image.height) < 0:
            raise ValueError("it is turned against the preview, and the file does not say which way")
    except (ValueError, OSError, struct.error) as error:
        raise ValueError(
            f"it is a radiometric JPEG whose sensor's plane cannot be read ({error}); "
            "--radiometric preview reads its coloured picture"
        ) from error
    return plane


def _flir_segments(image: Image.Image) -> list[bytes]:
    return [data for name, data in getattr(image, "applist", ()) if name == "APP1" and data.startswith(b"FLIR\0")]


def _flir_plane(segments: list[bytes]) -> np.ndarray:
    record = _flir_record(b"".join(segment[8:] for segment in segments))
    order = "<" if record.startswith(b"\2\0") else ">"
    width, height = struct.unpack_from(f"{order}2H", record, 2)
    check_size(width, height)
    if not record.startswith(b"\x89PNG", 32):
        return np.frombuffer(record, f"{order}u2", width * height, 32).reshape(height, width)
    with Image.open(io.BytesIO(record[32:]), formats=["PNG"]) as png:
        if png.size != (width, height) or png.mode != "I;16":
            raise ValueError("its PNG is not as its header says")
        # Most cameras write this PNG in the wrong byte order, and nothing in the file says which do.
        stored = np.asarray(png)
        return stored if looks_swapped(stored.byteswap()) else stored.byteswap()


def _flir_record(content: bytes) -> bytes:
    """The raw data in an FFF file, which is a header, a directory and the records."""
    # Hand-held cameras write the directory big-endian, and those on drones little-endian.
    order = ">" if 100 <= struct.unpack_from(">I", content, 20)[0] < 200 else "<"
    start, count = struct.unpack_from(f"{order}2I", content, 24)
    for kind, offset, length in struct.iter_unpack(f"{order}H10x2I12x", content[start : start + 32 * count]):
        if kind == _FLIR_RAW_DATA:
            return content[offset : offset + length]
    raise ValueError("the file has none")


def _dji_bytes(image: Image.Image) -> bytes:
    # The XT S has it in APP4, and every other camera in APP3.
    segments = getattr(image, "applist", ())
    return max((b"".join(data for name, data in segments if name == wanted) for wanted in ("APP3", "APP4")), key=len)


def _dji_plane(image: Image.Image) -> np.ndarray:
    counts = np.frombuffer(_dji_bytes(image), "<u2")
    # The file does not state the plane's size, and some cameras enlarge the preview.
    for width, height in (image.size, (image.width // 2, image.height // 2), _DJI_SENSOR):
        if counts.size == width * height:
            return counts.reshape(height, width)
    raise ValueError(f"{counts.size:,} values fit no known size")
