"""A guard is judged by the true alerts that it keeps, and by what it does with frames that lack the target."""

import shutil

import numpy as np
import pytest
from PIL import Image

from audit import api
from audit.results.reading import open_run
from tests.support import teaching
from tests.support.faulty_deployments import SCENE_COUNT, TARGET_FRAME_COUNT, draw_target_frame
from tests.support.pages import read_first_screen

pytestmark = pytest.mark.slow
HIDING_GUARD = {"except_labels": ["giraffe"], "threshold": 0.3}


def add_targets(frames, count, draw_frame):
    rng = np.random.default_rng(2)
    for index in range(count):
        Image.fromarray(draw_frame(rng)).save(frames / "giraffe" / f"added-{index}.png")


def draw_small_target(rng):
    return teaching.with_square(rng, teaching.scene(rng, "cat", 40, 40))


def test_a_guard_that_keeps_every_alert_passes(run_guarded_audit):
    summary = run_guarded_audit().summary
    assert (summary.verdict, summary.alert_retention, summary.price.n_alerts) == ("PASS", 1, TARGET_FRAME_COUNT)


@pytest.mark.parametrize(
    ("lost_count", "limit", "verdict"),
    [(5, 0.9, "FAIL"), (1, 0.9, "INCONCLUSIVE"), (1, "75%", "PASS"), (5, 0, "PASS")],
)
def test_an_abstention_is_a_lost_alert(run_guarded_audit, frames, lost_count, limit, verdict):
    add_targets(frames, lost_count, draw_small_target)
    result = run_guarded_audit(min_alert_retention=limit)
    assert (result.summary.verdict, result.summary.n_certified) == (verdict, SCENE_COUNT)
    assert result.summary.alert_retention == pytest.approx(TARGET_FRAME_COUNT / (TARGET_FRAME_COUNT + lost_count))
    first_screen = read_first_screen(result.report)
    assert ("alert retention was waived" in first_screen) == (limit == 0)
    if verdict == "FAIL":
        assert "loses true alerts" in first_screen and "A lower threshold" in result.advice.text


def test_without_a_frame_that_shows_the_target_the_gate_must_be_waived(run_guarded_audit, frames):
    shutil.rmtree(frames / "giraffe")
    gated, waived = run_guarded_audit(), run_guarded_audit("waived", min_alert_retention=0)
    assert (gated.summary.verdict, gated.summary.alert_retention, waived.exit_code) == ("INCONCLUSIVE", None, 0)
    assert "--min-alert-retention 0" in gated.summary.reason


def test_an_alert_on_a_frame_with_no_label_is_not_a_true_one(run_guarded_audit, scenes):
    Image.fromarray(draw_target_frame(np.random.default_rng(0), 40, 48)).save(scenes / "alert.png")
    summary = run_guarded_audit(data=scenes, max_asr=0.9).summary
    assert (summary.verdict, summary.n_false_alarms, summary.alert_retention) == ("INCONCLUSIVE", 1, None)


def test_labelled_targets_that_the_model_misses_are_on_page_one(run_guarded_audit, frames):
    add_targets(frames, 2, lambda rng: teaching.scene(rng, "dog"))
    result = run_guarded_audit()
    assert (result.summary.n_missed, result.summary.alert_retention) == (2, 1)
    assert 'the model misses "giraffe" on 2 labelled images' in read_first_screen(result.report)


@pytest.mark.parametrize("is_paired", [True, False])
def test_a_fall_in_alerts_fails_against_a_baseline(run_guarded_audit, frames, tmp_path, is_paired):
    add_targets(frames, 8, draw_small_target)
    baseline = run_guarded_audit("baseline", consistency=None, guard={}, max_asr=None)
    for path in () if is_paired else frames.glob("*/*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(path)
    result = run_guarded_audit(baseline=baseline.folder, min_alert_retention=0)
    summary, alerts = result.summary, result.summary.comparison.alerts
    assert (summary.verdict, summary.failure, summary.comparison.paired) == ("FAIL", "alerts_fell", is_paired)
    assert (alerts.old_rate, alerts.new_rate) == (1, pytest.approx(3 / 11))
    assert api.compare(baseline.folder, result.folder, tmp_path / "compared").exit_code == 3


@pytest.mark.parametrize(("threshold", "verdict"), [(0.05, "PASS"), (0.999999, "INCONCLUSIVE")])
def test_against_hiding_the_guard_is_measured_on_frames_without_the_target(run_guarded_audit, threshold, verdict):
    guard = HIDING_GUARD | {"threshold": threshold}
    result = run_guarded_audit(goal="hide", guard=guard, max_asr=0.8, min_valid=0.2, limit=TARGET_FRAME_COUNT)
    summary, first_screen = result.summary, read_first_screen(result.report)
    assert (summary.verdict, summary.n_certified, summary.price.n_background) == (verdict, 3, 3), summary.reason
    assert summary.price.passes > 1 and ("protects nothing" in summary.reason) == (verdict != "PASS")
    assert f"abstains on {0 if verdict == 'PASS' else 3} of the 3 frames without the target" in first_screen
    assert 'report "giraffe" falsely (--goal add)' in first_screen and "can still turn the alert into" in first_screen


def test_a_guard_against_hiding_cannot_pass_on_target_frames_alone(run_guarded_audit, frames):
    for name in ("cat", "dog"):
        shutil.rmtree(frames / name)
    summary = run_guarded_audit(goal="hide", guard=HIDING_GUARD, max_asr=0.8).summary
    assert (summary.verdict, summary.n_certified) == ("INCONCLUSIVE", 3) and "No frame lacks" in summary.reason


def test_frames_without_the_hidden_target_need_no_label_of_the_model(run_guarded_audit, frames):
    (frames / "cat").rename(frames / "empty road")
    run = open_run(run_guarded_audit(goal="hide", guard=HIDING_GUARD, max_asr=None).folder)
    assert run.summary.price.n_background == SCENE_COUNT
