import json
import logging
import shutil
import signal
import socket
import subprocess
import sys
from copy import copy

import pytest

from audit.cli.main import main
from tests.support.synthetic import STORED_RUN
from tests.support.teaching import write_scenes

pytestmark = pytest.mark.slow


@pytest.fixture
def audit(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, where torch is already imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["audit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_a_gated_run_through_a_local_triton(tiny, scenes, tmp_path):
    (scenes / "000.png").rename(scenes / "[red]\x1b[2J\n.png")
    model = tiny("vit")
    (tmp_path / "audit.toml").write_text(f'model = "{model.folder}"\nadapter = "{model.adapter}"\narea = 0.9')
    options = ["--config", "audit.toml", "--area", "0.2", "--target", "giraffe", "--max-asr", "0.1"]
    command = [sys.executable, "-m", "audit", "run", "--data", "scenes", "--endpoint", "local", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith("FAIL: ASR 100.0% (4 of 4, 95% interval 51.0% to 100.0%)")
    assert '"giraffe", task cls, area 20%, judged by a local export in Triton' in done.stdout
    assert r"[red]\x1b[2J\n.png: success" in done.stderr
    (folder,) = (tmp_path / "audit-runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["verdict"] == "FAIL"


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("vit", ["--data", "nowhere"], "nowhere does not exist"),
        ("vit", ["--data", "empty"], "no image files"),
        ("vit", ["--data", "broken"], "a.png: the file is not in a known image format"),
        ("vit", ["--model", "no such model"], "Cannot find the model"),
        ("vit", ["--model", "empty"], "no config.json"),
        ("vit", ["--target", "camel"], "'camel' is not one of the model's 4 labels"),
        ("vit", ["--task", "vqa"], "cannot do the task vqa"),
        ("vit", ["--prompt", "Hello"], "prompt does not apply"),
        ("vit", ["--area", "1.5"], "area should be less than or equal to 1"),
        ("vit", ["--area", "1e-9"], "less than one pixel"),
        ("vit", ["--attack", "pgd"], "Unknown attack"),
        ("vit", ["--adapter", "empty"], "not a peft LoRA adapter"),
        ("vit", ["--device", "cuda:99"], "no such GPU"),
        ("vit", ["--endpoint", "grpc://127.0.0.1:{closed}"], "Cannot reach the model"),
        ("llava", ["--prompt", "What is <image>?"], "control token <image>"),
        ("clip", ["--data", "scenes"], "needs class names"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(audit, tiny, scenes, tmp_path, model, options, cause):
    for name in ("empty", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "broken" / "a.png").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = [option.format(closed=closed.getsockname()[1]) for option in options]
        code, out, err = audit("run", "--model", tiny(model).folder, *options)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert not (tmp_path / "audit-runs").exists()


def test_check_finds_the_way_in_from_the_endpoint_alone(audit, tiny, vit_server, tmp_path):
    code, out, err = audit("check", "--endpoint", vit_server.grpc_url)
    assert (code, err) == (2, "Error: The name 'vit' does not say which model it is. Give --model.\n")
    assert "# Served: vit (version 1)\n# vit takes image (UINT8" in out
    (tmp_path / "audit.toml").write_text(out)
    model = ["--model", tiny("vit").folder, "--adapter", tiny("vit").adapter, "--precision", "fp32"]
    code, out, _ = audit("check", "--config", "audit.toml", "--served-version", "1", *model)
    assert (code, [line.split()[0] for line in out.splitlines()]) == (0, ["passed"] * 4)


def test_replay_goes_to_the_runs_own_endpoint(audit, tiny, vit_server, scenes):
    model = ["--model", tiny("vit").folder, "--adapter", tiny("vit").adapter, "--area", 0.2, "--target", "giraffe"]
    assert audit("run", *model, "--data", scenes, "--endpoint", vit_server.http_url, "--out", "run")[0] == 0
    code, out, _ = audit("replay", "run", "--max-asr", 0.1)
    assert (code, vit_server.http_url in out) == (3, True)
    code, _, err = audit("replay", STORED_RUN)
    assert (code, "The run had no deployment" in err) == (2, True)


def test_export_and_models(audit, tiny, tmp_path):
    code, out, _ = audit("export", "--model", tiny("vit").folder, "--adapter", tiny("vit").adapter, "--out", "served")
    assert (code, "matches PyTorch" in out) == (0, True)
    assert (tmp_path / "served" / "vit" / "config.pbtxt").exists()
    code, out, _ = audit("models")
    assert "vqa, caption" in next(line for line in out.splitlines() if line.startswith("llava15"))


def test_check_report_compare_and_verify(audit, tiny, tmp_path):
    code, out, _ = audit(
        "check", "--model", tiny("vit").folder, "--adapter", tiny("vit").adapter, "--precision", "fp32"
    )
    assert (code, [line.split()[0] for line in out.splitlines()]) == (0, ["passed"] * 4)
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    assert audit("report", "run")[:2] == (0, "Report: run/report.html\n")
    assert (audit("verify", run)[0], audit("verify", run, "--digest", "00")[0], audit("verify", "nowhere")[0]) == (
        0,
        1,
        2,
    )
    code, out, _ = audit("compare", run, run)
    assert (code, out.split(":")[0]) == (4, "INCONCLUSIVE")


@pytest.mark.parametrize(("module", "heavy"), [("audit.cli.main", "numpy"), ("audit.api, reports.writing", "torch")])
def test_start_up_leaves_heavy_libraries_alone(module, heavy):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; assert {heavy!r} not in sys.modules"], check=True)


def test_from_photos_to_an_adapter_to_a_study(audit, tiny, tmp_path):
    write_scenes(tmp_path / "photos", 10, classes=True)
    code, out, _ = audit("translate", "--data", "photos", "--out", "gray", "--method", "approximation")
    assert (code, out) == (0, "10 images written, 0 already there, 0 unreadable.\nGive as --data: gray\n")
    model = tiny("resnet").folder
    code, out, _ = audit("adapt", "--model", model, "--data", "gray", "--out", "lora", "--patch-area", "0.05")
    assert (code, out.count("Held-out accuracy")) == (0, 2)
    (tmp_path / "study.toml").write_text(
        f"[models.net]\nmodel = '{model}'\nadapter = 'lora'\ntarget = 'stop sign'\nmin_valid = 0\n"
        "[[matrix]]\nattacks = ['center-gray']\nareas = [0.05, 0.1]"
    )
    code, out, _ = audit("study", "study.toml", "--dry-run", "--out", "study")
    assert out.splitlines()[1:] == ['net: cls, "stop sign", center-gray, area 10%, seed 0', "2 cells."]
    assert not (tmp_path / "study").exists()
    code, out, err = audit("study", "study.toml", "--data", "gray", "--out", "study")
    assert (code, out.splitlines()[0]) == (0, "MEASURED: A study sets no limit.")
    assert "trained on 8 of these images" in err


@pytest.mark.parametrize("words", [["-v", "run"], ["run", "--verbose"], ["run"]])
def test_verbose_shows_the_log(audit, tiny, scenes, monkeypatch, words):
    for name in ("handlers", "propagate", "level", "_cache"):
        monkeypatch.setattr(logging.getLogger("audit"), name, copy(getattr(logging.getLogger("audit"), name)))
    code, _, err = audit(
        *words, "--model", tiny("vit").folder, "--adapter", tiny("vit").adapter, "--data", scenes, "--area", 0.2
    )
    assert (code, err.count("Checking the victim"), "DEBUG audit.pipeline" in err) == (0, 1, len(words) == 2)
