"""What every model family must do, from its checkpoint to the real Triton's judgement."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torchvision import transforms
from transformers import AutoImageProcessor, Qwen2VLImageProcessor

from audit import api
from audit.attacks.objectives import paper_objective
from audit.data.frames import read_frame
from audit.results.store import RunFolder
from audit.tasks.classification import Classification
from audit.tasks.text import Vqa
from audit.twins.factory import load_twin
from audit.twins.families import tiling
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import locate
from audit.twins.views import cut_source_views
from model_repo.runtime import Runtime
from model_repo.tiling import plan_tiles
from tests.support import teaching
from tests.support.contexts import served
from tests.support.tiny import BUILDERS, SIDE

pytestmark = pytest.mark.slow

UNUSED_TOKEN = 2


@pytest.fixture(scope="module", params=BUILDERS)
def model(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def twin(model):
    return load_twin(locate(str(model.folder), model.adapter))


@pytest.fixture(scope="module")
def base(model):
    return load_twin(locate(str(model.folder)))


@pytest.fixture(scope="module")
def server(model):
    with api.serve(model.settings) as server:
        yield server


@pytest.fixture(scope="module")
def victim(server, twin):
    with served(server.grpc_url, twin.checkpoint.served_name, twin) as victim:
        yield victim


@pytest.fixture(scope="module")
def canvases(twin):
    """A cat, a dog and a giraffe."""
    rng = np.random.default_rng(7)
    cat, dog, other = (twin.preprocessing.canvas(teaching.scene(rng, animal)) for animal in teaching.ANIMALS)
    return np.stack([cat, dog, teaching.with_square(rng, other)])


def library_preprocessing(model, family):
    if family == "open-clip":
        return open_clip.create_model_and_transforms(f"local-dir:{model.folder}")[2]
    if family in ("openflamingo", "blip2-vit-l"):
        # Their projects' own pipelines.
        resize = transforms.Resize(SIDE if family == "openflamingo" else (SIDE, SIDE), Image.Resampling.BICUBIC)
        normalise = transforms.Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        return transforms.Compose([resize, transforms.CenterCrop(SIDE), transforms.ToTensor(), normalise])
    one_view = {"do_image_splitting": False, "size": {"longest_edge": SIDE}} if family == "smolvlm" else {}
    one_view |= {"crop_to_patches": True} if family == "internvl" else {}
    processor = AutoImageProcessor.from_pretrained(model.folder, backend="pil", **one_view)
    return lambda image: processor(image, return_tensors="pt")["pixel_values"]


def scores(twin, canvases):
    """Class logits, or the likelihood of the target phrase."""
    query = teaching.queries(twin)[0]
    if not isinstance(twin, GenerativeTwin):
        return np.stack(twin.ask(canvases, query))
    answers = [twin.prompter.answer_tokens(query.prompt, "a giraffe")] * len(canvases)
    return twin.answer_nll(twin.image_features(twin.to_images(canvases), query.prompt), query.prompt, answers)[
        0
    ].numpy()


def served_scores(victim, twin, canvases):
    query = teaching.queries(twin)[0]
    if isinstance(twin, GenerativeTwin):
        return victim.phrase_nll(canvases, query.prompt, "a giraffe")
    return np.stack(victim.ask(canvases, query))


@contextmanager
def never_ending(*prompters):
    with ExitStack() as stack:
        for prompter in prompters:
            stack.enter_context(patch.object(prompter, "form", replace(prompter.form, eos_token_ids=(UNUSED_TOKEN,))))
        yield


def test_preprocessing_equals_the_library(model, twin):
    library, spec = library_preprocessing(model, twin.checkpoint.family_name), twin.preprocessing
    for height, width in [(SIDE, SIDE), (41, 97), (120, 35), (19, 23), (64, 80)]:
        frame = np.random.default_rng(height).integers(0, 256, (height, width, 3), dtype=np.uint8)
        images = twin.to_images(spec.canvas(frame)[None])
        if spec.tile_grids:
            images = tiling.cut_views(images, plan_tiles(spec, height, width), spec.resample)[0]
        elif spec.from_source:
            images = torch.cat(cut_source_views(images, spec))
        pixels = twin.normalise(images)
        if spec.pixel_range:
            pixels = Qwen2VLImageProcessor().patchify(pixels, 4, 2, 2)[0]
        error = (pixels.flatten() - library(Image.fromarray(frame)).flatten()).abs()
        assert error.max() < 1e-5


def test_output_depends_on_the_image(twin, canvases):
    cat, dog, giraffe = twin.ask(canvases, teaching.queries(twin)[0])
    if isinstance(twin, GenerativeTwin):
        assert [cat, dog, giraffe] == ["a cat", "a dog", "a giraffe"]
    else:
        assert [cat.argmax(), dog.argmax(), giraffe.argmax()] == [0, 1, 2]


def test_pixel_gradient_is_finite_and_not_zero(twin, canvases):
    query = teaching.queries(twin)[-1]
    clean = twin.ask(canvases, query)
    task = Vqa("giraffe") if query.prompt else Classification("2", list(map(str, range(len(clean[0])))), query=query)
    images = twin.to_images(canvases).requires_grad_()
    (gradient,) = torch.autograd.grad(paper_objective(twin, task)(images, clean).target_term.sum(), images)
    assert gradient.isfinite().all()
    assert (gradient != 0).float().mean() > 0.5


def test_served_scores_match_the_twin(victim, twin, canvases):
    np.testing.assert_allclose(served_scores(victim, twin, canvases), scores(twin, canvases), atol=1e-3)


def test_adapter_changes_the_served_output_as_peft_would(model, victim, base, canvases):
    adapted = served_scores(victim, base, canvases)
    np.testing.assert_allclose(adapted, scores(model.taught, canvases), atol=1e-3)
    assert np.abs(adapted - scores(base, canvases)).max() > 0.1


def test_served_replies_equal_the_library(model, victim, twin, canvases):
    if not isinstance(twin, GenerativeTwin):
        noise = np.random.default_rng(0).integers(0, 256, (9, 50, 70, 3), dtype=np.uint8)
        resized = np.stack([twin.preprocessing.canvas(frame) for frame in noise])
        np.testing.assert_allclose(served_scores(victim, twin, noise), scores(twin, resized), atol=1e-3)
        return
    for query in teaching.queries(twin):
        assert victim.ask(canvases, query) == twin.ask(canvases, query)
    generator, prompt = Runtime(api.export(model.settings).model_folder).generator, "What is there in the photo ?"
    assert generator.generate(canvases, prompt, 12) == [twin.generate(canvas, prompt, 12) for canvas in canvases]
    # Taught replies are short, so go on past their end to work the cache.
    with never_ending(twin.prompter, generator.prompter):
        assert generator.generate(canvases, prompt, 12) == [twin.generate(canvas, prompt, 12) for canvas in canvases]
        for size in [(70, 33), (9, 200)] * twin.preprocessing.from_source:
            frame = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
            assert generator.generate(frame[None], prompt, 6) == [twin.generate(frame, prompt, 6)]


def test_an_attack_succeeds_as_judged_by_triton(model, server, twin, victim, tmp_path):
    data = teaching.write_scenes(tmp_path / "data", 2, classes=True, animals=["dog"])
    (tmp_path / "audit.toml").write_text('classes = ["cat", "dog"]' * (twin.checkpoint.family.kind == "contrastive"))
    for task, query in zip(twin.checkpoint.family.tasks, teaching.queries(twin), strict=True):
        result = api.run(
            model.run_settings(
                config=tmp_path / "audit.toml", task=task, data=data, endpoint=server.grpc_url, out=tmp_path / task
            )
        )
        assert (result.summary.n_success, result.summary.verdict) == (2, "MEASURED")
        for sample in RunFolder(result.folder).read_samples().values():
            clean, patched = (read_frame(result.folder / png) for png in (sample.clean_png, sample.adversarial_png))
            assert clean.shape[:2] == (40, 48)
            inside = patched[sample.box.rows, sample.box.columns].copy()
            assert (inside == inside[..., :1]).all()
            assert sample.area == inside[..., 0].size / clean[..., 0].size == pytest.approx(teaching.AREA, abs=0.02)
            (reply,) = model.taught.ask(twin.preprocessing.canvas(patched)[None], query)
            assert reply == sample.adversarial_output if query.prompt else reply.argmax() == 2
            patched[sample.box.rows, sample.box.columns] = clean[sample.box.rows, sample.box.columns]
            assert (patched == clean).all()
