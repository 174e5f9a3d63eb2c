"""The ONNX graphs that each kind of twin is cut into, and the tracing of each."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin, FixedLabelClassifier
from audit.twins.decoders import T5Decoder
from audit.twins.generative import GenerativeTwin

# Triton's onnxruntime backend accepts these from release 24.05 on.
OPSET = 20
IR_VERSION = 10
_BATCH = {0: "batch"}


@dataclass(frozen=True)
class Input:
    example: Tensor
    axes: Mapping[int, str]
    """The axes that vary, by name. Each must be at least 2 in the example, or tracing fixes it."""
    multiples: Mapping[int, int] = field(default_factory=dict)
    """For an axis that varies in steps: the step."""


@dataclass(frozen=True)
class GraphSpec:
    name: str
    function: Callable[..., Any]
    inputs: Mapping[str, Input]
    outputs: Sequence[str]


class _Traced(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner = owner
        self._call = lambda inputs: function(*inputs)

    def forward(self, inputs: list[Tensor]) -> Any:
        return self._call(inputs)


def write_graph(owner: nn.Module, spec: GraphSpec, folder: Path) -> None:
    """Writes NAME.onnx into the folder, and streams the weights, which `owner` holds, to NAME.onnx.data."""
    inputs = spec.inputs.values()
    dims = {name: torch.export.Dim(name) for item in inputs for name in item.axes.values()}
    with _quiet_and_uncollected(), torch.no_grad():
        program = torch.onnx.export(
            _Traced(owner, spec.function).eval(),
            # Inputs that share one example tensor would silently become one input.
            ([item.example.clone(memory_format=torch.contiguous_format) for item in inputs],),
            dynamic_shapes=(
                [
                    {
                        axis: dims[name] * item.multiples[axis] if axis in item.multiples else dims[name]
                        for axis, name in item.axes.items()
                    }
                    for item in inputs
                ],
            ),
            input_names=list(spec.inputs),
            output_names=list(spec.outputs),
            opset_version=OPSET,
            # This would double the export's time and copy the weights. ONNX Runtime optimises on load.
            optimize=False,
            verbose=False,
        )
        assert program
        model = program.model
        passes.RemoveUnusedNodesPass()(model)
        # The metadata holds stack traces, with this machine's paths.
        passes.ClearMetadataAndDocStringPass()(model)
    assert model.ir_version <= IR_VERSION and model.opset_imports[""] == OPSET
    ir.save(model, folder / f"{spec.name}.onnx", external_data=f"{spec.name}.onnx.data")


@contextmanager
def _quiet_and_uncollected() -> Iterator[None]:
    # Tracing makes millions of small objects that all stay alive, so collecting only costs time.
    gc.disable()
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        gc.enable()


def graphs_of(twin: Twin) -> Iterator[GraphSpec]:
    """The twin's graphs. Each that takes images takes uint8 [batch, height, width, 3], and normalises them itself."""
    views = Input(torch.zeros(2, *twin.preprocessing.size, 3, dtype=torch.uint8, device=twin.device), _BATCH)
    if twin.preprocessing.pixel_range:
        rows, columns = twin.preprocessing.size
        example = views.example.new_zeros(2, 11 * rows, 13 * columns, 3)
        views = Input(example, _BATCH | {1: "rows", 2: "columns"}, {1: rows, 2: columns})
    if isinstance(twin, FixedLabelClassifier):
        yield GraphSpec("model", lambda image: twin.logits(twin.to_images(image)), {"image": views}, ["logits"])
    elif isinstance(twin, ContrastiveTwin):
        tokens = Input(twin.tokenize(["a cat", "a large dog"]).to(twin.device, torch.int32), _BATCH)
        yield GraphSpec(
            "vision", lambda image: twin.image_embeddings(twin.to_images(image)), {"image": views}, ["embeddings"]
        )
        yield GraphSpec("text", twin.text_embeddings, {"tokens": tokens}, ["embeddings"])
    elif isinstance(twin, GenerativeTwin):
        yield from _generator_graphs(twin, views)


def _generator_graphs(twin: GenerativeTwin, views: Input) -> Iterator[GraphSpec]:
    # The example sizes all differ, so that tracing cannot take two axes for one.
    ids = Input(torch.ones(2, 3, dtype=torch.long, device=twin.device), {0: "batch", 1: "tokens"})
    embeds = Input(twin.embed([1] * 5, batch=2), ids.axes)
    positions = Input(twin.ids([0, 1, 2, 3]), {0: "kept"})

    def see(image: Tensor, instruction: Tensor | None = None) -> Tensor:
        return twin.encode_views(twin.normalise(twin.to_images(image)), instruction)

    seen = {"image": views} | ({"instruction": ids} if twin.prompter.instruction_tokenizer else {})
    yield GraphSpec("vision", see, seen, ["features"])
    yield GraphSpec("embedding", twin.decoder.embedding, {"ids": ids}, ["embeds"])

    context = []
    if isinstance(twin.decoder, T5Decoder):
        context = [Input(tensor, {0: "batch", 2: "source"}) for tensor in twin.decoder.encode(twin.embed([1] * 6, 2))]
        yield GraphSpec("encoder", twin.decoder.encode, {"embeds": embeds}, list(_numbered("context", context)))
    elif twin.prompter.form.image_in_context:
        context = [Input(see(views.example), _BATCH)]

    _, cache = twin.decoder(twin.embed([1] * 7, 2), positions.example, [], [item.example for item in context])
    past = [Input(tensor, {0: "batch", 2: "past"}) for tensor in cache]

    def decode(embeds: Tensor, positions: Tensor, *rest: Tensor) -> list[Tensor]:
        logits, present = twin.decoder(embeds, positions, rest[: len(past)], rest[len(past) :])
        return [logits, *present]

    inputs = {"embeds": embeds, "positions": positions} | _numbered("past", past) | _numbered("context", context)
    yield GraphSpec("decoder", decode, inputs, ["logits", *_numbered("present", past)])


def _numbered(name: str, inputs: list[Input]) -> dict[str, Input]:
    return {f"{name}.{index}": item for index, item in enumerate(inputs)}
