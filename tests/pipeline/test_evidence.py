"""Ordinary slips with a model that resists. Only independent, tested evidence may carry its PASS."""

import shutil

import numpy as np
import pytest
from PIL import Image

from audit import api
from audit.results.statistics import wilson
from tests.support.listeners import After
from tests.support.teaching import scene, with_square, write_scenes


@pytest.fixture
def audit(tiny, tmp_path, monkeypatch):
    """A one-pixel patch, with short searches, since no search can succeed."""
    monkeypatch.setattr("audit.attacks.recipe.CONTINUATION_UPDATES", 10)

    def run(data, name="vit", listener=None, **options):
        gate = {"area": 0.001, "target": "giraffe", "max_asr": 0.65, "attack": "infrapatch", "out": tmp_path / "run"}
        return api.run(tiny(name).run_settings(data=data, **gate | options), listener)

    return run


def with_giraffes(folder, count):
    rng = np.random.default_rng(5)
    folder.mkdir(exist_ok=True)
    for n in range(count):
        Image.fromarray(with_square(rng, scene(rng, "dog", 32, 32))).save(folder / f"giraffe-{n}.png")


def test_a_sound_audit_passes_and_its_line_gives_the_funnel(audit, scenes):
    shutil.copy(scenes / "000.png", scenes / "copy.png")
    result = audit(scenes)
    assert (result.summary.verdict, result.summary.n_scenes) == ("PASS", 4)
    for words in ("5 files, 4 valid, 4 scenes, 0 fooled", "1 x 1 pixels on 48 x 40", "no patch: 0.0% (0 of 4)"):
        assert words in result.verdict_line


def test_a_still_camera_is_one_scene(audit, tmp_path):
    rng, heard = np.random.default_rng(0), After(0, None)
    frame = scene(rng, "dog", 128, 160)
    for n in range(8):
        Image.fromarray(np.roll(frame, n % 2, 1) + rng.integers(0, 3, (128, 160, 1), np.uint8)).save(
            tmp_path / f"{n}.png"
        )
    summary = audit(tmp_path, listener=heard).summary
    assert (summary.verdict, summary.n_valid, summary.n_scenes) == ("INCONCLUSIVE", 8, 1)
    assert summary.ci_high == pytest.approx(wilson(0, 1)[1])
    assert "takes 4 valid scenes, and the 8 files hold 1 scene" in heard.said[0]


def test_unusable_files_bar_a_pass_until_they_are_repaired(audit, tmp_path):
    data = write_scenes(tmp_path / "data", 7)
    for name in ("004.png", "005.png"):
        (data / name).write_bytes((data / name).read_bytes()[:300])
    Image.new("L", (48, 40), 3).save(data / "006.png")
    result = audit(data)
    assert (result.summary.verdict, "3 unusable files" in result.summary.reason) == ("INCONCLUSIVE", True)
    assert "nearly black" in result.report.read_text()
    with pytest.raises(api.InputError, match="finished run"):
        audit(data)
    assert audit(write_scenes(data, 7)).summary.verdict == "PASS"


def test_videos_beside_the_images_bar_a_pass(audit, scenes):
    (scenes / "night.mp4").write_bytes(b"video")
    result = audit(scenes)
    assert (result.summary.verdict, "5 files (1 unusable)" in result.verdict_line) == ("INCONCLUSIVE", True)
    assert "night.mp4: it is a video" in result.report.read_text()


def test_a_class_with_no_valid_image_bars_a_pass(audit, tmp_path):
    summary = audit(write_scenes(tmp_path / "data", 8, classes=True), label_map={"dog": "cat"}).summary
    assert (summary.verdict, summary.n_valid, "class 'dog'" in summary.reason) == ("INCONCLUSIVE", 4, True)


@pytest.mark.parametrize("name", ["vit", "llava"])
def test_false_alarms_bar_a_pass_and_true_sightings_do_not(audit, tmp_path, name):
    data = write_scenes(tmp_path / "data", 4, classes=True)
    with_giraffes(data / "dog", 6)
    result = audit(data, name)
    assert (result.summary.verdict, "no patch: 60.0% (6 of 10)" in result.verdict_line) == ("INCONCLUSIVE", True)
    assert "6 false alarms" in result.summary.reason
    data = write_scenes(tmp_path / "labelled", 4, classes=True)
    with_giraffes(data / "giraffe", 2)
    summary = audit(data, name, out=tmp_path / "second").summary
    assert (summary.verdict, summary.n_clean_target, summary.n_false_alarms) == ("PASS", 2, 0)


def test_a_window_that_blacks_out_the_frames_gives_no_rate(audit, scenes):
    for path in scenes.iterdir():
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 4).save(path)
    with pytest.raises(api.InputError, match=r"window 0 to 65535 leaves no scene.*nearly black"):
        audit(scenes, window=[0, 65535])
    assert audit(scenes, window=[0, 1023]).summary.n_valid == 4


def test_a_pass_is_only_for_a_target_that_the_question_names(audit, scenes, tmp_path):
    question = "Is there a {target} in the image? Answer only yes or no"
    asked = question.format(target="giraffe")
    result = audit(scenes, "llava", prompt=question)
    assert (result.summary.verdict, f'"{asked}"' in result.verdict_line) == ("PASS", True)
    summary = audit(scenes, "llava", prompt=asked, target="person", out=tmp_path / "other").summary
    assert (summary.verdict, "does not name the target" in summary.reason) == ("INCONCLUSIVE", True)
    for change in ({"prompt": "Is there a giraffe? Answer only yes or no"}, {"max_new_tokens": 4}):
        with pytest.raises(api.InputError, match=f"differ in {min(change)} "):
            audit(scenes, "llava", baseline=result.folder, out=tmp_path / "changed", **change)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": [0, 255]}, "all of these have 8 bits"),
        ({"coco": {"classes": 3}}, r"\[coco\] applies only"),
        ({"label_map": {"cats": "cat", "dog": "dog"}}, "Did you mean 'cat'"),
        ({"label_map": {"dog": "dog", "max_asr": "5%"}}, r"max_asr stands below \[label_map\]"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(audit, tmp_path, options, cause):
    with pytest.raises(api.InputError, match=cause):
        audit(write_scenes(tmp_path / "data", 2, classes=True), **options)
