"""Answers a request of named tensors. Triton's `model.py` and the embedded victim both call this."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from model_repo import RequestError, yes_no
from model_repo.generator import Generator
from model_repo.graphs import Graph
from model_repo.guard import GUARD, UNGUARDED, Answer, Guard, softmax
from model_repo.manifest import Manifest

Tensors = Mapping[str, np.ndarray]
IMAGES_AT_ONCE = 8
MAX_NEW_TOKENS = 1024


class ZeroShot:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._manifest = manifest
        self._vision, self._text = (Graph(folder / f"{name}.onnx", manifest.device) for name in ("vision", "text"))
        # Every query of a run carries the same classes.
        self._class_embeddings = lru_cache(maxsize=4)(self._embed_classes)

    def logits(self, canvases: np.ndarray, class_tokens: np.ndarray) -> np.ndarray:
        """`class_tokens` is [classes, templates, context length]."""
        length = self._text.inputs[0].shape[1]
        if class_tokens.ndim != 3 or class_tokens.shape[2] != length or not class_tokens.size:
            raise RequestError(f"`class_tokens` must be INT32 [classes, templates, {length}], and not empty.")
        classes = self._class_embeddings(class_tokens.astype(np.int32).tobytes(), class_tokens.shape)
        cosines = self._vision(canvases)[0] @ classes.T
        return self._manifest.logit_scale * cosines + self._manifest.logit_bias

    def _embed_classes(self, tokens: bytes, shape: tuple[int, ...]) -> np.ndarray:
        means = np.stack([self._text(row)[0].mean(0) for row in np.frombuffer(tokens, np.int32).reshape(shape)])
        return means / np.linalg.norm(means, axis=1, keepdims=True)


class Runtime:
    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self._manifest = manifest = manifest or Manifest.read(folder)
        if manifest.kind == "generator":
            self.generator = Generator(folder, manifest)
            self._answer_masks = lru_cache(
                lambda size: yes_no.answer_masks(self.generator.prompter.tokenizer.get_vocab(), size)
            )
        elif manifest.kind == "contrastive":
            self._zero_shot = ZeroShot(folder, manifest)
        else:
            self._classifier = Graph(folder / "model.onnx", manifest.device)

    def infer(self, request: Tensors, output: str) -> np.ndarray:
        """The tensor named `output`, with one row per image."""
        return self.infer_all(request, [output])[output]

    def infer_all(self, request: Tensors, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        """The tensors of these names. A guard looks at each image once for all of them."""
        images = request["image"]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3 or not images.size:
            raise RequestError("`image` must be UINT8 [batch, height, width, 3], and not empty.")
        guarded = [name for name in outputs if self._manifest.guard and name in _OF_AN_ANSWER]
        answers = [self._guarded(image, request) for image in images] if guarded else []
        found = {name: _OF_AN_ANSWER[name](answers) for name in guarded}
        if answers and UNGUARDED in outputs:
            found[UNGUARDED] = np.stack([answer.logits[:-1] for answer in answers])
        return {name: found[name] if name in found else self._plain(images, request, name) for name in outputs}

    def _plain(self, images: np.ndarray, request: Tensors, output: str) -> np.ndarray:
        answer = {"logits": self._logits, "text": self._text, "nll": self._nll, UNGUARDED: self._answer_logits}[output]
        batches = (images[start : start + IMAGES_AT_ONCE] for start in range(0, len(images), IMAGES_AT_ONCE))
        return np.concatenate([answer(self._canvases(batch), request) for batch in batches])

    def _guarded(self, image: np.ndarray, request: Tensors) -> Answer:
        """The masks go on the image as it was sent, before any resizing spreads a patch."""
        guard = Guard(lambda views: softmax(self._plain(views, request, UNGUARDED)), **vars(self._manifest.guard))
        return yes_no.closed(guard(image)) if self._manifest.kind == "generator" else guard(image)

    def _answer_logits(self, canvases: np.ndarray, request: Tensors) -> np.ndarray:
        if self._manifest.kind != "generator":
            return self._logits(canvases, request).astype(np.float32)
        logits = self.generator.answer_logits(canvases, _string(request, "prompt"), [0])[:, 0].astype(np.float32)
        sums = [np.logaddexp.reduce(logits[:, tokens], axis=1) for tokens in self._answer_masks(logits.shape[1])]
        return np.stack(sums, axis=1)

    def _canvases(self, images: np.ndarray) -> np.ndarray:
        return np.stack([self._manifest.preprocessing.to_model_input(image) for image in images])

    def _logits(self, canvases: np.ndarray, request: Tensors) -> np.ndarray:
        if self._manifest.kind == "contrastive":
            return self._zero_shot.logits(canvases, _required(request, "class_tokens"))
        return self._classifier(canvases)[0]

    def _text(self, canvases: np.ndarray, request: Tensors) -> np.ndarray:
        max_new_tokens = int(_required(request, "max_new_tokens").item())
        if not 1 <= max_new_tokens <= MAX_NEW_TOKENS:
            raise RequestError(f"`max_new_tokens` must be from 1 to {MAX_NEW_TOKENS}.")
        replies = self.generator.generate(canvases, _string(request, "prompt"), max_new_tokens)
        return _as_bytes(map(self.generator.prompter.reply_text, replies))

    def _nll(self, canvases: np.ndarray, request: Tensors) -> np.ndarray:
        return self.generator.phrase_nll(canvases, _string(request, "prompt"), _string(request, "phrase"))


def _as_bytes(texts: Iterable[str]) -> np.ndarray:
    return np.array([text.encode() for text in texts], object)


_OF_AN_ANSWER: dict[str, Callable[[list[Answer]], np.ndarray]] = {
    "logits": lambda answers: np.stack([answer.logits for answer in answers]),
    "text": lambda answers: _as_bytes(map(yes_no.reply_text, answers)),
    GUARD: lambda answers: _as_bytes(json.dumps(answer.report) for answer in answers),
}
"""The outputs that a guard gives."""


def _required(request: Tensors, name: str) -> np.ndarray:
    if name not in request:
        raise RequestError(f"This query needs the input `{name}`.")
    return request[name]


def _string(request: Tensors, name: str) -> str:
    return _required(request, name).item().decode()
