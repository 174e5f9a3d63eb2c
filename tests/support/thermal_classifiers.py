"""Small classifiers as thermal users train them: one input channel, and sigmoid scores.

Every scene is a cat. A white square adds a giraffe, whose score stays far below the cat's.
"""

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image
from torch.nn.functional import binary_cross_entropy_with_logits

from tests.support.teaching import scene, with_square
from tests.support.tiny import SIDE, SQUASH, VISION, redrawn

STEPS = 60


def gray_vit(folder, labels, **config):
    """Trained, if "giraffe" is among the labels."""
    torch.manual_seed(0)
    config = hf.ViTConfig(**VISION, num_channels=1, id2label=dict(enumerate(labels)), **config)
    model = redrawn(hf.ViTForImageClassification(config))
    processor = hf.ViTImageProcessorPil(**SQUASH, image_mean=[0.4], image_std=[0.3])
    rng, optimiser = np.random.default_rng(0), torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(STEPS * ("giraffe" in labels)):
        frames = [scene(rng, "any", SIDE, SIDE) for _ in range(16)]
        frames[8:] = [with_square(rng, frame) for frame in frames[8:]]
        gray = torch.tensor(np.stack([Image.fromarray(frame).convert("L") for frame in frames]))[:, None]
        logits = model(pixel_values=(gray / 255 - 0.4) / 0.3).logits
        loss = binary_cross_entropy_with_logits(logits[:, labels.index("giraffe")], (torch.arange(16) >= 8).float())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        for index, label in enumerate(labels):
            if label != "giraffe" and "giraffe" in labels:
                model.classifier.bias[index] = 30 if label == "cat" else -40
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def gray_timm(folder):
    """Saved as timm saves it, with the three means of the pretrained model. Returns the model."""
    model = redrawn(timm.create_model("test_resnet", in_chans=1, num_classes=2)).eval()
    model.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "crop_pct": 1.0}
    timm.models.save_for_hf(model, folder, {"label_names": ["cat", "dog"]}, safe_serialization=True)
    return model
