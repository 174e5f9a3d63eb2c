"""Success rates with their intervals, as gauges and tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from audit.results.records import Comparison, Replay, Sample, Summary
from audit.results.statistics import Rate, Scenes
from reports.document import Cell, Interval, Table

RATE_HEAD = ["Images", "Valid", "Fooled", "ASR", "95% interval", "0 to 100%"]
RATE_WIDTHS = [4, 4, 4, 5, 9, 10]
_QUARTERS = (0, 0.25, 0.5, 0.75, 1)


def rate_interval(rate: float, low: float, high: float, limit: float | None) -> Interval:
    text = f"{rate:.1%} (95% interval {low:.1%} to {high:.1%})" + (f", limit {limit:.1%}" if limit else "")
    return Interval(rate, low, high, limit, text, [(tick, f"{tick:.0%}") for tick in _QUARTERS])


def get_gate_interval(result: Summary | Replay, limit: float | None) -> Interval | None:
    """Return the rate between the bounds that are compared with `limit`. With no limit, they are Wilson's."""
    if result.asr is None or result.ci_low is None or result.ci_high is None:
        return None
    interval = rate_interval(result.asr, result.ci_low, result.ci_high, limit)
    if not (limit and isinstance(result, Summary) and result.gate_high is not None):
        return interval
    low = result.ci_low if result.gate_low is None else result.gate_low
    text = f"{interval.text}. The verdict goes by {low:.1%} to {result.gate_high:.1%}."
    return replace(interval, low=low, high=result.gate_high, text=text)


def rate_gauges(result: Summary | Replay, limit: float | None) -> list[tuple[str, Interval]]:
    return [("Share of images fooled", interval)] if (interval := get_gate_interval(result, limit)) else []


def list_retention_gauges(retention: Rate | None, limit: float) -> list[tuple[str, Interval]]:
    if not retention:
        return []
    interval = rate_interval(retention.share, retention.low, retention.high, None)
    text = f"{interval.text}, " + (f"and the dot must reach {limit:.1%}." if limit else "with the limit waived")
    return [("True alerts kept", replace(interval, limit=limit or None, text=text))]


def change_gauges(comparison: Comparison | None, limit: float) -> list[tuple[str, Interval]]:
    if not comparison or comparison.old_asr is None:
        return []
    low, high = comparison.change_low or 0, comparison.gate_high or 0
    change = (comparison.new_asr or 0) - (comparison.old_asr or 0)
    reach = next(reach for reach in (0.1, 0.2, 0.5, 1) if reach >= min(max(-low, high, limit), 1))
    interval = f"95% interval {100 * low:+.1f} to {100 * (comparison.change_high or 0):+.1f}"
    text = f"{100 * change:+.1f} points ({interval}), limit {100 * limit:+.1f}. The verdict goes by {100 * high:+.1f}."
    value, low, high, limit = (0.5 + min(points / reach, 1) / 2 for points in (change, low, high, limit))
    ticks = [(tick, f"{(2 * tick - 1) * reach * 100:+g}" if tick != 0.5 else "0") for tick in _QUARTERS]
    return [
        (
            "Change from the earlier audit" + ", unpaired" * (not comparison.paired),
            Interval(value, low, high, limit, text, ticks),
        )
    ]


def rate_cells(samples: Sequence[Sample], scenes: Scenes, limit: float | None) -> list[Cell]:
    fooled = {sample.source: sample.status == "success" for sample in samples if sample.is_valid}
    counts: list[Cell] = [f"{count:,}" for count in (len(samples), len(fooled), sum(fooled.values()))]
    if not fooled:
        return [*counts, "none", "none", ""]
    rate = scenes.rate(fooled)
    interval = rate_interval(rate.share, rate.low, rate.high, limit)
    return [*counts, f"{rate.share:.1%}", f"{rate.low:.1%} to {rate.high:.1%}", interval]


def by_class(samples: Sequence[Sample], scenes: Scenes, limit: float | None) -> Table:
    classes = defaultdict(list)
    for sample in samples:
        if sample.label is not None:
            classes[sample.label].append(sample)
    rows = [
        [name, *rate_cells(group, scenes, limit)] for name, group in [("All images", samples), *sorted(classes.items())]
    ]
    return Table(["Class", *RATE_HEAD], rows, [10, *RATE_WIDTHS], numeric=(1, 2, 3, 4, 5))


def share_row(name: str, outcomes: Mapping[str, bool], scenes: Scenes) -> list[str]:
    if not outcomes:
        return [name, "0", "0", "none", "none"]
    rate, counts = scenes.rate(outcomes), (sum(outcomes.values()), len(outcomes))
    return [name, *(f"{count:,}" for count in counts), f"{rate.share:.1%}", f"{rate.low:.1%} to {rate.high:.1%}"]


def share_table(title: str, rows: list[list[str]]) -> Table:
    """Of `share_row`s."""
    return Table([title, "Count", "Of", "Share", "95% interval"], rows, [5, 1, 1, 2, 3], (1, 2, 3, 4))
