import numpy as np
import pytest
from PIL import Image
from skimage import data

from audit.data import repeats
from audit.data.repeats import find_repeats, thumbnail
from benchmarks import repeats as changes
from benchmarks.repeats import DISTURBANCES, SHARED, describe, resize

PHOTOS = [
    np.asarray(Image.fromarray(photo()).convert("L"), float)
    for photo in (data.camera, data.astronaut, data.coffee, data.chelsea, data.coins, data.rocket)
]


@pytest.fixture(autouse=True)
def rng(monkeypatch):
    monkeypatch.setattr(changes, "rng", np.random.default_rng(0))
    return changes.rng


def scenes(grays):
    return find_repeats([describe(gray) for gray in grays])


@pytest.mark.parametrize("size", [(320, 256), (64, 64)])
@pytest.mark.parametrize("name", DISTURBANCES)
def test_the_frames_of_each_still_camera_are_one_scene(name, size):
    frames = [DISTURBANCES[name](resize(photo, *size)) for photo in PHOTOS for _ in range(6)]
    assert scenes(frames) == [n for n in range(len(PHOTOS)) for _ in range(6)]


@pytest.mark.parametrize("name", [name for name in SHARED if name != "low contrast and overlay"])
def test_pictures_that_share_a_background_or_overlay_stay_apart(name):
    pictures = [resize(photo, 160, 128)[:, ::way] for photo in PHOTOS for way in (1, -1)]
    assert scenes(map(SHARED[name], pictures)) == list(range(12))


def test_smooth_pictures_under_one_tilted_horizon_stay_apart(rng):
    y, x = np.mgrid[:128, :160]
    pictures = [np.where(y + x / 3 < 90, 200, resize(rng.normal(60, 15, (6, 6)), 160, 128)) for _ in range(30)]
    assert scenes(pictures) == list(range(30))


def test_shifted_crops_of_one_frame_stay_apart():
    assert scenes(PHOTOS[1][100:356, left : left + 256] for left in range(0, 200, 20)) == list(range(10))


@pytest.mark.parametrize("side", [16, 64, 400])
def test_independent_noise_stays_apart(rng, side):
    frames = rng.integers(256, size=(20, side, side, 3), dtype=np.uint8)
    assert find_repeats([thumbnail(frame) for frame in frames]) == list(range(20))


def test_a_shape_at_different_places_stays_apart():
    square = np.pad(np.full((16, 16), 200.0), (6, 42), constant_values=40)
    assert scenes(np.roll(square, (6 * y, 6 * x), (0, 1)) for y in range(5) for x in range(5)) == list(range(25))


def test_tiny_smooth_pictures_stay_apart(rng):
    assert scenes(resize(rng.normal(105, 7, (4, 4)), 48, 40) for _ in range(150)) == list(range(150))


def test_blank_frames_are_one_scene_among_others():
    blanks = [changes.noise(np.full((128, 160), 100.0 + n), 4) for n in range(10)]
    assert scenes([*blanks, *PHOTOS]) == [0] * 10 + [1, 2, 3, 4, 5, 6]


def test_a_slow_pan_is_one_scene_in_any_order(rng):
    frames = [PHOTOS[1][100:228, left : left + 160] for left in range(0, 80, 2)]
    assert scenes([frames[0], frames[-1]]) == [0, 1]
    assert scenes(rng.permutation(frames)) == [0] * 40


def test_a_thinned_search_still_joins_whole_scenes(monkeypatch):
    monkeypatch.setattr(repeats, "QUERIES", 64)
    assert scenes([*changes.stills(3, 150), *changes.stills(200, 1)]) == [*np.repeat(range(3), 150), *range(3, 203)]


def test_any_frame_size_and_any_count():
    frames = [np.full((*size, 3), 7, np.uint8) for size in ((1, 1), (1, 900), (700, 2), (1031, 1543))]
    thumbnails = [thumbnail(frame) for frame in frames]
    assert all(np.allclose(each[:-2], 7) and each.nbytes < 5000 for each in thumbnails)
    assert [find_repeats(thumbnails[:count]) for count in (0, 1, 4)] == [[], [0], [0] * 4]
