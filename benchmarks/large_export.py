"""Exports a random LLaVA whose decoder is past protobuf's 2 GB limit, and queries it in the real Triton.

python -m benchmarks.large_export
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import transformers as hf

from audit import api
from audit.tasks.base import Query
from audit.twins.factory import load_twin
from audit.twins.loading.checkpoint import locate
from tests.support import tiny
from tests.support.contexts import served

LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 14, "num_attention_heads": 16}


def peak_memory(command, accepted=(0,)):
    """The process's peak resident bytes: in all, and without the mapped files that the system can drop."""
    child, total, private = psutil.Popen(command, stdout=subprocess.DEVNULL), 0, 0
    while child.poll() is None:
        memory = child.memory_info()
        total, private = max(total, memory.rss), max(private, memory.rss - memory.shared)
        time.sleep(0.05)
    assert child.returncode in accepted
    return total, private


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model, repository = Path(scratch, "large"), Path(scratch, "repository")
        tiny.save_llava(model, "Llava", tiny.LLAMA | LARGE, hf.LlavaImageProcessorPil(**tiny.CROP))
        started = time.perf_counter()
        export = [sys.executable, "-m", "audit", "export", "--model", model, "--out", repository]
        total, private = peak_memory(["env", f"AUDIT_CACHE={scratch}{os.sep}cache", *export])
        size = (repository / "large" / "1" / "decoder.onnx.data").stat().st_size
        print(f"decoder {size / 1e9:.2f} GB, exported in {time.perf_counter() - started:.0f} s")
        print(f"peak memory {total / 1e9:.2f} GB, of which {private / 1e9:.2f} GB is not a mapped file")

        canvases = np.random.default_rng(0).integers(0, 256, (2, tiny.SIDE, tiny.SIDE, 3), dtype=np.uint8)
        # A random model's greedy reply is often empty, so compare likelihoods.
        twin, query, phrase = load_twin(locate(str(model))), Query("Describe the image", 12), "a giraffe in the photo"
        answers = [twin.prompter.answer_tokens(query.prompt, phrase)] * 2
        features = twin.image_features(twin.to_images(canvases), query.prompt)
        expected = twin.answer_nll(features, query.prompt, answers)[0].numpy()
        with api.serve(repository) as server, served(server.grpc_url, "large", twin, query) as victim:
            replies = victim.phrase_nll(canvases, query.prompt, phrase)
        print(f"Triton: {replies}\nPyTorch: {expected}")
        assert size > 2**31 and np.abs(replies - expected).max() < min(1e-3, np.ptp(expected) / 10)


if __name__ == "__main__":
    main()
