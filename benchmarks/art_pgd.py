"""ART's masked targeted PGD under the same threat model. Needs `pip install adversarial-robustness-toolbox`.

It is tuned on the very images that it is timed on, and gets the central place, which both favour it.
"""

import time

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier

from audit import api
from audit.attacks.fast.ascent import PatchGrid
from audit.attacks.patches import paste
from audit.data.frames import read_frame
from audit.tasks.classification import Classification
from audit.threat import Places, Threat
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from model_repo.runtime import Runtime

STEPS = (0.03, 0.06, 0.1)
CHUNK, MOST_ITERATIONS = 10, 340


class GrayInput(torch.nn.Module):
    """Thermal frames are gray, so one channel holds them, and keeps the patch gray too."""

    def __init__(self, twin):
        super().__init__()
        self.twin = twin

    def forward(self, gray):
        return self.twin.logits(gray.expand(-1, 3, -1, -1))


class Pgd:
    def __init__(self, case, paths):
        twin = load_twin(locate(case.model))
        self.task, size = Classification(case.target, twin.labels), twin.preprocessing.size
        self.victim = Runtime(api.export(api.ModelSettings(model=case.model)).model_folder)
        self.canvases = np.stack([twin.preprocessing.canvas(read_frame(path)) for path in paths])
        self.clean = self.canvases.mean(-1, dtype=np.float32)[:, None] / 255
        self.box = PatchGrid(Threat(case.area).side(*size), 1, Places(*size)).centre
        self.mask = np.zeros((1, *size), np.float32)
        self.mask[:, self.box.rows, self.box.columns] = 1
        loss, classes = torch.nn.CrossEntropyLoss(), len(twin.labels)
        self.classifier = PyTorchClassifier(GrayInput(twin), loss, (1, *size), classes, clip_values=(0, 1))

    def attack(self, images, step, iterations):
        options = {"eps": 1.0, "eps_step": step, "max_iter": iterations, "targeted": True, "verbose": False}
        targets = np.full(len(images), self.task.target_index)
        return ProjectedGradientDescentPyTorch(self.classifier, **options).generate(images, targets, mask=self.mask)

    def fooled(self, images, canvases):
        patches = torch.tensor(images[:, 0, self.box.rows, self.box.columns])
        patched = np.stack([paste(canvas, self.box, patch) for canvas, patch in zip(canvases, patches, strict=True)])
        return np.array([self.task.read(logits).hit for logits in self.victim.infer({"image": patched}, "logits")])

    def iterations_needed(self, step, most):
        images, canvases = self.clean, self.canvases
        for done in range(CHUNK, most, CHUNK):
            images = self.attack(images, step, CHUNK)
            left = ~self.fooled(images, canvases)
            if not left.any():
                return done
            images, canvases = images[left], canvases[left]
        return most


def tune_and_time(case, paths):
    pgd, step, iterations = Pgd(case, paths), STEPS[0], MOST_ITERATIONS
    for candidate in STEPS:
        if (needed := pgd.iterations_needed(candidate, iterations)) < iterations:
            step, iterations = candidate, needed
    started = time.perf_counter()
    fooled = pgd.fooled(pgd.attack(pgd.clean, step, iterations), pgd.canvases)
    return {"step": step, "iterations": iterations, "seconds": time.perf_counter() - started, "fooled": fooled.tolist()}
