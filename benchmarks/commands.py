"""Every command and its API call, on a small and a ten times larger input, with peak memory.

    python -m benchmarks.commands IMAGES [STEP...]

IMAGES is a folder of photos or frames, from which distinct crops are cut. The model is a published ViT-tiny, so that
little of the tool's own time is hidden. An API call is timed in a process that has already imported its libraries.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from audit import api
from audit.data.listing import list_folder
from audit.results.store import RunFolder
from benchmarks.large_export import peak_memory
from tests.support.thermal_files import write_video

MODEL, TARGET = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "goldfish"
SIZES = (30, 300)
STUDY = f"""
target = "{TARGET}"
[models.vit]
model = "{MODEL}"
[[matrix]]
attacks = ["infrapatch-fast", "random-gray"]
areas = [0.05, 0.1]
"""


def write_crops(source, folder, count):
    """In two class folders, for `adapt`, and again without them."""
    rng, entries = np.random.default_rng(0), list_folder(source)
    for number in range(count):
        image = Image.open(entries[number % len(entries)].path)
        left, top = (int(rng.integers(side // 4)) for side in image.size)
        path = folder / "classes" / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.crop((left, top, left + 3 * image.width // 4, top + 3 * image.height // 4)).save(path, quality=92)
        (folder / "flat").mkdir(exist_ok=True)
        (folder / "flat" / path.name).hardlink_to(path)


def commonest_label(folder):
    """A target that there is to hide."""
    settings = api.Settings(
        model=MODEL, target=TARGET, data=folder / "flat", limit=20, attack="center-gray", out=folder / "labels"
    )
    samples = RunFolder(api.run(settings).folder).read_samples().values()
    return statistics.mode(sample.clean_output for sample in samples)


def steps(folder, size, endpoint, seen):
    """For each step: its positional arguments, its options, and its API call."""
    run, data = folder / f"run-{size}-cli", {"data": folder / "flat", "limit": size}
    audit = {"model": MODEL, "target": TARGET} | data
    training = {"model": MODEL, "data": folder / "classes", "limit": size, "new_head": True, "epochs": 1}
    tenth = {"limit": size // 10}
    variants = {
        "hide": tenth | {"goal": "hide", "target": seen},
        "universal": {"universal": True},
        "robust": tenth | {"robust": True},
        "shrink": {"shrink": True, "limit": size // 30},
        "guard": tenth | {"consistency": 0.05},
        "video": {"data": folder / "video.mkv", "every": 0.1},
    }
    return {
        "models": ([], {}, lambda: api.models()),
        "check": ([], {"model": MODEL, "target": TARGET}, lambda **o: api.check(api.Settings.load(**o))),
        "export": ([], {"model": MODEL}, lambda out, **o: api.export(api.ModelSettings.load(**o), out)),
        "translate": (
            [],
            data | {"method": "approximation"},
            lambda **o: api.translate(api.TranslateSettings.load(**o)),
        ),
        "adapt": ([], training, lambda **o: api.adapt(api.AdaptSettings.load(**o))),
        "run": ([], audit, lambda **o: api.run(api.Settings.load(**o))),
        **{
            f"run {name}": ([], audit | options, lambda **o: api.run(api.Settings.load(**o)))
            for name, options in variants.items()
        },
        "check data": ([], data, api.check_data),
        "report": ([run], {}, lambda run, out: api.report([run], out)),
        "compare": ([run, run], {}, api.compare),
        "verify": ([run], {}, api.verify),
        "replay": ([run], {"endpoint": endpoint}, api.replay),
        "study": (
            [folder / "study.toml"],
            data | {"limit": size // 10},
            lambda f, **o: api.study(api.Study.load(f, **o)),
        ),
    }


def measure(name, arguments, options, call, out):
    def options_for(side):
        return options | ({} if name in ("models", "check", "verify") else {"out": Path(f"{out}-{side}")})

    flags = [f"--{k.replace('_', '-')}" + f"={v}" * (v is not True) for k, v in options_for("cli").items()]
    started = time.perf_counter()
    peak, _ = peak_memory(
        [sys.executable, "-m", "audit", name.split()[0], *map(str, arguments), *flags], accepted=(0, 4)
    )
    between = time.perf_counter()
    call(*arguments, **options_for("api"))
    return f"{between - started:.1f} s, {peak / 1e6:,.0f} MB; API {time.perf_counter() - between:.1f} s"


def main(source, *only):
    with tempfile.TemporaryDirectory() as scratch, api.serve(api.ModelSettings(model=MODEL)) as server:
        folder = Path(scratch)
        write_crops(Path(source), folder, max(SIZES))
        (folder / "study.toml").write_text(STUDY)
        frames = (np.asarray(Image.open(path).convert("L").resize((480, 384))) for path in (folder / "flat").iterdir())
        write_video(folder / "video.mkv", frames)
        seen = commonest_label(folder)
        for size in SIZES:
            for name, step in steps(folder, size, server.grpc_url, seen).items():
                if name in (only or [name]) and (size == SIZES[0] or name not in ("models", "check", "export")):
                    print(f"{name}, {size}: {measure(name, *step, folder / f'{name}-{size}')}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
