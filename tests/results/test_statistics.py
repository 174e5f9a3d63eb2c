import pytest

from audit.results.statistics import wilson

TABLE_1 = [
    (165, 157, 90.73, 97.52),
    (132, 132, 97.17, 100.00),
    (173, 158, 86.19, 94.68),
    (180, 167, 88.04, 95.73),
    (300, 258, 81.62, 89.47),
    (300, 289, 93.55, 97.94),
    (300, 262, 83.09, 90.63),
    (299, 283, 91.49, 96.68),
    (286, 286, 98.67, 100.00),
    (300, 300, 98.74, 100.00),
]


@pytest.mark.parametrize(("valid", "successes", "low", "high"), TABLE_1)
def test_wilson_matches_the_papers_table_1(valid, successes, low, high):
    assert [round(100 * bound, 2) for bound in wilson(successes, valid)] == [low, high]
