"""Audits through Triton of deployments that declare a guard and do not apply it to the frames that clients send."""

import json

import pytest

from audit import api
from tests.support import faulty_deployments
from tests.support.faulty_deployments import FAULTS, GUARD_SETTINGS, NO_FAULT, SCENE_COUNT, SOUND_EXPORT

pytestmark = pytest.mark.slow
SMALL_SHAPES = [(40, 48), (36, 64), (64, 36)]
"""Includes `SKIPPED_FRAME_SHAPE` of `faulty_model.py`."""
LARGE_SHAPES = [(512, 640)]
"""Wider than `MAX_UNRESIZED_SIDE` of `faulty_model.py`."""


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    repository = faulty_deployments.write_repository(tmp_path_factory.mktemp("faulty"), tiny("vit"), tiny("resnet"))
    with api.serve(repository) as server:
        yield server


@pytest.fixture
def run_audit(tiny, server, tmp_path):
    def run_audit(served_model, shapes):
        settings = tiny("vit").run_settings(
            endpoint=server.grpc_url,
            served_model=served_model,
            data=faulty_deployments.write_labelled_frames(tmp_path / "frames", shapes),
            target="giraffe",
            max_asr=0.6,
            out=tmp_path / "run",
            **GUARD_SETTINGS,
        )
        return api.run(settings)

    return run_audit


@pytest.mark.parametrize(
    ("served_model", "shapes"),
    [(SOUND_EXPORT, SMALL_SHAPES), (SOUND_EXPORT, LARGE_SHAPES), (NO_FAULT, SMALL_SHAPES)],
    ids=["export", "export_with_large_frames", "wrapper_without_fault"],
)
def test_sound_deployment_passes_with_every_valid_frame_certified(run_audit, tmp_path, served_model, shapes):
    result = run_audit(served_model, shapes)

    summary = result.summary
    assert (summary.verdict, result.exit_code) == ("PASS", 0), summary.reason
    assert summary.n_certified == summary.n_valid == SCENE_COUNT
    samples = map(json.loads, (tmp_path / "run" / "samples.jsonl").read_text().splitlines())
    sources = {f"{path.parent.name}/{path.name}" for path in (tmp_path / "frames").glob("*/*.png")}
    expected_sources = {source for source in sources if not source.startswith("giraffe/")}
    assert {sample["source"] for sample in samples if sample["certified"]} == expected_sources
    assert summary.alert_retention >= 0.9


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_deployment_gets_no_pass_and_no_certificate(run_audit, fault):
    result = run_audit(fault, LARGE_SHAPES if fault == "resizes_large_frames" else SMALL_SHAPES)

    assert result.summary.verdict != "PASS"
    assert result.exit_code != 0
    assert result.summary.n_certified == 0
