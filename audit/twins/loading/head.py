"""What the settings files say of a classifier's head: its labels, and how its logits are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from audit.config.settings import ModelSettings
from audit.errors import InputError
from audit.results.training import Training
from audit.tasks.classification import DEFAULT_THRESHOLD
from audit.twins.loading.adapter_folder import CONFIG
from audit.twins.loading.sources import Source

_BY_PROBLEM_TYPE: dict[object, Literal["softmax", "sigmoid", "regression"]] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "regression",
}


@dataclass(frozen=True)
class Head:
    """Each field is None where nothing says more than the base's config."""

    names: Sequence[str] | None = None
    scores: Literal["softmax", "sigmoid", "regression"] | None = None
    threshold: float | None = None

    def overridden_by(self, settings: ModelSettings) -> Head:
        scores = "sigmoid" if settings.threshold else settings.scores or self.scores
        return replace(self, names=settings.head_labels or self.names, scores=scores, threshold=settings.threshold)

    def threshold_for(self, classes: int, model: str) -> float | None:
        """The sigmoid score at which a class is reported, or None if the top one of a softmax is."""
        if self.scores == "regression":
            raise InputError(
                f"The config of {model} says that it is a regression. If its outputs are logits, give --threshold."
            )
        if classes == 1 and self.scores == "softmax":
            raise InputError(f"{model} has a single logit, whose softmax is always 1. Give --threshold.")
        return self.threshold or DEFAULT_THRESHOLD if classes == 1 or self.scores == "sigmoid" else None


def read_head(base: Mapping[str, Any], adapter: Source | None, training: Training | None) -> Head:
    """A config.json beside the adapter, as a trainer saves it, goes before the base's."""
    if training and training.new_head:
        return Head(scores="softmax")
    own, scores = adapter.read_json("config.json") if adapter else {}, _BY_PROBLEM_TYPE.get(base.get("problem_type"))
    if scores == "softmax" and adapter and adapter.read_json(CONFIG).get("modules_to_save"):
        # That was said of the head which the adapter has replaced.
        scores = None
    names = _labels(own)
    return Head(names if names != _labels(base) else None, _BY_PROBLEM_TYPE.get(own.get("problem_type"), scores))


def _labels(config: Mapping[str, Any]) -> list[str] | None:
    by_index = config.get("id2label") or {}
    return [by_index[index] for index in sorted(by_index, key=int)] or config.get("label_names")
