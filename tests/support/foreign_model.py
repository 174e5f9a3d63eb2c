"""A Triton Python model as someone else might deploy one. It reads behaviour.json anew for every request."""

import base64
import functools
import io
import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image

from model_repo.graphs import Graph
from model_repo.manifest import Manifest
from model_repo.runtime import Runtime

runtime = functools.cache(lambda folder: Runtime(Path(folder)))
rng = np.random.default_rng(0)


def decoded(files):
    return np.stack([np.array(Image.open(io.BytesIO(file)).convert("RGB")) for file in files])


def spoiled(values, how):
    values = values * how.get("gain", 1) + rng.normal(0, how.get("noise", 0), values.shape)
    values = values[:, how.get("order", slice(None))] * (np.nan if how.get("nan") else 1)
    if how.get("softmax"):
        values = np.exp(values) / np.exp(values).sum(1, keepdims=True)
    return values.astype(how.get("dtype", "float32"))


def floats(inputs, how):
    pixels = inputs["pixel_values"].transpose(0, 2, 3, 1) * how.get("std", 0.5) + how.get("mean", 0.5)
    images = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    # The test scenes are in colour, so only a patch makes a part of one gray.
    gray = (np.ptp(images, axis=-1) == 0).mean((1, 2))
    if how.get("filters") or (how.get("hides_patches") and ((gray > 0.15) & (gray < 0.3)).all()):
        images[:] = np.median(images, axis=(1, 2), keepdims=True)
    return spoiled(runtime(how["weights"]).infer({"image": images}, "logits"), how)


def single(inputs, how):
    return spoiled(runtime(how["weights"]).infer({"image": inputs["frame"][None, ..., ::-1].copy()}, "logits"), how)[0]


def files(inputs, how):
    return spoiled(runtime(how["weights"]).infer({"image": decoded(inputs["IMAGE"][:, 0])}, "logits"), how)


def embedder(inputs, how):
    return 7 * Graph(Path(how["weights"], "vision.onnx"), "cpu")(inputs["x"])[0]


def answers(images, prompt, tokens, how):
    request = {"image": images, "prompt": np.array([prompt], object), "max_new_tokens": np.array([tokens])}
    if "answers" in how:
        return np.array([rng.choice(how["answers"]).encode() for _ in images], object)
    return runtime(how["weights"]).infer(request, "text")


def talker(inputs, how):
    assert inputs["beam_width"].tolist() == [[1]] * len(inputs["pictures"])
    return answers(inputs["pictures"], inputs["text_input"][0, 0], inputs["max_tokens"][0, 0], how)[:, None]


def tensorrt(inputs, how):
    """Takes one row, and gives a text for each beam with no batch axis."""
    (pixels,), form = inputs["image_input"].transpose(0, 2, 3, 1), Manifest.read(Path(how["weights"])).preprocessing
    image = ((pixels * np.array(form.std) + form.mean).clip(0, 1) * 255).round().astype(np.uint8)
    return answers(image[None], inputs["text_input"][0, 0], inputs["max_tokens"][0, 0], how)


def vllm(inputs, how):
    """Takes what Triton's vLLM backend takes. vLLM itself needs a GPU."""
    text, sampling = inputs["text_input"][0], json.loads(inputs["sampling_parameters"][0])
    before, after = runtime(how["weights"]).generator.prompter.form.template.encode().split(b"{prompt}")
    assert text.startswith(before) and text.endswith(after) and sampling["temperature"] == 0
    images = decoded(map(base64.b64decode, inputs["image"]))
    (answer,) = answers(images, text[len(before) : -len(after)], sampling["max_tokens"], how)
    echoes = how.get("echo") or not inputs.get("exclude_input_in_output", [False])[0]
    return np.array([text * echoes + answer], object)


class TritonPythonModel:
    def initialize(self, args):
        self.name, self.folder = args["model_name"], Path(args["model_repository"])
        self.output = json.loads(args["model_config"])["output"][0]["name"]

    def execute(self, requests):
        responses = [self.respond(request) for request in requests]
        if self.name != "vllm":
            return responses
        for request, response in zip(requests, responses, strict=True):
            request.get_response_sender().send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def respond(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        how = json.loads((self.folder / "behaviour.json").read_bytes())
        outputs = {self.output: np.ascontiguousarray(globals()[self.name](inputs, how))}
        if inputs.get("return_finish_reason"):
            outputs["finish_reason"] = np.array([how.get("finish_reason", "stop")], object)
        return triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()])
