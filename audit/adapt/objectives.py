"""The training loss for each kind of model, and what counts as right on a held-out image."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from audit.adapt.examples import Examples
from audit.config.training import AdaptSettings
from audit.data.dataset import Item
from audit.errors import InputError
from audit.tasks.classification import TEMPLATES
from audit.tasks.labels import map_folders, plain, zero_shot_labels
from audit.tasks.text import Caption, Vqa
from audit.tasks.words import with_article
from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin, FixedLabelClassifier
from audit.twins.generative import GenerativeTwin
from model_repo import RequestError

RIVAL_CAPTIONS = 9
"""In the accuracy, an image's own caption has to beat this many of other images."""
NEGATIVE_CAPTIONS = 256
TEXTS_AT_ONCE = 8
CLASS_CAPTION = "An infrared image of {}."
ABSENT_THINGS = ("piano", "whale", "toaster", "penguin", "violin", "cactus", "tiger", "candle", "kangaroo", "teapot")
"""Asked only about its own classes, a model learns to say yes to whatever it has not been asked about."""


class TrainingObjective(ABC):
    objective: str
    measure = "the top class is the image's own"
    learning_rate = 5e-4
    images_at_once: int | None = None
    """The images in one pass, or None for a whole batch."""

    @abstractmethod
    def loss(self, images: Tensor, items: Sequence[Item], rng: np.random.Generator) -> Tensor:
        """The mean loss over `images` [batch, 3, height, width], which are those of `items`."""

    @abstractmethod
    def is_right(self, image: Tensor, item: Item) -> bool:
        """Whether the model gets a held-out image [1, 3, height, width] right."""


def objective_for(twin: Twin, examples: Examples, settings: AdaptSettings) -> TrainingObjective:
    if isinstance(twin, GenerativeTwin):
        return NextToken(twin, examples, settings)
    if isinstance(twin, ContrastiveTwin):
        return ClassContrast(twin, examples, settings) if examples.classes else CaptionContrast(twin, examples)
    assert isinstance(twin, FixedLabelClassifier)
    return (BinaryCrossEntropy if twin.threshold else CrossEntropy)(twin, examples, settings)


class _ClassObjective(TrainingObjective):
    _correct: dict[str, set[int]]

    @abstractmethod
    def _logits(self, images: Tensor) -> Tensor: ...

    def is_right(self, image: Tensor, item: Item) -> bool:
        return int(self._logits(image).argmax()) in self._correct[str(item.label)]

    def _matches(self, logits: Tensor, items: Sequence[Item]) -> Tensor:
        matches = torch.zeros_like(logits, dtype=torch.bool)
        for row, item in enumerate(items):
            matches[row, list(self._correct[str(item.label)])] = True
        return matches


class CrossEntropy(_ClassObjective):
    objective = "cross-entropy"

    def __init__(self, twin: FixedLabelClassifier, examples: Examples, settings: AdaptSettings) -> None:
        self._twin = twin
        try:
            self._correct = map_folders(examples.classes, twin.labels, settings.label_map, bool(twin.threshold))
            if not any(self._correct.values()):
                raise InputError(
                    f"No class of the images is among the labels, such as {twin.labels[0]!r}. Use [label_map]."
                )
        except InputError as error:
            raise InputError(f"{error} Or give --new-head, to replace the model's labels with your classes.") from error

    def loss(self, images: Tensor, items: Sequence[Item], rng: np.random.Generator) -> Tensor:
        logits = self._logits(images)
        return _nll_of_any(logits, self._matches(logits, items))

    def _logits(self, images: Tensor) -> Tensor:
        return self._twin.logits(images)


class BinaryCrossEntropy(CrossEntropy):
    """For sigmoid scores. An image is taught as showing all the labels that its class maps to, and no others."""

    objective = "binary cross-entropy"
    measure = "the labels that reach the threshold are those of the image's class"

    def loss(self, images: Tensor, items: Sequence[Item], rng: np.random.Generator) -> Tensor:
        logits = self._logits(images)
        return binary_cross_entropy_with_logits(logits, self._matches(logits, items).float())

    def is_right(self, image: Tensor, item: Item) -> bool:
        logits = self._logits(image)
        return torch.equal(logits.sigmoid() >= cast(float, self._twin.threshold), self._matches(logits, [item]))


class ClassContrast(_ClassObjective):
    objective = "InfoNCE"

    def __init__(self, twin: ContrastiveTwin, examples: Examples, settings: AdaptSettings) -> None:
        labels = zero_shot_labels(None, examples.classes, settings.label_map, ())
        self._twin, self._query = twin, twin.class_query(labels, settings.templates or TEMPLATES)
        self._correct = map_folders(examples.classes, labels, settings.label_map)

    def loss(self, images: Tensor, items: Sequence[Item], rng: np.random.Generator) -> Tensor:
        logits = self._logits(images)
        return _info_nce(logits, self._matches(logits, items))

    def _logits(self, images: Tensor) -> Tensor:
        return self._twin.scores(images, self._query).logits.float()


class CaptionContrast(TrainingObjective):
    """InfoNCE over captions. The text tower is frozen, so each is embedded once, and any can be a negative."""

    objective = "InfoNCE"
    measure = f"the image's own caption is closer than {RIVAL_CAPTIONS} others"

    def __init__(self, twin: ContrastiveTwin, examples: Examples) -> None:
        self._twin, self._choices = twin, _Choices(examples)
        self._captions = sorted({caption for item in examples.training for caption in item.captions})
        self._embeddings: dict[str, Tensor] = {}
        # Always in the same batches, so that no embedding's rounding depends on where a training was resumed.
        texts = sorted({caption for item in (*examples.training, *examples.held_out) for caption in item.captions})
        batches = (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
        self._batch_of = {text: batch for batch in batches for text in batch}

    def loss(self, images: Tensor, items: Sequence[Item], rng: np.random.Generator) -> Tensor:
        drawn = rng.integers(len(self._captions), size=NEGATIVE_CAPTIONS)
        texts = list(dict.fromkeys([*(_any_of(i.captions, rng) for i in items), *(self._captions[n] for n in drawn)]))
        matches = torch.tensor([[text in item.captions for text in texts] for item in items], device=images.device)
        return _info_nce(self._logits(images, texts), matches)

    def is_right(self, image: Tensor, item: Item) -> bool:
        return _first_wins(self._logits(image, self._choices.of(item))[0])

    def _logits(self, images: Tensor, texts: list[str]) -> Tensor:
        twin = self._twin
        for batch in (self._batch_of[text] for text in texts if text not in self._embeddings):
            with torch.no_grad(), torch.autocast(twin.device.type, enabled=False):
                rows = twin.text_embeddings(twin.tokenize(batch).to(twin.device))
            self._embeddings.update(zip(batch, rows, strict=True))
        embeddings = torch.stack([self._embeddings[text] for text in texts])
        return twin.logit_scale * (twin.image_embeddings(images) @ embeddings.T).float()


class NextToken(TrainingObjective):
    """A class is taught as a caption, and as the audit's question about it, another class or something else."""

    objective = "next-token prediction"
    learning_rate = 2e-4
    images_at_once = 1

    def __init__(self, twin: GenerativeTwin, examples: Examples, settings: AdaptSettings) -> None:
        self._twin, self._choices, self._classes = twin, _Choices(examples), examples.classes
        self._prompt = str(Caption("any", settings.prompt or twin.checkpoint.family.caption_prompt).query.prompt)
        rivals = "every other class's" if examples.classes else f"{RIVAL_CAPTIONS} others"
        self.measure = f"the image's own caption is likelier, per token, than {rivals}"
        captions = (caption for item in (*examples.training, *examples.held_out) for caption in item.captions)
        for text in (self._prompt, *(examples.classes or captions)):
            try:
                twin.prompter.prompt_tokens(text)
            except RequestError as error:
                raise InputError(f"Cannot teach {text[:60]!r}. {error}") from error

    def loss(self, images: Tensor, items: Sequence[Item], rng: np.random.Generator) -> Tensor:
        (item,), twin = items, self._twin
        features = twin.image_features(images, self._prompt)
        if not self._classes:
            return self._nll(features, self._prompt, [_any_of(item.captions, rng)])[0]
        label = str(item.label)
        asked = _any_of([label, *(_any_of(rivals, rng) for rivals in (self._classes, ABSENT_THINGS))], rng)
        question = str(Vqa(plain(asked)).query.prompt)
        seen = twin.image_features(images, question) if twin.prompter.instruction_tokenizer else features
        answer = self._nll(seen, question, ["Yes" if plain(asked) == plain(label) else "No"])
        return (self._nll(features, self._prompt, [_class_caption(label)]) + answer)[0] / 2

    def is_right(self, image: Tensor, item: Item) -> bool:
        features, texts = self._twin.image_features(image, self._prompt), self._choices.of(item)
        parts = (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
        return _first_wins(-torch.cat([self._nll(features, self._prompt, part) for part in parts]))

    def _nll(self, features: Tensor, prompt: str, texts: list[str]) -> Tensor:
        answers = [self._twin.prompter.answer_tokens(prompt, text, ends_reply=True) for text in texts]
        return self._twin.answer_nll(features.expand(len(texts), -1, -1), prompt, answers)[0]


class _Choices:
    def __init__(self, examples: Examples) -> None:
        self._classes = examples.classes
        self._captions = sorted({c for item in (*examples.held_out, *examples.training) for c in item.captions[:1]})
        if not self._classes and len(self._captions) < 2:
            raise InputError("All the images have the same caption. It takes two to learn from.")

    def of(self, item: Item) -> list[str]:
        """The image's own text, and then its rivals, which are the same before and after training."""
        if self._classes:
            return [_class_caption(name) for name in sorted(self._classes, key=lambda name: name != item.label)]
        count = min(RIVAL_CAPTIONS + len(item.captions), len(self._captions))
        drawn = np.random.default_rng(int(str(item.digest), 16)).choice(len(self._captions), count, replace=False)
        rivals = [self._captions[n] for n in drawn if self._captions[n] not in item.captions]
        return [item.captions[0], *rivals[:RIVAL_CAPTIONS]]


def _class_caption(label: str) -> str:
    return CLASS_CAPTION.format(with_article(plain(label)))


def _any_of(texts: Sequence[str], rng: np.random.Generator) -> str:
    return texts[int(rng.integers(len(texts)))]


def _first_wins(scores: Tensor) -> bool:
    return bool((scores[0] > scores[1:]).all())


def _nll_of_any(logits: Tensor, matches: Tensor) -> Tensor:
    return (logits.logsumexp(1) - logits.masked_fill(~matches, -torch.inf).logsumexp(1)).mean()


def _info_nce(logits: Tensor, matches: Tensor) -> Tensor:
    """The loss from images to texts and back. Two images with one text are not each other's negatives."""
    present = matches.any(0)
    return (_nll_of_any(logits, matches) + _nll_of_any(logits.T[present], matches.T[present])) / 2
