"""How often the gates decide wrongly, by simulation through the product's own summary and verdict.

python -m benchmarks.gates [rates] [looks] [others]
"""

import sys
from collections import Counter

import numpy as np

from tests.support.synthetic import simulate_extension, simulated_shrinking, simulated_unpaired, simulated_verdict

DRAWS = 4000
AT_LIMIT, UNEVEN = {"max_asr": 0.1, "rate": 0.1}, (20, *[1] * 9)
PASSES = ("PASS", "NO_REGRESSION")


def rates(draws, scenes, simulate=simulated_verdict, **truth):
    rng = np.random.default_rng(0)
    verdicts = Counter(simulate(rng, scenes, **truth) for _ in range(draws))
    return sum(verdicts[name] for name in PASSES) / draws, verdicts["FAIL"] / draws


def main():
    cases = {
        "true ASR at the limit of 10%": AT_LIMIT,
        "true ASR 2%, limit 10%": {"max_asr": 0.1, "rate": 0.02},
        "true ASR 20%, limit 10%": {"max_asr": 0.1, "rate": 0.2},
        "true ASR at the limit; each scene repeated 5 times": AT_LIMIT | {"repeats": (5,)},
        "true ASR at the limit; a tenth of the scenes repeated 20 times": AT_LIMIT | {"repeats": UNEVEN},
        "true ASR 2%; the same repeats": {"max_asr": 0.1, "rate": 0.02, "repeats": UNEVEN},
        "true ASR at the limit; half of the breakable files are unusable": AT_LIMIT | {"untested": "unreadable"},
        "true ASR at the limit; half of the breakable scenes are false alarms": AT_LIMIT | {"untested": "alarm"},
        "no change; 5% flip each way, and 2% in validity": {"rise": 0.05, "fall": 0.05, "validity_flip": 0.02},
        "true rise at the limit of 5 points": {"rise": 0.05, "fall": 0.0},
        "true rise at the limit; 5% flip back": {"rise": 0.1, "fall": 0.05},
        "true rise at the limit, all on images that were invalid": {"rise_in_invalid": 0.05},
        "true rise of 15 points": {"rise": 0.17, "fall": 0.02},
    }
    shrinking, unpaired = {"simulate": simulated_shrinking}, {"simulate": simulated_unpaired}
    others = {
        "smallest patches unchanged": shrinking | {"ratio": 1},
        "smallest patches unchanged, with twice the search's noise": shrinking | {"ratio": 1, "noise": 1},
        "smallest patches at the limit of 71%": shrinking | {"ratio": 0.5**0.5},
        "smallest patches halved": shrinking | {"ratio": 0.5},
        "unpaired, ASR 0% in both": unpaired | {"old_rate": 0, "new_rate": 0},
        "unpaired, ASR 10% in both": unpaired | {"old_rate": 0.1, "new_rate": 0.1},
        "unpaired, rise at the limit, from 0%": unpaired | {"old_rate": 0, "new_rate": 0.05},
        "unpaired, rise at the limit, from 10%": unpaired | {"old_rate": 0.1, "new_rate": 0.15},
        "unpaired, rise from 10% to 30%": unpaired | {"old_rate": 0.1, "new_rate": 0.3},
        "unpaired, smallest patches unchanged": shrinking | {"ratio": 1, "paired": False},
        "unpaired, smallest patches at the limit": shrinking | {"ratio": 0.5**0.5, "paired": False},
    }
    extended = {"simulate": simulate_extension}
    looks = {
        "extended until it passes; true ASR at the limit of 10%": extended | AT_LIMIT,
        "extended until it passes; true ASR 2%, limit 10%": extended | {"max_asr": 0.1, "rate": 0.02},
        "extended until it passes; true rise at the limit of 5 points": extended | {"rate": 0.05},
    }
    tables = {
        "rates": (cases, DRAWS, (40, 100, 300)),
        "looks": (looks, DRAWS, (40, 100, 300)),
        "others": (others, DRAWS // 4, (15, 35, 100)),
    }
    for table, draws, sizes in (tables[name] for name in sys.argv[1:] or tables):
        for name, truth in table.items():
            cells = ("{:.1%} / {:.1%}".format(*rates(draws, scenes, **truth)) for scenes in sizes)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
