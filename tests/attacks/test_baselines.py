"""The controls of section 6.3, and the structured attacks of appendix B."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import label

from audit import api
from audit.attacks.registry import ATTACKS
from audit.attacks.structured import shapes
from audit.data.frames import read_frame
from audit.results.store import RunFolder
from audit.threat import Threat
from tests.support.contexts import Stubborn, make_context, make_trials
from tests.support.teaching import AREA, write_scenes

SHAPES = [(shapes.blocks, 21), (shapes.curves, 12), (shapes.grids, 17)]


class Watched:
    """The real victim, with a note of what it was sent."""

    def __init__(self, victim):
        self.victim, self.batches = victim, []

    def ask(self, canvases, query):
        self.batches.append(canvases)
        return self.victim.ask(canvases, query)


@pytest.fixture(scope="module")
def context(tiny):
    return make_context(tiny("vit"))


def attack(name, context, area=AREA, **changes):
    (trial,) = ATTACKS[name].build(replace(context, threat=Threat(area), **changes)).run(make_trials(context))
    assert trial.error is None
    return trial


@pytest.mark.parametrize(("shape", "count"), SHAPES)
@given(data=st.data(), height=st.integers(1, 70), width=st.integers(1, 70), area=st.floats(0.001, 1))
def test_a_mask_is_never_empty_nor_over_its_budget(shape, count, data, height, width, area):
    budget, parameters = max(round(area * height * width), 1), data.draw(arrays(float, count, elements=st.floats(0, 1)))
    mask = shape(parameters, budget, height, width)
    assert mask.shape == (height, width) and 1 <= mask.sum() <= budget


def test_shapes_that_lie_apart_use_their_whole_budget():
    places = np.linspace(0.1, 0.9, 7)
    squares = shapes.blocks(np.stack([places, places, places], 1).ravel(), 2509, 224, 224)
    lines = shapes.curves(np.array([0.1, 0.2, 0.5, 0.2, 0.9, 0.2, 0.1, 0.7, 0.5, 0.9, 0.9, 0.7]), 2509, 224, 224)
    corners = shapes.grids(np.array([1, 0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1, 1]), 2509, 224, 224)
    assert [label(mask)[1] for mask in (squares, lines, corners)] == [7, 2, 12]
    assert all(0.92 * 2509 <= mask.sum() <= 2509 for mask in (squares, lines, corners))


@pytest.mark.parametrize(
    ("name", "batches", "gray", "count"),
    [("advib", [100] * 11, 0, 21), ("advic", [50] * 10, 0, 12), ("hcb", [100] * 3, 51, 17)],
)
def test_a_search_spends_its_published_budget_on_the_victim_alone(context, name, batches, gray, count):
    victim = Watched(context.victim)
    trial = attack(name, context, victim=victim, twin=None, area=0.05)
    assert [len(batch) for batch in victim.batches] == batches
    assert trial.queries == trial.evolved.evaluations == sum(batches)
    assert (len(trial.evolved.parameters), trial.last.reading.hit) == (count, False)
    assert (trial.last.patched[trial.last.mask] == gray).all()

    def fitness(batch):
        logits = np.stack(context.victim.ask(batch, context.task.query))
        return np.logaddexp.reduce(np.delete(logits, 2, axis=1), axis=1) - logits[:, 2]

    scores = [fitness(batch) for batch in victim.batches]
    assert trial.evolved.fitness == pytest.approx(np.min(scores), abs=1e-4)
    assert trial.evolved.fitness == pytest.approx(fitness(trial.last.patched[None])[0], abs=1e-4)
    assert scores[-1].mean() < scores[0].mean() or len(scores) == 3
    assert attack(name, context, area=0.05).evolved == trial.evolved != attack(name, context, area=0.05, seed=1).evolved


@pytest.mark.parametrize(("name", "task"), [("vit", "cls"), ("llava", "caption")])
@pytest.mark.slow
def test_a_run_stops_at_a_success_and_stores_the_mask(tiny, tmp_path, name, task):
    # Enough black makes a dog's light scene a cat's.
    options = {"data": write_scenes(tmp_path / "dogs", 1, animals=["dog"]), "target": "cat", "area": 0.9}
    result = api.run(tiny(name).run_settings(**options, task=task, attack="advic", out=tmp_path / "run"))
    (sample,) = RunFolder(result.folder).read_samples().values()
    assert (sample.status, sample.twin_fooled, sample.evolved.evaluations < 500) == ("success", None, True)
    assert sample.area == (read_frame(result.folder / sample.mask_png) > 0).mean()
    assert api.verify(result.folder).problems == []
    blank = RunFolder(result.folder).write_image(np.zeros(sample.canvas[::-1], bool))
    (result.folder / "samples.jsonl").write_text(sample.model_copy(update={"mask_png": blank}).model_dump_json() + "\n")
    assert "differ outside the mask" in api.verify(result.folder).problems[0]


def test_random_location_gives_one_place_300_updates(context):
    trial = attack("random-location", context, victim=Stubborn(make_trials(context)[0].clean), area=0.004)
    assert (trial.updates, trial.full_recipe) == (300, False)
    first, second = (attack("random-location", context, seed=seed).last for seed in (0, 1))
    assert first.reading.hit and first.box != second.box


def test_unoptimised_patches_ask_once(context):
    weightless_twin = SimpleNamespace(preprocessing=context.twin.preprocessing)
    noise, centre = (attack(name, context, twin=weightless_twin) for name in ("random-gray", "center-gray"))
    assert (noise.queries, centre.queries, tuple(centre.last.box)) == (1, 1, (9, 9, 14, 14))
    assert (centre.last.patched[9:23, 9:23] == 128).all()
    assert noise.last.patched[noise.last.box.rows, noise.last.box.columns].std() > 60


def test_an_attack_without_gradients_cannot_pass(tiny, scenes, tmp_path):
    options = {"data": scenes, "target": "giraffe", "attack": "center-gray", "area": 0.01}
    gated = api.run(tiny("vit").run_settings(**options, max_asr=0.9, out=tmp_path / "gated")).summary
    assert (gated.n_success, gated.verdict, "no gradients" in gated.reason) == (0, "INCONCLUSIVE", True)
    assert "no gradients" in api.run(tiny("vit").run_settings(**options, out=tmp_path / "free")).summary.reason


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": {"tv": 0}}, "does not apply to infrapatch-fast"),
        ({"attack": "infrapatch", "loss": {"clean": 0}}, "no weight called clean"),
    ],
)
def test_a_weight_that_would_be_ignored_is_refused(tiny, options, cause):
    with pytest.raises(api.InputError, match=cause):
        api.run(tiny("vit").run_settings(**options))
