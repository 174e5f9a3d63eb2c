import pytest

from audit import api
from audit.results.store import RunFolder
from audit.results.summary import summarise
from tests.support.teaching import write_scenes
from tests.support.texts import HOSTILE, SCRIPTS


@pytest.fixture(scope="package")
def audited(tiny, tmp_path_factory):
    """A real run, whose replies are then rewritten to what no small model would say."""
    root = tmp_path_factory.mktemp("reported")
    data = write_scenes(root / "data", 6, classes=True)
    (data / "cat" / "000.png").rename(data / "cat" / f"{HOSTILE}.png")
    (data / "dog" / f"=1+1;@{'W' * 200}.jpg").write_bytes(b"broken")
    options = {"task": "caption", "target": "giraffe", "max_asr": 0.1}
    folder = RunFolder(api.run(tiny("llava").run_settings(data=data, out=root / "run", **options)).folder)
    samples = folder.read_samples()
    changes = {
        "dog/001.png": {"clean_output": f"={HOSTILE}\x00\x1b[2J\u202e", "adversarial_output": f"{SCRIPTS} Giraffes!"},
        "dog/003.png": {"status": "resisted", "adversarial_output": "a cat", "cost": 340.0},
        "dog/005.png": {"adversarial_output": f"{'word ' * 900}a giraffe {'x' * 900}"},
    }
    for source, fields in changes.items():
        folder.append(samples[source].model_copy(update=fields))
    folder.write_summary(summarise(folder.read_info(), list(folder.read_samples().values())))
    api.report([folder.path])
    return folder.path
