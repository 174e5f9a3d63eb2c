"""Which files hold pictures, and of what kind."""

import mimetypes
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath

from PIL import Image

from audit.data.pictures import TIFF_SIGNATURES

IMAGE, ARRAY, TABLE, VIDEO = "image", "array", "table", "video"
_READ = {
    ARRAY: "npy",
    TABLE: "asc csv tsv txt",
    VIDEO: "3gp asf avi flv h264 h265 hevc m2ts m4v mjpeg mjpg mkv mov mp4 mpeg mpg mts mxf nut ogv ser ts webm"
    " wmv y4m",
}
_NOT_READ = {
    "a camera's own recording": "csq ravi seq sfmov tmc",
    "a camera's own format": "ats bmt fff hir ir irb irg is2 is3 isr iri ptw six",
    "a raw dump or an archive of arrays": "bin dat h5 hdf hdf5 img mat npz raw y16 yuv",
    "an image of another format": "arw cr2 cr3 dcm dng exr hdr heic heif jxl nef orf raf rw2",
}
_NO_PICTURES = (".json", ".md", ".xml", ".yaml", ".yml")
"""Annotations and notes, of which there may be one for each image. They are not opened."""
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", *TIFF_SIGNATURES)


def kind_by_name(path: PurePath) -> str | None:
    """The kind that is read, if the extension is of one. A text file may prove to be no `TABLE`."""
    return _kinds().get(path.suffix.lower()[1:])


@cache
def _kinds() -> dict[str, str]:
    images = {suffix[1:]: IMAGE for suffix, name in Image.registered_extensions().items() if name in Image.OPEN}
    for suffix in " ".join(_NOT_READ.values()).split():
        images.pop(suffix, None)
    return images | {suffix: kind for kind, suffixes in _READ.items() for suffix in suffixes.split()}


def why_not_read(path: Path) -> str | None:
    """For a file of no kind that is read: the reason to record, if it holds pictures all the same."""
    kind = _other_kind(path)
    return kind and f"it is {kind}, which is not read; save its frames as PNG or TIFF"


def _other_kind(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if kind := next((kind for kind, suffixes in _NOT_READ.items() if suffix[1:] in suffixes.split()), None):
        return kind
    if suffix in _NO_PICTURES or not path.is_file():
        return None
    if (media := mimetypes.guess_type(path.name)[0] or "").startswith(("image/", "video/")):
        return f"a file of type {media}"
    with suppress(OSError), path.open("rb") as file:
        if file.read(4).startswith(_IMAGE_SIGNATURES):
            return "an image without an image's file extension"
    return None
