"""The smallest patches of a run that shrank them."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from audit.results.gates import Gate
from audit.results.records import AreaChange, RunInfo, Sample
from audit.results.statistics import SIGNIFICANCE, Rate, Scenes, mean_change
from audit.threat import AREA_STEP, Threat


def rate_at(area: float, valid: Sequence[Sample], scenes: Scenes) -> Rate:
    """The ASR of patches up to this area."""
    return scenes.rate({sample.source: (known_area(sample) or math.inf) <= area for sample in valid})


def known_area(sample: Sample) -> float | None:
    """The least area that is known to fool the image."""
    return sample.smallest_area or sample.area if sample.status == "success" else None


def areas_of(samples: Iterable[Sample]) -> list[float]:
    return sorted({area for sample in samples if (area := known_area(sample))})


def median_area(valid: Sequence[Sample], scenes: Scenes) -> float | None:
    """None if less than half of the scenes were fooled at all."""
    areas = areas_of(valid)
    at = bisect_left(areas, True, key=lambda area: rate_at(area, valid, scenes).share >= 0.5)
    return areas[at] if at < len(areas) else None


def log_area(area: float | None, threat: Threat) -> float:
    """An image that resisted counts as fooled one step above the audit's area."""
    return math.log(area or threat.area * AREA_STEP)


def log_least_area(info: RunInfo) -> float:
    """Of one pixel."""
    return -math.log(math.prod(info.model.preprocessing.size))


def is_area_in_doubt(info: RunInfo, sample: Sample) -> bool:
    """Whether a far smaller patch may work than the record shows, because the search broke off or never ran."""
    return bool(sample.doubt or info.clean_error(sample) or (sample.status == "success" and not sample.smallest_area))


def area_change(
    new: Sequence[float], at_worst: Sequence[float], old: Sequence[float] | None, gate: Gate
) -> AreaChange | None:
    """From each scene's `log_area`, or without `old` from its change. `at_worst` is `new` with the doubts."""
    if not new or old == []:
        return None
    found, worst = (mean_change(values, old, 2 * math.log(AREA_STEP)) for values in (new, at_worst))
    return AreaChange(
        ratio=math.exp(found.change),
        low=math.exp(found.low),
        high=math.exp(found.high),
        gate_low=math.exp(
            min(
                each.change - gate.get_critical_value(each.sample_size) * each.standard_error for each in (found, worst)
            )
        ),
        p_value=found.p_value,
        fell=found.change < 0 and found.p_value < SIGNIFICANCE,
    )
