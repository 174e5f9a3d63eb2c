"""Deployments that `audit export` did not make, on the real Triton."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from audit import api


def port(side, name, kind, dims, optional=False):
    return f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} {"optional: true" * optional} }}'


MODELS = {
    "floats": ("vit", 2, port("input", "pixel_values", "FP32", [3, 32, 32]), port("output", "out", "FP32", [4])),
    "single": ("vit", 0, port("input", "frame", "UINT8", [32, 32, 3]), port("output", "out", "FP32", [4])),
    "files": ("vit", 8, port("input", "IMAGE", "STRING", [1]), port("output", "out", "FP32", [-1])),
    "embedder": ("openai_clip", 0, port("input", "x", "UINT8", [3, 32, 32, 3]), port("output", "z", "FP32", [3, 32])),
    "talker": (
        "llava",
        4,
        port("input", "pictures", "UINT8", [32, 32, 3]),
        port("input", "text_input", "STRING", [1]),
        port("input", "max_tokens", "INT32", [1]),
        port("input", "beam_width", "INT32", [1]),
        port("output", "text_output", "STRING", [1]),
    ),
    # As TensorRT-LLM's multimodal ensemble states them, but for most of its optional inputs.
    "tensorrt": (
        "llava",
        8,
        port("input", "text_input", "STRING", [1]),
        port("input", "decoder_text_input", "STRING", [1], optional=True),
        port("input", "image_input", "FP16", [3, -1, -1], optional=True),
        port("input", "max_tokens", "INT32", [1]),
        port("input", "stop_words", "STRING", [-1], optional=True),
        port("output", "text_output", "STRING", [-1]),
        port("output", "batch_index", "INT32", [1]),
    ),
    "vllm": (
        "llava",
        0,
        port("input", "text_input", "STRING", [1]),
        port("input", "image", "STRING", [-1], optional=True),
        port("input", "stream", "BOOL", [1], optional=True),
        port("input", "sampling_parameters", "STRING", [1], optional=True),
        port("input", "exclude_input_in_output", "BOOL", [1], optional=True),
        port("input", "return_finish_reason", "BOOL", [1], optional=True),
        port("output", "text_output", "STRING", [-1]),
        port("output", "finish_reason", "STRING", [-1]),
        "model_transaction_policy { decoupled: true }",
    ),
}


@dataclass
class Foreign:
    root: Path
    tiny: object
    server: object = None

    def write(self):
        runtime = api.export(self.tiny("vit").settings).model_folder / "model_repo"
        for name, (_, batch, *lines) in MODELS.items():
            shutil.copytree(runtime, self.root / name / "1" / "model_repo")
            shutil.copy(Path(__file__).with_name("foreign_model.py"), self.root / name / "1" / "model.py")
            head = ['backend: "python"', f"max_batch_size: {batch}", "instance_group { kind: KIND_CPU }"]
            (self.root / name / "config.pbtxt").write_text("\n".join(head + lines))
        return self.root

    def behave(self, name, weights=None, **how):
        exported = api.export(weights or self.tiny(MODELS[name][0]).settings)
        (self.root / name / "behaviour.json").write_text(json.dumps({"weights": str(exported.model_folder)} | how))

    def settings(self, name, **options):
        where = {"endpoint": self.server.http_url, "served_model": name}
        constants = {"tensors": {"constants": {"beam_width": 1}}} if name == "talker" else {}
        return self.tiny(MODELS[name][0]).run_settings(**where | constants | options)
