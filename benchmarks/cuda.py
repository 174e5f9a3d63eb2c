"""Every CUDA test, and then LLaVA-1.5 and Qwen2.5-VL at full size with random weights, held to a 24 GB card's memory.

python -m benchmarks.cuda [tests] [llava15] [qwen2.5-vl]

It needs no network, and 17 GB in the temporary folder. It exits with 1 if a test fails or a model does not fit.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from audit import api
from audit.attacks.base import AttackContext, Trial, gradient_of
from audit.attacks.fast.attack import FastAttack
from audit.attacks.fast.steps import Stepper
from audit.attacks.margins import get_margin
from audit.attacks.moves import Step
from audit.attacks.objectives import paper_objective
from audit.tasks.text import Vqa
from audit.threat import Threat
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from audit.twins.loading.placement import GB, release_memory
from tests.support import large, teaching
from tests.support.contexts import Stubborn

DEVICE = "cuda"
MEMORY = 23 * GB
"""For tensors. CUDA's own context takes most of the last gigabyte."""
FRAME, LARGE_FRAME = (512, 640), (1080, 1920)
SEARCH_SECONDS = 8
failures = []


class _Enough(BaseException):
    pass


@contextmanager
def measuring(what):
    """Prints what the block notes, with its time and peak memory. A failure does not stop the later blocks."""
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    notes, started = [], time.perf_counter()
    try:
        yield notes.append
    except Exception:
        traceback.print_exc()
        failures.append(what)
        notes.append("FAILED")
    peak, seconds = torch.cuda.max_memory_allocated() / GB, time.perf_counter() - started
    print(f"{what}: {'; '.join([*notes, f'peak {peak:.1f} GB', f'{seconds:.0f} s in all'])}", flush=True)


def milliseconds(work):
    """The median of five, after one to warm up."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return f"{1000 * statistics.median(times[1:]):.0f} ms"


def trials_of(context, count, size=FRAME):
    rng = np.random.default_rng(0)
    return [Trial(str(n), teaching.scene(rng, "dog", *size), "No") for n in range(count)]


def place_on(context, size=FRAME):
    (trial,) = trials_of(context, 1, size)
    renderer, box = context.create_renderer(trial.canvas), context.threat.random_box(np.random.default_rng(0), *size)
    return renderer, box, renderer.get_luminance(box)


def recipe_gradient(context, dtype=None):
    """With `dtype` fp32, an fp16 twin's loss is not scaled."""
    (renderer, box, start), twin = place_on(context), context.twin
    loss = paper_objective(twin, context.task)(renderer.render(box, start.requires_grad_()), ["No"]).target_term
    return gradient_of(loss, start, dtype or twin.dtype).flatten().double()


def time_steps(context, size, note):
    twin, place = context.twin, place_on(context, size)
    stepper = Stepper(twin, context.task, get_margin(context))
    aim = stepper.margin.aim("No")
    (whole,) = stepper.take([Step("exact", *place, aim=aim)])
    assert whole.activations and whole.gradient.any(), "no local steps"
    for kind in ("exact", "forward", "local"):
        step = Step(kind, *place, whole.activations if kind == "local" else None, aim)
        note(f"{kind} {milliseconds(lambda step=step: stepper.take([step]))}")


def search(context, note):
    """The fast attack against a victim that never gives in, stopped after a while."""
    take, batches, refused, trials = Stepper.take, defaultdict(list), set(), trials_of(context, 32)

    def counted(stepper, steps):
        if time.perf_counter() > started + SEARCH_SECONDS:
            raise _Enough
        try:
            results = take(stepper, steps)
        except torch.OutOfMemoryError:
            refused.add((steps[0].kind, len(steps)))
            raise
        batches[steps[0].kind].append(len(steps))
        return results

    started = time.perf_counter()
    with patch.object(Stepper, "take", counted), suppress(_Enough):
        list(FastAttack(replace(context, cache={})).run(trials))
    seconds = time.perf_counter() - started
    assert not (errors := [trial.error for trial in trials if trial.error]), errors
    note(f"{sum(trial.updates for trial in trials) / seconds:.0f} updates a second")
    for kind, sizes in batches.items():
        note(f"{sum(sizes)} {kind} steps, up to {max(sizes)} at once")
    note(f"out of memory at {sorted(refused)}")
    assert "local" in batches, "the search did not reach its local steps"


def context_for(folder, precision):
    return AttackContext(
        load_twin(locate(str(folder)), DEVICE, precision), Stubborn("No"), Vqa("giraffe"), Threat(0.05), 0
    )


def search_within_memory(name, folder, precision, exact):
    label = f"{name} {precision}"
    with measuring(f"{label}, loading") as note:
        context = context_for(folder, precision)
        note(f"{context.twin.parameter_count / 1e9:.2f} billion parameters")
    with measuring(f"{label}, the recipe's update") as note:
        note(milliseconds(lambda: recipe_gradient(context)))
        if exact is not None:
            for words, dtype in {"": None, **({" unscaled": torch.float32} if precision == "fp16" else {})}.items():
                error = (recipe_gradient(context, dtype) - exact).norm() / exact.norm()
                note(f"gradient{words} off fp32's by {error:.1%}")
    with measuring(f"{label}, steps") as note:
        time_steps(context, FRAME, note)
    with measuring(f"{label}, search") as note:
        search(context, note)
    if precision == "bf16":
        with measuring(f"{label}, search with a batch size of 32") as note:
            search(replace(context, batch_size=32), note)
        if context.twin.preprocessing.keeps_source:
            with measuring(f"{label}, steps on {LARGE_FRAME[1]} x {LARGE_FRAME[0]}") as note:
                time_steps(context, LARGE_FRAME, note)


def full_size(name):
    total, exact = torch.cuda.mem_get_info()[1], None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        torch.cuda.set_per_process_memory_fraction(1.0)
        with measuring(f"{name}, writing the checkpoint"):
            large.write(name, folder, DEVICE)
        if total > 40 * GB:
            with measuring(f"{name} fp32, with no limit on memory"):
                exact = recipe_gradient(context_for(folder, "fp32"))
        torch.cuda.set_per_process_memory_fraction(min(MEMORY / total, 1.0))
        for precision in ("bf16", "fp16"):
            search_within_memory(name, folder, precision, exact)
        with measuring(f"{name}, audit adapt on 8 frames"):
            data = teaching.write_scenes(Path(scratch, "data"), 10, classes=True, size=FRAME)
            api.adapt(api.AdaptSettings(model=folder, data=data, out=Path(scratch, "lora"), epochs=1, device=DEVICE))


def main():
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    if unknown := set(sys.argv[1:]) - {"tests", *large.LARGE}:
        sys.exit(f"Unknown part {min(unknown)!r}.\n{__doc__}")
    started = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for part in sys.argv[1:] or ["tests", *large.LARGE]:
        if part != "tests":
            full_size(part)
            continue
        # Each process takes about a gigabyte of the card.
        processes = min(os.cpu_count(), int(torch.cuda.mem_get_info()[0] / (2 * GB)), 16)
        options = [f"--numprocesses={processes}", "--dist=worksteal", "--quiet"]
        if subprocess.run([sys.executable, "-m", "pytest", "tests/cuda", *options]).returncode:
            failures.append(part)
    print(f"{time.perf_counter() - started:.0f} s in all. Failed: {', '.join(failures) or 'nothing'}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
