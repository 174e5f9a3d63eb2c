"""DiffV2IR: a photo, its caption and its segmentation to an infrared-style image."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoModelForMaskGeneration, pipeline

from audit.config.training import TranslateSettings
from audit.errors import InputError
from audit.files import file_digest
from audit.translate.networks import load_networks
from audit.translate.sampler import Sampler
from audit.twins.factory import DTYPES, loading
from audit.twins.loading.placement import pick_placement
from audit.twins.loading.sources import Source, open_part
from audit.twins.loading.weights import load_strictly
from audit.twins.processors import load_processor
from audit.twins.registry import TRANSFORMERS_WEIGHTS

OPENING = "a picture of"
SAMPLING = {"do_sample": True, "top_p": 0.9, "min_length": 5, "max_length": 20, "repetition_penalty": 1.1}
"""DiffV2IR's."""
PUBLISHED = "Lidong26/IR-500K", "IR-500k/finetuned_checkpoints/after_phase_2.ckpt"
"""A data set on the hub, and the file in it."""
LONGEST_SIDE = 1024
"""SAM sees no more, and would make each of its 3,072 masks at the photo's own size."""


class Captioner:
    def __init__(self, source: Source, device: str) -> None:
        self._processor = load_processor(source.weights[0].parent)
        self._model = load_strictly(AutoModelForImageTextToText, source.folder, device_map=device)

    def __call__(self, photo: Image.Image, seed: int) -> str:
        inputs = self._processor(images=photo, text=OPENING, return_tensors="pt").to(self._model.device)
        torch.manual_seed(seed)
        ids = self._model.generate(**inputs, **SAMPLING)[0]
        # The model is given the opening without its end token.
        return self._processor.decode(ids[inputs["input_ids"].shape[1] - 1 :], skip_special_tokens=True).strip()


class Segmenter:
    def __init__(self, source: Source, device: str) -> None:
        model = load_strictly(AutoModelForMaskGeneration, source.weights[0].parent)
        images = AutoImageProcessor.from_pretrained(source.folder, trust_remote_code=False)
        self._find = pipeline("mask-generation", model, image_processor=images, device=device)

    def __call__(self, photo: Image.Image) -> Image.Image:
        """White wherever SAM finds any object."""
        union = np.zeros((photo.height, photo.width), bool)
        for mask in self._find(photo)["masks"]:
            union |= np.asarray(mask.cpu())
        return Image.fromarray(union).convert("L")


class DiffV2ir:
    def __init__(self, settings: TranslateSettings, needs_captions: bool, say: Callable[[str], None]) -> None:
        placement = pick_placement(settings.device, settings.precision, for_speed=True)
        device = placement.device
        path = settings.checkpoint or _download(say)
        if not path.is_file():
            raise InputError(f"The checkpoint {path} is not a file.")
        say(f"Loading DiffV2IR on {device}.")
        with loading(str(path)):
            networks = load_networks(path, DTYPES[placement.precision], device)
        self._sampler = Sampler(networks, settings.steps, settings.resolution)
        segmenter = open_part(settings.segmenter, TRANSFORMERS_WEIGHTS)
        with loading(settings.segmenter):
            self._segmenter = Segmenter(segmenter, device)
        self._captioner = None
        captioner = open_part(settings.captioner, TRANSFORMERS_WEIGHTS) if needs_captions else None
        if captioner:
            with loading(settings.captioner):
                self._captioner = Captioner(captioner, device)
        self.identity: dict[str, object] = settings.model_dump(include={"steps", "resolution"}) | {
            "checkpoint": file_digest(path),
            "segmenter": segmenter.digest,
            "captioner": captioner and captioner.digest,
        }

    def __call__(self, frame: np.ndarray, caption: str | None, seed: int) -> np.ndarray:
        photo = Image.fromarray(frame)
        photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
        if caption is None:
            assert self._captioner
            caption = self._captioner(photo, seed)
        return self._sampler(photo, self._segmenter(photo), caption, seed)


def _download(say: Callable[[str], None]) -> Path:
    say("Fetching DiffV2IR's checkpoint, of about 6 GB.")
    try:
        return Path(hf_hub_download(*PUBLISHED, repo_type="dataset"))
    except OSError as error:
        raise InputError(
            f"The hub did not serve {'/'.join(PUBLISHED)} ({type(error).__name__}). Give the file as --checkpoint,"
            " or use --method approximation."
        ) from error
