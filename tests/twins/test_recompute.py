import gc
import weakref

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from audit.attacks.fast import steps
from audit.attacks.fast.steps import Stepper
from audit.attacks.margins import get_margin
from audit.attacks.moves import Step
from audit.threat import Box
from audit.twins import factory
from audit.twins.loading.checkpoint import locate
from audit.twins.recompute import recompute_activations
from tests.support.contexts import make_trials, untaught_context
from tests.support.tiny import save
from tests.twins import test_generic as generic


def with_bytes_kept(work):
    """What `work` returns, and the size of what autograd kept for it."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t.detach(), lambda t: t):
        return work(), sum(sizes)


def assert_same_with_less_memory(prepare, monkeypatch):
    expected, kept = with_bytes_kept(prepare())
    monkeypatch.setattr(factory, "RECOMPUTE_ABOVE", 0)
    found, less = with_bytes_kept(prepare())
    torch.testing.assert_close(found, expected)
    assert less < kept


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "internvl"])
def test_whole_and_local_steps_keep_their_gradients(tiny, name, monkeypatch):
    monkeypatch.setattr(steps, "WORTHWHILE_BELOW", 2.0)

    def prepare():
        context, box = untaught_context(tiny(name)), Box(9, 9, 6, 6)
        renderer = context.create_renderer(make_trials(context)[0].canvas)
        stepper = Stepper(context.twin, context.task, get_margin(context))
        aim = stepper.margin.aim("No")

        def gradients():
            (whole,) = stepper.take([Step("exact", renderer, box, renderer.get_luminance(box), aim=aim)])
            (local,) = stepper.take(
                [Step("local", renderer, box, renderer.get_luminance(box) / 2, whole.activations, aim)]
            )
            return [result.gradient / result.gradient.norm() for result in (whole, local)]

        return gradients

    assert_same_with_less_memory(prepare, monkeypatch)


@pytest.mark.parametrize("build", [generic.paligemma, generic.onevision, generic.blip, generic.joined])
def test_a_model_with_no_family_keeps_its_gradient(build, tmp_path, monkeypatch):
    torch.manual_seed(0)
    save(tmp_path, *build())

    def prepare():
        twin = factory.load_twin(locate(str(tmp_path)))
        return lambda: generic.logits_and_gradient(twin, [4, 7, 12])

    assert_same_with_less_memory(prepare, monkeypatch)


class Caching(GradientCheckpointingLayer):
    runs = 0

    def forward(self, hidden, cache):
        self.runs += 1
        return cache.update(hidden.sin(), hidden.cos(), 0)[0].exp()


class UnknownLayer(DynamicLayer):
    pass


@pytest.mark.parametrize(("kind", "runs"), [(DynamicLayer, 2), (UnknownLayer, 1)])
def test_a_cache_is_filled_once_and_one_that_may_be_written_into_is_not_replayed(kind, runs):
    recompute_activations(layer := Caching())
    hidden, cache = torch.ones(1, 1, 3, 2, requires_grad=True), DynamicCache()
    cache.layers = [kind()]
    layer(hidden, cache).sum().backward()
    assert (layer.runs, cache.get_seq_length()) == (runs, 3)


def test_a_pass_with_no_backward_is_freed_without_the_collector():
    recompute_activations(layer := Caching())
    cache = DynamicCache()
    gc.disable()
    try:
        layer(torch.ones(1, 1, 3, 2, requires_grad=True), cache=cache)
        keys = weakref.ref(cache.layers[0].keys)
        del cache
        assert keys() is None
    finally:
        gc.enable()
