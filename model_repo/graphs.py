"""ONNX graphs as functions of numpy arrays."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import OrtValue


class Graph:
    def __init__(self, path: Path, device: str) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Idle threads would otherwise spin on the cores that the twin, or the next graph, needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if hasattr(os, "sched_getaffinity") and (allowed := len(os.sched_getaffinity(0))) != os.cpu_count():
            # ONNX Runtime would count the machine's cores, and pin threads to those that we may not use.
            options.intra_op_num_threads = allowed
        if (share := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
            # As PyTorch does. Ray gives each worker its share of the cores so.
            options.intra_op_num_threads = int(share)
        self._session = onnxruntime.InferenceSession(str(path), options, providers=_providers(device))
        self._session.disable_fallback()
        if device != "cpu" and "CUDAExecutionProvider" not in self._session.get_providers():
            raise RuntimeError(
                "CUDA was asked for, but ONNX Runtime could not use it. Check the GPU driver, CUDA and cuDNN."
            )
        self.inputs = self._session.get_inputs()
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._place = _place(device)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Inputs and outputs are in the graph's order."""
        feeds = {spec.name: array for spec, array in zip(self.inputs, arrays, strict=True)}
        return self._session.run(None, feeds)

    def run_resident(self, *tensors: np.ndarray | OrtValue) -> tuple[np.ndarray, list[OrtValue]]:
        """The first output as an array. The others stay on the device, to be fed back without a copy."""
        binding = self._session.io_binding()
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            if isinstance(tensor, OrtValue):
                binding.bind_ortvalue_input(spec.name, tensor)
            else:
                binding.bind_cpu_input(spec.name, np.ascontiguousarray(tensor))
        binding.bind_output(self._outputs[0], "cpu")
        for name in self._outputs[1:]:
            binding.bind_output(name, *self._place)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        first, *others = binding.get_outputs()
        return first.numpy(), others

    def resident(self, array: np.ndarray) -> OrtValue:
        """The array on the graph's device."""
        return OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), *self._place)


def _place(device: str) -> tuple[str, int]:
    kind, _, number = device.partition(":")
    return kind, int(number or 0)


def _providers(device: str) -> list:
    if device == "cpu":
        return ["CPUExecutionProvider"]
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RuntimeError("CUDA was asked for, but this is the CPU onnxruntime. Install onnxruntime-gpu.")
    onnxruntime.preload_dlls()
    # TF32 would give scores that differ from PyTorch's in the third digit.
    return [("CUDAExecutionProvider", {"device_id": _place(device)[1], "use_tf32": 0})]
