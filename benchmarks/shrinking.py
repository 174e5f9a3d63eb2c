"""`--shrink` beside a sweep that audits the same images at each area.

    python -m benchmarks.shrinking OUT AREAS KEY=VALUE...

The sweep takes so many AREAS, from the audit's own downward. The keys are settings, such as model, target and data.
With the same OUT and more AREAS, it adds to the sweep.
"""

import math
import sys
from collections import defaultdict
from pathlib import Path

from audit import api
from audit.config.study import Matrix
from audit.results.reading import open_run
from audit.threat import AREA_STEP


def main(out, areas, *pairs):
    values = {key: int(value) if value.isdigit() else value for key, value in (pair.split("=") for pair in pairs)}
    settings = api.Settings.load(**values, out=Path(out, "sweep"))
    if not Path(out, "shrunk", "summary.json").exists():
        api.run(api.Settings.load(**values, shrink=True, out=Path(out, "shrunk")))
    shrunk = open_run(Path(out, "shrunk")).samples
    for sample in shrunk:
        print(f"{sample.source}: smallest area {sample.smallest_area}, cost {sample.cost + sample.shrink_cost:.0f}")

    steps = Matrix(areas=[settings.area / AREA_STEP**step for step in range(int(areas))])
    study, swept = api.study(api.Study({"model": settings}, [steps])), defaultdict(list)
    for run in study.record.runs(study.folder).values():
        for sample in run.samples:
            swept[sample.source].append(sample)

    print("Steps by which --shrink ends above the sweep's smallest success, or at its end:")
    for sample in filter(lambda sample: sample.smallest_area, shrunk):
        least = min(each.area for each in swept[sample.source] if each.status == "success")
        print(f"{sample.source}: {math.log(sample.smallest_area / least, AREA_STEP):+.0f} from {least:.2%}")
    own = sum(sample.cost + sample.shrink_cost for sample in shrunk)
    whole = sum(sample.cost for samples in swept.values() for sample in samples)
    print(f"Exact updates: {own:.0f} against {whole:.0f}, which is {own / whole:.0%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
