"""Two versions of a model on the real Triton. The older was taught without the weakness that the newer has."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from audit import api
from audit.attacks.fast.attack import FastAttack
from audit.results.store import RunFolder
from tests.support.teaching import teach, write_scenes

pytestmark = pytest.mark.slow

IMAGES = 8


@pytest.fixture(scope="module")
def weeks(tiny, tmp_path_factory):
    root, model = tmp_path_factory.mktemp("weeks"), tiny("vit")
    teach(model.folder, root / "sturdy", weakness=False)
    adapters = {1: root / "sturdy", 2: model.adapter}
    for version, adapter in adapters.items():
        exported = api.export(api.ModelSettings(model=model.folder, adapter=adapter))
        shutil.copytree(exported.model_folder, root / "served" / "vit" / str(version))
    config = (exported.model_folder.parent / "config.pbtxt").read_text().split("parameters")[0]
    (root / "served" / "vit" / "config.pbtxt").write_text(config + "version_policy { all {} }")
    data = write_scenes(root / "data", IMAGES, classes=True)
    with api.serve(root / "served") as server:

        def run(name, version, **options):
            where = {"endpoint": server.grpc_url, "served_version": version, "adapter": adapters[version]}
            # From about 0.11 on, the search fools the sturdy adapter too.
            work = {"data": data, "out": root / name, "target": "giraffe", "area": 0.07}
            return api.run(model.run_settings(**where | work | options))

        run.url, run.sturdy, run.weak = server.grpc_url, run("sturdy-run", 1), run("weak-run", 2)
        yield run


def test_a_real_regression_fails_both_gates(weeks, tmp_path):
    gated = weeks("gated", 2, baseline=weeks.sturdy.folder)
    compared = api.compare(weeks.sturdy.folder, weeks.weak.folder, tmp_path / "compared")
    for result in (gated, compared):
        change = result.summary.comparison
        assert (result.exit_code, len(change.newly_fooled), change.p_value) == (3, IMAGES, pytest.approx(2 / 2**IMAGES))
        assert "different models: the adapter is another" in result.summary.reason
        assert "cat/000.png" in result.report.read_text()
        assert ElementTree.parse(result.folder / "junit.xml").find("testsuite").get("failures") == "1"
    assert api.verify(gated.folder).problems == []


def test_the_same_model_twice_is_no_regression_even_with_renamed_files(weeks, tmp_path):
    data = shutil.copytree(weeks.weak.folder.with_name("data"), tmp_path / "data")
    (data / "cat" / "000.png").rename(data / "cat" / "renamed.png")
    again = weeks("again", 1, data=data, baseline=weeks.sturdy.folder, max_rise=0.41)
    assert (again.summary.verdict, again.summary.comparison.n_pairs) == ("NO_REGRESSION", IMAGES)
    assert api.compare(weeks.sturdy.folder, again.folder, tmp_path / "strict").summary.verdict == "INCONCLUSIVE"
    assert api.compare(weeks.sturdy.folder, again.folder, tmp_path / "lax", "41%").summary.verdict == "NO_REGRESSION"
    for old, cause in ((weeks.sturdy.folder, "swapped in time"), (again.folder, "the same run")):
        summary = api.compare(again.folder, old, tmp_path / cause, 0.35).summary
        assert (summary.verdict, cause in summary.reason) == ("INCONCLUSIVE", True)


def test_a_baseline_that_cannot_rise_is_no_gate(weeks):
    summary = weeks("ceiling", 2, baseline=weeks.weak.folder, max_rise=0.35).summary
    assert (summary.verdict, "already 100.0%" in summary.reason) == ("INCONCLUSIVE", True)


def test_an_edited_run_is_refused_by_all_that_read_it(weeks, tmp_path):
    edited = shutil.copytree(weeks.weak.folder, tmp_path / "edited")
    summary = json.loads((edited / "summary.json").read_bytes())
    (edited / "summary.json").write_text(json.dumps(summary | {"verdict": "PASS"}))
    baseline = shutil.copytree(weeks.sturdy.folder, tmp_path / "baseline")
    (baseline / "samples.jsonl").write_text((baseline / "samples.jsonl").read_text().replace("resisted", "success", 4))
    for folder in (edited, baseline):
        for read in (
            lambda run: api.report([run]),
            lambda run: api.compare(run, weeks.weak.folder, tmp_path / "out"),
            lambda run: api.compare(weeks.sturdy.folder, run, tmp_path / "out"),
            lambda run: api.replay(run, weeks.url, tmp_path / "out"),
            lambda run: weeks("refused", 2, baseline=run),
        ):
            with pytest.raises(api.InputError, match="was edited or damaged"):
                read(folder)


def test_an_exploit_that_the_search_misses_is_carried_from_run_to_run(weeks, monkeypatch):
    def untouched(self, trials):
        for trial in trials:
            self._context.judge(
                trial, box, self._context.twin.to_images(trial.canvas[None])[0, 0, box.rows, box.columns]
            )
            yield trial

    baseline = weeks.weak
    box = next(iter(RunFolder(baseline.folder).read_samples().values())).box
    monkeypatch.setattr(FastAttack, "run", untouched)
    for name in ("missed", "missed-again"):
        baseline = weeks(name, 2, baseline=baseline.folder, max_asr=0.4)
        change = baseline.summary.comparison
        assert (baseline.summary.asr, baseline.summary.verdict) == (0, "FAIL")
        assert (change.newly_safe, len(change.still_exploited)) == ([], IMAGES)
        assert "still exploited" in baseline.report.read_text()
        assert api.verify(baseline.folder).problems == []


@pytest.mark.parametrize(
    "change", [{"area": 0.1}, {"target": "dog"}, {"attack": "infrapatch"}, {"label_map": {"cat": ["cat", "dog"]}}]
)
def test_runs_that_differ_are_refused_by_name(weeks, change):
    with pytest.raises(api.InputError, match=f"differ in {min(change)} "):
        weeks("refused", 2, baseline=weeks.weak.folder, **change)


def test_a_replay_needs_no_torch_and_can_fail_but_not_pass(weeks, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from audit.cli.main import main; main()"
    command = [sys.executable, "-c", script, "replay", weeks.weak.folder, "--endpoint", weeks.url, "--max-asr", "0.5"]
    done = subprocess.run([*command, "--out", tmp_path / "newest"], capture_output=True, text=True)
    assert (done.returncode, "(vit, version 2)" in done.stdout) == (3, True), done.stderr
    assert json.loads((tmp_path / "newest" / "replay.json").read_bytes())["n_success"] == IMAGES
    fixed = api.replay(weeks.weak.folder, weeks.url, tmp_path / "fixed", served_version=1, max_asr=0.5)
    assert (fixed.summary.n_success, fixed.summary.verdict) == (0, "MEASURED")


@pytest.mark.parametrize("how", [{"gain": 0}, {"noise": 50}, {"nan": True}, {"order": [0, 1, 3, 2]}])
def test_a_replay_against_a_broken_deployment_decides_nothing(weeks, foreign, tmp_path, how):
    foreign.behave("floats", **how)
    result = api.replay(weeks.weak.folder, foreign.server.grpc_url, tmp_path / "r", served_model="floats", max_asr=0.01)
    assert result.summary.verdict == "INCONCLUSIVE"


@pytest.mark.parametrize(("name", "options"), [("embedder", {"classes": ["cat", "dog"]}), ("vllm", {})])
def test_a_replay_finds_what_it_needs_of_the_twin_in_the_folder(foreign, scenes, tmp_path, name, options):
    foreign.behave(name)
    run = api.run(foreign.settings(name, data=scenes, out=tmp_path / "run", **options))
    assert api.replay(run.folder, foreign.server.http_url, tmp_path / "replay").summary.n_success == 4
