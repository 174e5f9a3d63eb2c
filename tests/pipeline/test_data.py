"""Data sets, recordings and changed readings, through a whole run."""

import json

import numpy as np
import pytest
from PIL import Image

from audit import api
from audit.results.store import RunFolder
from tests.support.teaching import scene, write_scenes
from tests.support.thermal_files import counts, flir_jpeg, write_video


@pytest.fixture
def audit(tiny, tmp_path):
    def run(data, out="run", name="vit", **options):
        options = {"attack": "center-gray", "target": "giraffe", "out": tmp_path / out} | options
        return api.run(tiny(name).run_settings(data=data, **options))

    return run


def records(result):
    return RunFolder(result.folder).read_samples()


def test_records_name_the_recording_and_the_time(audit, tmp_path):
    path = write_video(tmp_path / "night.mkv", [counts(n // 20) for n in range(40)])
    result = audit(path, every=1.5)
    found = {(s.source, s.time, s.group, bool(s.window)) for s in records(result).values()}
    assert found == {(f"night.mkv#t={t}", t, f"night.mkv, shot {n}", True) for t, n in [(0, 1), (1.5, 1), (3, 2)]}
    assert "one every 1.5 s" in result.report.read_text()
    assert not api.verify(result.folder).problems


def test_a_classifier_may_name_any_object_of_a_frame(audit, tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "data"
    data.mkdir()
    large, small = "0.5 0.5 0.8 0.8\n", "0.5 0.5 0.2 0.2\n"
    for name, boxes in {"both": f"0 {large}1 {small}", "wrong": f"0 {large}", "right": f"1 {large}"}.items():
        Image.fromarray(scene(rng, "dog", 40, 48)).save(data / f"{name}.png")
        (data / f"{name}.txt").write_text(boxes)
    (data / "classes.txt").write_text("cat\ndog")
    result = audit(data)
    found = {source: (sample.label, sample.is_valid) for source, sample in records(result).items()}
    assert found == {"both.png": ("dog", True), "wrong.png": ("cat", False), "right.png": ("dog", True)}
    assert not api.verify(result.folder).problems


def test_two_readings_of_one_file_are_never_mixed(audit, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for n in range(3):
        flir_jpeg(data / f"{n}.jpg", counts(n))
    old = audit(data, "old", limit=2, radiometric="preview")
    # As a release that knew only previews recorded it.
    info = json.loads((old.folder / "run.json").read_bytes())
    del info["settings"]["radiometric"]
    (old.folder / "run.json").write_text(json.dumps(info))
    with pytest.raises(api.InputError, match=r"made other pictures of 2 files.*--radiometric preview"):
        audit(data, baseline=old.folder)
    assert audit(data, "same", baseline=old.folder, radiometric="preview").summary.comparison
    with pytest.raises(api.InputError, match="made other pictures"):
        api.compare(old.folder, audit(data, "new").folder, tmp_path / "compared")
    resumed = audit(data, "old")
    assert [bool(sample.window and sample.read_with) for sample in records(resumed).values()] == [True] * 3
    assert "3 frames with the sensor" in resumed.report.read_text()
    assert not api.verify(resumed.folder).problems


def test_a_zero_shot_model_keeps_its_rivals_when_the_target_is_hidden(audit, tmp_path):
    result = audit(write_scenes(tmp_path / "data", 4, classes=True), name="clip", target="dog", goal="hide")
    assert sorted(RunFolder(result.folder).read_info().labels) == ["cat", "dog"]
    assert {sample.label for sample in records(result).values()} == {"dog"}
