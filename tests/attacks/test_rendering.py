"""A patch's way from the frame to the model's input, against Pillow itself."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from audit.attacks.patches import paste
from audit.attacks.rendering import PatchRenderer
from audit.data.distortions import processed
from audit.geometry import get_preprocessing_transform, get_processing_transform, get_visible_box
from audit.results.records import StatedGuard
from audit.threat import Box, Processing, Threat
from model_repo.guard import GuardRule
from model_repo.preprocessing import Preprocessing

GRAY = (0.5,) * 3
PREPROCESSINGS = st.sampled_from(
    [
        Preprocessing(False, None, 36, None, 3, (32, 32), True, GRAY, GRAY),
        Preprocessing(False, None, None, (32, 48), 2, (32, 48), False, GRAY, GRAY),
        Preprocessing(False, 32, None, (32, 32), 1, (32, 32), False, GRAY, GRAY),
        Preprocessing(True, None, 32, None, 3, (32, 32), False, GRAY, GRAY),
        Preprocessing(False, None, 32, None, 0, (32, 32), False, GRAY, GRAY),
    ]
)
SIZES, SEEDS = st.tuples(st.integers(24, 150), st.integers(24, 150)), st.integers(0, 99)


def create_twin(preprocessing):
    def to_images(frames):
        return torch.tensor(frames).permute(0, 3, 1, 2) / 255

    return SimpleNamespace(preprocessing=preprocessing, device=torch.device("cpu"), to_images=to_images)


@given(PREPROCESSINGS, SIZES, SEEDS, st.sampled_from([None, False, True]))
def test_the_exact_views_are_the_servers_and_the_linear_ones_are_near(preprocessing, size, seed, behind_resize):
    rng, rule = np.random.default_rng(seed), GuardRule(0.1, 0.5)
    frame, box = rng.integers(70, 180, (*size, 3), np.uint8), Threat(0.1).random_box(rng, *size)
    guard = None
    if behind_resize is not None:
        guard = StatedGuard(rule=rule, noise=0, sees_frames_as_sent=True, behind_resize=behind_resize)
    renderer = PatchRenderer(frame, create_twin(preprocessing), None, guard)
    patch = torch.tensor(rng.integers(70, 180, renderer.get_resolution(box)) / 255, dtype=torch.float32)

    sent = paste(frame, box, patch)
    sent = preprocessing.to_model_input(sent) if behind_resize else sent
    expected = np.stack([preprocessing.to_model_input(view) for view in (sent, *(rule.views(sent) if guard else ()))])
    exact, linear = (255 * renderer.render(box, patch, exact).permute(0, 2, 3, 1).numpy() for exact in (True, False))
    assert np.abs(exact[: len(expected)] - expected).max() < 1e-3
    # Pillow rounds after each pass, for the clean frame as for the patched one.
    assert np.abs(linear - exact).max() < 3.5


def test_the_gradient_predicts_the_change_of_the_served_pixels():
    rng, box = np.random.default_rng(0), Box(70, 30, 40, 40)
    twin = create_twin(Preprocessing(False, None, 36, None, 3, (32, 32), True, GRAY, GRAY))
    renderer = PatchRenderer(rng.integers(70, 180, (120, 200, 3), np.uint8), twin)
    weights, patch = torch.randn(renderer.shape), torch.full(renderer.get_resolution(box), 0.5, requires_grad=True)
    (gradient,) = torch.autograd.grad((weights * renderer.render(box, patch)).sum(), patch)
    up, down = ((weights * renderer.render(box, 0.5 + step * gradient.sign())).sum() for step in (0.2, -0.2))
    assert patch.shape == (24, 24) and float(up - down) == pytest.approx(0.4 * float(gradient.abs().sum()), rel=0.02)


@given(PREPROCESSINGS, SIZES, SEEDS, st.sampled_from([1.0, 0.7, 0.3]), st.sampled_from([0, 50]), st.booleans())
def test_nothing_in_a_source_box_changes_a_pixel_outside_its_mask(preprocessing, size, seed, scale, jpeg, resizes):
    rng, processing = np.random.default_rng(seed), Processing(scale, 0, jpeg)
    transform = get_processing_transform(processing, *size)
    transform = transform.chain(get_preprocessing_transform(preprocessing, *size)) if resizes else transform

    def send(frame):
        return preprocessing.to_model_input(processed(frame, processing)) if resizes else processed(frame, processing)

    clean, rule = rng.integers(0, 256, (*size, 3), np.uint8), GuardRule(0.25, 0.5, masks=2 + seed % 2)
    for mask in rule.boxes(*send(clean).shape[:2]):
        box, patched = transform.get_source_box(Box(*mask), *size), clean.copy()
        patched[box.rows, box.columns] = 255 * rng.integers(0, 2, (box.height, box.width, 1))
        assert (rule.views(send(patched), [mask]) == rule.views(send(clean), [mask])).all()


def test_a_source_box_is_the_mask_less_the_kernels_reach():
    preprocessing = Preprocessing(False, None, None, (50, 50), 2, (50, 50), False, GRAY, GRAY)
    transform = get_preprocessing_transform(preprocessing, 100, 200)
    assert transform.get_source_box(Box(10, 0, 20, 20), 100, 200) == (42, 0, 76, 39)
    jpeg = get_processing_transform(Processing(jpeg=75), 100, 200)
    assert jpeg.get_source_box(Box(16, 0, 64, 50), 100, 200) == (32, 0, 32, 48)


def test_the_visible_box_is_the_models_crop():
    preprocessing = Preprocessing(False, None, 256, None, 3, (224, 224), True, GRAY, GRAY)
    assert get_visible_box(preprocessing, 512, 640) == (96, 32, 448, 448)
    assert get_visible_box(preprocessing, 224, 224) == (0, 0, 224, 224)
