"""Watches where an export keeps its cache."""

import numpy as np
from onnxruntime import OrtValue

from model_repo.graphs import Graph
from tests.support import teaching


def assert_cache_stays_on(device, runtime, monkeypatch):
    """Each step of a taught model's reply must be given the very memory that the step before it wrote."""
    run, given, made = Graph.run_resident, [], []

    def watched(graph, *tensors):
        logits, present = run(graph, *tensors)
        given.append([t.data_ptr() for t in tensors[2 : 2 + len(present)] if isinstance(t, OrtValue)])
        made.append(present)
        return logits, present

    monkeypatch.setattr(Graph, "run_resident", watched)
    image = teaching.scene(np.random.default_rng(0), "cat", 32, 32)[None]
    request = {"image": image, "prompt": np.array([b"Describe the image"], object), "max_new_tokens": np.array([5])}
    assert runtime.infer(request, "text").tolist() == [b"a cat"]
    assert len(given) > 2 and given[1:] == [[t.data_ptr() for t in present] for present in made[:-1]]
    assert {tensor.device_name() for present in made for tensor in present} == {device}
