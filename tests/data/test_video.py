import tracemalloc
from collections import Counter

import av
import numpy as np
import pytest

from audit import api
from audit.config.images import ImageSettings
from audit.data import video
from audit.data.dataset import choose_images
from tests.support.thermal_files import counts, gray, windowed, write_video


def chosen(data, **options):
    return choose_images(ImageSettings(data=data, **options))


def pan(seed, length, make=gray):
    """A camera that turns so far that its first and last frames share nothing."""
    view = make(seed, 48, 64 + 2 * length)
    return [view[:, 2 * n : 2 * n + 64] for n in range(length)]


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.h264", "libx264", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.mkv", "ffv1", "gray"),
    ],
)
def test_each_frame_is_the_one_of_its_time_and_a_shot_is_one_scene(tmp_path, name, codec, form):
    frames = [*pan(1, 40), *pan(2, 30), *pan(3, 30)]
    dataset = chosen(write_video(tmp_path / name, frames, codec, form), every=1.5)
    assert {item.source for item in dataset.items} == {f"{name}#t={1.5 * n:g}" for n in range(7)}
    for item in dataset.items:
        errors = [abs(item.read()[0][..., 0] - frame.astype(int)).mean() for frame in frames]
        assert np.argmin(errors) == round(item.part.seconds * 10)
    assert sorted(Counter(dataset.scan.scenes.values()).values()) == [2, 2, 3]


@pytest.mark.parametrize(("name", "codec"), [("raw.mkv", "ffv1"), ("raw.avi", "rawvideo")])
def test_sixteen_bits_are_windowed_in_the_files_own_counts(tmp_path, name, codec):
    frames = pan(1, 20, counts)
    path = write_video(tmp_path / name, frames, codec)
    pixels, window = next(item for item in chosen(path).items if item.source.endswith("t=1")).read()
    assert abs(pixels[..., 0] - windowed(frames[10])).max() < 1
    assert window == pytest.approx(np.percentile(frames[10], [0.5, 99.5]))
    assert {item.read()[1] for item in chosen(path, window=(27000, 31000)).items} == {(27000, 31000)}


def test_counts_that_are_stored_as_yuyv_are_counts_and_a_gray_picture_is_not(tmp_path):
    for name, words in {"counts.avi": counts() // 2, "gray.avi": gray().astype(np.uint16) + 0x8000}.items():
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream("rawvideo", 10, width=64, height=48, pix_fmt="yuyv422")
            frame = av.VideoFrame.from_ndarray(words.view(np.uint8).reshape(48, 64, 2), "yuyv422")
            container.mux(stream.encode(frame) + stream.encode())
        pixels, window = chosen(tmp_path / name).items[0].read()
        assert np.corrcoef(pixels[..., 0].ravel(), words.ravel())[0, 1] > 0.99
        assert bool(window) == (name == "counts.avi")


def test_a_flash_a_shutter_and_a_change_of_palette_are_no_cuts(tmp_path):
    frames = pan(1, 60)
    frames[10], frames[20:23] = gray(5), [np.full((48, 64), 128, np.uint8)] * 3
    frames[30:36] = [frames[29]] * 6
    frames[40:] = [255 - frame for frame in frames[40:]]
    assert {item.group for item in chosen(write_video(tmp_path / "a.mkv", frames)).items} == {"a.mkv, shot 1"}


def test_a_limit_draws_from_every_recording_and_copies_count_once(tmp_path):
    write_video(tmp_path / "car" / "long.mkv", pan(1, 90))
    short = write_video(tmp_path / "car" / "short.mkv", pan(2, 10))
    assert {(item.path.name, item.label) for item in chosen(tmp_path, limit=2).items} == {
        ("long.mkv", "car"),
        ("short.mkv", "car"),
    }
    short.with_name("copy.mkv").write_bytes(short.read_bytes())
    assert (len(chosen(tmp_path).items), chosen(tmp_path).duplicates) == (10, 1)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_recording_that_is_cut_short_counts_against_a_pass(tmp_path, name):
    path = write_video(tmp_path / name, pan(1, 100))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in chosen(path).scan.unusable[name]


def test_several_streams_need_the_option(tmp_path):
    with av.open(str(path := tmp_path / "both.mkv"), "w") as container:
        streams = [container.add_stream("ffv1", 10, width=64, height=48, pix_fmt="gray") for _ in range(2)]
        for seed, stream in enumerate(streams):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(gray(seed), "gray")) + stream.encode())
    with pytest.raises(api.InputError, match=r"2 video streams.*--channel N"):
        chosen(path)
    assert (chosen(path, channel=2).items[0].read()[0][..., 0] == gray(1)).all()


def test_a_playlist_under_a_videos_name_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mkv", pan(1, 10))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    with pytest.raises(api.InputError, match="cannot be opened"):
        chosen(tmp_path / "a.mp4")


def test_a_recording_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MAX_HOURS", 1 / 3600)
    with pytest.raises(api.InputError, match="over the limit"):
        chosen(write_video(tmp_path / "a.mkv", pan(1, 20)))


def test_frames_are_not_kept_in_memory(tmp_path):
    frame = gray(1, 480, 640)
    path = write_video(tmp_path / "a.mp4", (frame for _ in range(120)), "mpeg4", "yuv420p", rate=1)
    assert chosen(path, limit=2).scan.scenes
    tracemalloc.start()
    scenes, peak = chosen(path).scan.scenes, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(scenes) == 120
    assert peak < 40 * frame.size * 3
