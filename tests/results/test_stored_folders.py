"""A folder that a release stored must open, whole, in every later one. Never edit the fixtures."""

import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from PIL import Image

from audit import api
from audit.results.reading import open_run, under_todays_rules
from audit.results.records import Replay, RunInfo, Sample, Summary
from audit.results.store import RunFolder
from audit.results.study import StudyRecord
from audit.results.training import Training
from tests.support.listeners import After
from tests.support.synthetic import FIXTURES, STORED_RUN

DIGEST = "47e9e0cc80591b68812becab1fb618351e525edd2dc52d2e6a1ae87034bf313d"
SCHEMAS = Path(__file__).parents[2] / "docs" / "schema"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED_RUN, tmp_path / "run")


def rewrite(run, source, /, **fields):
    lines = [json.loads(line) for line in (run / "samples.jsonl").read_bytes().splitlines()]
    changed = (line | fields if line["source"] == source else line for line in lines)
    (run / "samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in changed))


def first(run, status):
    return next(sample for sample in RunFolder(run).read_samples().values() if sample.status == status)


def test_it_verifies_reports_and_compares(run, tmp_path):
    assert api.verify(run, DIGEST.upper()) == api.Verification(DIGEST, [])
    assert DIGEST in api.report([run]).read_text()
    assert api.verify(run, DIGEST).problems == []
    assert api.compare(run, run, tmp_path / "same").summary.comparison.newly_fooled == []


def test_the_published_schemas_are_current_and_fit():
    models = {"run": RunInfo, "sample": Sample, "summary": Summary, "replay": Replay}
    models |= {"study": StudyRecord, "training": Training}
    schemas = {name: json.loads((SCHEMAS / f"{name}.json").read_bytes()) for name in models}
    assert schemas == {name: model.model_json_schema() for name, model in models.items()}
    for name in ("run", "summary"):
        jsonschema.validate(json.loads((STORED_RUN / f"{name}.json").read_bytes()), schemas[name])
    for line in (STORED_RUN / "samples.jsonl").read_bytes().splitlines():
        jsonschema.validate(json.loads(line), schemas["sample"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"status": "resisted"}, "rule does not give the status resisted"),
        ({"status": "invalid"}, "rule does not give the status invalid"),
        ({"adversarial_output": "a cat"}, "rule does not give the status success"),
        ({"clean_output": "a giraffe"}, "does not make it valid"),
        ({"box": [0, 0, 32, 32]}, "not a square of"),
        ({"adversarial_png": None}, "lacks an image"),
    ],
)
def test_a_record_that_does_not_fit_is_named(run, fields, cause):
    source = first(run, "success").source
    rewrite(run, source, **fields)
    assert any(problem.startswith(source) and cause in problem for problem in api.verify(run).problems)


@pytest.mark.parametrize(("inside", "cause"), [(True, "not gray"), (False, "differ outside the box")])
def test_a_changed_image_is_named_even_under_its_new_hash(run, inside, cause):
    sample = first(run, "success")
    image = Image.open(run / sample.adversarial_png)
    image.putpixel((sample.box.left - (not inside), sample.box.top), (1, 200, 3))
    image.save(run / sample.adversarial_png)
    assert api.verify(run).problems[0].startswith(sample.adversarial_png)
    rewrite(run, sample.source, adversarial_png=RunFolder(run).write_image(np.array(image)))
    assert any(problem.startswith(sample.source) and cause in problem for problem in api.verify(run).problems)


def test_a_changed_verdict_or_a_dropped_record_is_caught(run):
    summary = json.loads((run / "summary.json").read_bytes())
    (run / "summary.json").write_text(json.dumps(summary | {"verdict": "PASS"}))
    assert api.verify(run).problems == [
        f"summary.json does not fit the records in verdict: PASS, not {summary['verdict']}."
    ]
    (run / "samples.jsonl").write_bytes((run / "samples.jsonl").read_bytes().partition(b"\n")[2])
    assert any("n_pending: 0, not 1" in problem for problem in api.verify(run).problems)


def test_only_the_digest_catches_a_change_that_fits(run):
    rewrite(run, first(run, "success").source, updates=999)
    assert api.verify(run).problems == []
    assert "digest is" in api.verify(run, DIGEST).problems[0]


def test_a_record_cannot_point_outside_its_folder(run):
    rewrite(run, first(run, "success").source, clean_png="../elsewhere.png")
    with pytest.raises(api.InputError, match="is damaged"):
        api.report([run])


def test_an_unfinished_run_or_a_newer_format_is_refused(run):
    (run / "summary.json").unlink()
    with pytest.raises(api.InputError, match=r"not finished\. Resume it: audit run"):
        api.report([run])
    (run / "run.json").write_text('{"format_version": 999}')
    with pytest.raises(api.InputError, match="newer release"):
        api.verify(run)


@pytest.fixture
def gated(tmp_path):
    """Format 1's results on 4 scenes, 3 repeats of one, a group of two and 3 files that are cut short."""
    return shutil.copytree(FIXTURES / "format-1-gated", tmp_path / "gated")


@pytest.mark.parametrize(("name", "verdict"), [("pass", "PASS"), ("no-regression", "NO_REGRESSION")])
def test_a_recorded_verdict_is_shown_as_recorded_beside_todays(gated, name, verdict):
    stored = {path: path.read_bytes() for path in (gated / name).rglob("*.*")}
    report = api.report([gated / name]).read_text()
    assert f"<title>{verdict}: " in report and "0.0% to 41.4%" in report
    assert "rules differ, and give INCONCLUSIVE: ASR 0.0% (0 of 7 in 3 scenes" in report
    assert api.verify(gated / name).problems == []
    assert {path: path.read_bytes() for path in stored} == stored


@pytest.mark.parametrize("edit", [{"gate_high": 0.01}, {"verdict": "MEASURED"}, {"n_unreadable": 0}, {"checks": []}])
def test_an_edited_summary_of_format_1_is_refused(gated, edit):
    path = gated / "pass" / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | edit))
    with pytest.raises(api.InputError, match=f"edited or damaged.*{min(edit)}"):
        api.report([gated / "pass"])


@pytest.mark.slow
def test_format_1_serves_as_a_baseline_under_todays_rule(gated, tiny, tmp_path):
    options = {"task": "vqa", "target": "giraffe", "area": 0.001, "data": gated / "frames" / "list.csv"}
    options["patch_space"] = "model-input"
    summary = api.run(tiny("llava").run_settings(**options, baseline=gated / "pass", out=tmp_path / "new")).summary
    assert (summary.comparison.n_pairs, summary.comparison.old_asr, summary.n_scenes) == (7, 0, 3)


def test_a_reply_that_format_1_misread_is_read_again_for_a_new_decision(run):
    source = first(run, "success").source
    rewrite(run, source, adversarial_output="There is no giraffe")
    assert api.verify(run).problems == []
    assert {s.source: s.status for s in under_todays_rules(open_run(run)).samples}[source] == "resisted"


@pytest.mark.slow
def test_an_unfinished_run_of_format_1_is_carried_on(tiny, scenes, tmp_path):
    settings = tiny("llava").run_settings(data=scenes, task="caption", patch_space="model-input", out=tmp_path / "run")
    folder = RunFolder(api.run(settings).folder)
    (folder.path / "summary.json").unlink()
    folder.write_info(folder.read_info().updated(format_version=1, rule_version=1))
    rewrite(folder.path, "000.png", adversarial_output="no giraffe")
    heard = After(1, lambda: None)
    assert (api.run(settings, heard).summary.n_success, heard.left) == (4, 0)
    assert (folder.read_info().format_version, api.verify(folder.path).problems) == (3, [])


def test_a_study_of_format_1_renders_unless_it_was_edited(gated):
    assert "<title>MEASURED: Patch study" in api.report([gated / "study"]).read_text()
    record = gated / "study" / "study.json"
    record.write_text(record.read_text().replace('"area": 0.2', '"area": 0.5'))
    with pytest.raises(api.InputError, match="edited or damaged"):
        api.report([gated / "study"])
