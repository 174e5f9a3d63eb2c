"""Two-sided 95% intervals and tests. scipy is imported late, because `audit --help` has no use for it."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

SIGNIFICANCE = 0.05
_Z = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)


def design_effect(groups: Iterable[Hashable | None]) -> float:
    """How many images are worth one independent image, if those of a group always share their fate."""
    sizes = Counter(object() if group is None else group for group in groups).values()
    return sum(size**2 for size in sizes) / sum(sizes) if sizes else 1.0


@dataclass(frozen=True)
class Rate:
    share: float
    size: float
    """The independent trials that it rests on."""
    view_fraction: float | None = None
    """The same with equal weight for each distinct view, of which a changing recording has many."""

    @property
    def fractions(self) -> tuple[float, float]:
        """By scene and by view. A gate has to hold for both."""
        return self.share, self.share if self.view_fraction is None else self.view_fraction

    @property
    def low(self) -> float:
        return wilson(self.share * self.size, self.size)[0]

    @property
    def high(self) -> float:
        return wilson(self.share * self.size, self.size)[1]


@dataclass(frozen=True)
class Scenes:
    """Counts the same evidence once. Images go by their sources, and one that is not in `shared` is its own scene."""

    shared: Mapping[str, str]
    views: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """As `shared`, for the images of a scene that nearly repeat one picture."""

    def of(self, source: str) -> str:
        return self.shared.get(source, source)

    def count(self, sources: Iterable[str]) -> int:
        return len(set(map(self.of, sources)))

    def means(self, values: Mapping[str, float]) -> list[float]:
        """For each scene that has any of these images, the mean of their values."""
        by_scene = defaultdict(list)
        for source, value in values.items():
            by_scene[self.of(source)].append(value)
        return [*map(fmean, by_scene.values())]

    def rate(self, outcomes: Mapping[str, bool]) -> Rate:
        """Each scene is one trial, whose outcome is the share of its images. There must be at least one."""
        means = self.means(outcomes)
        return Rate(fmean(means), len(means), fmean(Scenes(self.views).means(outcomes)) if self.shared else None)


def wilson(successes: float, trials: float) -> tuple[float, float]:
    """The Wilson interval, as (low, high). Unlike scipy's, it takes the fractions that scenes give."""
    rate, weight = successes / trials, _Z**2 / trials
    centre, reach = rate + weight / 2, math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = (centre - reach) / (1 + weight), (centre + reach) / (1 + weight)
    return (low if successes else 0.0), (high if successes < trials else 1.0)


def mcnemar(rises: int, falls: int) -> float:
    """The two-sided p-value of the exact McNemar test."""
    from scipy.special import bdtr

    return min(2 * float(bdtr(min(rises, falls), rises + falls, 0.5)), 1.0) if rises + falls else 1.0


def paired_change(rises: Rate, falls: Rate) -> tuple[float, float]:
    """Tango's score interval for the difference of two shares of the same pairs: Wilson's idea, for paired outcomes."""
    return -_tango_high(falls.share, rises.share, rises.size), _tango_high(rises.share, falls.share, rises.size)


def _tango_high(rose: float, fell: float, pairs: float) -> float:
    from scipy.optimize import brentq

    def excess(change: float) -> float:
        linear = (2 - rose + fell) * change - rose - fell
        # The likeliest share of falls, if the change is this.
        falling = (math.sqrt(max(linear**2 + 8 * fell * change * (1 - change), 0)) - linear) / 4
        return change - (rose - fell) - _Z * math.sqrt(max(2 * falling + change * (1 - change), 0) / pairs)

    return 1.0 if rose == 1 else float(brentq(excess, rose - fell + 1e-12, 1))


def unpaired_change(old: Rate, new: Rate) -> tuple[float, float]:
    """Newcombe's interval for the rise from one share to another, over independent trials."""
    change = new.share - old.share
    down, up = (new.share - new.low, old.high - old.share), (new.high - new.share, old.share - old.low)
    return change - math.hypot(*down), change + math.hypot(*up)


def fisher(old: Rate, new: Rate) -> float:
    """The two-sided p-value of Fisher's exact test, as twice the smaller tail. Shares of scenes are rounded."""
    from scipy.stats import hypergeom

    before, after = (round(rate.share * rate.size) for rate in (old, new))
    chance = hypergeom(round(old.size + new.size), before + after, round(new.size))
    return min(2 * float(min(chance.cdf(after), chance.sf(after - 1))), 1.0)


class MeanChange(NamedTuple):
    change: float
    low: float
    high: float
    p_value: float
    standard_error: float
    sample_size: int


def mean_change(new: Sequence[float], old: Sequence[float] | None, least_spread: float) -> MeanChange:
    """Student's interval and test: of the mean of paired changes in `new`, or of its difference from that of `old`.

    Each sample's spread is taken as if it had two more values, `least_spread` either side of its mean. Otherwise a few
    equal values would look like certainty.
    """
    from scipy.special import stdtr

    samples = [new] if old is None else [new, old]
    change, freedom = fmean(new) - (fmean(old) if old else 0), min(map(len, samples))
    padded = ([*each, fmean(each) - least_spread, fmean(each) + least_spread] for each in samples)
    error = math.sqrt(sum(variance(each) / (len(each) - 2) for each in padded))
    reach, p_value = error * get_t_quantile(freedom), 2 * float(stdtr(freedom, -abs(change) / error))
    return MeanChange(change, change - reach, change + reach, p_value, error, freedom)


def get_t_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE / 2))
