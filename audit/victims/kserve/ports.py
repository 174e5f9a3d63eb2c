"""From 8-bit canvases to a served model's image tensor, and from a served classifier's output to logits."""

import base64
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from audit.config.endpoint import TensorSettings
from audit.data.frames import encode_png
from audit.errors import InputError, VictimError
from audit.tasks.base import Query
from audit.tasks.classification import SigmoidQuery
from audit.tasks.labels import order_of
from audit.victims.kserve.signature import Port
from model_repo.preprocessing import Preprocessing

_FLOATS = ("FP16", "FP32", "FP64")
LEAST_PROBABILITY = 1e-30
_REPLIES_TO_TELL = 4
"""So many with every value between 0 and 1 are not logits by chance."""


def could_be_image(port: Port) -> bool:
    if port.datatype == "BYTES":
        return any(word in port.name.lower() for word in ("image", "img"))
    return len(port.shape) >= 3 and port.datatype in ("UINT8", *_FLOATS)


class ImageInput:
    """Makes the tensor for the model's image input from uint8 canvases [batch, height, width, 3]."""

    def __init__(self, port: Port, settings: TensorSettings, preprocessing: Preprocessing) -> None:
        self.port, self._settings = port, settings
        self._encoded = port.datatype == "BYTES"
        if not self._encoded and not could_be_image(port):
            raise InputError(f"The input {port} cannot take an image: that needs 3 axes of UINT8 or floats, or BYTES.")
        if port.datatype not in _FLOATS and (settings.mean or settings.std or settings.scale):
            raise InputError(f"`scale`, `mean` and `std` are for float inputs, and {port} is not one.")
        # A batch of gray images may have no axis for their one channel.
        self._flat = len(port.shape) == 3 and port.shape[0] not in (1, 3) and port.shape[1:] == preprocessing.size
        shape = (*port.shape, 1) if self._flat else port.shape
        self._leading = shape if self._encoded else shape[:-3]
        self._channels_first = not self._encoded and not self._flat and self._layout() == "NCHW"
        size = (-1, -1) if self._encoded else shape[-2:] if self._channels_first else shape[-3:-1]
        self._is_gray = not self._encoded and shape[-3 if self._channels_first else -1] == 1
        canvas = (-1, -1) if preprocessing.keeps_source else preprocessing.size
        if any(served not in (-1, ours) for served, ours in zip(size, canvas, strict=True)):
            ours = "images at their own size" if preprocessing.keeps_source else f"{canvas[1]} x {canvas[0]}"
            raise InputError(f"The served model takes {port}, but the twin takes {ours}. Is --model the one served?")
        guess = size == (-1, -1) and port.datatype not in _FLOATS
        self.resizes = guess if settings.resizes is None else settings.resizes
        self._scale = settings.scale or 1 / 255
        self._mean, self._std = (
            np.array(given or default, np.float32)
            for given, default in ((settings.mean, preprocessing.mean), (settings.std, preprocessing.std))
        )
        if self._is_gray:
            if port.datatype in _FLOATS and (np.ptp(self._mean) or np.ptp(self._std)):
                raise InputError(
                    f"The input {port} has one channel, so `mean` and `std` under [tensors] must each have one value,"
                    " three times."
                )
            self._mean, self._std = self._mean[:1], self._std[:1]

    @property
    def fixed_rows(self) -> int | None:
        """The number of images in every request, where the model leaves no choice."""
        rows = self._leading[0] if self._leading else 1
        return rows if rows > 0 else None

    def bytes_for(self, canvas: np.ndarray) -> int:
        """The most bytes that one canvas takes in a request."""
        return canvas.size * (2 if self._encoded else np.dtype(self.port.dtype).itemsize)

    def tensor(self, canvases: np.ndarray) -> np.ndarray:
        leading = (len(canvases), *[1] * (len(self._leading) - 1)) if self._leading else ()
        if self._encoded:
            files = map(encode_png, canvases)
            encoded = map(base64.b64encode, files) if self._settings.base64 else files
            return np.array(list(encoded), object).reshape(leading)
        values = np.stack([_gray(canvas) for canvas in canvases]) if self._is_gray else canvases
        if self.port.datatype in _FLOATS:
            values = ((values * np.float32(self._scale) - self._mean) / self._std).astype(self.port.dtype)
        values = values[..., ::-1] if self._settings.channels == "BGR" else values
        values = values.transpose(0, 3, 1, 2) if self._channels_first else values
        return values.reshape(*leading, *values.shape[1 : 3 if self._flat else 4])

    def _layout(self) -> str:
        if math.prod(size for size in self._leading[1:] if size > 0) != 1:
            raise InputError(f"The input {self.port} takes several views at once. Audit the model that cuts them.")
        channels = {"NCHW": self.port.shape[-3], "NHWC": self.port.shape[-1]}
        given = self._settings.layout
        sizes = (1, 3, -1) if given else (3,) if 3 in channels.values() else (1,)
        possible = [name for name, size in channels.items() if size in sizes and given in (None, name)]
        if len(possible) != 1:
            raise InputError(
                f"Cannot tell where {self.port} has its 3 channels, or its one. Check `layout` under [tensors]."
            )
        return possible[0]


def _gray(canvas: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(canvas).convert("L"))[..., None]


class ScoreOutput:
    def __init__(self, port: Port, settings: TensorSettings, labels: Sequence[str], zero_shot: bool) -> None:
        self._name, self._kind, self._classes = port.name, settings.kind, len(labels)
        self._order = order_of(labels, settings.labels) if settings.labels else list(range(len(labels)))
        if self._kind == "embeddings" and not zero_shot:
            raise InputError('`kind = "embeddings"` needs a zero-shot --model, whose text tower gives the classes.')
        self._gives_logits = self._kind == "logits" or (not self._kind and "logit" in port.name.lower())
        """Known from the settings, from the name, or from a value that no probability has."""
        self._like_probabilities = 0
        """The replies so far with all their values between 0 and 1."""
        one_value_each = len(labels) == 1 and len(port.shape) <= 1
        if not zero_shot and not one_value_each and not {-1, len(labels)} & set(port.shape[1:] or port.shape):
            raise InputError(f"The served model gives {port}, but the twin has {len(labels)} labels.")

    def logits(self, reply: np.ndarray, query: Query) -> np.ndarray:
        """Logits [images, classes] in the twin's order, from logits, probabilities or embeddings [images, values]."""
        values, width = reply.astype(np.float64), reply.shape[1]
        embeds = query.class_weights is not None and width == query.class_weights.shape[1]
        if embeds and width == self._classes and not self._kind:
            raise VictimError(f"`{self._name}` could be scores or embeddings. Set `kind` under [tensors].")
        if embeds and self._kind in (None, "embeddings"):
            assert query.class_weights is not None
            if not (lengths := np.linalg.norm(values, axis=1, keepdims=True)).all():
                raise VictimError(f"`{self._name}` is all zero.")
            return values / lengths @ query.class_weights.T
        if width != self._classes or self._kind == "embeddings":
            raise VictimError(f"`{self._name}` has {width} values for each image, which do not fit the twin.")
        in_range = bool(((values >= 0) & (values <= 1)).all())
        if isinstance(query, SigmoidQuery):
            return self._before_sigmoid(values, in_range)[:, self._order]
        # Read as logits, probabilities would shrink every margin and hide successes.
        sums_to_one = bool((values >= 0).all() and np.allclose(values.sum(1), 1, atol=0.02))
        self._gives_logits |= not in_range
        # All zeros are a broken model, which the self-checks name.
        self._like_probabilities += len(values) * (in_range and bool(values.any()))
        seems_sigmoid = self._kind == "probabilities" or self._like_probabilities >= _REPLIES_TO_TELL
        if in_range and not sums_to_one and seems_sigmoid and not self._gives_logits and query.class_tokens is None:
            raise VictimError(
                f"`{self._name}` does not hold probabilities that sum to 1. If they are sigmoid scores, give"
                ' --threshold. If they are logits, set `kind = "logits"` under [tensors].'
            )
        if self._kind and sums_to_one != (self._kind == "probabilities"):
            raise VictimError(f"`{self._name}` does not hold {self._kind}, as `kind` under [tensors] says.")
        return (np.log(values.clip(min=LEAST_PROBABILITY)) if sums_to_one else values)[:, self._order]

    def _before_sigmoid(self, values: np.ndarray, in_range: bool) -> np.ndarray:
        """A logit too can lie between 0 and 1, so all replies are read alike, and one that does not fit is an error."""
        if not in_range and not self._gives_logits:
            if self._kind:
                raise VictimError(f"`{self._name}` does not hold probabilities, as `kind` under [tensors] says.")
            if self._like_probabilities:
                raise VictimError(f"`{self._name}` could be logits or probabilities. Set `kind` under [tensors].")
            self._gives_logits = True
        if self._gives_logits:
            return values
        self._like_probabilities += len(values)
        return np.log(values.clip(min=LEAST_PROBABILITY) / (1 - values).clip(min=LEAST_PROBABILITY))
