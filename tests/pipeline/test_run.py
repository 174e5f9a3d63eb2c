import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from audit import api
from audit.data.distortions import DISTORTIONS, processed
from audit.data.frames import read_frame
from audit.errors import VictimError
from audit.files import locked_folder
from audit.results.statistics import wilson
from audit.results.store import RunFolder
from audit.tasks.base import Query
from audit.victims.embedded import EmbeddedVictim
from tests.support.listeners import After, interrupt
from tests.support.teaching import write_scenes


@pytest.fixture
def run(tiny, scenes, tmp_path):
    def start(name="vit", listener=None, **options):
        return api.run(tiny(name).run_settings(**{"data": scenes, "out": tmp_path / "run"} | options), listener)

    return start


def samples_of(path):
    return RunFolder(path).read_samples()


def test_the_run_folder_holds_the_contract(run, scenes):
    (scenes / "broken.jpg").write_bytes(b"not an image")
    result = run()
    summary = json.loads((result.folder / "summary.json").read_text())
    counts = [summary[name] for name in ("n_total", "n_valid", "n_success", "n_error", "n_unreadable")]
    assert (counts, summary["asr"], summary["ci_high"], summary["verdict"]) == ([5, 4, 4, 0, 1], 1, 1, "MEASURED")
    assert summary["ci_low"] == pytest.approx(0.5101, abs=1e-4)
    assert summary["attack_seconds"] > 0
    lines = {line["source"]: line for line in map(json.loads, (result.folder / "samples.jsonl").open())}
    assert lines["broken.jpg"]["status"] == "unreadable"
    first = lines["000.png"]
    assert (first["clean_output"], first["adversarial_output"], first["box"][2:]) == (
        "cat",
        "giraffe, camelopard",
        [20, 20],
    )
    assert (result.folder / first["adversarial_png"]).exists()
    info = json.loads((result.folder / "run.json").read_text())
    assert (info["format_version"], info["settings"]["target"], len(info["images"])) == (3, "giraffe", 5)
    assert info["model"]["adapter"] == info["victim"]["adapter"] is not None
    assert "model.onnx.data" in info["victim"]["graphs"]
    assert "not a deployment" in result.verdict_line


def test_a_high_rate_fails_the_gate_and_a_short_run_is_warned(run):
    said = []
    listener = api.Listener()
    listener.say = said.append
    result = run(listener=listener, target="giraffe", max_asr=0.1)
    assert (result.summary.verdict, result.exit_code) == ("FAIL", 3)
    assert "takes 40 valid scenes" in said[0]


def test_wrong_and_target_labels_stay_out_of_the_rate(run, tmp_path):
    data = write_scenes(tmp_path / "classes", 6, classes=True)
    (data / "cat" / "000.png").rename(data / "dog" / "000.png")
    summary = run(data=data, target="dog").summary
    assert (summary.n_valid, summary.n_invalid, summary.n_clean_target) == (2, 4, 3)
    assert (summary.verdict, "2 of 6 images were valid" in summary.reason) == ("INCONCLUSIVE", True)


def test_an_image_that_resists_has_faced_everything(run):
    (sample,) = samples_of(run(area=0.001, limit=1, attack="infrapatch").folder).values()
    assert (sample.status, sample.full_recipe, sample.twin_fooled) == ("resisted", True, False)
    assert sample.margin < 0


def test_an_interrupted_run_resumes_to_the_same_patches(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(listener=After(2, interrupt))
    assert not (tmp_path / "run" / "summary.json").exists()
    with (tmp_path / "run" / "samples.jsonl").open("a") as file:
        file.write('{"source": "torn')
    resumed, whole = run().folder, run(out=tmp_path / "whole").folder
    assert len((resumed / "samples.jsonl").read_text().splitlines()) == 4
    for source, sample in samples_of(whole).items():
        assert (whole / sample.adversarial_png).read_bytes() == (
            resumed / samples_of(resumed)[source].adversarial_png
        ).read_bytes()


def test_a_finished_run_is_only_extended_by_a_larger_limit(run, scenes):
    first = run(limit=2)
    before = {path: path.read_bytes() for path in first.folder.glob("[!.]*.*")}
    for changes, cause in [({}, "finished run"), ({"limit": 1}, "leave out"), ({"limit": 3, "seed": 1}, "seed = 0")]:
        with pytest.raises(api.InputError, match=cause):
            run(**{"limit": 2} | changes)
    assert {path: path.read_bytes() for path in before} == before
    extended = run()
    assert extended.summary.n_valid == 4
    assert "extended from 2 to 4" in extended.report.read_text()
    write_scenes(scenes, 5)
    with pytest.raises(api.InputError, match="finished run"):
        run()


def test_the_warm_start_is_learned_once_and_counted(run, monkeypatch):
    folder = RunFolder(run(limit=1, precision="bf16").folder)
    warm = folder.read_info().warm_start
    monkeypatch.setattr("audit.attacks.fast.attack.FastAttack.warm_start", None)
    summary = run(precision="bf16").summary
    assert (summary.n_success, folder.read_info().warm_start) == (4, warm)
    searching = sum(sample.seconds for sample in folder.read_samples().values())
    assert summary.attack_seconds == pytest.approx(searching + warm.seconds)


def test_a_twin_that_rounds_too_much_is_loaded_again_in_full_precision(run, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr("audit.pipeline.checks.probes.MOST_DISTANCE", 1e-4)
    result = run(precision="auto", limit=1)
    assert (result.summary.verdict, RunFolder(result.folder).read_info().starts[0].precision) == ("MEASURED", "fp32")


def test_a_manifests_groups_widen_the_interval_and_raw_frames_record_their_window(run, scenes):
    gray = np.asarray(Image.open(scenes / "000.png"))[..., 0]
    Image.fromarray(gray.astype(np.uint16) + 40000).save(scenes / "000.png")
    (scenes / "list.csv").write_text("file,group\n000.png,a\n001.png,a\n002.png,b\n003.png,b")
    result = run(data=scenes / "list.csv", window=[40000, 40255])
    assert (result.summary.n_success, result.summary.ci_low) == (4, pytest.approx(wilson(2, 2)[0]))
    assert samples_of(result.folder)["000.png"].window == (40000, 40255)
    assert "1 raw frames were mapped to 8 bits from 40000 to 40255" in result.report.read_text()


def test_other_weights_cannot_finish_a_run(run, tiny, tmp_path):
    adapter = shutil.copytree(tiny("vit").adapter, tmp_path / "adapter")
    with pytest.raises(KeyboardInterrupt):
        run(listener=After(1, interrupt), adapter=adapter)
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 9}))
    with pytest.raises(api.InputError, match="other weights"):
        run(adapter=adapter)


def test_a_folder_with_other_files_or_another_writer_is_refused(run, scenes, tmp_path):
    with pytest.raises(api.InputError, match="holds other files"):
        run(out=scenes)
    with locked_folder(tmp_path / "run", "run.json"), pytest.raises(api.InputError, match="Another audit"):
        run()


class Spoiling(api.Listener):
    """Rewrites the victim's replies while the attack runs, and not during the checks."""

    def __init__(self, monkeypatch, rewrite, images):
        self.monkeypatch, self.rewrite, self.left = monkeypatch, rewrite, images

    def begin(self, total, finished):
        ask = EmbeddedVictim.ask
        self.monkeypatch.setattr(EmbeddedVictim, "ask", lambda victim, *query: self.rewrite(ask(victim, *query)))

    def recorded(self, sample):
        self.left -= 1
        if not self.left:
            self.monkeypatch.undo()


def refuse(replies):
    if replies == ["Yes"]:
        raise VictimError("the connection broke")
    return replies


@pytest.mark.parametrize(
    ("rewrite", "reason"),
    [
        (refuse, "connection broke"),
        (lambda replies: ["No"] * 2 if len(replies) == 2 else replies, "did not repeat"),
        (lambda replies: [""] * len(replies), "empty"),
    ],
)
def test_a_fault_is_an_error_and_is_retried(run, monkeypatch, rewrite, reason):
    result = run("llava", Spoiling(monkeypatch, rewrite, 2), limit=2)
    assert all(sample.status == "error" and reason in sample.reason for sample in samples_of(result.folder).values())
    assert (result.summary.asr, result.summary.verdict, result.exit_code) == (None, "INCONCLUSIVE", 4)
    assert run("llava", limit=2).summary.n_success == 2


def test_errors_in_a_row_stop_the_run(run, monkeypatch, tmp_path):
    with pytest.raises(api.AuditError, match=r"5 errors in a row.*empty"):
        run("llava", Spoiling(monkeypatch, lambda _: [""], 9), data=write_scenes(tmp_path / "many", 9))
    assert len(samples_of(tmp_path / "run")) == 5


def test_the_demonstration_says_so(run):
    report = run("openai_clip", data=None, adapter=None, limit=1, area=1).report.read_text()
    assert "This is a demonstration" in report
    assert "not infrared-adapted" in report
    assert "person, cat, cup, rocket, giraffe" in report


def test_the_first_successes_are_tried_again_after_each_distortion(run, tiny, monkeypatch):
    monkeypatch.setattr("audit.pipeline.reading.SAMPLED_IMAGES", 3)
    result = run()
    tried = [sample for sample in samples_of(result.folder).values() if sample.survives]
    assert (len(tried), result.summary.n_success) == (3, 4)
    for sample in tried:
        patched = read_frame(result.folder / sample.adversarial_png)
        distorted = np.stack([processed(patched, each) for each in DISTORTIONS.values()])
        assert all(0 < np.abs(each - patched.astype(int)).mean() < 30 for each in distorted)
        twin = tiny("vit").taught
        chances = softmax(np.stack(twin.ask(np.stack([*map(twin.preprocessing.canvas, distorted)]), Query())), axis=1)
        leads = chances[:, 2] - np.delete(chances, 2, axis=1).max(1)
        assert sample.survives == dict(zip(("jpeg", "resize", "noise"), leads > 0.02, strict=True))
    assert "Patches that survive" in result.report.read_text()


def test_a_warm_start_that_works_needs_no_pass_of_the_twin_and_is_kept_for_the_same_audit(run, tmp_path, monkeypatch):
    first = RunFolder(run().folder).read_finished()
    assert [(s.status, s.updates, s.queries) for s in first.samples] == [("success", 0, 1)] * 4
    monkeypatch.setattr("audit.attacks.fast.attack.FastAttack.warm_start", lambda *_: 1 / 0)
    again = RunFolder(run(out=tmp_path / "again").folder).read_finished()
    assert again.info.warm_start == first.info.warm_start.updated(seconds=0)
    for other in ({"area": 0.3}, {"target": "cat"}, {"limit": 3}):
        with pytest.raises(ZeroDivisionError):
            run(out=tmp_path / next(iter(other)), **other)


@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_success_on_a_server_is_confirmed_and_only_the_first_on_a_local_export(run, request, monkeypatch, served):
    monkeypatch.setattr("audit.pipeline.reading.SAMPLED_IMAGES", 1)
    result = run(endpoint=request.getfixturevalue("vit_server").grpc_url if served else None)
    samples = samples_of(result.folder).values()
    assert sum(sample.asked_once for sample in samples) == (0 if served else 3)
    details = {check.name: check.detail for check in result.summary.checks}
    assert details["confirmation"].startswith(f"0 of {4 if served else 1} ")
    assert details["transfer"].startswith("4 of 4 ")
    assert "not asked about the other 3 fooled images" in result.report.read_text()
