"""A command is never silent for long, and says how long it will take."""

import time
from dataclasses import replace
from types import SimpleNamespace

from audit import api
from audit.attacks.registry import ATTACKS
from audit.cli.heartbeat import heartbeat
from audit.cli.terminal import Terminal
from audit.pipeline.estimate import estimate
from audit.pipeline.jobs import Preflight
from tests.support.synthetic import sample


def wait_for(capsys, words):
    text, deadline = "", time.monotonic() + 30
    while words not in text and time.monotonic() < deadline:
        time.sleep(0.01)
        text += capsys.readouterr().err
    return text


def test_a_silent_stage_gets_lines_with_its_name_and_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("audit.cli.heartbeat.SILENCE", 0.05)
    with heartbeat.beating(), Terminal() as terminal:
        terminal.say("Exporting.")
        assert "s): Exporting." in wait_for(capsys, "Still working")
        terminal.begin(4, [sample(0, "resisted")])
        terminal.recorded(sample(1, "success"))
        assert "on 3 images. 2 of 4 done. ASR 50% (1 of 2), about" in wait_for(capsys, "2 of 4 done")


def test_a_run_names_its_stages_in_order(tiny, scenes, tmp_path, capsys):
    settings = tiny("vit").run_settings(data=scenes, out=tmp_path / "run")
    # Building the model may have printed.
    capsys.readouterr()
    with Terminal() as terminal:
        api.run(settings, terminal)
    said = capsys.readouterr().err
    stages = [
        "Loading",
        "Checking the victim",
        "warm start",
        "Searching",
        "[1/4]",
        " left",
        "Checking the results",
        "Writing",
    ]
    assert [said.index(stage) for stage in stages] == sorted(said.index(stage) for stage in stages)


def test_the_estimate_grows_with_the_job_and_is_left_out_for_a_short_one():
    plan = SimpleNamespace(settings=api.Settings(model="vit-b16"), attack=ATTACKS["infrapatch-fast"])
    timed = Preflight([], None, None, None, update_seconds=1, query_seconds=0.2)
    assert estimate(plan, timed, 100) == (
        "This will take about 85 s if the model is easily fooled, and up to 9.5 h if every image resists."
    )
    assert estimate(plan, replace(timed, update_seconds=0.001, query_seconds=0.001), 100) is None
