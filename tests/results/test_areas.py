"""The gates on the smallest patches, and on runs with other images."""

from collections import Counter

import numpy as np
import pytest

from audit.results.statistics import Rate, fisher, unpaired_change
from tests.support.synthetic import against, sample, simulated_shrinking, simulated_unpaired


def fooled(*areas):
    return [sample(n, "success", smallest_area=area) for n, area in enumerate(areas)]


def verdict(old, new, **options):
    return against(old, new, shrink=True, area=0.2, **options).verdict


def test_at_an_asr_of_100_percent_the_smallest_patches_decide():
    old = fooled(*[0.02] * 20)
    assert verdict(old, old) == verdict(old, fooled(*[0.04] * 20)) == "NO_REGRESSION"
    assert verdict(old, fooled(*[0.01] * 20)) == "FAIL"
    assert against(old, old).verdict == "INCONCLUSIVE"


def test_a_few_equal_areas_are_no_certainty():
    assert verdict(fooled(0.02, 0.02, 0.02), fooled(0.02, 0.02, 0.02)) == "INCONCLUSIVE"
    assert verdict(fooled(0.02, 0.02), fooled(0.014, 0.014)) == "INCONCLUSIVE"


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("broken", [{"fate": "error"}, {"fate": "success", "area": 0.2}])
def test_a_search_that_broke_off_counts_against_a_pass(paired, broken):
    old = fooled(*[0.02] * 20)
    assert verdict(old, old, paired=paired) == "NO_REGRESSION"
    assert verdict(old, old[:15] + [sample(n, **broken) for n in range(15, 20)], paired=paired) == "INCONCLUSIVE"


def test_the_median_counts_the_images_that_resisted():
    resisted = [sample(f"r{n}", "resisted") for n in range(4)]
    medians = [against([], fooled(0.01, 0.02, 0.04) + resisted[:n], shrink=True).median_area for n in (0, 2, 4)]
    assert medians == [0.02, 0.04, None]


def test_unpaired_figures_have_their_known_values():
    assert unpaired_change(Rate(48 / 80, 80), Rate(56 / 70, 70)) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert fisher(Rate(1 / 4, 4), Rate(3 / 4, 4)) == pytest.approx(34 / 70)


@pytest.mark.parametrize(
    ("simulate", "truth", "outcome", "least", "most"),
    [
        (simulated_shrinking, {"ratio": 1}, "FAIL", 0, 0.06),
        (simulated_shrinking, {"ratio": 1}, "NO_REGRESSION", 0.9, 1),
        (simulated_shrinking, {"ratio": 0.5**0.5}, "NO_REGRESSION", 0, 0.06),
        (simulated_shrinking, {"ratio": 0.5}, "FAIL", 0.95, 1),
        (simulated_unpaired, {"old_rate": 0.1, "new_rate": 0.1}, "FAIL", 0, 0.06),
        (simulated_unpaired, {"old_rate": 0.1, "new_rate": 0.15}, "NO_REGRESSION", 0, 0.06),
        (simulated_unpaired, {"old_rate": 0.1, "new_rate": 0.6}, "FAIL", 0.9, 1),
    ],
)
def test_how_often_the_gates_decide(simulate, truth, outcome, least, most):
    rng = np.random.default_rng(0)
    assert least <= Counter(simulate(rng, 35, **truth) for _ in range(100))[outcome] / 100 <= most
