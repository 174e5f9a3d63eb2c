import os
import signal
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import pytest
from hypothesis import settings

import audit  # noqa: F401 - switches library telemetry off before anything imports them
from audit import api

# The models here are too small to share out, and a second thread only waits.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and so would the commands that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("AUDIT_")]:
        del os.environ[name]
    # One for all the test processes, so that Triton is installed once.
    own = tmp_path_factory.getbasetemp()
    os.environ["AUDIT_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    return Path(os.environ["AUDIT_CACHE"])


@pytest.fixture(autouse=True)
def seeded():
    """So that a random model's weights do not depend on which tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_warm_starts(tmp_path_factory):
    """Tests share exports, but a warm start from another test would hide this one's."""
    with patch("audit.pipeline.warm_start.cache_folder", return_value=tmp_path_factory.getbasetemp() / uuid4().hex):
        yield


@dataclass
class TinyModel:
    folder: Path

    @cached_property
    def taught(self):
        from tests.support.teaching import teach

        return teach(self.folder, self.folder.with_name("adapter"))

    @property
    def adapter(self):
        assert self.taught
        return self.folder.with_name("adapter")

    @property
    def settings(self):
        return api.ModelSettings(model=self.folder, adapter=self.adapter)

    def run_settings(self, **options):
        from tests.support.teaching import AREA

        # A set precision gives the same results on every CPU.
        defaults = {
            "model": self.folder,
            "adapter": self.adapter,
            "area": AREA,
            "precision": "fp32",
            "requests_per_second": 1000,
        }
        return api.Settings.load(**defaults | options)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """By name, a small checkpoint that is built once."""
    built = {}

    def model(name):
        import torch

        from tests.support.tiny import BUILDERS

        if name not in built:
            folder = tmp_path_factory.mktemp(name) / name
            folder.mkdir()
            torch.manual_seed(0)
            BUILDERS[name](folder)
            built[name] = TinyModel(folder)
        return built[name]

    return model


@pytest.fixture
def scenes(tmp_path):
    from tests.support.teaching import write_scenes

    return write_scenes(tmp_path / "scenes", 4)


@pytest.fixture(scope="session")
def vit_server(tiny):
    with api.serve(tiny("vit").settings) as server:
        yield server


@pytest.fixture(scope="session")
def foreign(tiny, tmp_path_factory):
    from tests.support.foreign import Foreign

    deployments = Foreign(tmp_path_factory.mktemp("foreign"), tiny)
    with api.serve(deployments.write()) as deployments.server:
        yield deployments
