"""Image files, decoded by Pillow, or by tifffile and imagecodecs where Pillow would lose bits or channels."""

import re
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from PIL import ExifTags, Image, ImageFile

from audit.data.decoded import Decoded, check_size, upright
from audit.data.radiometric import PREVIEW, camera_of, sensor_plane

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
FIRST_ONLY = "only the first of several pages or frames"


def decode_picture(path: Path, wants_preview: bool) -> Decoded:
    """The file's first picture. Its format is found from its content."""
    with path.open("rb") as file:
        is_tiff = file.read(4) in TIFF_SIGNATURES
    if is_tiff and (decoded := _decode_tiff(path)):
        return decoded
    with Image.open(path) as image:
        check_size(*image.size)
        camera = camera_of(image)
        if camera and not wants_preview:
            decoded = Decoded(sensor_plane(image), remarks=(f"the sensor's plane of a radiometric {camera} JPEG",))
        else:
            # An MPO's second picture is a copy of the first.
            several = image.format != "MPO" and getattr(image, "is_animated", False)
            remarks = (PREVIEW,) if camera else (FIRST_ONLY,) * several
            no_data = image.info.get("transparency") if image.mode.startswith("I") else None
            decoded = Decoded(_values(image, path), no_data, remarks=remarks)
        # Pillow has turned a TIFF by now.
        orientation = None if is_tiff else image.getexif().get(ExifTags.Base.Orientation)
        return replace(decoded, values=upright(decoded.values, orientation))


def _values(image: ImageFile.ImageFile, path: Path) -> np.ndarray:
    tile = image.tile[0] if image.tile else None
    stated_maximum = None
    if image.format == "PPM" and tile and tile.codec_name != "raw" and image.mode != "1":
        stated_maximum = cast(tuple[str, int], tile.args)[1]
    if len(image.getbands()) > 1 and (re.search(r";16[BLN]", str(tile)) or (stated_maximum or 0) > 255):
        # Pillow keeps only the high byte, which leaves a sensor's counts nearly black.
        if image.format != "PNG":
            raise ValueError("it has several 16-bit channels; save it as PNG or TIFF")
        import imagecodecs

        return imagecodecs.png_decode(path.read_bytes())
    if image.format == "PPM" and image.mode == "I":
        # Pillow stretches a PGM from its stated maximum to 65535.
        return (np.asarray(image) * ((stated_maximum or 65535) / 65535)).round().astype(np.uint16)
    is_plain = image.mode.startswith(("I", "F")) or image.mode in ("L", "LA", "RGB", "RGBA")
    return np.asarray(image if is_plain else image.convert("RGB"))


def _decode_tiff(path: Path) -> Decoded | None:
    """None for a palette, inks and the like, which Pillow turns into colours."""
    import tifffile

    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as tiff:
        pages = (page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and not page.subfiletype & 0b101)
        page = next(pages, None) or tiff.pages.first  # Thumbnails and masks are passed over.
        check_size(page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
        is_plain = page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB)
        if not isinstance(page.bitspersample, int) or page.bitspersample < (8 if is_plain else 9):
            return None
        planes = page.asarray(squeeze=False)[:, 0]  # [separate channels, height, width, interleaved channels]
        values = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        no_data = page.tags.valueof("GDAL_NODATA")
        return Decoded(
            upright(values, page.tags.valueof("Orientation")),
            float(str(no_data).replace(",", ".")) if no_data else None,
            white_is_low=page.photometric == kinds.MINISWHITE and "PhotometricInterpretation" in page.tags,
            is_colour=page.photometric == kinds.RGB,
            remarks=(FIRST_ONLY,) * (next(pages, None) is not None),
        )
