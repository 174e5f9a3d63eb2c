"""The tensors that a served model takes and gives, as its metadata states them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from audit.config.endpoint import DeclaredTensor, TensorSettings
from audit.errors import InputError


@dataclass(frozen=True)
class Port:
    name: str
    datatype: str
    shape: tuple[int, ...]
    """-1 where any size will do."""
    optional: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.datatype} {list(self.shape)})"

    @property
    def dtype(self) -> Any:
        return triton_to_np_dtype(self.datatype)

    def holds(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape is as stated. Axes of one may come and go.

        TensorRT-LLM leaves out the axis of its beams, and MLServer adds one to a vector.
        """
        if len(shape) == len(self.shape):
            return all(stated in (-1, size) for stated, size in zip(self.shape, shape, strict=True))
        sizes, stated = ([size for size in sizes if size != 1] for sizes in (shape, self.shape))
        return len(sizes) <= len(stated) and set(stated) <= {-1, *sizes}

    def filled(self, value: object, rows: int) -> np.ndarray:
        """One value for a whole request: once, or once per row if the port has a batch axis."""
        shape = [size if size > 0 else 1 if axis else rows for axis, size in enumerate(self.shape)]
        return np.full(shape, np.array(value, self.dtype), self.dtype)


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    max_batch_size: int = 0
    """Triton's. At 0 the shapes alone say whether there is a batch axis."""

    def __str__(self) -> str:
        if not self.inputs and not self.outputs:
            return "does not state its tensors"
        inputs, outputs = (", ".join(map(str, ports)) or "unstated tensors" for ports in (self.inputs, self.outputs))
        return f"takes {inputs}, and gives {outputs}"

    @staticmethod
    def read(metadata: dict[str, Any], config: dict[str, Any]) -> Signature:
        optional = {port["name"] for port in config.get("input", ()) if port.get("optional")}
        inputs, outputs = (
            # gRPC gives sizes as strings, and leaves out what is empty or zero.
            [Port(p["name"], p["datatype"], tuple(map(int, p.get("shape", ()))), p["name"] in optional) for p in ports]
            for ports in (metadata.get("inputs") or (), metadata.get("outputs") or ())
        )
        # TensorRT-LLM answers each row of a request separately, which only a stream can carry.
        one_at_a_time = any(port.name == "batch_index" for port in outputs)
        return Signature(inputs, outputs, 1 if one_at_a_time else int(config.get("max_batch_size", 0)))

    def with_declared(self, settings: TensorSettings) -> Signature:
        """With the tensors that the settings declare, each in place of any stated one of its name."""
        return replace(
            self, inputs=_joined(self.inputs, settings.inputs), outputs=_joined(self.outputs, settings.outputs)
        )


def _joined(stated: Sequence[Port], declared: Sequence[DeclaredTensor]) -> list[Port]:
    ports = [*stated, *(Port(tensor.name, tensor.datatype, tensor.shape) for tensor in declared)]
    return list({port.name: port for port in ports}.values())


def pick(ports: Sequence[Port], key: str, given: str | None, fits: Callable[[Port], bool], usual: str) -> Port:
    """The port that the settings name, or else the only one that fits, or else the fitting one of the usual name.

    Of several with that name, one that the model requires comes before those that are optional.
    """
    fitting = [port for port in ports if (port.name == given if given else fits(port))]
    chosen = fitting if len(fitting) == 1 else [port for port in fitting if usual in port.name.lower()]
    chosen = [port for port in chosen if not port.optional] or chosen
    if len(chosen) == 1:
        return chosen[0]
    problem = f"has no {given!r}" if given else f"has {'several tensors' if fitting else 'no tensor'} that could be"
    raise InputError(
        f"The served model {problem} for `{key}`. Set `{key}` under [tensors] in the settings file to one of:"
        f" {', '.join(map(str, ports)) or 'none'}."
    )
