"""A run's peak memory for 300 and for 3,000 images. The model is a small random one, so that it hides no growth.

python -m benchmarks.memory
"""

import sys
import tempfile
import time
from pathlib import Path

from audit import api
from benchmarks.large_export import peak_memory
from tests.support import teaching, tiny


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model, adapter = Path(scratch, "vit"), Path(scratch, "adapter")
        tiny.vit(model)
        teaching.teach(model, adapter)
        api.export(api.ModelSettings(model=model, adapter=adapter))
        data = teaching.write_scenes(Path(scratch, "data"), 3000)
        for images in (300, 3000):
            options = {"model": model, "adapter": adapter, "data": data, "area": teaching.AREA, "limit": images}
            words = [f"--{name}={value}" for name, value in (options | {"out": Path(scratch, str(images))}).items()]
            started = time.perf_counter()
            peak, _ = peak_memory([sys.executable, "-m", "audit", "run", *words])
            print(f"{images} images: {peak / 1e6:.0f} MB, {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
