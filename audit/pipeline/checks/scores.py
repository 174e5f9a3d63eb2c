"""Whether a classifier that is read by its top class, for want of any statement, seems to have sigmoid scores."""

from collections.abc import Sequence

import numpy as np

from audit.results.records import Check
from audit.tasks.base import Query
from audit.twins.base import Twin
from audit.twins.classifiers import FixedLabelClassifier

LEAST_MEAN_LOGIT = -1.0
"""Training with a softmax leaves the mean logit near zero. With sigmoids it sinks, because most labels are absent."""


def undeclared_sigmoid(twin: Twin, canvases: Sequence[np.ndarray]) -> list[Check]:
    """A check that withholds a pass, or none. A target can pass a threshold without ever coming first."""
    if not isinstance(twin, FixedLabelClassifier) or twin.threshold or twin.checkpoint.head.scores:
        return []
    # Some ImageNet recipes train with sigmoids, but that task is always read by its top class.
    if twin.labels[0].startswith("tench"):
        return []
    mean = float(np.array(twin.ask(np.stack(canvases), Query())).mean())
    if mean >= LEAST_MEAN_LOGIT:
        return []
    detail = (
        f"The model's mean logit is {mean:.1f}, as after training with sigmoids, and its config does not say how it is"
        " read. Give --threshold if you deploy sigmoid scores, or --scores softmax if you take the top class."
    )
    return [Check(name="scores", outcome="untestable", detail=detail)]
