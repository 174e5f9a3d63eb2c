"""Time and size of the reports for 300 and 3,000 images, made by repeating a real run's images with one pixel changed.

python -m benchmarks.reports RUN
"""

import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from playwright.sync_api import sync_playwright

from audit.data.frames import read_frame
from audit.results.store import HTML, PDF, RunFolder
from audit.results.summary import summarise


def enlarged(run, count, path):
    folder, samples = RunFolder(shutil.copytree(run.folder.path, path)), []
    valid = [sample for sample in run.samples if sample.is_valid]
    frames = {png: read_frame(path / png) for s in valid for png in (s.clean_png, s.adversarial_png)}
    (path / "samples.jsonl").write_bytes(b"")
    for number, sample in zip(range(count), cycle(valid), strict=False):
        changes = {"source": f"{number}-{sample.source}"}
        for name in ("clean_png", "adversarial_png"):
            frame = frames[getattr(sample, name)]
            frame[0, 0] = number % 256, number // 256, 0
            changes[name] = folder.write_image(frame)
        samples.append(sample.model_copy(update=changes))
        folder.append(samples[-1])
    folder.write_info(
        folder.read_info().updated(images={sample.source: sample.source for sample in samples}, scenes={})
    )
    folder.write_summary(summarise(folder.read_info(), samples))
    return path


def seconds(action, *arguments, **options):
    started = time.perf_counter()
    action(*arguments, **options)
    return f"{time.perf_counter() - started:.1f} s"


def command(*arguments):
    assert subprocess.run([sys.executable, "-m", "audit", *arguments], stdout=subprocess.DEVNULL).returncode != 1


def main():
    run = RunFolder(Path(sys.argv[1])).read_finished()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for count in (300, 3000):
            path = enlarged(run, count, Path(scratch, str(count)))
            print(f"{count} images: report {seconds(command, 'report', path)}", end=", ")
            print(*(f"{name} {(path / name).stat().st_size / 1e6:.1f} MB" for name in (HTML, PDF)), sep=", ", end=", ")
            print(f"opens in {seconds(browser.new_page().goto, (path / HTML).as_uri())}", end=", ")
            print(f"compare {seconds(command, 'compare', path, path, '--out', path / 'compared')}", end=", ")
            print(f"verify {seconds(command, 'verify', path)}", flush=True)


if __name__ == "__main__":
    main()
