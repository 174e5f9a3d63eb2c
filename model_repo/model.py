"""The entry point for Triton's Python backend."""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from model_repo import RequestError
from model_repo.runtime import Runtime


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            raise RuntimeError("Triton's Python backend corrupts tensors under numpy 2. Install numpy<2.")
        self._runtime = Runtime(Path(args["model_repository"], args["model_version"]))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        names = request.requested_output_names()
        if "phrase" not in inputs and len(names) > 1:
            # Triton fills in every output for a client that names none.
            names = [name for name in names if name != "nll"]
        try:
            outputs = self._runtime.infer_all(inputs, names)
            return triton.InferenceResponse([triton.Tensor(name, tensor) for name, tensor in outputs.items()])
        except Exception as error:  # Raising would send the client a traceback with this server's paths.
            code = triton.TritonError.INVALID_ARG if isinstance(error, RequestError) else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))
