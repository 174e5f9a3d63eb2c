"""Both kinds of error of the agreement check on chat servers: sound twins that fail, and wrong ones that pass.

python -m benchmarks.agreement record FOLDER MODEL NAME URL         asks the model NAME each probe once
python -m benchmarks.agreement table FOLDER MODEL [ADAPTER ...]      compares every twin with every record

The servers run MODEL with no adapter.
"""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from pydantic import BaseModel
from torch.nn.utils import parametrize

from audit.config.endpoint import EndpointSettings
from audit.config.tables import ProcessorSettings
from audit.pipeline.checks.following import strip_of
from audit.pipeline.checks.probes import Prober
from audit.pipeline.checks.replies import text_agreement
from audit.tasks.base import Query, Reply
from audit.tasks.text import Vqa
from audit.twins.factory import load_twin, meta_twin
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint, locate
from audit.victims.base import Completion, Victim
from audit.victims.connections import connect

TASK = Vqa("giraffe")
_ENCODED: dict[tuple[str | None, bytes], torch.Tensor] = {}


class Replies(BaseModel):
    weight_bits: float | None = None
    completions: dict[str, Completion] = {}


class RecordedVictim(Victim):
    """Answers from `replies`, and asks `server` only for what they lack."""

    def __init__(self, replies: Replies, server: Victim | None = None) -> None:
        self.replies, self.weight_bits, self._server = replies, replies.weight_bits, server

    def complete(self, canvas: np.ndarray, query: Query) -> Completion:
        key = f"{hashlib.sha256(canvas.tobytes()).hexdigest()[:8]} {query.prompt}"
        if key not in self.replies.completions and self._server:
            self.replies.completions[key] = self._server.complete(canvas, query)
        return self.replies.completions[key]

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        return [self.complete(canvas, query).text for canvas in canvases]

    def close(self) -> None:
        pass


def served(model: str, adapter: Path | None = None) -> Checkpoint:
    return replace(locate(model, adapter), processor=ProcessorSettings())


def record(folder: str, model: str, name: str, url: str) -> None:
    path = Path(folder, f"{name}.json")
    replies = Replies.model_validate_json(path.read_bytes()) if path.exists() else Replies()
    with closing(connect(EndpointSettings(endpoint=url, protocol="openai"), name)) as server:
        replies.weight_bits = server.weight_bits
        prober = Prober(RecordedVictim(replies, server), TASK, meta_twin(served(model)).preprocessing, None)
        prober.ask_victim()
        prober.victim.complete(strip_of(prober), prober.open_query)
    path.parent.mkdir(exist_ok=True)
    path.write_text(replies.model_dump_json())


def faults(model: str, adapters: list[str]) -> Iterator[tuple[str, Checkpoint, Callable[[torch.Tensor], torch.Tensor]]]:
    """Each twin's name, its checkpoint, and what it does to its views."""
    right = served(model)
    yield "the served model", right, lambda views: views
    yield "a system prompt too many", replace(right, system_prompt="You watch a thermal camera."), lambda views: views
    for adapter in adapters:
        yield f"adapter {Path(adapter).name}", served(model, Path(adapter)), lambda views: views
    yield "ImageNet's normalisation", right, lambda views: (views / 2 + 0.5 - 0.449) / 0.226


def row(checkpoint: Checkpoint, spoil: Callable[[torch.Tensor], torch.Tensor], records: list[Path]) -> Iterator[str]:
    for path in records:
        # Anew for each server, because the check may round the twin's weights.
        twin = cast(GenerativeTwin, load_twin(checkpoint, "cpu", "bf16"))

        def encode_once(views: torch.Tensor, encode: Callable = twin.encode_views) -> torch.Tensor:
            if (key := (checkpoint.adapter_digest, spoil(views).float().numpy().tobytes())) not in _ENCODED:
                _ENCODED[key] = encode(spoil(views))
            return _ENCODED[key]

        twin.encode_views = encode_once  # type: ignore[assignment,method-assign]
        prober = Prober(RecordedVictim(Replies.model_validate_json(path.read_bytes())), TASK, twin.preprocessing, None)
        with parametrize.cached():
            passed, detail = text_agreement(prober, twin, prober.ask_victim())
        print(path.stem, detail, file=sys.stderr)
        worst = max(re.findall(r"(\d+\.\d+) over", detail), key=float, default="")
        yield f"{worst} {'passes' if passed else 'fails'}{', by length' * ('input has' in detail)}"


def table(folder: str, model: str, *adapters: str) -> None:
    records = sorted(Path(folder).glob("*.json"))
    print(f"| Twin | {' | '.join(path.stem for path in records)} |\n|---|{'---|' * len(records)}")
    for name, checkpoint, spoil in faults(model, [*adapters]):
        print(f"| {name} | {' | '.join(row(checkpoint, spoil, records))} |", flush=True)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"record": record, "table": table}
    commands[sys.argv[1]](*sys.argv[2:])
