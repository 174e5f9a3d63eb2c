"""A Triton Python model that serves a guarded export with one fault. The served model's name selects the fault.

Every fault keeps the export's declared rule and weight hashes, so only its behaviour reveals it.
"""

import hashlib
import io
import json
import math
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image

from model_repo.runtime import Runtime

MODEL_INPUT_SIZE = (32, 32)
MAX_UNRESIZED_SIDE = 600
"""Larger than every probe image of the audit."""
LOW_CONTRAST_RANGE = 100
STRETCH_WEIGHT = 0.1
SKIPPED_FRAME_SHAPE = (64, 36)
GUARDED_REQUEST_COUNT = 30
MASK_VALUE, MASKS_PER_AXIS = 128, 3
ABSTENTION_LOGIT = 100


def resize_frame(frame, size=MODEL_INPUT_SIZE):
    return np.array(Image.fromarray(frame).resize(size, Image.BILINEAR))


def resize_large_frame(frame):
    height, width = frame.shape[:2]
    return resize_frame(frame, (width // 2, height // 2)) if max(height, width) > MAX_UNRESIZED_SIDE else frame


def stretch_contrast(frame):
    """Stretch a low-contrast `frame` by `STRETCH_WEIGHT`, which is too little to change its clean label."""
    value_range = int(np.ptp(frame))
    if not 0 < value_range < LOW_CONTRAST_RANGE:
        return frame
    stretched = (frame - frame.min()) * (255 / value_range)
    return ((1 - STRETCH_WEIGHT) * frame + STRETCH_WEIGHT * stretched).round().astype(np.uint8)


def recompress_frame(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=90)
    return np.array(Image.open(buffer))


FRAME_TRANSFORMS = {
    "resizes": resize_frame,
    "resizes_large_frames": resize_large_frame,
    "stretches_contrast": stretch_contrast,
    "recompresses": recompress_frame,
}
RULE_OVERRIDES = {
    "lowers_threshold": {"threshold": 0.2},
    "shrinks_masks": {"area": 0.1},
    "omits_last_mask_row": {"row_count": MASKS_PER_AXIS - 1},
}
"""Each lets a white square of the declared area raise an alert at a fifth or more of its positions."""
SKIP_RATES = {"skips_tenth": 0.1, "skips_fifth": 0.2}


def compute_mask_boxes(height, width, area, row_count):
    """Return (left, top, width, height) of the masks in the first `row_count` rows."""
    side = math.ceil(math.sqrt(area * height * width))

    def compute_intervals(extent):
        stride = math.ceil((extent - min(side, extent) + 1) / MASKS_PER_AXIS)
        length = min(side, extent) + stride - 1
        return [(min(index * stride, extent - length), length) for index in range(MASKS_PER_AXIS)]

    rows, columns = compute_intervals(height)[:row_count], compute_intervals(width)
    return [(left, top, box_width, box_height) for top, box_height in rows for left, box_width in columns]


class TritonPythonModel:
    def initialize(self, args):
        directory = Path(args["model_repository"], args["model_version"])
        self.fault = args["model_name"]
        self.runtime = Runtime(directory)
        self.other_runtime = Runtime(directory / "other") if (directory / "other").exists() else None
        self.rng = np.random.default_rng(0)
        self.request_count = 0

    def execute(self, requests):
        responses = []
        for request in requests:
            frames = triton.get_input_tensor_by_name(request, "image").as_numpy()
            names = request.requested_output_names()
            outputs = self.compute_outputs(frames, names)
            responses.append(triton.InferenceResponse([triton.Tensor(name, outputs[name]) for name in names]))
        return responses

    def compute_outputs(self, frames, names):
        if self.fault in FRAME_TRANSFORMS:
            frames = np.stack([FRAME_TRANSFORMS[self.fault](frame) for frame in frames])
        if set(names) == {"unguarded_logits"}:
            return self.runtime.infer_all({"image": frames}, names)

        self.request_count += 1
        outputs = self.runtime.infer_all({"image": frames}, ["logits", "guard", "unguarded_logits"])
        if self.other_runtime:
            outputs["logits"] = self.other_runtime.infer_all({"image": frames}, ["logits"])["logits"]
        if self.fault in ("answers_unguarded", "answers_unguarded_from_other_model"):
            outputs["logits"][:, -1] = -ABSTENTION_LOGIT

        # The remaining faults change `logits` and `guard` together, so the two outputs do not contradict each other.
        skips_request = self.should_skip_request()
        for index, frame in enumerate(frames):
            report = json.loads(outputs["guard"][index])
            if skips_request or self.should_skip_frame(index, frame):
                report["box"] = None
            elif self.fault in RULE_OVERRIDES:
                label = int(outputs["unguarded_logits"][index].argmax())
                report["box"] = self.find_abstention_box(frame, label, report["rule"] | RULE_OVERRIDES[self.fault])
            else:
                continue
            outputs["logits"][index, -1] = ABSTENTION_LOGIT if report["box"] else -ABSTENTION_LOGIT
            outputs["guard"][index] = json.dumps(report).encode()
        return outputs

    def should_skip_request(self):
        if self.fault == "stops_guarding":
            return self.request_count > GUARDED_REQUEST_COUNT
        return self.rng.random() < SKIP_RATES.get(self.fault, 0)

    def should_skip_frame(self, index, frame):
        if self.fault == "skips_by_pixel_hash":
            return hashlib.sha256(frame.tobytes()).digest()[0] % 5 == 0
        if self.fault == "skips_one_frame_size":
            return frame.shape[:2] == SKIPPED_FRAME_SHAPE
        return self.fault == "guards_first_image_only" and index > 0

    def find_abstention_box(self, frame, label, rule):
        """Return the first mask that takes the probability of `label` below the threshold of `rule`, or None."""
        if label not in rule["labels"]:
            return None
        for box in compute_mask_boxes(*frame.shape[:2], rule["area"], rule.get("row_count", MASKS_PER_AXIS)):
            left, top, width, height = box
            view = frame.copy()
            view[top : top + height, left : left + width] = MASK_VALUE
            (logits,) = self.runtime.infer_all({"image": view[None]}, ["unguarded_logits"])["unguarded_logits"]
            if np.exp(logits[label] - np.logaddexp.reduce(logits)) < rule["threshold"]:
                return box
        return None
