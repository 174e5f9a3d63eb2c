"""How long an audit will take, from the times that the self-checks measured."""

from audit.pipeline.jobs import Preflight
from audit.pipeline.plan import Plan
from audit.pipeline.reading import SAMPLED_IMAGES
from audit.results.skips import MIN_CHALLENGE_REQUESTS
from audit.text import duration

WORTH_SAYING = 60
"""Seconds."""

PASSES_TO_CERTIFY, PASSES_TO_SAMPLE = 13, 4
PASSES_TO_CHALLENGE = 12
"""For one request alone and one in a batch."""
WARM_START, ROBUST_START, UNIVERSAL, SHRINKING = 15, 120, (80, 500), 200
"""In exact updates."""


def estimate(plan: Plan, preflight: Preflight, images: int) -> str | None:
    """A sentence on the time for so many images, or None if even the longest would be short."""
    update, query, settings = preflight.update_seconds, preflight.query_seconds, plan.settings
    easy, hard = plan.attack.work
    start = (ROBUST_START if settings.robust else WARM_START) * plan.attack.has_warm_start
    # The clean and the patched image, which a server is sent twice.
    queries = (4 if settings.endpoint else 2) + PASSES_TO_SAMPLE * min(SAMPLED_IMAGES / max(images, 1), 1)
    if settings.universal:
        least, most = (cost * update + images * queries * query for cost in UNIVERSAL)
        cases = "if a patch soon takes hold", "if none does"
    else:
        # Before a pass, the recipe follows.
        hard *= 2 if (settings.max_asr or settings.baseline) and plan.attack.tunes_twin else 1
        each = [(easy + SHRINKING * settings.shrink) * update + queries * query, hard * update + query]
        cases = "if the model is easily fooled", "if every image resists"
        if preflight.guard:
            each = [PASSES_TO_CERTIFY * query, each[1] * (1 + preflight.guard.rule.masks**2)]
            cases = "if every image is certified", "if none is, and all resist"
        challenges = PASSES_TO_CHALLENGE * MIN_CHALLENGE_REQUESTS * query * bool(preflight.guard and settings.endpoint)
        least, most = (start * update + challenges + seconds * images / (settings.workers or 1) for seconds in each)
    if (most := max(least, most)) < WORTH_SAYING:
        return None
    return f"This will take about {duration(least)} {cases[0]}, and up to {duration(most)} {cases[1]}."
