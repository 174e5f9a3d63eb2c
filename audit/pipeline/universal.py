"""The universal patch of a run: which scenes it is learned on, and which are left to judge it."""

from collections import defaultdict
from itertools import batched, chain, zip_longest

from audit.attacks.base import Trial
from audit.data.dataset import Item
from audit.errors import InputError
from audit.pipeline import operations
from audit.pipeline.plan import Plan
from audit.pipeline.reading import read_images
from audit.pipeline.state import Run
from audit.results.records import UniversalPatch
from audit.results.statistics import Scenes
from audit.text import counted

TRAINING_IMAGES = 16
"""The most that a patch is learned on."""


def training_candidates(plan: Plan) -> list[Item]:
    """The images of half of the scenes, which the seed and their content choose. Scenes take turns."""
    shared, unusable, _ = plan.dataset.scan
    by_scene, scenes = defaultdict(list), Scenes(shared)
    for item in plan.items_by_chance:
        if item.source not in unusable:
            by_scene[scenes.of(item.source)].append(item)
    if len(by_scene) < 2:
        raise InputError("--universal needs a scene to learn on and another to judge on, and these images hold one.")
    turns = zip_longest(*[*by_scene.values()][: len(by_scene) // 2])
    return [*filter(None, chain.from_iterable(turns))]


def learn_patch(run: Run) -> None:
    """Learns the patch and stores it, unless an earlier start did."""
    if run.info.universal:
        return
    trials: list[Trial] = []
    for items in batched(candidates := training_candidates(run.plan), TRAINING_IMAGES // 2, strict=False):
        if len(trials) < TRAINING_IMAGES:
            trials += run.call(operations.valid_trials, [*read_images(run.plan, items, run)])
    if not (trials := trials[:TRAINING_IMAGES]):
        raise InputError(
            f"None of the {counted(len(candidates), 'image')} set aside to learn the universal patch on is valid."
            " Check that the images, labels and prompt suit the model."
        )
    run.listener.say(f"Learning one patch on {counted(len(trials), 'image')}. Other scenes will judge it.")
    patch, fooled = run.call(operations.learn_universal, trials)
    png, sources = run.folder.write_image(patch.pixels), [trial.source for trial in trials]
    run.update(
        universal=UniversalPatch(png=png, cost=patch.cost, seconds=patch.seconds, trained_on=sources, fooled=fooled)
    )


def record_training_images(run: Run) -> None:
    """Records every image of the training scenes, also one that a later start has joined to them."""
    assert run.info.universal
    scenes = Scenes(run.info.scenes)
    training = {*map(scenes.of, run.info.universal.trained_on)}
    done = {source for source, sample in run.samples.items() if sample.status == "training"}
    items = [item for item in run.plan.dataset.items if scenes.of(item.source) in training and item.source not in done]
    for image in read_images(run.plan, items, run):
        run.append(image.sample.updated(status="training"))
