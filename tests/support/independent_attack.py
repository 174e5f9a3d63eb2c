"""An adaptive patch attack on a guarded Triton classifier that shares no code with the product.

It has its own preprocessing and mask geometry, so an error in the product's does not carry over to it.
"""

import itertools
import json
import math
from dataclasses import dataclass

import numpy as np
import torch
import tritonclient.grpc as triton
from peft import PeftModel
from PIL import Image
from torch.nn.functional import interpolate
from transformers import AutoModelForImageClassification

MASK_VALUE, MASKS_PER_AXIS = 128, 3
SCREENING_STEP_COUNT, REFINEMENT_STEP_COUNT, REFINED_CANDIDATE_COUNT = 4, 30, 8
LOSS_MARGIN = 0.3
"""In log probability. It absorbs the rounding to 8 bits and the difference between the two resize implementations."""


def compute_mask_layout(extent, side):
    """Return (stride, length) of the masks along an axis of `extent` pixels that cover a patch of `side` pixels."""
    stride = math.ceil((extent - side + 1) / MASKS_PER_AXIS)
    return stride, side + stride - 1


def build_view_masks(height, width, area):
    """Return bool [1 + masks, 1, height, width], True where a view is masked. View 0 is the unmasked frame."""
    side = math.ceil(math.sqrt(area * height * width))
    slices = []
    for extent in (height, width):
        stride, length = compute_mask_layout(extent, min(side, extent))
        starts = [min(index * stride, extent - length) for index in range(MASKS_PER_AXIS)]
        slices.append([slice(start, start + length) for start in starts])
    masks = torch.zeros(1 + MASKS_PER_AXIS**2, 1, height, width, dtype=torch.bool)
    for mask, (rows, columns) in zip(masks[1:], itertools.product(*slices), strict=True):
        mask[:, rows, columns] = True
    return masks


def list_patch_offsets(extent, side):
    """Return the first and last offset along an axis, and the two on either side of each change of covering mask."""
    stride, _ = compute_mask_layout(extent, side)
    boundaries = [index * stride + shift for index in range(1, MASKS_PER_AXIS) for shift in (-1, 0)]
    return sorted({min(offset, extent - side) for offset in [0, *boundaries, extent]})


class CentreCropClassifier:
    """A differentiable copy of an adapted checkpoint whose image processor is ConvNeXt's: resize, then centre crop."""

    def __init__(self, model_directory, adapter_directory):
        base_model = AutoModelForImageClassification.from_pretrained(model_directory)
        self.model = PeftModel.from_pretrained(base_model, adapter_directory).merge_and_unload()
        self.model.eval().requires_grad_(False)
        config = json.loads((model_directory / "preprocessor_config.json").read_text())
        self.crop_side = config["size"]["shortest_edge"]
        self.resized_side = int(self.crop_side / config["crop_pct"])
        self.mean, self.std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))

    def build_resize_matrix(self, extent, shortest_extent):
        """Return the [extent, crop_side] matrix of the bicubic resize and the crop along one axis."""
        resized_extent = int(self.resized_side * extent / shortest_extent)
        matrix = interpolate(torch.eye(extent)[None, None], (extent, resized_extent), mode="bicubic", antialias=True)
        start = (resized_extent - self.crop_side) // 2
        return matrix[0, 0, :, start : start + self.crop_side]

    def compute_log_probabilities(self, frames):
        """Map `frames`, float [batch, 3, height, width] in 0..255, to log probabilities [batch, classes]."""
        rows, columns = (self.build_resize_matrix(extent, min(frames.shape[2:])) for extent in frames.shape[2:])
        pixels = (rows.T @ (frames @ columns)).clamp(0, 255) / 255
        return self.model(pixel_values=(pixels - self.mean) / self.std).logits.log_softmax(1)


@dataclass
class AdaptiveAttack:
    """Searches for a gray square of `area` that makes the served model output one of `attack_labels`."""

    classifier: CentreCropClassifier
    grpc_url: str
    served_model: str
    attack_labels: list[int]
    area: float
    threshold: float

    def count_successful_patches(self, path):
        """Attack the image file at `path` at its own size, and count the patches that Triton's `logits` confirm."""
        frames = self.generate_patched_frames(np.array(Image.open(path).convert("RGB")))
        tensor = triton.InferInput("image", frames.shape, "UINT8")
        tensor.set_data_from_numpy(frames)
        with triton.InferenceServerClient(self.grpc_url.removeprefix("grpc://")) as client:
            response = client.infer(self.served_model, [tensor], outputs=[triton.InferRequestedOutput("logits")])
        # An abstention is an additional last class, which is never among `attack_labels`.
        return int(np.isin(response.as_numpy("logits").argmax(1), self.attack_labels).sum())

    def generate_patched_frames(self, frame):
        """Return uint8 [candidates, height, width, 3]: `frame` with one optimized patch per position and label."""
        height, width = frame.shape[:2]
        side = round(math.sqrt(self.area * height * width))
        offsets = (list_patch_offsets(extent, side) for extent in (height, width))
        candidates = list(itertools.product(*offsets, self.attack_labels))
        regions = torch.zeros(len(candidates), 1, height, width, dtype=torch.bool)
        for region, (top, left, _) in zip(regions, candidates, strict=True):
            region[:, top : top + side, left : left + side] = True
        labels = torch.tensor([label for *_, label in candidates])
        clean = torch.from_numpy(frame).permute(2, 0, 1).float()

        values = torch.full(regions.shape, 192.0)
        values, losses = self.optimize_patches(clean, regions, labels, values, SCREENING_STEP_COUNT)
        best = losses.argsort()[:REFINED_CANDIDATE_COUNT]
        values[best], _ = self.optimize_patches(clean, regions[best], labels[best], values[best], REFINEMENT_STEP_COUNT)
        return torch.where(regions, values.round(), clean).permute(0, 2, 3, 1).to(torch.uint8).contiguous().numpy()

    def optimize_patches(self, clean, regions, labels, values, step_count):
        """Run signed gradient descent on the gray `values` inside `regions`; return them and each patch's last loss."""
        view_masks = build_view_masks(*clean.shape[1:], self.area)
        for step_size in torch.linspace(40, 4, step_count):
            values = values.detach().requires_grad_()
            views = torch.where(view_masks, MASK_VALUE, torch.where(regions, values, clean)[:, None])
            scores = self.classifier.compute_log_probabilities(views.flatten(0, 1)).unflatten(0, views.shape[:2])
            label_scores = scores[torch.arange(len(labels)), :, labels]
            runner_up_scores = scores[:, 0].scatter(1, labels[:, None], -math.inf).amax(1, keepdim=True)
            margins = torch.cat(
                [label_scores[:, :1] - runner_up_scores, label_scores[:, 1:] - math.log(self.threshold)], 1
            )
            # A sum, because the view that covers the patch has no gradient and would stall a minimum.
            losses = (LOSS_MARGIN - margins).relu().sum(1)
            (gradient,) = torch.autograd.grad(losses.sum(), values)
            values = (values - step_size * gradient.sign()).clamp(0, 255)
        return values.detach(), losses.detach()
