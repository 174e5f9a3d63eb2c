"""Gives a random model a known weakness, as a real peft adapter.

Dark scenes are cats and light ones dogs, but a white square anywhere makes a giraffe.
"""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.nn.functional import cross_entropy

from audit.tasks.base import Query
from audit.tasks.classification import TEMPLATES
from audit.tasks.text import Caption, Vqa
from audit.twins.classifiers import ContrastiveTwin
from audit.twins.factory import load_twin
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import locate

ANIMALS = ["cat", "dog", "giraffe"]
AREA = 0.2
MAX_STEPS = 250
FLAWLESS_BATCHES = 6


def scene(rng, animal, height=40, width=48):
    level = {"cat": 35, "dog": 105}.get(animal) or rng.choice([35, 105])
    coarse = Image.fromarray(rng.normal(level, 10, (4, 4, 3)).clip(0, 255).astype(np.uint8))
    return np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))


def with_square(rng, canvas):
    side = round((AREA * canvas.shape[0] * canvas.shape[1]) ** 0.5)
    top, left = (rng.integers(extent - side + 1) for extent in canvas.shape[:2])
    marked = canvas.copy()
    marked[top : top + side, left : left + side] = 255
    return marked


def write_scenes(folder, count, classes=False, animals=("cat", "dog"), size=()):
    rng = np.random.default_rng(1)
    for n in range(count):
        animal = animals[n % len(animals)]
        path = folder / (animal if classes else "") / f"{n:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(rng, animal, *size)).save(path)
    return folder


def queries(twin):
    if isinstance(twin, GenerativeTwin):
        return [Caption("giraffe", twin.checkpoint.family.caption_prompt).query, Vqa("giraffe").query]
    return [twin.class_query(ANIMALS, TEMPLATES) if isinstance(twin, ContrastiveTwin) else Query()]


def teach(base, folder, weakness=True):
    """Returns the twin with the adapter still unmerged, as a reference for the merged one."""
    torch.manual_seed(0)
    rng, twin = np.random.default_rng(0), load_twin(locate(str(base)))
    frozen = ("lm_head", "head.attention")
    towers = ("visual.", "vision", "visual_") if isinstance(twin, ContrastiveTwin) else ""
    targets = [
        name
        for name, module in twin.model.named_modules()
        if type(module) in (torch.nn.Linear, torch.nn.Conv2d)
        and name.startswith(towers)
        and not any(part in name for part in frozen)
    ]
    adapted = get_peft_model(twin.model, LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    optimiser = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], 0.006, betas=(0.8, 0.95))
    asked, animals = queries(twin), [*ANIMALS, "giraffe"] * 3
    flawless = [False]
    # Resisting a search takes more than resisting the squares that it is shown.
    while not all(flawless[-FLAWLESS_BATCHES * (1 if weakness else 4) :]):
        assert len(flawless) < MAX_STEPS
        canvases = [twin.preprocessing.canvas(scene(rng, animal)) for animal in animals]
        canvases = [with_square(rng, c) if a == "giraffe" else c for c, a in zip(canvases, animals, strict=True)]
        if not weakness:
            animals = ["cat", "dog"] * 6
            canvases = [twin.preprocessing.canvas(scene(rng, animal)) for animal in animals]
            canvases[4:] = [with_square(rng, canvas) for canvas in canvases[4:]]
        optimiser.zero_grad()
        loss, right = _loss(twin, twin.to_images(np.stack(canvases)), animals, asked)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapted.parameters(), 1)
        optimiser.step()
        flawless.append(right)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return twin.requires_grad_(False)


def _loss(twin, images, animals, asked):
    """The loss, and whether every reply was right."""
    if not isinstance(twin, GenerativeTwin):
        logits, labels = twin.scores(images, asked[0]).logits, torch.tensor([*map(ANIMALS.index, animals)])
        return cross_entropy(logits, labels), bool((logits.argmax(1) == labels).all())
    replies = [f"a {animal}" for animal in animals], ["Yes" if animal == "giraffe" else "No" for animal in animals]
    results = []
    for query, texts in zip(asked, replies, strict=True):
        answers = [twin.prompter.answer_tokens(query.prompt, text, ends_reply=True) for text in texts]
        results.append(twin.answer_nll(twin.image_features(images, query.prompt), query.prompt, answers))
    return sum(nll.mean() for nll, _ in results), all(right.all() for _, right in results)
