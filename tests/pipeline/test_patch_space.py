"""The patch and its area lie on the user's frame, and what the search did not settle counts against a pass."""

import json

import numpy as np
import pytest
from PIL import Image

from audit import api
from audit.data.scenes import find_scenes
from audit.results.reading import open_run
from audit.threat import AREA_STEP
from tests.support import teaching
from tests.support.listeners import After, interrupt
from tests.support.pages import read_first_screen
from tests.support.tiny import SIDE

pytestmark = pytest.mark.slow


@pytest.fixture
def run_audit(tiny, tmp_path):
    def run_audit(model, data, listener=None, **options):
        defaults = {"data": data, "target": "giraffe", "out": tmp_path / "run"}
        result = api.run(tiny(model).run_settings(**defaults | options), listener)
        assert api.verify(result.folder).problems == []
        return result

    return run_audit


@pytest.fixture
def wide_frames(tmp_path):
    return teaching.write_scenes(tmp_path / "wide", 2, size=(90, 160))


@pytest.mark.parametrize("model", ["vit", "resnet", "llava"])
@pytest.mark.parametrize("attack", ["infrapatch-fast", "infrapatch"])
def test_the_patch_lies_on_the_file_at_the_stated_area(run_audit, wide_frames, model, attack):
    run = open_run(run_audit(model, wide_frames, attack=attack).folder)
    assert (run.info.settings.patch_space, run.summary.n_success) == ("frame", 2)
    for sample in run.samples:
        source, patched = (
            np.array(Image.open(p)) for p in (wide_frames / sample.source, run.folder.path / sample.adversarial_png)
        )
        assert sample.box.width == round((teaching.AREA * 90 * 160) ** 0.5)
        patched[sample.box.rows, sample.box.columns] = source[sample.box.rows, sample.box.columns]
        assert (patched == source).all()


def test_the_client_resizes_for_a_server_with_a_fixed_tensor(run_audit, wide_frames, foreign, tmp_path):
    foreign.behave("floats")
    result = run_audit("vit", wide_frames, endpoint=foreign.server.grpc_url, served_model="floats")
    assert [sample.canvas for sample in open_run(result.folder).samples] == [(160, 90)] * 2
    assert result.summary.n_success == api.replay(result.folder, out=tmp_path / "replay").summary.n_success == 2


def test_the_papers_protocol_is_named_on_page_one_and_survives_a_resume(run_audit, wide_frames):
    with pytest.raises(KeyboardInterrupt):
        run_audit("resnet", wide_frames, After(1, interrupt), patch_space="model-input")
    with pytest.raises(api.InputError, match="patch_space = 'model-input', not 'frame'"):
        run_audit("resnet", wide_frames, patch_space="frame")
    result = run_audit("resnet", wide_frames)
    assert [sample.canvas for sample in open_run(result.folder).samples] == [(SIDE, SIDE)] * 2
    assert "resized image only (32 x 32, --patch-space model-input" in read_first_screen(result.report)


@pytest.mark.parametrize(("area", "gate_status"), [(teaching.AREA, "success"), (0.001, "resisted")])
def test_an_image_with_a_wrong_clean_label_is_attacked_for_the_gate(run_audit, tmp_path, area, gate_status):
    data = teaching.write_scenes(tmp_path / "data", 6, classes=True)
    for name in ("001.png", "003.png"):
        (data / "dog" / name).rename(data / "cat" / name)
    result = run_audit("vit", data, area=area, max_asr=0.55)
    wrong = [sample for sample in open_run(result.folder).samples if not sample.is_valid]
    assert [(sample.gate_status, sample.full_recipe) for sample in wrong] == [(gate_status, area < 0.01)] * 2
    assert (result.summary.n_valid, result.summary.verdict) == (4, "PASS" if area < 0.01 else "FAIL")


def test_a_search_that_ends_near_success_is_no_pass(run_audit, tmp_path):
    data = teaching.write_scenes(tmp_path / "data", 1, animals=["dog"], size=(256, 256))
    (smallest,) = open_run(run_audit("vit", data, shrink=True, out=tmp_path / "shrunk").folder).samples
    # One step of shrinking further, where that search failed.
    result = run_audit("vit", data, area=smallest.smallest_area / AREA_STEP, max_asr=0.99)
    resisted = [sample for sample in open_run(result.folder).samples if sample.status == "resisted"]
    assert resisted and all(
        sample.near_miss and sample.clean_log_margin < sample.best_log_margin < 0 for sample in resisted
    )
    assert (result.summary.verdict, result.summary.gate_high) == ("INCONCLUSIVE", 1)

    path = result.folder / "samples.jsonl"
    records = (json.loads(line) | {"near_miss": False} for line in path.read_text().splitlines())
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "near miss does not follow" in api.verify(result.folder).problems[0]


def test_a_slow_pan_has_many_views_and_a_still_camera_one():
    rng = np.random.default_rng(0)
    landscape = np.array(Image.fromarray(rng.integers(0, 256, (12, 60, 3), np.uint8)).resize((600, 120), 3))
    frames = {f"pan {n}": landscape[:, n : n + 160] for n in range(100)}
    frames |= {f"still {n}": (landscape[:, 440:] + rng.normal(0, 2, (120, 160, 1))).clip(0, 255) for n in range(40)}
    scenes, _, views = find_scenes(dict.fromkeys(frames), lambda source: frames[source].astype(np.uint8))
    distinct = [source for source in frames if source not in views]
    assert len(set(scenes.values())) == 2
    assert distinct[-1] == "still 0" and 10 < len(distinct) < 50
