"""Every family's twin on the GPU, against the same twin in fp32 on the CPU."""

import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from audit.attacks.base import gradient_of
from audit.attacks.fast import steps
from audit.attacks.fast.flops import flop_counter
from audit.attacks.fast.steps import Stepper
from audit.attacks.margins import get_margin
from audit.attacks.moves import Step
from audit.attacks.objectives import paper_objective
from audit.threat import Box
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from audit.twins.recompute import recompute_activations
from tests.attacks.test_steps import WITHOUT_LOCAL_STEPS
from tests.support.contexts import make_trials, untaught_context
from tests.support.tiny import BUILDERS, save
from tests.twins import test_generic as generic

LEAST_COSINE = {"fp32": 0.9999, "fp16": 0.99, "bf16": 0.9}
BOX = Box(9, 9, 6, 6)


def load_context(model, **placement):
    """Load `model` without its adapter, and scale T5's query weights by `d_kv ** -0.5`, as T5's initializer does.

    T5 does not scale attention logits. With unit-variance queries its softmax saturates, and rounding the weights to
    bf16 changes the gradient norm by up to 17% even in fp32 arithmetic on a CPU.
    """
    context = untaught_context(model, **placement)
    for module in context.twin.modules():
        if isinstance(module, T5Attention):
            module.q.weight.mul_(module.key_value_proj_dim**-0.5)
    return context


def loss_and_gradient(context, trial):
    twin = context.twin
    images = twin.to_images(trial.canvas[None]).requires_grad_()
    loss = paper_objective(twin, context.task)(images, [trial.clean]).target_term
    return float(loss.detach()), gradient_of(loss, images, twin.dtype).flatten().cpu()


def cosine(first, second):
    return float(torch.cosine_similarity(first.flatten().cpu().double(), second.flatten().cpu().double(), 0, 1e-30))


@pytest.mark.parametrize("name", BUILDERS)
def test_every_precision_has_the_loss_and_gradient_of_the_cpu(tiny, gpu, name):
    exact = load_context(tiny(name))
    (trial,) = make_trials(exact)
    loss, gradient = loss_and_gradient(exact, trial)
    for precision, least in LEAST_COSINE.items():
        context = load_context(tiny(name), device=gpu, precision=precision)
        assert context.twin.device == torch.device(gpu)
        found, its_gradient = loss_and_gradient(context, trial)
        assert found == pytest.approx(loss, abs=1e-4 if precision == "fp32" else 0.1, rel=0), precision
        assert cosine(its_gradient, gradient) > least, precision
        assert float(its_gradient.norm() / gradient.norm()) == pytest.approx(1, abs=0.15), precision


@pytest.mark.parametrize("name", BUILDERS)
def test_local_steps_are_taken_in_every_precision_and_with_recomputation(tiny, gpu, name, monkeypatch):
    # Small models save little.
    monkeypatch.setattr(steps, "WORTHWHILE_BELOW", 1.0)

    def gradients(recomputes=False, **placement):
        context = load_context(tiny(name), **placement)
        twin = context.twin
        if recomputes:
            recompute_activations(twin)
        trials = make_trials(context, 2)
        renderers = [context.create_renderer(trial.canvas) for trial in trials]
        stepper = Stepper(twin, context.task, get_margin(context))
        placements = [(renderer, BOX, renderer.get_luminance(BOX)) for renderer in renderers]
        aim = stepper.margin.aim(trials[0].clean)
        results = stepper.take([Step("exact", *placement, aim=aim) for placement in placements])
        assert all((result.activations is None) == (name in WITHOUT_LOCAL_STEPS) for result in results), placement
        if results[0].activations:
            results += stepper.take(
                [Step("local", *p, r.activations, aim) for p, r in zip(placements, results, strict=True)]
            )
        return [result.gradient for result in results]

    expected = gradients()
    for precision, least in LEAST_COSINE.items():
        found = gradients(recomputes=precision != "bf16", device=gpu, precision=precision)
        assert min(map(cosine, found, expected)) > least, precision


@pytest.mark.parametrize("build", [generic.paligemma, generic.onevision, generic.blip, generic.joined])
def test_a_model_with_no_family(gpu, build, tmp_path):
    torch.manual_seed(0)
    save(tmp_path, *build())
    exact = load_twin(locate(str(tmp_path)))
    _, gradient = generic.logits_and_gradient(exact, [4, 7, 12])
    for precision, least in LEAST_COSINE.items():
        twin = load_twin(locate(str(tmp_path)), gpu, precision)
        assert cosine(generic.logits_and_gradient(twin, [4, 7, 12])[1], gradient) > least, precision
        assert twin.generate(generic.FRAME, generic.PROMPT, 3)


def test_fp32_convolutions_are_not_rounded_to_tf32(tiny, gpu):
    torch.backends.cudnn.allow_tf32 = True
    load_twin(locate(str(tiny("resnet").folder)), gpu)
    images, weight = torch.randn(8, 64, 56, 56), torch.randn(64, 64, 3, 3) / 24
    exact = torch.conv2d(images.double(), weight.double())
    # TF32 is off by about 1e-3.
    assert (torch.conv2d(images.to(gpu), weight.to(gpu)).cpu() - exact).abs().max() < 1e-4


def test_attention_whose_heads_share_keys_is_counted(gpu):
    queries, keys = (torch.randn(1, heads, 32, 64, device=gpu, dtype=torch.float16) for heads in (8, 2))
    with flop_counter() as counter:
        torch.nn.functional.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True)
    assert counter.get_total_flops() == 2 * (2 * 8 * 32 * 32 * 64)
