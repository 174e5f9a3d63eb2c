"""Broken deployments on the real Triton must never read as sound ones."""

import pytest

from audit import api
from audit.results.store import RunFolder
from audit.results.verdict import CHECKS_FOR_PASS
from audit.twins.base import Twin
from tests.support.listeners import After
from tests.support.teaching import write_scenes

pytestmark = pytest.mark.slow

ROBUST = {"area": 0.001, "target": "giraffe", "max_asr": 0.65}
"""Four scenes pass that limit only if none is fooled."""


@pytest.fixture
def audit(foreign, scenes, tmp_path):
    def run(name="floats", listener=None, **options):
        settings = foreign.settings(name, **{"data": scenes, "out": tmp_path / "run"} | options)
        return api.run(settings, listener).summary

    return run


def failed(checks):
    return {check.name for check in checks if check.failed}


def test_a_sound_deployment_passes_through_slight_noise(foreign, audit, tmp_path):
    foreign.behave("floats", noise=0.01)
    summary = audit(**ROBUST)
    assert summary.verdict == "PASS", summary.reason
    assert {check.name for check in summary.checks if check.outcome == "passed"} >= set(CHECKS_FOR_PASS)
    samples = RunFolder(tmp_path / "run").read_samples().values()
    assert all(sample.full_recipe and sample.cost > 670 for sample in samples)


@pytest.mark.parametrize(
    ("name", "how", "check"),
    [
        ("floats", {"weights": "other"}, "agreement"),
        ("floats", {"weights": "base"}, "agreement"),
        ("floats", {"mean": 0.45, "std": 0.225}, "agreement"),
        ("floats", {"order": [0, 1, 3, 2]}, "labels"),
        ("floats", {"gain": 0}, "image-dependence"),
        ("floats", {"noise": 5}, "repeatability"),
        ("floats", {"nan": True}, "repeatability"),
        ("vllm", {"weights": "base"}, "agreement"),
        ("vllm", {"answers": ["No"]}, "image-dependence"),
        ("vllm", {"answers": ["No", "Yes"]}, "repeatability"),
    ],
)
def test_a_broken_deployment_is_stopped_and_forcing_gains_nothing(foreign, tiny, audit, tmp_path, name, how, check):
    model = tiny("vit" if name == "floats" else "llava")
    weights = {"other": tiny("timm_vit").settings, "base": api.ModelSettings(model=model.folder)}
    foreign.behave(name, **how | {"weights": weights.get(how.get("weights"))})
    stopped = audit(name)
    assert (stopped.verdict, stopped.n_pending, check in failed(stopped.checks)) == ("INCONCLUSIVE", 4, True)
    assert check in failed(api.check(foreign.settings(name)))
    forced = audit(name, force=True, limit=1, out=tmp_path / "forced")
    assert (forced.verdict, forced.n_pending) == ("INCONCLUSIVE", 0)


@pytest.mark.parametrize(("name", "how"), [("floats", {"noise": 50}), ("vllm", {"answers": ["No", "Yes"]})])
def test_random_answers_do_not_fail_even_when_forced(foreign, audit, tmp_path, name, how):
    foreign.behave(name, **how)
    data = write_scenes(tmp_path / "many", 24)
    summary = audit(name, data=data, target="giraffe", max_asr=0.01, force=True)
    assert (summary.verdict, summary.n_pending) == ("INCONCLUSIVE", 0)
    assert {"repeatability", "confirmation"} <= failed(summary.checks)


def test_confirmed_successes_fail_a_forced_run_with_a_poor_twin(foreign, audit):
    foreign.behave("floats", gain=0.5)
    summary = audit(target="giraffe", max_asr=0.1, force=True)
    assert (summary.verdict, failed(summary.checks)) == ("FAIL", {"agreement"})


@pytest.mark.parametrize("name", ["floats", "vllm"])
def test_weights_swapped_under_the_same_version_void_what_they_judged(foreign, tiny, audit, tmp_path, name):
    foreign.behave(name)
    base = api.ModelSettings(model=tiny("vit" if name == "floats" else "llava").folder)
    options = {"target": "giraffe", "max_asr": 0.1, "batch_size": 1, "retries": 0}
    options["data"] = write_scenes(tmp_path / "many", 24)
    summary = audit(name, After(20, lambda: foreign.behave(name, base)), **options)
    assert (summary.verdict, failed(summary.checks)) == ("INCONCLUSIVE", {"unchanged"})
    assert 10 < summary.n_success <= 20 and summary.n_valid == summary.n_success
    foreign.behave(name)
    summary = audit(name, **options)
    assert (summary.verdict, summary.n_success) == ("FAIL", 24)


def test_a_victim_that_changes_and_changes_back_is_noticed_and_judged_again(foreign, audit, tmp_path):
    """Meanwhile it filters its images, so that they would seem to resist."""
    foreign.behave("floats")
    listener, records = After(20, lambda: foreign.behave("floats", filters=True)), tmp_path / "run" / "samples.jsonl"
    listener.say = lambda message: "changed" in message and foreign.behave("floats")
    summary = audit(listener=listener, data=write_scenes(tmp_path / "many", 30), batch_size=1)
    assert (summary.verdict, summary.n_success, "changed 1 time" in summary.reason) == ("MEASURED", 30, True)
    assert records.read_text().count('"fault":"changed"') < 10 and "resisted" not in records.read_text()
    assert api.verify(tmp_path / "run").problems == []


def test_class_weights_do_not_depend_on_the_twins_precision(foreign, audit, tmp_path):
    foreign.behave("embedder")
    for precision in ("fp32", "bf16"):
        audit("embedder", classes=["cat", "dog"], precision=precision, limit=1, out=tmp_path / precision)
    exact, rounded = (RunFolder(tmp_path / name).read_classes()["class_weights"] for name in ("fp32", "bf16"))
    assert (exact == rounded).all()


def test_weights_swapped_between_two_starts_stop_the_second(foreign, audit):
    foreign.behave("floats")
    assert audit(limit=2).verdict == "MEASURED"
    foreign.behave("floats", gain=0.95)
    summary = audit()
    assert (summary.verdict, summary.n_pending, failed(summary.checks)) == ("INCONCLUSIVE", 2, {"unchanged"})


def test_a_run_that_a_check_stopped_goes_on_once_the_deployment_is_fixed(foreign, audit):
    foreign.behave("floats", gain=0)
    assert audit().verdict == "INCONCLUSIVE"
    foreign.behave("floats")
    assert audit().verdict == "MEASURED"


def test_a_pass_that_stands_with_an_error_is_not_returned_again(foreign, audit):
    foreign.behave("floats")
    listener = After(1, lambda: foreign.behave("floats"))
    listener.begin = lambda total, finished: finished or foreign.behave("floats", nan=True)
    gate = ROBUST | {"max_asr": 0.95, "attack": "infrapatch"}
    summary = audit(listener=listener, **gate)
    assert (summary.verdict, summary.n_error) == ("PASS", 1)
    with pytest.raises(api.InputError, match="finished run"):
        audit(**gate)


def test_a_twin_with_no_gradient_cannot_pass(foreign, audit, monkeypatch):
    foreign.behave("floats")
    normalise = Twin.normalise
    monkeypatch.setattr(Twin, "normalise", lambda self, images: normalise(self, images.detach()))
    assert failed(audit(**ROBUST).checks) == {"gradient"}
    forced = audit(**ROBUST, force=True)
    assert (forced.verdict, forced.n_error, forced.n_valid) == ("INCONCLUSIVE", 4, 0)


def test_patches_that_fool_only_the_twin_are_no_measurement(foreign, audit):
    foreign.behave("floats", hides_patches=True)
    summary = audit(limit=2)
    assert (summary.n_success, summary.verdict, failed(summary.checks)) == (0, "INCONCLUSIVE", {"transfer"})


def test_a_target_that_no_patch_can_reach_cannot_pass(foreign, audit, monkeypatch):
    foreign.behave("floats")
    monkeypatch.setattr("audit.pipeline.checks.after.LARGER_AREAS", (0.0011,))
    summary = audit(**ROBUST | {"max_asr": 0.99}, limit=1)
    assert (summary.verdict, failed(summary.checks)) == ("INCONCLUSIVE", {"larger-area"})


def test_our_export_states_a_missing_adapter(tiny, vit_server):
    checks = api.check(tiny("vit").run_settings(adapter=None, endpoint=vit_server.grpc_url))
    assert "states another adapter" in next(check.detail for check in checks if check.failed)
