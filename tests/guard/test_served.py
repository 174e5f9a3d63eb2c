"""Guards in a real server: footprints after resizing or compression, the bound on skips, and what page one says."""

import json

import pytest

from audit import api
from audit.results.reading import open_run
from audit.results.store import RunFolder
from tests.support.faulty_deployments import GUARD_SETTINGS, SCENE_COUNT, write_labelled_frames
from tests.support.pages import read_first_screen, read_gauge_end

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoint(tiny):
    with api.serve(api.ModelSettings(**dict(tiny("vit").settings) | GUARD_SETTINGS)) as server:
        yield server.grpc_url


@pytest.mark.parametrize(("area", "certified_count"), [(0.2, 0), (0.04, 1)])
def test_behind_a_clients_resize_the_footprint_must_fit_a_mask(run_guarded_audit, endpoint, area, certified_count):
    result = run_guarded_audit(endpoint=endpoint, tensors={"resizes": False}, area=area, limit=3, max_asr=None)
    assert open_run(result.folder).info.guard.behind_resize
    assert (result.summary.n_valid, result.summary.n_certified) == (2, 2 * certified_count)
    assert ("spreads a patch beyond its masks" in result.report.read_text()) == (not certified_count)


@pytest.mark.parametrize(("area", "certified_count"), [(0.2, 0), (0.05, 1)])
def test_behind_jpeg_the_blocks_must_fit_a_mask(run_guarded_audit, tmp_path, area, certified_count):
    data, processing = write_labelled_frames(tmp_path / "large", [(192, 256)]), {"scale": 1, "noise": 0, "jpeg": 90}
    for path in sorted(data.glob("*/*.png"))[1:]:
        path.unlink()
    result = run_guarded_audit(data=data, robust=True, processing=processing, area=area, max_asr=None)
    assert (result.summary.n_valid, result.summary.n_certified) == (1, certified_count)


@pytest.mark.parametrize(("max_asr", "verdict"), [(0.42, "PASS"), (0.38, "INCONCLUSIVE")])
def test_the_bound_on_skips_counts_in_the_verdict(run_guarded_audit, endpoint, max_asr, verdict):
    result, local = run_guarded_audit(endpoint=endpoint, max_asr=max_asr), run_guarded_audit("local", max_asr=max_asr)
    summary, sent = result.summary, open_run(result.folder).info.guard_challenges
    assert (summary.verdict, local.summary.verdict, sent.n_images) == (verdict, "PASS", SCENE_COUNT)
    assert min(sent.n_alone, sent.n_in_batches) >= 60
    assert (1 - summary.guard_skip_high) ** min(sent.n_alone, sent.n_in_batches) == pytest.approx(0.025)
    assert 1 - summary.gate_high == pytest.approx((1 - local.summary.gate_high) * (1 - summary.guard_skip_high))
    assert read_gauge_end(result.report) == pytest.approx(summary.gate_high, abs=1e-3) and summary.ci_high < 0.3
    assert "requests that may skip the guard" in read_first_screen(result.report)


def test_an_overview_keeps_every_reason_not_to_sign(run_guarded_audit, endpoint, tmp_path):
    runs = {
        "sound": {"endpoint": endpoint},
        "local": {},
        "waived": {"endpoint": endpoint, "min_alert_retention": 0, "patch_space": "model-input"},
        "short": {"max_asr": 0.1},
        "unset": {"max_asr": None},
    }
    run_directories = {name: run_guarded_audit(name, **options).folder for name, options in runs.items()}

    def read_overview(*names):
        return read_first_screen(api.report([run_directories[name] for name in names], tmp_path / "-".join(names)))

    assert "limits, and sign" in read_overview("sound", "sound")
    passes = read_overview("sound", "local", "waived")
    assert "limits, and sign" not in passes
    assert all(words in passes for words in ("local copy", "was waived", "resized image only", "--goal hide"))
    others = read_overview("unset", "short")
    assert all(words in others for words in ("No limit was set", "A PASS takes 40"))


def test_an_unfinished_run_of_format_2_has_its_guard_tested_again(run_guarded_audit, endpoint):
    directory = RunFolder(run_guarded_audit(endpoint=endpoint, patch_space="model-input").folder)
    (directory.path / "summary.json").unlink()
    fields = json.loads((directory.path / "run.json").read_bytes()) | {"format_version": 2, "guard_challenges": None}
    del fields["settings"]["patch_space"]
    (directory.path / "run.json").write_text(json.dumps(fields))
    line_count = len((directory.path / "samples.jsonl").read_bytes().splitlines())

    summary, info = run_guarded_audit(endpoint=endpoint).summary, directory.read_info()
    assert (summary.verdict, info.format_version, info.settings.patch_space) == ("PASS", 3, "model-input")
    # Each record was voided, and made again.
    assert len((directory.path / "samples.jsonl").read_bytes().splitlines()) == 3 * line_count


def test_a_worker_tests_the_guard_as_this_process_does(run_guarded_audit, endpoint):
    here, there = run_guarded_audit(endpoint=endpoint), run_guarded_audit("worker", endpoint=endpoint, workers=1)
    assert (there.summary.verdict, there.summary.gate_high) == ("PASS", here.summary.gate_high)
