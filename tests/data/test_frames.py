import numpy as np
import pytest
import tifffile
from PIL import Image

from audit.config.images import PixelSettings
from audit.data import decoded
from audit.data.frames import UnreadableImage, read_file, read_frame
from audit.data.windows import why_blank
from tests.support.teaching import write_scenes

CELSIUS = np.random.default_rng(0).uniform(4, 90, (40, 50)).round(2)
COUNTS = ((CELSIUS + 273.15) * 100).round()


def read_windowed(path, window):
    return read_file(path, PixelSettings(window=window))[:2]


def pgm(path, values, most):
    path.write_bytes(b"P5 50 40 %d\n" % most + values.astype(">u2").tobytes())


@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(COUNTS.astype(np.uint16)).save(path, "PNG"),
        lambda path: tifffile.imwrite(path, COUNTS.astype(">u2"), byteorder=">"),
        lambda path: tifffile.imwrite(path, np.stack([COUNTS, COUNTS[::-1]]).astype(np.uint16)),
        lambda path: tifffile.imwrite(path, (COUNTS - 30000).astype(np.int16)),
        lambda path: tifffile.imwrite(path, CELSIUS.astype(np.float32)),
        lambda path: pgm(path, COUNTS, 65535),
    ],
)
def test_one_scene_gives_one_picture_in_any_unit(tmp_path, save):
    assert COUNTS.max() > 32767
    save(tmp_path / "frame.JPG")
    low, high = np.percentile(CELSIUS, [0.5, 99.5])
    expected = ((CELSIUS - low) / (high - low)).clip(0, 1) * 255
    assert np.abs(read_frame(tmp_path / "frame.JPG") - expected[..., None]).max() < 0.51


def test_a_fixed_window_is_in_the_files_own_counts(tmp_path):
    pgm(
        tmp_path / "raw.pgm", np.resize(np.repeat([1000, 1100, 1255, 9000], 10), (40, 40)).repeat(2, 1)[:, 10:60], 16383
    )
    frame, window = read_windowed(tmp_path / "raw.pgm", (1000, 1255))
    assert (frame[0, :40:10, 0].tolist(), window) == ([0, 100, 100, 255], (1000, 1255))
    with pytest.raises(UnreadableImage, match="leaves no scene: the frame spans 1000 to 1255"):
        read_windowed(tmp_path / "raw.pgm", (20, 40))


RAMP = np.linspace(0, 1, 80 * 100).reshape(80, 100)


@pytest.mark.parametrize(
    ("values", "window", "cause"),
    [
        (RAMP * 1023, (0, 65535), "nearly black"),
        (RAMP * 4095, (0, 65535), "nearly black"),
        (np.where(RAMP < 0.025, 65535, RAMP * 1023), (0, 65535), "nearly black"),
        (RAMP * 3000 + 27000, (0, 65535), "nearly flat"),
        (RAMP * 3000 + 27000, (0, 1023), "nearly white"),
        (RAMP * 3000, (1400, 1500), "97% of it lies outside"),
        (np.where(RAMP < 0.2, 5000, RAMP * 30), None, "keeps only 3 gray levels .--no-data"),
    ],
)
def test_a_window_that_leaves_no_scene_is_named(tmp_path, values, window, cause):
    tifffile.imwrite(tmp_path / "raw.tif", values.astype(np.float32))
    with pytest.raises(UnreadableImage, match=f"window .* leaves no scene.*{cause}"):
        read_windowed(tmp_path / "raw.tif", window)


def test_a_small_object_in_an_empty_sky_is_a_scene_and_hot_pixels_are_not():
    sky = np.random.default_rng(0).integers(0, 4, (256, 320, 3), np.uint8)
    sky[::40, ::40] = 255
    assert "nearly black" in why_blank(sky)
    sky[101:109, 202:210] = 200
    assert why_blank(sky) is None


def test_dead_and_hot_pixels_do_not_spread(tmp_path):
    values = CELSIUS.astype(np.float32)
    tifffile.imwrite(tmp_path / "clean.tif", values)
    values[0, :3] = np.nan, np.inf, 1e30
    tifffile.imwrite(tmp_path / "spotted.tif", values)
    clean, spotted = (read_frame(tmp_path / name).astype(int) for name in ("clean.tif", "spotted.tif"))
    assert spotted[0, :3, 0].tolist() == [0, 255, 255]
    assert np.abs(clean - spotted)[1:].max() <= 1


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (30, 10)).save(tmp_path / "turned.jpg", exif=exif)
    assert read_frame(tmp_path / "turned.jpg").shape == (30, 10, 3)


@pytest.mark.parametrize("mode", ["P", "RGBA", "CMYK"])
def test_false_colour_stays_as_it_is(tmp_path, mode):
    Image.new("RGB", (8, 8), (255, 102, 0)).convert(mode).save(tmp_path / "iron.tiff")
    assert read_frame(tmp_path / "iron.tiff")[0, 0].tolist() == [255, 102, 0]


def test_damaged_and_oversized_files_are_unreadable(tmp_path, monkeypatch):
    path = write_scenes(tmp_path, 1) / "000.png"
    whole = path.read_bytes()
    for content, cause in [(b"", "known image format"), (whole[: len(whole) // 2], "truncated")]:
        path.write_bytes(content)
        with pytest.raises(UnreadableImage, match=cause):
            read_frame(path)
    path.write_bytes(whole)
    monkeypatch.setattr(decoded, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImage, match="over the limit"):
        read_frame(path)
