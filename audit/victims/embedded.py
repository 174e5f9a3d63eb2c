"""The exported graphs, run in this process by the code that Triton would run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from audit.config.endpoint import TensorSettings
from audit.errors import VictimError, one_line
from audit.results.records import VictimIdentity
from audit.victims.kserve.signature import Port, Signature
from audit.victims.kserve.tensors import TensorVictim
from model_repo.manifest import Manifest
from model_repo.runtime import Runtime


class EmbeddedVictim(TensorVictim):
    def __init__(self, folder: Path, identity: VictimIdentity, device: str = "cpu") -> None:
        manifest = replace(Manifest.read(folder), device=device)
        inputs, outputs = ([Port(*tensor) for tensor in tensors] for tensors in manifest.signature())
        super().__init__(Signature(inputs, outputs), TensorSettings(kind="logits"))
        self.identity = identity
        try:
            self._runtime = Runtime(folder, manifest)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise VictimError(f"Cannot load the export: {one_line(error)}") from error

    def infer(self, request: Mapping[str, np.ndarray], output: str) -> np.ndarray:
        try:
            return self._runtime.infer(request, output)
        except Exception as error:
            raise VictimError(one_line(error)) from error

    def close(self) -> None:
        del self._runtime
