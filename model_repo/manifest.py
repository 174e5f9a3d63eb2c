"""`manifest.json`, which tells the runtime what an exported model folder holds."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import onnxruntime
from tokenizers import Tokenizer

from model_repo.guard import GUARD, UNGUARDED, GuardRule
from model_repo.preprocessing import Preprocessing
from model_repo.prompts import PromptFormat

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
INSTRUCTION_TOKENIZER = "instruction_tokenizer.json"

Kind = Literal["classifier", "contrastive", "generator"]


class TensorSpec(NamedTuple):
    name: str
    datatype: str
    """As KServe v2 names it."""
    shape: tuple[int, ...]
    optional: bool = False


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    device: str
    preprocessing: Preprocessing
    prompt_format: PromptFormat | None = None
    classes: int | None = None
    logit_scale: float = 1.0
    logit_bias: float = 0.0
    guard: GuardRule | None = None

    def signature(self, resizes: bool = True) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """The served model's inputs and outputs. Unless it `resizes`, it takes images of the canvas's size only."""
        inputs = [TensorSpec("image", "UINT8", (-1, *((-1, -1) if resizes else self.preprocessing.size), 3))]
        of_guard = [TensorSpec(GUARD, "BYTES", (-1,)), TensorSpec(UNGUARDED, "FP32", (-1, -1))] if self.guard else []
        if self.kind == "generator":
            inputs += [
                TensorSpec("prompt", "BYTES", (1,)),
                TensorSpec("max_new_tokens", "INT32", (1,), optional=True),
                TensorSpec("phrase", "BYTES", (1,), optional=True),
            ]
            return inputs, [TensorSpec("text", "BYTES", (-1,)), TensorSpec("nll", "FP32", (-1,)), *of_guard]
        if self.kind == "contrastive":
            inputs.append(TensorSpec("class_tokens", "INT32", (-1, -1, -1)))
        classes = self.classes + bool(self.guard) if self.classes else -1
        return inputs, [TensorSpec("logits", "FP32", (-1, classes)), *of_guard]

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Manifest":
        fields = json.loads((folder / MANIFEST).read_bytes(), object_hook=_with_tuples)
        form = fields["prompt_format"]
        nested = {
            "preprocessing": Preprocessing(**fields["preprocessing"]),
            "prompt_format": form and PromptFormat(**form),
            "guard": fields["guard"] and GuardRule(**fields["guard"]),
        }
        return Manifest(**fields | nested)


def _with_tuples(fields: dict) -> dict:
    def frozen(value: object) -> object:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in fields.items()}


def read_tokenizer(path: Path) -> Tokenizer:
    return Tokenizer.from_file(str(path))


def requirements(cuda: bool) -> list[str]:
    """What this package needs in a server, at the versions that exports are checked with here."""
    return [
        "numpy<2",
        f"onnxruntime{'-gpu[cuda,cudnn]' if cuda else ''}=={onnxruntime.__version__}",
        f"pillow=={version('pillow')}",
        f"tokenizers=={version('tokenizers')}",
    ]
