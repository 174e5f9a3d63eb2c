"""A generative model over its graphs: greedy decoding and the likelihood of a phrase."""

import hashlib
from pathlib import Path

import numpy as np
from onnxruntime import OrtValue

from model_repo import RequestError
from model_repo.graphs import Graph
from model_repo.manifest import INSTRUCTION_TOKENIZER, TOKENIZER, Manifest, read_tokenizer
from model_repo.prompts import Prompter, PromptTokens
from model_repo.tiling import cut_views, plan_tiles, source_views

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class Generator:
    """Greedy decoding over the exported graphs. A batch shares one prompt and image size, so nothing is padded."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        assert manifest.prompt_format
        self._preprocessing = manifest.preprocessing
        instructions = folder / INSTRUCTION_TOKENIZER
        self.prompter = Prompter(
            manifest.prompt_format,
            read_tokenizer(folder / TOKENIZER),
            read_tokenizer(instructions) if instructions.exists() else None,
        )
        self._vision, self._embedding, self._decoder = (
            Graph(folder / f"{name}.onnx", manifest.device) for name in ("vision", "embedding", "decoder")
        )
        has_encoder = self.prompter.form.decoder_start_id is not None
        self._encoder = Graph(folder / "encoder.onnx", manifest.device) if has_encoder else None
        self._last_seen: tuple[object, np.ndarray] | None = None

    def generate(self, canvases: np.ndarray, prompt: str, max_new_tokens: int) -> list[list[int]]:
        """Each row's greedy token ids, with the end token if it came."""
        embeds, context = self._open(canvases, prompt)
        past = self._empty_cache(embeds)
        replies: list[list[int]] = [[] for _ in canvases]
        rows = np.arange(len(canvases))
        for _ in range(max_new_tokens):
            logits, past = self._decode(embeds, 1, past, context)
            tokens = self._scores(logits, prompt, [replies[row] for row in rows])[:, -1].argmax(-1)
            for row, token in zip(rows, tokens, strict=True):
                replies[row].append(int(token))
            going = ~np.isin(tokens, self.prompter.form.eos_token_ids)
            if not going.any():
                break
            if not going.all():
                rows, tokens = rows[going], tokens[going]
                past, context = self._rows_of(past, going), self._rows_of(context, going)
            (embeds,) = self._embedding(tokens[:, None])
        return replies

    def answer_logits(self, canvases: np.ndarray, prompt: str, answer: list[int]) -> np.ndarray:
        """[batch, len(answer), vocabulary]: the logits before each token of `answer`."""
        embeds, context = self._open(canvases, prompt)
        embeds = np.concatenate([embeds, self._embed(answer[:-1], len(embeds))], axis=1)
        logits, _ = self._decode(embeds, len(answer), self._empty_cache(embeds), context)
        return self._scores(logits, prompt, [answer[:-1]] * len(canvases))

    def phrase_nll(self, canvases: np.ndarray, prompt: str, phrase: str) -> np.ndarray:
        """The mean negative log likelihood of the tokens of a reply that starts with `phrase`."""
        if not phrase.strip():
            raise RequestError("The phrase is empty.")
        answer = self.prompter.answer_tokens(prompt, phrase)
        logits = self.answer_logits(canvases, prompt, answer).astype(np.float64)
        chosen = logits[:, np.arange(len(answer)), answer]
        return (np.logaddexp.reduce(logits, axis=-1) - chosen).mean(axis=1).astype(np.float32)

    def _open(self, canvases: np.ndarray, prompt: str) -> tuple[np.ndarray, list[OrtValue]]:
        """The embeddings of the prompt with its image, and the context that the decoder cross-attends to."""
        tokens, batch = self.prompter.prompt_tokens(prompt), len(canvases)
        features = self._image_features(canvases, tokens)
        before, after = self._embed(tokens.before_image, batch), self._embed(tokens.after_image, batch)
        if self.prompter.form.image_in_context:
            return after, [self._decoder.resident(features)]
        embeds = np.concatenate([before, features, after], axis=1)
        if self._encoder and self.prompter.form.decoder_start_id is not None:
            context = [*map(self._decoder.resident, self._encoder(embeds))]
            return self._embed([self.prompter.form.decoder_start_id], batch), context
        return embeds, []

    def _image_features(self, canvases: np.ndarray, tokens: PromptTokens) -> np.ndarray:
        """Those of the last images are kept, for a second question about them."""
        key = canvases.shape, hashlib.sha256(canvases.tobytes()).digest(), tokens.instruction
        if (last := self._last_seen) is None or last[0] != key:
            last = self._last_seen = key, self._encoded(canvases, tokens)
        return last[1]

    def _encoded(self, canvases: np.ndarray, tokens: PromptTokens) -> np.ndarray:
        if self._preprocessing.from_source:
            views = zip(*(source_views(canvas, self._preprocessing) for canvas in canvases), strict=True)
            return np.concatenate([self._vision(np.stack(view))[0] for view in views], axis=1)
        if not self._preprocessing.tile_grids:
            instruction = [np.tile(tokens.instruction, (len(canvases), 1))] if tokens.instruction else []
            return self._vision(canvases, *instruction)[0]
        layout = plan_tiles(self._preprocessing, *canvases.shape[1:3])
        rows = []
        for canvas in canvases:
            (tiles,) = self._vision(cut_views(canvas, layout, self._preprocessing.resample))
            rows.append(tiles.reshape(-1, tiles.shape[-1])[layout.token_order(tiles.shape[1])])
        return np.stack(rows)

    def _embed(self, ids: list[int], batch: int) -> np.ndarray:
        return self._embedding(np.tile(np.array(ids, np.int64), (batch, 1)))[0]

    def _empty_cache(self, embeds: np.ndarray) -> list[np.ndarray | OrtValue]:
        past = [spec for spec in self._decoder.inputs if spec.name.startswith("past")]
        return [np.zeros((len(embeds), s.shape[1], 0, s.shape[3]), _DTYPES[s.type]) for s in past]

    def _rows_of(self, tensors: list[OrtValue], kept: np.ndarray) -> list[OrtValue]:
        """Only here does the cache cross to the host, once for each reply that ends before another."""
        return [self._decoder.resident(tensor.numpy()[kept]) for tensor in tensors]

    def _decode(
        self, embeds: np.ndarray, last: int, past: list[np.ndarray | OrtValue], context: list[OrtValue]
    ) -> tuple[np.ndarray, list[OrtValue]]:
        positions = np.arange(embeds.shape[1] - last, embeds.shape[1], dtype=np.int64)
        logits, present = self._decoder.run_resident(embeds, positions, *past, *context)
        if not np.isfinite(logits).all():
            # argmax would quietly turn NaN into token 0.
            raise FloatingPointError("The decoder's logits are not finite.")
        return logits, present

    def _scores(self, logits: np.ndarray, prompt: str, written: list[list[int]]) -> np.ndarray:
        """What greedy decoding goes by, from the logits and the tokens that each image has so far."""
        prompter = self.prompter
        if prompter.form.repetition_penalty == 1:
            return logits
        return prompter.penalised(logits, prompter.repeats(prompt, written, *logits.shape[1:]))
