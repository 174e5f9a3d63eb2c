"""Runs that 4bacf8d stored keep their recorded verdicts, beside today's. Never edit the fixtures."""

import json
import shutil

import pytest

from audit import api
from audit.results.reading import open_run, under_todays_rules
from tests.support.synthetic import FIXTURES

VERDICTS = {
    "fail": ("FAIL", "FAIL"),
    "guarded-hide": ("PASS", "INCONCLUSIVE"),
    "guarded-pass": ("PASS", "FAIL"),
    "no-regression": ("NO_REGRESSION", "NO_REGRESSION"),
    "pass": ("PASS", "INCONCLUSIVE"),
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-2", tmp_path / "stored")


@pytest.mark.parametrize("name", VERDICTS)
def test_it_verifies_and_renders_with_its_recorded_verdict(stored, name):
    files = {path: path.read_bytes() for path in (stored / name).rglob("*.*")}
    run, report = open_run(stored / name), api.report([stored / name]).read_text()
    assert (run.summary.verdict, under_todays_rules(run).summary.verdict) == VERDICTS[name]
    assert run.summary.gate_high == pytest.approx(json.loads(files[stored / name / "summary.json"])["gate_high"])
    assert f"<title>{run.summary.verdict}: " in report and "as an earlier release recorded it" in report
    assert ("the certificates are for the resized image only" in report) == name.startswith("guarded")
    assert api.verify(stored / name).problems == []
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("edit", [{"gate_high": 0.01}, {"verdict": "MEASURED"}, {"n_certified": 1}, {"price": None}])
def test_an_edited_summary_is_refused(stored, edit):
    path = stored / "guarded-pass" / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | edit))
    with pytest.raises(api.InputError, match=f"edited or damaged.*{min(edit)}"):
        api.report([stored / "guarded-pass"])


def test_an_overview_does_not_say_to_sign_what_todays_rules_refuse(stored, tmp_path):
    report = api.report([stored / "guarded-pass", stored / "pass"], tmp_path / "both").read_text()
    overview = report[: report.index("Next step") + 200]
    assert "rules give FAIL" in overview and "rules give INCONCLUSIVE" in overview and "Before you sign" in overview


@pytest.mark.slow
def test_it_is_a_baseline_only_for_a_run_on_the_models_input(stored, tiny, tmp_path):
    options = {
        "data": stored / "frames" / "mislabelled",
        "target": "giraffe",
        "area": 0.001,
        "baseline": stored / "pass",
    }
    with pytest.raises(api.InputError, match="give the newer run --patch-space model-input"):
        api.run(tiny("vit").run_settings(**options, out=tmp_path / "frames"))
    result = api.run(tiny("vit").run_settings(**options, patch_space="model-input", out=tmp_path / "inputs"))
    assert result.summary.comparison.n_pairs == open_run(stored / "pass").summary.n_valid
