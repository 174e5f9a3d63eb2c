"""The interface of every twin."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from audit.errors import InputError
from audit.tasks.base import Query, Reply
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.weights import load_strictly, read_config
from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class Tower:
    """The transformer blocks that an image's tokens go through."""

    blocks: Sequence[nn.Module]
    stride: int
    """Pixels per token, along a side."""
    feature_stride: int | None = None
    """The same for the language model's image tokens, where they form a grid."""
    key_marks: nn.Module | None = None
    """An identity that the blocks pass [batch, 1, tokens, marks] through, to get those of all the keys."""


def find_tower(model: nn.Module) -> Tower | None:
    """The stack of like blocks nearest to the convolution that cuts an image into tokens."""
    name, stem = next(((n, m) for n, m in model.named_modules() if isinstance(m, nn.Conv2d)), ("", None))
    if stem is None or stem.kernel_size != stem.stride or stem.stride[0] != stem.stride[1]:
        return None
    while name:
        name = name.rpartition(".")[0]
        for module in model.get_submodule(name).modules():
            if isinstance(module, nn.ModuleList | nn.Sequential) and len({type(block) for block in module}) == 1:
                return Tower(list(module), stem.stride[0])
    return None


class Twin(nn.Module, ABC):
    """A frozen model from canvases to outputs. `images` are floats in [0, 1], [batch, 3, height, width]."""

    auto_class: ClassVar[Any]
    """The transformers class that loads this family."""
    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, checkpoint: Checkpoint, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model = model
        self.checkpoint = checkpoint
        self.preprocessing = preprocessing
        weight = next((p for p in model.parameters() if p.ndim >= 4), next(model.parameters()))
        self.device, self.dtype = weight.device, weight.dtype
        self.register_buffer("mean", torch.tensor(preprocessing.mean, device=self.device).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std, device=self.device).view(3, 1, 1))

    @classmethod
    def build_model(cls, checkpoint: Checkpoint) -> nn.Module:
        """The model without weights, on the current default device."""
        return cls.auto_class.from_config(read_config(checkpoint.source.folder))

    @classmethod
    def load_model(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> nn.Module:
        """The model with its weights. Raises `InputError` if any is missing."""
        folder = checkpoint.source.folder
        return load_strictly(cls.auto_class, folder, config=read_config(folder), dtype=dtype, device_map=device)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def tower(self) -> Tower | None:
        """The blocks that local steps would run in, or None if the model allows none."""
        return find_tower(self.model)

    def view_masks(self, mask: Tensor) -> list[Tensor]:
        """For a mask [height, width] on the canvas: where it lies in each view that the tower is run on."""
        return [mask]

    @abstractmethod
    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        """The replies that a victim would give to uint8 canvases [batch, height, width, 3]."""

    def to_images(self, canvases: np.ndarray | Tensor) -> Tensor:
        """uint8 canvases [batch, height, width, 3] as images on the twin's device."""
        tensor = canvases if isinstance(canvases, Tensor) else torch.tensor(canvases, device=self.device)
        return tensor.permute(0, 3, 1, 2).contiguous().float() / 255

    def normalise(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).to(self.dtype)


class OtherProcessing(InputError):
    """The checkpoint needs the generic twin, which runs the processor itself."""
