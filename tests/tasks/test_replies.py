import json
import subprocess
import sys

import pytest

from audit import api
from benchmarks.replies import error_of, reading_of, rows_of


@pytest.mark.parametrize("row", rows_of("written.csv"), ids=lambda row: f"{row['task']}-{row['reply'][:40]}")
def test_written_reply(row):
    assert reading_of(row) == row["label"]


def test_real_replies_are_read_and_none_is_a_false_no():
    errors = [error_of(row) for row in rows_of("real.csv")]
    assert "false no" not in errors
    assert errors.count(None) >= 0.97 * len(errors)


@pytest.mark.parametrize(
    ("settings", "reading"),
    [
        ({"model": "smolvlm"}, "unclear"),
        ({"model": "blip2"}, "no"),
        ({"model": "smolvlm", "task": "caption"}, "no"),
        ({"model": "blip2", "target": "zebra"}, "yes"),
    ],
)
def test_the_task_and_target_come_from_the_settings(settings, reading):
    assert api.read_reply(api.Settings(**settings), "A zebra grazes.") == reading


def test_a_folder_gives_its_familys_task_and_the_default_target(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "blip-2"}))
    settings = api.Settings(model=str(tmp_path))
    assert [api.read_reply(settings, text) for text in ("A giraffe.", "A zebra.")] == ["yes", "no"]


@pytest.mark.parametrize("settings", [{"model": "vit-b16"}, {"model": "vit-b16", "task": "vqa"}])
def test_a_classifier_has_no_reply_to_read(settings):
    with pytest.raises(api.InputError, match="classifier"):
        api.read_reply(api.Settings(**settings), "Yes")


def test_reading_needs_no_torch():
    code = (
        "import sys; from audit import api; api.read_reply(api.Settings(model='smolvlm'), 'Yes');"
        " sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
