"""MLServer models as someone else might write them. They run in MLServer's environment."""

import io
from pathlib import Path

import numpy as np
from mlserver import MLModel
from mlserver.codecs import Base64Codec, NumpyCodec, StringCodec
from mlserver.types import InferenceResponse
from PIL import Image

from model_repo.runtime import Runtime


class Model(MLModel):
    async def load(self):
        self.runtime = Runtime(Path(self.settings.parameters.extra["weights"]))
        return True

    async def predict(self, payload):
        output = self.answer({tensor.name: tensor for tensor in payload.inputs})
        return InferenceResponse(model_name=self.name, model_version=self.version, outputs=[output])

    def scores(self, images):
        return NumpyCodec.encode_output("scores", self.runtime.infer({"image": images}, "logits"))


class Floats(Model):
    """Takes normalised NCHW floats under any name."""

    mean = std = 0.5

    def answer(self, inputs):
        (tensor,) = inputs.values()
        pixels = NumpyCodec.decode_input(tensor).transpose(0, 2, 3, 1) * self.std + self.mean
        return self.scores((pixels.clip(0, 1) * 255).round().astype(np.uint8))


class Unnormalised(Floats):
    """Takes the same type and shape, but from 0 to 1."""

    mean, std = 0, 1


class Gray(Floats):
    """Takes one channel, and no more."""

    def answer(self, inputs):
        (tensor,) = inputs.values()
        (pixels,) = NumpyCodec.decode_input(tensor).transpose(1, 0, 2, 3) * self.std + self.mean
        return self.scores((pixels * 255).round().astype(np.uint8)[..., None].repeat(3, -1))


class Named(Model):
    def answer(self, inputs):
        return self.scores(NumpyCodec.decode_input(inputs["frame"]))


class Files(Model):
    def answer(self, inputs):
        files = Base64Codec.decode_input(inputs["image"])
        return self.scores(np.stack([np.array(Image.open(io.BytesIO(file))) for file in files]))


class Talker(Model):
    def answer(self, inputs):
        request = {
            "image": NumpyCodec.decode_input(inputs["picture"]),
            "prompt": np.array([StringCodec.decode_input(inputs["question"])[0].encode()], object),
            "max_new_tokens": NumpyCodec.decode_input(inputs["limit"]),
        }
        return StringCodec.encode_output("answer", [text.decode() for text in self.runtime.infer(request, "text")])
