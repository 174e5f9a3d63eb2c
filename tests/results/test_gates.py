"""The gates under repeated looks, and what they count beside the valid images."""

import numpy as np
import pytest
from scipy import stats

from audit.results.gates import SequentialGate, count_scenes_needed
from audit.results.near_misses import is_near_miss
from audit.results.statistics import Rate
from audit.tasks.base import WRONG_LABEL
from benchmarks.gates import rates
from tests.support.synthetic import CHANGING, sample, simulate_extension, summary_of

GATE = SequentialGate()


def list_resisted(count):
    return [sample(n, "resisted") for n in range(count)]


def compute_false_pass_rate(bound, limit, max_scenes):
    """The exact probability that a user who looks after every scene ever sees a pass, with the true rate at `limit`."""
    unfinished, passed = np.array([1.0]), 0.0
    for scene_count in range(1, max_scenes + 1):
        unfinished = np.convolve(unfinished, [1 - limit, limit])
        for success_count in range(scene_count):
            if unfinished[success_count] and bound(Rate(success_count / scene_count, scene_count)) > limit:
                break
            passed, unfinished[success_count] = passed + unfinished[success_count], 0
    return passed


@pytest.mark.parametrize("limit", [0.05, 0.1, 0.5])
def test_looking_after_every_scene_passes_falsely_under_the_error_rate(limit):
    assert 0.01 < compute_false_pass_rate(GATE.compute_rate_bound, limit, 600) < 0.025
    assert compute_false_pass_rate(lambda rate: rate.high, limit, 600) > 0.08


@pytest.mark.parametrize("truth", [{"max_asr": 0.2, "rate": 0.2}, {"rate": 0.05}])
def test_extending_a_run_until_it_passes_rarely_works(truth):
    assert rates(150, 130, simulate_extension, **truth)[0] < 0.04


def test_the_bound_of_a_mean_holds_under_repeated_looks():
    values, sizes = np.random.default_rng(0).normal(size=(4000, 150)), np.arange(1, 151)
    means = values.cumsum(1) / sizes
    errors = np.sqrt(((values**2).cumsum(1) / sizes - means**2)[:, 1:] / sizes[:-1])
    sequential = np.array([GATE.get_critical_value(size) for size in sizes[1:]])
    assert (means[:, 1:] > sequential * errors).any(1).mean() < 0.025
    assert (means[:, 1:] > stats.t.ppf(0.975, sizes[:-1]) * errors).any(1).mean() > 0.15


@pytest.mark.parametrize(("max_asr", "scene_count"), [(0.15, 26), (0.10, 40), (0.05, 81)])
def test_the_scenes_needed_are_the_fewest_that_pass(max_asr, scene_count):
    assert count_scenes_needed(max_asr) == scene_count
    sufficient, one_short = (summary_of(list_resisted(n), max_asr=max_asr) for n in (scene_count, scene_count - 1))
    assert (sufficient.verdict, one_short.verdict) == ("PASS", "INCONCLUSIVE")
    assert one_short.ci_high < max_asr < one_short.gate_high and f"takes {scene_count} independent" in one_short.reason


@pytest.mark.parametrize(("group", "verdict"), [(CHANGING, "INCONCLUSIVE"), ("still", "PASS")])
def test_a_changing_recording_does_not_count_as_one_still_scene(group, verdict):
    recording = [sample(f"frame {n}", "success", group) for n in range(1000)]
    summary = summary_of([*recording, *list_resisted(100)], max_asr=0.1)
    assert (summary.verdict, summary.n_scenes) == (verdict, 101)
    assert ("90.9% count as fooled" in summary.reason) == (group == CHANGING)


def test_a_changing_recording_that_is_newly_fooled_is_a_possible_regression():
    samples = [*(sample(f"frame {n}", "success", CHANGING) for n in range(300)), *list_resisted(200)]
    assert summary_of(samples, ["resisted"] * 500).verdict == "INCONCLUSIVE"


@pytest.mark.parametrize(
    ("margin", "clean_log_margin", "best_log_margin", "expected"),
    [
        (-0.04, -30, -20, True),
        (-0.9, -12, -3, True),
        (None, -0.45, -0.4, True),
        (None, -5, 2, True),
        (-0.9, -12, -5, False),
        (None, -1, -0.9, False),
    ],
)
def test_what_is_a_near_miss(margin, clean_log_margin, best_log_margin, expected):
    assert is_near_miss(margin, clean_log_margin, best_log_margin) == expected


def test_near_misses_count_as_fooled_for_a_pass_and_not_for_a_fail():
    samples = [sample(n, "resisted", near_miss=n < 30) for n in range(60)]
    summary = summary_of(samples, max_asr=0.1)
    assert (summary.verdict, summary.n_near_misses, summary.asr) == ("INCONCLUSIVE", 30, 0)
    assert summary.gate_high > 0.5 and "30 near misses" in summary.reason


@pytest.mark.parametrize(
    ("gate_status", "verdict"), [(None, "INCONCLUSIVE"), ("success", "FAIL"), ("resisted", "PASS")]
)
def test_an_image_with_a_wrong_clean_label_counts_in_the_gate_only(gate_status, verdict):
    wrong = [sample(f"wrong {n}", "invalid", reason=WRONG_LABEL, gate_status=gate_status) for n in range(55)]
    summary = summary_of([*list_resisted(45), *wrong], max_asr=0.1)
    assert (summary.verdict, summary.n_valid, summary.asr) == (verdict, 45, 0)
