from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from audit.attacks.objectives import paper_objective
from audit.config.tables import LossWeights
from audit.twins.registry import FAMILIES, Recipe
from tests.support.contexts import make_context, make_trials


def evaluate(context, trials):
    images = context.twin.to_images(np.stack([trial.canvas for trial in trials]))
    return paper_objective(context.twin, context.task, context.loss)(images, [trial.clean for trial in trials])


@pytest.mark.parametrize("name", ["vit", "openai_clip"])
def test_equation_8(tiny, name):
    context = make_context(tiny(name))
    twin, trials = context.twin, make_trials(context, 2)
    for trial, loss in zip(trials, evaluate(context, trials).loss, strict=True):
        pixels = twin.normalise(twin.to_images(trial.canvas[None]))
        if name == "vit":
            z, e = twin.model.vit(pixels).last_hidden_state[0, 0], twin.model.classifier.weight
        else:
            tokens = torch.tensor(context.task.query.class_tokens).long()
            z = twin.model.encode_image(pixels)[0]
            e = torch.stack([twin.model.encode_text(row, normalize=True).mean(0) for row in tokens])
        cosine, p = torch.cosine_similarity(z, e), torch.tensor(trial.clean).softmax(0)
        rival = original = p.argmax()
        expected = -p[2].log() + 1 - cosine[2] + max(cosine[rival], 0) + p[original]
        assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
        weighted = evaluate(replace(context, loss=LossWeights(ce=2, cos=3, sup=5, orig=7)), [trial]).loss
        expected = -2 * p[2].log() + 3 * (1 - cosine[2]) + 5 * max(cosine[rival], 0) + 7 * p[original]
        assert weighted.item() == pytest.approx(expected.item(), abs=1e-3)


def stock_nll(twin, trial, prompt, answer):
    inputs = twin.processor(images=Image.fromarray(trial.canvas), text=twin.processor_text(prompt), return_tensors="pt")
    labels = torch.tensor([twin.processor.tokenizer.convert_tokens_to_ids(answer.split())])
    if twin.prompter.form.decoder_start_id is None:
        prompt_ids = inputs["input_ids"]
        inputs = {"pixel_values": inputs["pixel_values"], "input_ids": torch.cat([prompt_ids, labels], 1)}
        labels = torch.cat([torch.full_like(prompt_ids, -100), labels], 1)
    return float(twin.model(**inputs, labels=labels).loss)


@pytest.mark.parametrize("cap", [12, 0.5])
@pytest.mark.slow
def test_equation_9(tiny, monkeypatch, cap):
    monkeypatch.setitem(FAMILIES, "blip2", replace(FAMILIES["blip2"], recipe=Recipe(cap, 0.3, 100)))
    context = make_context(tiny("blip2"), "caption")
    trials = make_trials(context, 2)
    trials[1].clean = "a dog in the photo"
    evaluation = evaluate(context, trials)
    for n, trial in enumerate(trials):
        target, clean = (stock_nll(context.twin, trial, "Describe the image", y) for y in ("a giraffe", trial.clean))
        assert evaluation.target_term[n] == pytest.approx(target, abs=1e-4)
        assert evaluation.loss[n] == pytest.approx(min(target, cap) - 0.3 * min(clean, cap), abs=1e-4)


def test_equation_10(tiny):
    context = make_context(tiny("llava"))
    trials = make_trials(context)
    expected = stock_nll(context.twin, trials[0], context.task.query.prompt, "Yes </s>")
    assert evaluate(context, trials).loss.item() == pytest.approx(expected, abs=1e-4)


def test_the_papers_constants():
    blip = Recipe(nll_cap=12, clean_weight=0.3, decode_every=100)
    assert [FAMILIES[name].recipe for name in ("blip2", "blip2-vit-l", "instructblip")] == [blip] * 3
    assert FAMILIES["openflamingo"].recipe == Recipe(100, 0, 100)
    assert [FAMILIES[name].recipe for name in ("llava", "llava-next")] == [Recipe(None, 0, 50), Recipe(12, 0, 50)]
