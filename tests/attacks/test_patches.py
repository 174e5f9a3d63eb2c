import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from audit.attacks.patches import luminance, paste, render, total_variation
from audit.errors import InputError
from audit.threat import Box, Threat


def test_patch_sides():
    assert [Threat(0.05).side(side, side) for side in (224, 336)] == [50, 75]
    assert Threat(1).side(100, 400) == 100
    with pytest.raises(InputError, match="less than one pixel"):
        Threat(1e-9).side(224, 224)


@given(st.integers(8, 60), st.integers(8, 60), st.floats(0.02, 1), st.integers(0, 99))
def test_a_pasted_patch_is_gray_and_stays_in_its_box(height, width, area, seed):
    rng = np.random.default_rng(seed)
    canvas, box = rng.integers(0, 256, (height, width, 3), dtype=np.uint8), Threat(area).random_box(rng, height, width)
    patch = torch.from_numpy(rng.normal(0.5, 1, (box.height, box.width)))
    pasted = paste(canvas, box, patch)
    expected = render(torch.tensor(canvas / 255).permute(2, 0, 1), box, patch).permute(1, 2, 0).numpy()
    assert np.abs(pasted - 255 * expected).max() <= 0.5
    assert np.ptp(pasted[box.rows, box.columns], axis=-1).max() == 0
    pasted[box.rows, box.columns] = canvas[box.rows, box.columns]
    assert (pasted == canvas).all()


def test_equation_6():
    frame = np.full((4, 4, 3), (255, 51, 0), np.uint8)
    assert luminance(frame, Box(1, 1, 2, 2)).flatten().tolist() == pytest.approx([0.299 + 0.587 / 5] * 4)


def test_equation_11():
    assert total_variation(torch.tensor([[0.0, 1.0], [0.5, 1.0]])) == (1 + 0.5) / 2 + (0.5 + 0) / 2
    assert total_variation(torch.ones(1, 1)) == 0
