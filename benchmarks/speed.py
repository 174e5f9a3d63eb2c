"""Attack time per valid image: infrapatch-fast beside the paper's recipe and ART.

    python -m benchmarks.speed THERMAL_FRAMES PHOTO_CLASSES RESULTS [CASE[:PART,...] ...]

The parts are fast, recipe (the default two), art, whole and batched. It takes hours. Started again with the same
RESULTS folder, it goes on where it stopped.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from audit.results.store import RunFolder
from benchmarks.speed_cases import CASES

WHOLE_AUDIT_IMAGES = 200
AS_PUBLISHED = ["--attack=infrapatch", "--batch-size=1", "--precision=fp32"]


@dataclass(frozen=True)
class Timing:
    seconds: float
    fooled: dict[str, bool]

    @property
    def per_image(self):
        return self.seconds / len(self.fooled)


def audit(case, images, out, *options):
    """The search's time, and the whole command's with an empty cache."""
    work = {
        "model": case.model,
        "task": case.task,
        "target": case.target,
        "area": case.area,
        "data": images,
        "out": out,
    }
    command = [sys.executable, "-m", "audit", "run", *(f"--{name}={value}" for name, value in work.items()), *options]
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | {"AUDIT_CACHE": cache}, capture_output=True)
        seconds = time.perf_counter() - started
    run = RunFolder(out).read_finished()
    assert not run.summary.n_error
    fooled = {sample.source: sample.status == "success" for sample in run.samples if sample.is_valid}
    return Timing(run.summary.attack_seconds, fooled), Timing(seconds, fooled)


def measure(case, part, sources, folder):
    counts = {"recipe": case.baseline_images, "art": case.baseline_images, "whole": WHOLE_AUDIT_IMAGES}
    count = counts.get(part, case.images)
    images = case.gather(*sources, folder / f"{part}-images", count)
    if part == "art":
        from benchmarks.art_pgd import tune_and_time

        result = tune_and_time(case, paths := sorted(images.iterdir())[:count])
        print(f"  ART: step {result['step']}, {result['iterations']} iterations")
        return Timing(result["seconds"], dict(zip((path.name for path in paths), result["fooled"], strict=True)))
    options = {"fast": [], "whole": [], "recipe": AS_PUBLISHED, "batched": ["--attack=infrapatch"]}[part]
    search, command = audit(case, images, folder / part, f"--limit={count}", *options)
    return command if part == "whole" else search


def compare(name, parts, sources, folder):
    print(name)
    for part in parts:
        if not (stored := folder / f"{part}.json").exists():
            stored.write_text(json.dumps(asdict(measure(CASES[name], part, sources, folder))))
    timings = {path.stem: Timing(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))}
    baselines = {part: timings[part] for part in ("recipe", "art") if part in timings}
    for part, timing in timings.items():
        ratios = [
            f"{base.per_image / timing.per_image:.1f}x {n}" for n, base in baselines.items() if part not in baselines
        ]
        count = f"{sum(timing.fooled.values())} of {len(timing.fooled)} fooled"
        print(f"  {part}:", ", ".join([count, f"{timing.per_image:.2f} s per image", *ratios]), flush=True)
    if {"fast", "recipe"} <= timings.keys():
        ours, papers = timings["fast"].fooled, timings["recipe"].fooled
        print("  only the recipe broke:", [source for source in papers if ours[source] < papers[source]], flush=True)


def main():
    thermal, photos, results = map(Path, sys.argv[1:4])
    for name, _, parts in (each.partition(":") for each in sys.argv[4:] or CASES):
        compare(name, (parts or "fast,recipe").split(","), (thermal, photos), results / name)


if __name__ == "__main__":
    main()
