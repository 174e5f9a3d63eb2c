"""The bounds that a pass rests on. They hold however often a user adds images and looks again.

Each inverts a test martingale, so by Ville's inequality it is ever exceeded with probability `GATE_ERROR_RATE` at most.
"""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import Protocol

import numpy as np

from audit.results.statistics import Rate

GATE_ERROR_RATE = 0.025
"""One-sided, as for each end of a 95% interval."""

_BET_FRACTIONS = 1 - ((np.arange(32) + 0.5) / 32) ** 4
"""The mixture's bets, as fractions of the largest one. Most are large, which suits a true rate far under the limit."""


class Gate(Protocol):
    def compute_rate_bound(self, rate: Rate) -> float:
        """Return the upper bound of `rate`."""

    def compute_change_bound(self, rises: Rate, falls: Rate) -> float:
        """Return the upper bound of `rises` less `falls`, which are rates over the same pairs."""

    def get_critical_value(self, sample_size: int) -> float:
        """Return the distance of a mean's bound, in standard errors."""


class SequentialGate:
    def compute_rate_bound(self, rate: Rate) -> float:
        return max(_compute_mean_bound(max(rate.fractions), 0, rate.size), rate.high)

    def compute_change_bound(self, rises: Rate, falls: Rate) -> float:
        weightings = zip(rises.fractions, falls.fractions, strict=True)
        return max(_compute_mean_bound(rise, fall, rises.size) for rise, fall in weightings)

    def get_critical_value(self, sample_size: int) -> float:
        # The t-test's Bayes factor, with a standard normal prior on the effect size, reaches 1 / alpha here.
        alpha = 2 * GATE_ERROR_RATE
        explained = (1 - (alpha**2 / (sample_size + 1)) ** (1 / sample_size)) * (sample_size + 1) / sample_size
        return math.sqrt((sample_size - 1) * explained / (1 - explained)) if explained < 1 else math.inf


@lru_cache(maxsize=4096)
def _compute_mean_bound(rise_fraction: float, fall_fraction: float, trial_count: float) -> float:
    """Return the upper bound of the mean of `trial_count` outcomes, of which these fractions are +1 and -1.

    The others are 0. The logarithm is concave, so the bound also holds where a scene's outcome lies in between.
    """
    from scipy.optimize import brentq

    fractions = np.array([rise_fraction, 1 - rise_fraction - fall_fraction, fall_fraction])

    def compute_log_evidence(mean: float) -> float:
        gains = np.log1p(np.outer(_BET_FRACTIONS / (1 - mean), mean - np.array([1, 0, -1])))
        log_wealth = np.logaddexp.reduce(trial_count * gains @ fractions) - math.log(len(_BET_FRACTIONS))
        return float(log_wealth) + math.log(GATE_ERROR_RATE)

    observed, highest = rise_fraction - fall_fraction, 1 - 1e-9
    if observed >= highest or compute_log_evidence(highest) <= 0:
        return 1.0
    return float(brentq(compute_log_evidence, observed, highest))


def count_scenes_needed(limit: float) -> int:
    """Return the fewest scenes whose bound is within `limit` if none is fooled, or none newly."""
    sizes = range(2 * count_trials_needed(limit) + 2)
    return bisect_left(sizes, True, key=lambda size: _compute_mean_bound(0, 0, size) <= limit)


def compute_zero_count_bound(trial_count: int) -> float:
    """Return the upper bound of the rate of an event that none of `trial_count` trials showed."""
    return 1 - GATE_ERROR_RATE ** (1 / trial_count) if trial_count else 1.0


def count_trials_needed(limit: float) -> int:
    """Return the fewest trials for which `compute_zero_count_bound` is within `limit`."""
    return math.ceil(math.log(GATE_ERROR_RATE) / math.log1p(-limit))
