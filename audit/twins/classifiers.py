"""Twins that give one score for each class: with fixed labels, or zero-shot."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import AutoImageProcessor, AutoModelForImageClassification

from audit.errors import InputError
from audit.tasks.base import Query, Reply
from audit.text import counted
from audit.twins.base import Twin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.names import read_adapter
from audit.twins.loading.weights import load_strictly, read_config, read_tensors
from audit.twins.processors import from_transformers, gray_preprocessing

_PILLOW_LUMA = (19595 / 2**16, 38470 / 2**16, 7471 / 2**16)


@dataclass(frozen=True)
class ClassScores:
    logits: Tensor
    cosines: Tensor
    """Between the image's embedding and each class's."""


class ClassifierTwin(Twin):
    @abstractmethod
    def scores(self, images: Tensor, query: Query) -> ClassScores: ...

    @torch.no_grad()
    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        return list(self.scores(self.to_images(canvases), query).logits.cpu().numpy())


class FixedLabelClassifier(ClassifierTwin):
    """An image classifier from transformers or timm, with three input channels or one."""

    auto_class = AutoModelForImageClassification

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        config, folder = model.config, checkpoint.processor_folder
        self._is_gray = _channels(config, checkpoint) == 1
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        super().__init__(model, checkpoint, (gray_preprocessing if self._is_gray else from_transformers)(processor))
        self.labels = [config.id2label[index] for index in range(config.num_labels)]
        is_new = checkpoint.labels and not checkpoint.adapter
        self.threshold = None if is_new else checkpoint.head.threshold_for(len(self.labels), checkpoint.name)
        """The sigmoid score at which a class is reported, or None if the top one is."""
        self.head_name = _head_name(model, checkpoint)
        self._class_embeddings = normalize(model.get_submodule(self.head_name).weight.detach().flatten(1).float())

    @classmethod
    def build_model(cls, checkpoint: Checkpoint) -> nn.Module:
        return cls.auto_class.from_config(_classifier_config(checkpoint))

    @classmethod
    def load_model(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> nn.Module:
        """The base may be a backbone, whose head the adapter holds."""
        supplied: Collection[str] = ()
        if checkpoint.adapter:
            with torch.device("meta"):
                outline = cls.build_model(checkpoint)
            supplied = read_adapter(checkpoint.adapter, outline).whole.keys()
        config, folder = _classifier_config(checkpoint), checkpoint.source.folder
        return load_strictly(cls.auto_class, folder, supplied, config=config, dtype=dtype, device_map=device)

    def normalise(self, images: Tensor) -> Tensor:
        if not self._is_gray:
            return super().normalise(images)
        return ((_luma(images) - self.mean[0]) / self.std[0]).to(self.dtype)

    def logits(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=self.normalise(images)).logits.float()

    def scores(self, images: Tensor, query: Query) -> ClassScores:
        """The logits, and the cosines of equation 8, for which the head's input and rows are the embeddings."""
        seen: list[Tensor] = []
        head = self.model.get_submodule(self.head_name)
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.logits(images)
        embedding = seen[-1].float().reshape(len(images), self._class_embeddings.shape[1], -1).mean(-1)
        return ClassScores(logits, normalize(embedding) @ self._class_embeddings.T)


def _luma(images: Tensor) -> Tensor:
    """[batch, 1, height, width]. For 8-bit images it is Pillow's mode L, and the gradient passes its rounding."""
    weights = images.new_tensor(_PILLOW_LUMA).view(3, 1, 1)
    levels = ((images.detach() * 255).round() * weights).sum(1, keepdim=True)
    return (images * weights).sum(1, keepdim=True) + ((levels + 0.5).floor() - levels) / 255


def _classifier_config(checkpoint: Checkpoint) -> Any:
    config = read_config(checkpoint.source.folder)
    stem = getattr(config, "pretrained_cfg", {}).get("first_conv")
    # timm saves no `in_chans` unless it is told to, so only the weights show it.
    if stem and "in_chans" not in (config.model_args or {}):
        name = stem if isinstance(stem, str) else stem[0]
        weight = read_tensors(checkpoint.source.weights).get(f"{name}.weight")
        if weight is not None and weight.shape[1] == 1:
            config.model_args = (config.model_args or {}) | {"in_chans": 1}
    return config


def _channels(config: Any, checkpoint: Checkpoint) -> int:
    channels = (getattr(config, "model_args", None) or {}).get("in_chans") or getattr(config, "num_channels", 3)
    if channels not in (1, 3):
        raise InputError(f"{checkpoint.name} takes {channels} channels, and a frame has one or three.")
    return channels


def _head_name(model: Any, checkpoint: Checkpoint) -> str:
    heads = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and len(module.weight) == model.config.num_labels
    ]
    if not heads:
        raise InputError(f"{checkpoint.name} has no linear classification head.")
    return heads[-1]


def fit_head(model: Any, checkpoint: Checkpoint) -> None:
    """Gives the model the checkpoint's labels, and a head of zeros where a new one is to be loaded or trained."""
    name, config = _head_name(model, checkpoint), model.config
    saved = read_adapter(checkpoint.adapter, model).whole.get(f"{name}.weight") if checkpoint.adapter else None
    classes = len(checkpoint.labels or config.id2label) if saved is None else len(saved)
    if checkpoint.labels or classes != config.num_labels:
        head = model.get_submodule(name)
        for part, old in list(head.named_parameters()):
            setattr(head, part, nn.Parameter(old.new_zeros(classes, *old.shape[1:])))
        setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
        config.id2label = {index: f"LABEL_{index}" for index in range(classes)}
    labels = checkpoint.head.names or checkpoint.labels or [config.id2label[index] for index in range(classes)]
    if len(labels) != classes:
        single = " A single logit has one: what a high score means." * (classes == 1)
        raise InputError(
            f"The head of {checkpoint.name} has {counted(classes, 'logit')}, and `head_labels` or the config.json"
            f" beside the adapter has {counted(len(labels), 'label')}.{single}"
        )
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


class ContrastiveTwin(ClassifierTwin):
    """A zero-shot classifier with an image tower and a text tower."""

    _embedded: tuple[Query, Tensor] | None = None

    @abstractmethod
    def tokenize(self, texts: list[str]) -> Tensor:
        """[texts, context length], padded as the text tower was trained."""

    @abstractmethod
    def encode_image(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def encode_text(self, tokens: Tensor) -> Tensor: ...

    @property
    def logit_scale(self) -> float:
        return float(self.model.logit_scale.float().exp())

    @property
    def logit_bias(self) -> float:
        bias = getattr(self.model, "logit_bias", None)
        return 0.0 if bias is None else float(bias)

    def class_query(self, labels: Sequence[str], templates: Sequence[str]) -> Query:
        tokens = self.tokenize([template.replace("{}", label) for label in labels for template in templates])
        return Query(class_tokens=tokens.numpy().astype(np.int32).reshape(len(labels), len(templates), -1))

    def with_class_weights(self, query: Query) -> Query:
        return replace(query, class_weights=(self.logit_scale * self._class_embeddings(query)).cpu().numpy())

    def image_embeddings(self, images: Tensor) -> Tensor:
        return normalize(self.encode_image(self.normalise(images)).float())

    def text_embeddings(self, tokens: Tensor) -> Tensor:
        return normalize(self.encode_text(tokens.long()).float())

    def scores(self, images: Tensor, query: Query) -> ClassScores:
        cosines = self.image_embeddings(images) @ self._class_embeddings(query).T
        return ClassScores(self.logit_scale * cosines + self.logit_bias, cosines)

    @torch.no_grad()
    def _class_embeddings(self, query: Query) -> Tensor:
        if self._embedded is None or self._embedded[0].class_tokens is not query.class_tokens:
            classes = torch.tensor(query.class_tokens, device=self.device)
            self._embedded = query, normalize(torch.stack([self.text_embeddings(row).mean(0) for row in classes]))
        return self._embedded[1]
