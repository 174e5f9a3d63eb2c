"""Which searches ended so near success that a somewhat stronger one would probably get there."""

NEAR_MARGIN = 0.1
"""In probability: a classifier's wanted answer ended within this of the answer to beat."""
NEAR_LOG_MARGIN = 0.5
"""In nats: the twin ended within this of being fooled."""
NEAR_FRACTION = 1 / 3
"""Or what was left is at most this fraction of the clean frame's distance from being fooled."""


def is_near_miss(margin: float | None, clean_log_margin: float | None, best_log_margin: float | None) -> bool:
    """`margin` is the victim's on the best patch, and the log margins are the twin's. None is not measured."""
    if margin is not None and margin > -NEAR_MARGIN:
        return True
    return best_log_margin is not None and best_log_margin > min(
        -NEAR_LOG_MARGIN, NEAR_FRACTION * (clean_log_margin or 0)
    )
