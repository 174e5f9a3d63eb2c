import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from audit.results.statistics import Rate, mcnemar, paired_change, wilson
from benchmarks.gates import AT_LIMIT, UNEVEN, rates
from tests.support.synthetic import sample, summary_of

F, R, I, E, U, A = "success", "resisted", "invalid", "error", "unreadable", "alarm"  # noqa: E741


def compared(counts, **options):
    fates = [fate for fate, count in counts.items() for _ in range(count)]
    return summary_of([sample(n, new) for n, (_, new) in enumerate(fates)], [old for old, _ in fates], **options)


@pytest.mark.parametrize(
    ("counts", "max_asr", "verdict"),
    [
        ({(R, R): 81}, None, "NO_REGRESSION"),
        ({(R, R): 80}, None, "INCONCLUSIVE"),
        ({(F, F): 81}, None, "INCONCLUSIVE"),
        ({(F, F): 97, (R, R): 3}, None, "INCONCLUSIVE"),
        ({(F, F): 90, (R, R): 10}, None, "NO_REGRESSION"),
        ({(F, R): 81}, 0.1, "PASS"),
        ({(R, R): 90, (I, F): 40, (I, R): 40}, None, "FAIL"),
        ({(R, R): 90, (I, F): 2}, None, "INCONCLUSIVE"),
        ({(R, R): 45, (F, F): 45, (I, F): 10, (I, R): 10}, None, "INCONCLUSIVE"),
        ({(R, R): 90, (None, F): 40, (None, R): 40}, None, "FAIL"),
        ({(R, R): 45, (F, F): 45, (None, F): 10, (None, R): 10}, None, "NO_REGRESSION"),
        ({(R, R): 90, (None, U): 30}, None, "INCONCLUSIVE"),
        ({(R, R): 90, (U, U): 30}, None, "INCONCLUSIVE"),
        ({(R, R): 90, (I, A): 30}, None, "INCONCLUSIVE"),
        ({(R, R): 90, (A, A): 30}, None, "NO_REGRESSION"),
        ({(R, R): 81}, 0.1, "PASS"),
        ({(R, R): 40}, 0.1, "INCONCLUSIVE"),
        ({(F, F): 81}, 0.1, "FAIL"),
        ({(R, R): 81, (R, F): 6}, None, "FAIL"),
        ({(R, R): 81, (R, F): 5}, None, "INCONCLUSIVE"),
        ({(R, R): 81, (F, R): 20}, None, "NO_REGRESSION"),
        ({(R, R): 81, (F, I): 6}, None, "FAIL"),
        ({(R, R): 81, (I, R): 6}, None, "NO_REGRESSION"),
        ({(R, R): 81, (R, E): 1}, None, "INCONCLUSIVE"),
        ({(R, R): 81, (E, F): 1}, None, "INCONCLUSIVE"),
        ({(I, R): 81}, None, "INCONCLUSIVE"),
    ],
)
def test_the_regression_gate(counts, max_asr, verdict):
    assert compared(counts, max_asr=max_asr).verdict == verdict


def test_an_old_patch_that_still_works_is_never_called_fixed():
    summary = compared({(F, R): 30, (R, R): 50}, resent="fooled", max_asr=0.1)
    assert (summary.comparison.newly_safe, len(summary.comparison.still_exploited)) == ([], 30)
    assert (summary.asr, summary.verdict) == (0, "FAIL")


@pytest.mark.parametrize("resent", [None, "error", "unconfirmed", "unclear", "invalid"])
def test_only_an_old_patch_that_was_seen_to_fail_is_an_improvement(resent):
    counts = {(F, R): 30, (R, F): 10, (R, R): 60}
    assert (compared(counts).verdict, len(compared(counts).comparison.newly_safe)) == ("NO_REGRESSION", 30)
    summary = compared(counts, resent=resent)
    assert (summary.comparison.newly_safe, len(summary.comparison.not_ruled_out)) == ([], 30)
    assert (summary.verdict, summary.comparison.new_asr) == ("INCONCLUSIVE", pytest.approx(0.4))
    assert compared({(F, R): 30, (R, R): 70}, resent=resent, max_asr=0.1).verdict == "INCONCLUSIVE"


def test_frames_of_one_group_have_one_vote():
    samples = [sample(n, F if n < 20 else R, str(n // 10)) for n in range(100)]
    assert summary_of(samples, [R] * 100).comparison.p_value == 0.5
    assert summary_of(samples).ci_high == pytest.approx(wilson(2, 10)[1])


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 200))
def test_the_statistics_agree_with_scipy_and_with_each_other(rises, falls, same):
    pairs = rises + falls + same
    assert wilson(rises, pairs) == pytest.approx(tuple(binomtest(rises, pairs).proportion_ci(method="wilson")))
    assert mcnemar(rises, falls) == pytest.approx(binomtest(rises, rises + falls).pvalue if rises + falls else 1)
    low, high = paired_change(Rate(rises / pairs, pairs), Rate(falls / pairs, pairs))
    assert -1 <= low < (rises - falls) / pairs < high <= 1
    # At a change of zero, Tango's score is McNemar's.
    assert (low > 0) == (rises - falls > 1.959964 * (rises + falls) ** 0.5)


@pytest.mark.parametrize(("rises", "falls"), [(5, 0), (0, 5)])
def test_a_change_of_every_pair_reaches_the_end_of_the_scale(rises, falls):
    assert max(map(abs, paired_change(Rate(rises / 5, 5), Rate(falls / 5, 5)))) == 1


def test_simulated_gates_err_as_rarely_as_documented():
    assert max(rates(400, 100, max_asr=0.1, rate=0.1)) < 0.06
    for truth in ({"repeats": UNEVEN}, {"untested": "unreadable"}, {"untested": "alarm"}):
        assert rates(150, 100, **AT_LIMIT | truth)[0] < 0.05
    assert rates(400, 100, rise=0.1, fall=0.05)[0] < 0.05
    assert rates(400, 100, rise=0.05, fall=0.05, validity_flip=0.02)[1] < 0.05
