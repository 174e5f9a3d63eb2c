import pytest

from audit import api
from tests.support.faulty_deployments import GUARD_SETTINGS, write_labelled_frames


@pytest.fixture
def frames(tmp_path):
    """Nine scenes of cats and dogs, and three of giraffes that no one mask removes."""
    return write_labelled_frames(tmp_path / "frames", [(40, 48), (36, 64), (64, 36)])


@pytest.fixture
def run_guarded_audit(tiny, frames, tmp_path):
    def run_guarded_audit(name="run", model="vit", **options):
        defaults = GUARD_SETTINGS | {"data": frames, "target": "giraffe", "max_asr": 0.6, "out": tmp_path / name}
        result = api.run(tiny(model).run_settings(**defaults | options))
        assert api.verify(result.folder).problems == []
        return result

    return run_guarded_audit
