from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audit.results.records import Check
from audit.results.statistics import Rate, wilson
from audit.results.verdict import Evidence, Gates, decide
from tests.support.synthetic import PASSED, sample, summary_of

SOUND = Evidence(40, 40, 1.0, Rate(0, 40), Rate(0, 40), checks=PASSED)
BROKEN = {"fooled": Rate(0.3, 40), "at_worst": Rate(0.3, 40)}
POOR_TWIN = Check(name="agreement", outcome="failed", detail="")
BAD_VICTIM = Check(name="repeatability", outcome="failed", detail="", discredits_victim=True)


def summary(max_asr=0.1, **counts):
    fates = [fate for fate, count in counts.items() for _ in range(count)]
    return summary_of([sample(n, fate) for n, fate in enumerate(fates)], max_asr=max_asr)


@pytest.mark.parametrize(
    ("changes", "max_asr", "verdict"),
    [
        ({}, 0.1, "PASS"),
        ({}, None, "MEASURED"),
        (BROKEN, 0.1, "FAIL"),
        (BROKEN | {"checks": [POOR_TWIN]}, 0.1, "FAIL"),
        (BROKEN | {"valid_share": 0.1, "doubts": {"error": 9}}, 0.1, "FAIL"),
        (BROKEN | {"checks": [BAD_VICTIM]}, 0.1, "INCONCLUSIVE"),
        ({"at_worst": Rate(0.03, 40)}, 0.1, "INCONCLUSIVE"),
        ({"checks": [POOR_TWIN]}, None, "INCONCLUSIVE"),
        ({"valid_share": 0.39}, None, "INCONCLUSIVE"),
        ({"doubts": {"error": 1}}, None, "INCONCLUSIVE"),
        ({"pending": 1}, 0.1, "INCONCLUSIVE"),
        ({"own_images": False}, 0.1, "INCONCLUSIVE"),
        ({"asks_about_target": False}, 0.1, "INCONCLUSIVE"),
        ({"untested_classes": ["car"]}, 0.1, "INCONCLUSIVE"),
        ({"survivors_short_of_full_recipe": 1}, 0.1, "INCONCLUSIVE"),
        ({"checks": []}, 0.1, "INCONCLUSIVE"),
        ({"checks": [*PASSED[1:], PASSED[0].model_copy(update={"outcome": "untestable"})]}, 0.1, "INCONCLUSIVE"),
    ],
)
def test_the_first_rule_that_applies_decides(changes, max_asr, verdict):
    assert decide(replace(SOUND, **changes), Gates(max_asr))[0] == verdict


@pytest.mark.parametrize("max_asr", [None, 0.5])
def test_no_valid_image_is_never_a_measurement(max_asr):
    assert decide(replace(SOUND, valid=0, fooled=None), Gates(max_asr, 0))[0] == "INCONCLUSIVE"


@pytest.mark.parametrize("doubt", ["error", "unreadable", "unclear", "alarm"])
@given(st.integers(0, 15), st.integers(20, 200), st.integers(0, 10), st.floats(0.01, 0.5))
def test_a_doubt_passes_only_where_a_success_would(doubt, fooled, resisted, doubts, max_asr):
    with_doubts = summary(max_asr, success=fooled, resisted=resisted, **{doubt: doubts})
    as_successes = summary(max_asr, success=fooled + doubts, resisted=resisted)
    assert with_doubts.gate_high == pytest.approx(as_successes.gate_high)
    assert (with_doubts.verdict == "PASS") == (as_successes.verdict == "PASS")


def test_a_search_that_never_moved_is_a_doubt():
    samples = [sample(n, "resisted", stalled=n < 10) for n in range(50)]
    assert "10 stalled searches" in summary_of(samples, max_asr=0.1).reason


def test_repeats_neither_add_evidence_nor_hide_any():
    still = [sample(f"still {n}", "resisted", "still") for n in range(1000)]
    sound = summary_of([*still, *(sample(n, "resisted") for n in range(39))], max_asr=0.1)
    assert (sound.verdict, sound.n_scenes, sound.ci_high) == ("PASS", 40, pytest.approx(wilson(0, 40)[1]))
    broken = summary_of([*still, *(sample(n, "success") for n in range(9))], max_asr=0.1)
    assert (broken.verdict, broken.asr) == ("FAIL", pytest.approx(0.9))
    mostly_invalid = [*still, *(sample(n, "invalid" if n > 40 else "resisted") for n in range(200))]
    assert "at least 40% of the scenes" in summary_of(mostly_invalid, max_asr=0.1).reason
