from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from audit.attacks.fast.flops import flop_counter
from audit.attacks.fast.kernels import use_quick_kernels


@pytest.fixture
def pair():
    """A model as it is, and with the quick kernels."""
    plain = nn.Sequential(
        nn.Conv2d(3, 16, 4, 4), nn.Flatten(), nn.Linear(16 * 5 * 6, 400), nn.GELU(), nn.Linear(400, 3)
    )
    quick = deepcopy(plain.requires_grad_(False))
    use_quick_kernels(SimpleNamespace(model=quick, device=torch.device("cpu"), dtype=torch.float32, parameter_count=1))
    return plain, quick


def output_and_gradient(model):
    # Neither side is a whole number of tokens.
    images = torch.rand(2, 3, 22, 27, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with flop_counter() as counter:
        output = model(images)
    return output, torch.autograd.grad(output.square().sum(), images)[0], counter.get_total_flops()


def assert_alike(pair):
    (*expected, flops), (*found, counted) = map(output_and_gradient, pair)
    assert counted == flops
    for exact, near in zip(expected, found, strict=True):
        assert (near - exact).norm() < 1e-3 * exact.norm()


def test_outputs_gradients_and_counted_work_are_the_plain_layers(pair):
    assert_alike(pair)


def test_new_weights_are_packed_again(pair):
    assert_alike(pair)
    for model in pair:
        model[2].weight.set_(model[2].weight.flip(0))
    assert_alike(pair)


def test_replies_are_not_rounded(pair):
    rows = torch.rand(2, 480)
    with torch.no_grad():
        assert torch.equal(pair[0][2](rows), pair[1][2](rows))
