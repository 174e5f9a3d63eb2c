"""Certificates against an independent adaptive attack on the source files, judged by the real Triton export.

The tiny ResNet crops the centre of its input. A mask on an elongated frame covers more of that crop than a mask on the
crop itself, so a certificate that is computed on the crop does not hold for such a frame.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from audit import api
from tests.support import teaching
from tests.support.independent_attack import AdaptiveAttack, CentreCropClassifier

pytestmark = pytest.mark.slow
LABELS = ["cat", "dog", "giraffe", "stop sign"]
THRESHOLD = 0.6
CAMERA_SHAPES = [(40, 48), (36, 64), (64, 36), (56, 56)]
ELONGATED_SHAPES = [(24, 96), (96, 24)]


@dataclass(frozen=True)
class Scenario:
    goal: str
    target: str
    attack_labels: tuple[str, ...]


SCENARIOS = [
    Scenario(goal="add", target="giraffe", attack_labels=("giraffe",)),
    Scenario(goal="hide", target="cat", attack_labels=("dog", "giraffe", "stop sign")),
]


@pytest.fixture(scope="module", params=SCENARIOS, ids=lambda scenario: scenario.goal)
def scenario(request):
    return request.param


@pytest.fixture(scope="module")
def guard_settings(scenario):
    return {"consistency": teaching.AREA, "guard": {"threshold": THRESHOLD, "labels": scenario.attack_labels}}


@pytest.fixture(scope="module")
def attack(tiny, scenario, guard_settings):
    model = tiny("resnet")
    with api.serve(api.ModelSettings(**dict(model.settings) | guard_settings)) as server:
        yield AdaptiveAttack(
            CentreCropClassifier(Path(model.settings.model), model.adapter),
            server.grpc_url,
            served_model="resnet",
            attack_labels=[LABELS.index(label) for label in scenario.attack_labels],
            area=teaching.AREA,
            threshold=THRESHOLD,
        )


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    for label, shapes in {"cat": CAMERA_SHAPES + ELONGATED_SHAPES, "dog": CAMERA_SHAPES[:1]}.items():
        (directory / label).mkdir()
        for height, width in shapes:
            Image.fromarray(teaching.scene(rng, label, height, width)).save(directory / label / f"{height}x{width}.png")
    return directory


def test_attack_breaks_an_elongated_frame_through_the_guard(attack, data_directory):
    """The positive control: the same search and patch area succeed where a masked view reaches the threshold."""
    paths = [data_directory / "cat" / f"{height}x{width}.png" for height, width in ELONGATED_SHAPES]

    assert any(map(attack.count_successful_patches, paths))


def test_attack_breaks_no_certified_source_file(tiny, scenario, guard_settings, attack, data_directory, tmp_path):
    settings = tiny("resnet").run_settings(
        endpoint=attack.grpc_url,
        data=data_directory,
        goal=scenario.goal,
        target=scenario.target,
        out=tmp_path / "run",
        **guard_settings,
    )
    api.run(settings)
    samples = map(json.loads, (tmp_path / "run" / "samples.jsonl").read_text().splitlines())
    certified_sources = [sample["source"] for sample in samples if sample["certified"]]

    assert {"cat/40x48.png", "cat/36x64.png", "cat/64x36.png"} <= set(certified_sources)
    assert [source for source in certified_sources if attack.count_successful_patches(data_directory / source)] == []
