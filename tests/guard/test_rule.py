"""The veto rule by itself, around functions whose answers are known."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import audit
from audit.threat import Places, Threat
from model_repo.guard import MOST_MASKS, GuardRule, is_veto

CLASSES = ["road", "person"]


@settings(max_examples=400)
@given(st.integers(1, 700), st.integers(1, 700), st.floats(0.0001, 0.25), st.integers(2, MOST_MASKS), st.floats(0, 1))
@example(224, 224, 0.05, 3, 1.0)
@example(2, 100, 0.25, 3, 1.0)
def test_some_mask_hides_a_patch_wherever_it_is(height, width, area, masks, share):
    boxes = GuardRule(area, 0.5, masks=masks).boxes(height, width)
    assert all(left >= 0 and top >= 0 and left + w <= width and top + h <= height for left, top, w, h in boxes)
    side = min(max(round((area * share * height * width) ** 0.5), 1), height, width)
    tops, lefts = np.ogrid[: height - side + 1, : width - side + 1]
    inside = [(x <= lefts) & (lefts + side <= x + w) & (y <= tops) & (tops + side <= y + h) for x, y, w, h in boxes]
    assert np.any(inside, 0).all() and len(boxes) <= masks**2
    # The certificate's own account of the places agrees, also with a mask missing.
    assert (Places(height, width, proved=boxes[1:]).allowed(side) == ~np.any(inside[1:], 0)).all()


class Bright:
    """Reports a person if any pixel is white: as easy to fool as a model can be."""

    def __init__(self):
        self.batches = []

    def __call__(self, frames):
        self.batches.append(len(frames))
        person = (frames == 255).reshape(len(frames), -1).any(1) * 0.98 + 0.01
        return np.stack([1 - person, person], 1)


def guard_of(model, **options):
    return audit.Guard(model, **{"area": 0.05, "labels": ["person"], "classes": CLASSES} | options)


@pytest.mark.parametrize("shape", [(24, 37), (31, 20, 3)])
def test_no_patch_of_the_area_makes_a_guarded_answer_stand(shape):
    guard, side = guard_of(Bright()), Threat(0.05).side(*shape[:2])
    for top, left in np.ndindex(shape[0] - side + 1, shape[1] - side + 1):
        frame = np.zeros(shape, np.uint8)
        frame[top : top + side, left : left + side] = 255
        answer = guard(frame)
        x, y, width, height = answer.box
        assert answer.label == audit.LOOK_HERE and x <= left <= x + width - side and y <= top <= y + height - side
        assert answer.logits.argmax() == 2 and frame.sum() == 255 * frame.size * side**2 // (shape[0] * shape[1])


def test_only_a_guarded_answer_costs_its_views_and_a_veto_ends_them():
    def passes(frame, **options):
        answer = guard_of(model := Bright(), **options)(frame)
        assert answer.passes == sum(model.batches)
        return answer.label, model.batches

    dark, corner = np.zeros((40, 40), np.uint8), np.pad(np.full((3, 3), 255, np.uint8), (0, 37))
    assert passes(dark) == ("road", [1])
    assert passes(dark, labels=None) == ("road", [1, 3, 3, 3])
    assert passes(dark + 255) == ("person", [1, 3, 3, 3])
    assert passes(corner) == (audit.LOOK_HERE, [1, 3])
    assert passes(corner, threshold=0.005, classes=None, labels=[1]) == (1, [1, 3, 3, 3])


@pytest.mark.parametrize(
    ("predict", "options", "frame", "message"),
    [
        (lambda frames: [[3.0, -1.0]] * len(frames), {}, None, "probabilities"),
        (lambda frames: [[0.9, 0.8]] * len(frames), {}, None, "exclude each other"),
        (lambda frames: [[np.nan, 0.8]] * len(frames), {}, None, "probabilities"),
        (lambda frames: [[0.1, 0.9]], {}, None, r"must give \[3, classes\]"),
        (lambda frames: [[0.1, 0.8, 0.1]] * len(frames), {}, None, "does not fit"),
        (Bright(), {"classes": None, "labels": [2]}, None, "does not fit"),
        (Bright(), {"labels": ["people"]}, None, "not among"),
        (Bright(), {"labels": []}, None, "one or more"),
        (Bright(), {"area": 5}, None, "a share"),
        (Bright(), {"threshold": 0}, None, "between 0 and 1"),
        (Bright(), {}, np.zeros((9, 9), np.uint16), "uint8"),
        (Bright(), {}, np.zeros((3, 9, 9), np.uint8), "uint8"),
    ],
)
def test_what_would_let_an_answer_through_unchecked_is_an_error(predict, options, frame, message):
    with pytest.raises(ValueError, match=message):
        guard_of(predict, **options)(np.zeros((9, 9), np.uint8) if frame is None else frame)


def test_only_the_guards_own_words_are_a_veto():
    assert is_veto("[look here: 0, 58, 109, 109]") and is_veto(audit.LOOK_HERE)
    assert not is_veto("[look here] Yes, a person") and not is_veto("look here")


def test_the_guard_needs_neither_torch_nor_onnx():
    code = "import audit, sys; audit.Guard, audit.ChatGuard; assert not {'torch', 'onnxruntime'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
