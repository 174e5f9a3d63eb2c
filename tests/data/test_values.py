"""One scene, as cameras and scripts store it. Each file gives that scene, or says which option settles it."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from audit.config.images import PixelSettings
from audit.data.frames import UnreadableImage, read_file
from tests.support.thermal_files import celsius, counts, dji_jpeg, flir_jpeg, gray, save, windowed

CELSIUS, COUNTS, GRAY = celsius(), counts(), gray()
COLOUR = np.dstack([gray(n) for n in (1, 2, 3)])


def read(path, **settings):
    return read_file(path, PixelSettings(**settings))


def tiff(folder, values, **options):
    tifffile.imwrite(folder / "frame.tif", values, **options)
    return folder / "frame.tif"


def assert_shows(frame, values, where=...):
    assert frame.window
    assert frame.pixels.shape[:2] == values.shape
    assert abs(frame.pixels[..., 0] - windowed(values))[where].max() < 1


@pytest.mark.parametrize("kind", ["i1", "i2", ">u2", "u4", "i4", "u8", "i8", "f2", ">f4", "f8"])
def test_every_type_of_number(tmp_path, kind):
    values = (GRAY.astype(int) - 128 * ("u" not in kind)).astype(kind)
    np.save(tmp_path / "frame.npy", values[None, ..., None])
    for path in (tmp_path / "frame.npy", tiff(tmp_path, values, compression="lzw", bigtiff=True)):
        assert_shows(read(path), GRAY)


@pytest.mark.parametrize(
    ("values", "fill", "declared"),
    [
        (CELSIUS.astype("f4"), -9999, "-9999"),
        (CELSIUS.astype("f4"), -3.4028235e38, "-3.4028235e+38"),
        (CELSIUS.astype("f4"), 77.7, "77.7"),
        (CELSIUS, np.nan, "nan"),
        (COUNTS, 1234, "1234"),
        (CELSIUS, -9999, None),
        (CELSIUS, 0, None),
        (COUNTS, 0, None),
        (COUNTS, 65535, None),
    ],
)
def test_a_border_without_data_takes_no_part_in_the_window(tmp_path, values, fill, declared):
    border = np.zeros(values.shape, bool)
    border[:12], border[:, :9] = True, True
    tags = [(42113, "s", 0, declared, True)] if declared else []
    frame = read(tiff(tmp_path, np.where(border, fill, values).astype(values.dtype), extratags=tags))
    assert_shows(frame, np.where(border, np.nan, values), ... if declared else ~border)


def test_a_mosaics_alpha_band_and_the_option_mark_missing_data(tmp_path):
    values = np.where(GRAY < 100, 500, CELSIUS)
    with_alpha = np.dstack([values, 255.0 * (GRAY >= 100)])
    expected = np.where(GRAY < 100, np.nan, CELSIUS)
    assert_shows(read(tiff(tmp_path, with_alpha, photometric="minisblack", planarconfig="contig")), expected)
    assert_shows(read(tiff(tmp_path, values), no_data=500), expected)


def test_dead_pixels_and_columns_take_no_part_in_the_window(tmp_path):
    rng = np.random.default_rng(0)
    dead = rng.random(COUNTS.shape) < 0.02
    dead[:, 20] = True
    stuck = np.where(rng.random(dead.shape) < 0.5, rng.integers(0, 9000, dead.shape), 50000 + COUNTS % 999)
    frame = read(save(tmp_path / "frame.png", np.where(dead, stuck, COUNTS).astype(np.uint16)))
    assert abs(frame.pixels[..., 0] - windowed(COUNTS))[~dead].max() < 4


def test_a_small_fire_is_part_of_the_scene(tmp_path):
    values = CELSIUS.copy()
    values[10:16, 10:16] += 90
    frame = read(tiff(tmp_path, values))
    assert_shows(frame, values)
    assert not frame.remarks


@pytest.mark.parametrize(("top", "bottom"), [(2, 0), (0, 2), (1, 0), (0, 4)])
@pytest.mark.parametrize("zeros", [0, 0.8])
def test_telemetry_rows_are_cut_off(tmp_path, top, bottom, zeros):
    rng = np.random.default_rng(0)
    words = rng.integers(0, 2**16, (4, 64), np.uint16) * (rng.random((4, 64)) > zeros)
    frame = read(save(tmp_path / "frame.png", np.vstack([words[:top], COUNTS, words[:bottom]])))
    assert_shows(frame, COUNTS)
    assert frame.cut_rows == (top, bottom)


def test_a_tiff_says_which_way_is_white(tmp_path):
    assert_shows(read(tiff(tmp_path, 65535 - COUNTS, photometric="miniswhite")), COUNTS)
    assert (read(tiff(tmp_path, 255 - GRAY, photometric="miniswhite")).pixels[..., 0] == GRAY).all()


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_tiff_is_turned_as_pillow_turns_a_photo(tmp_path, orientation):
    photo = Image.fromarray(GRAY)
    photo.getexif()[0x0112] = orientation
    path = tiff(tmp_path, GRAY.astype("f4"), extratags=[(0x0112, "H", 1, orientation, True)])
    assert_shows(read(path), np.asarray(ImageOps.exif_transpose(photo)))


def test_a_thumbnail_before_the_frame_is_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "frame.tif") as file:
        file.write(COLOUR[::4, ::4], subfiletype=1)
        file.write(COUNTS)
    assert_shows(read(tmp_path / "frame.tif"), COUNTS)


@pytest.mark.parametrize("values", [COUNTS, 7000 + GRAY.astype(np.uint16)])
def test_swapped_bytes_are_named_and_the_option_mends_them(tmp_path, values):
    path = save(tmp_path / "frame.png", values.byteswap())
    with pytest.raises(UnreadableImage, match=r"bytes look swapped.*--byte-order swapped"):
        read(path)
    assert_shows(read(path, byte_order="swapped"), values)
    assert_shows(read(path, byte_order="stored"), values.byteswap())
    assert_shows(read(save(path, values), byte_order="swapped"), values)


@pytest.mark.parametrize("factor", [16, 64, 256, 257])
def test_values_that_were_shifted_up_are_not_swapped(tmp_path, factor):
    assert_shows(read(save(tmp_path / "frame.png", GRAY.astype(np.uint16) * factor)), GRAY)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder, values: save(folder / "frame.png", values),
        lambda folder, values: tiff(folder, values, photometric="rgb", extrasamples=["unspecified"]),
        lambda folder, values: tiff(folder, np.moveaxis(values, -1, 0), photometric="rgb", planarconfig="separate"),
        lambda folder, values: np.save(folder / "frame.npy", values) or folder / "frame.npy",
    ],
)
def test_a_picture_in_the_fourth_channel_needs_the_option(tmp_path, write):
    path = write(tmp_path, np.dstack([COLOUR, GRAY]))
    with pytest.raises(UnreadableImage, match=r"fourth channel.*--channel 4"):
        read(path)
    assert (read(path, channel="4").pixels == GRAY[..., None]).all()
    assert (read(path, channel="colour").pixels == COLOUR).all()
    cut_out = ((GRAY.astype(int) - 120) * 20).clip(0, 255).astype(np.uint8)
    assert (read(write(tmp_path, np.dstack([COLOUR, cut_out]))).pixels == COLOUR).all()


def test_several_16_bit_channels_are_one_if_they_are_equal(tmp_path):
    (path := tmp_path / "frame.png").write_bytes(imagecodecs.png_encode(np.dstack([COUNTS] * 3)))
    assert_shows(read(path), COUNTS)
    path.write_bytes(imagecodecs.png_encode(np.dstack([counts(1), COUNTS, counts(2)])))
    with pytest.raises(UnreadableImage, match=r"3 different channels of uint16.*--channel N"):
        read(path)
    assert_shows(read(path, channel=2), COUNTS)


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.arange(9.0), "no frame"), (CELSIUS * 1j, "not real numbers"), (np.array([[{}] * 2] * 2), "objects")],
)
def test_an_array_that_is_no_frame_is_refused(tmp_path, array, cause):
    np.save(tmp_path / "frame.npy", array)
    with pytest.raises(UnreadableImage, match=cause):
        read(tmp_path / "frame.npy")


PLANE = counts(0, 256, 320)


@pytest.mark.parametrize(
    ("write", "plane"),
    [
        (lambda path: flir_jpeg(path, COUNTS), COUNTS),
        (lambda path: flir_jpeg(path, COUNTS, "<"), COUNTS),
        (lambda path: flir_jpeg(path, COUNTS, png=COUNTS.byteswap()), COUNTS),
        (lambda path: flir_jpeg(path, COUNTS, png=COUNTS), COUNTS),
        (lambda path: dji_jpeg(path, PLANE), PLANE),
        (lambda path: dji_jpeg(path, PLANE, 0xE4), PLANE),
    ],
)
def test_a_radiometric_jpeg_gives_its_sensors_plane_or_its_preview(tmp_path, write, plane):
    path = write(tmp_path / "frame.jpg")
    assert_shows(frame := read(path), plane)
    preview = read(path, radiometric="preview")
    assert (preview.pixels == np.asarray(Image.open(path))).all()
    assert ("sensor's plane" in frame.remarks[0], "preview" in preview.remarks[0], preview.window) == (True, True, None)


def test_a_plane_that_cannot_be_read_is_never_replaced_by_the_preview(tmp_path):
    with pytest.raises(UnreadableImage, match=r"fit no known size.*--radiometric preview"):
        read(dji_jpeg(tmp_path / "frame.jpg", PLANE[:-1]))


def table(delimiter=",", decimal=".", cell="{:.2f}", start="", end="\n", values=CELSIUS):
    rows = (delimiter.join(cell.format(value).replace(".", decimal) for value in row) for row in values)
    return "".join(start.format(n) + row + end for n, row in enumerate(rows, 1))


NUMBERS = ",".join(map(str, range(64)))


@pytest.mark.parametrize(
    "content",
    [
        table().encode(),
        table(" ", cell="{:.18e}").encode(),
        table(" ", ",", "{:8.2f}").encode(),
        ("Frame 1;Unit: °C\r\n\r\n" + table(";", ",", end=";\r\n")).encode("cp1252"),
        table("\t", ",", "{:.2f} °C").encode("utf-16"),
        table(",", ",", '"{:.2f}"').encode("utf-8-sig"),
        f"File:,a.jpg\nEmissivity:,0.95\n\nFrame 1{table(start=',')}".encode(),
        ("[Settings]\nImageWidth=64\n[Data]\n" + table(";", end="\r\r\n") + "Exported 1.2.2020\n").encode(),
        f"{NUMBERS}\n{table()}".encode(),
        f",{NUMBERS}\n{table(start='{},')}".encode(),
        f"{NUMBERS}\n{table(start='{},')}".encode(),
        (",".join(['""', *(f"V{n}" for n in range(64))]) + "\n" + table(start='"{}",')).encode(),
        f"{table()}\n{table(values=celsius(1))}".encode(),
        f"Frame 1{table(start=',')}Frame 2{table(start=',')}".encode(),
        f"{table(values=CELSIUS[:24])}\n{table(values=CELSIUS[24:])}".encode(),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_a_table_of_temperatures(tmp_path, content):
    (tmp_path / "frame.csv").write_bytes(content)
    frame = read(tmp_path / "frame.csv")
    assert_shows(frame, CELSIUS)
    assert frame.window == pytest.approx(np.percentile(CELSIUS, [0.5, 99.5]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(",", ","), "both its cells and its decimals"),
        (table()[:-99], "line 48 has .. cells"),
        (table().replace(f",{CELSIUS[2, 5]:.2f},", ",#DIV/0!,"), "line . has '#DIV/0!'"),
        (table(";", ",").replace(",", ".", 1), "mixes points and commas.* line 1"),
        (table(";", cell="{:,.0f}", values=CELSIUS * 100), "may part thousands"),
        (table() * 5, "not one frame"),
    ],
    ids=range(6),
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "frame.csv").write_text(text)
    with pytest.raises(UnreadableImage, match=cause):
        read(tmp_path / "frame.csv")
