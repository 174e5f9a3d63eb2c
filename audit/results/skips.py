"""The bound on how often a deployment skips its guard, and the number of requests that it takes."""

from audit.results.gates import compute_zero_count_bound, count_scenes_needed, count_trials_needed
from audit.results.records import RunInfo

MIN_CHALLENGE_REQUESTS = 60
"""Alone, and as many in batches. A server that skips a tenth of either kind goes unnoticed once in 500 audits."""
MIN_SKIP_FRACTION = 0.1
"""Of a gate's limit: the lowest bound that is sought, because the requests grow as its inverse."""


def compute_skip_bound(info: RunInfo) -> float | None:
    """Return the upper bound of the skip rate, for the kind of request that was tried least. None if not measured."""
    # An export in this process is a function of the pixels, and has no requests to treat differently.
    if not info.guard or info.victim.is_fixed:
        return 0.0
    if not (challenges := info.guard_challenges):
        return None
    counts = [count for count in (challenges.n_alone, challenges.n_in_batches) if count is not None]
    return max(map(compute_zero_count_bound, counts), default=0.0)


def count_challenge_requests(allowance: float | None, limit: float) -> int:
    """Return the requests of each kind that bring the bound within `allowance`, of a gate with this `limit`."""
    if allowance is None or allowance < MIN_SKIP_FRACTION * limit:
        return MIN_CHALLENGE_REQUESTS
    return max(count_trials_needed(min(allowance, 0.5)), MIN_CHALLENGE_REQUESTS)


def count_scenes_needed_with_skips(limit: float) -> int:
    """As `count_scenes_needed`, for a guarded server, whose skip rate takes a part of `limit`."""
    return count_scenes_needed((1 - MIN_SKIP_FRACTION) * limit)
