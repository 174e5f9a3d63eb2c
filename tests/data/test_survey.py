"""`audit check --data`, with no model."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from audit.api.data import check_data
from audit.pipeline import survey
from tests.support.thermal_files import counts, gray, save, write_video


def test_it_says_what_it_found_and_shows_the_frames(tmp_path):
    save(tmp_path / "infrared" / "car" / "1.png", counts())
    save(tmp_path / "infrared" / "car" / "2.png", counts(1).byteswap())
    save(tmp_path / "visible" / "car" / "1.png", gray(2))
    for _ in range(2):  # The second time, the sheet lies among the data.
        found = check_data(tmp_path, tmp_path)
        assert (found.n_images, found.n_scenes, found.classes) == (2, 1, {"car": 2})
    said = "\n".join(found.lines)
    assert all(words in said for words in ("visible frames", "2.png: its bytes look swapped", "Window: each frame's"))
    shown = Image.open(found.contact_sheet).convert("L").crop((6, 22, 262, 214)).resize((64, 48))
    assert np.corrcoef(np.ravel(shown), counts().ravel())[0, 1] > 0.99


def test_long_recordings_are_only_sampled(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", [gray(n // 20) for n in range(60)], rate=1)
    assert check_data(path, tmp_path).n_scenes == 3
    monkeypatch.setattr(survey, "MOST_SECONDS", 30)
    found = check_data(path, tmp_path)
    assert (found.n_images, found.n_read, "1 scene or more" in " ".join(found.lines)) == (60, survey.MOST_SHOWN, True)


@pytest.mark.slow
def test_the_command_needs_no_torch_and_its_exit_code_tells_of_unusable_files(tmp_path):
    save(tmp_path / "data" / "1.png", counts())
    save(tmp_path / "data" / "2.png", counts(1).byteswap())
    script = "import sys; sys.modules['torch'] = None; from audit.cli.main import main; main()"
    command = [sys.executable, "-c", script, "check", "--data", tmp_path / "data", "--out", tmp_path / "out"]
    assert subprocess.run(command, capture_output=True).returncode == 4
    done = subprocess.run([*command, "--byte-order", "swapped"], capture_output=True, text=True)
    assert (done.returncode, "2 usable images in 2 scenes" in done.stdout) == (0, True)
