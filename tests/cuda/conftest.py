"""Tests that need a GPU, and skip without one. `python -m benchmarks.cuda` runs them with the benchmarks."""

import os

import onnxruntime
import pytest
import torch

from audit.twins.loading import placement
from model_repo import graphs


@pytest.fixture(autouse=True)
def gpu():
    """The device. `TEST_DEVICE=cuda:1` picks another."""
    if not (device := os.environ.get("TEST_DEVICE")) and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return device or "cuda:0"


@pytest.fixture
def any_runtime(monkeypatch):
    """With the CPU build of ONNX Runtime, graphs that were traced on the GPU run on its CPU provider."""
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        return
    open_graph = graphs.Graph.__init__
    monkeypatch.setattr(graphs.Graph, "__init__", lambda self, path, device: open_graph(self, path, "cpu"))
    monkeypatch.setattr(placement, "_onnx_runtime_has_cuda", lambda: True)
