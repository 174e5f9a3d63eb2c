"""DiffV2IR's sampling, with its published constants. diffusers' own pipeline cannot feed it the mask."""

import math

import numpy as np
import torch
from diffusers import EulerAncestralDiscreteScheduler
from open_clip.tokenizer import SimpleTokenizer
from PIL import Image, ImageOps
from torch import Tensor

from audit.errors import AuditError
from audit.translate.networks import Networks

TEXT_GUIDANCE, PHOTO_GUIDANCE, MASK_GUIDANCE = 7.5, 1.5, 1.5
INSTRUCTION = "turn the visible image of {} into infrared"
SIDE_MULTIPLE = 64


def working_size(width: int, height: int, resolution: int) -> tuple[int, int]:
    """The size to translate at: the longer side is near `resolution`, and both fit the networks' stride."""
    shorter, longer = sorted((width, height))
    blocks = math.ceil(shorter * resolution / longer / SIDE_MULTIPLE)
    return width * blocks // shorter * SIDE_MULTIPLE, height * blocks // shorter * SIDE_MULTIPLE


class Sampler:
    def __init__(self, networks: Networks, steps: int, resolution: int) -> None:
        self._networks, self._steps, self._resolution = networks, steps, resolution
        self._tokenizer = SimpleTokenizer()

    @torch.no_grad()
    def __call__(self, photo: Image.Image, mask: Image.Image, caption: str, seed: int) -> np.ndarray:
        unet, vae = self._networks.unet, self._networks.vae
        size = working_size(*photo.size, self._resolution)
        seen, outline = (self._latent(ImageOps.fit(image, size, Image.Resampling.LANCZOS)) for image in (photo, mask))
        blank = torch.zeros_like(seen)
        # Each row drops one more condition: the text, then the photo, then the mask.
        texts = self._embedded([INSTRUCTION.format(caption), ""])[[0, 1, 1, 1]]
        images = torch.cat([torch.cat([seen, seen, blank, blank]), torch.cat([outline, outline, outline, blank])], 1)

        schedule = EulerAncestralDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
        schedule.set_timesteps(self._steps, unet.device)
        # On the CPU, so that a seed gives the same noise on every device.
        generator = torch.Generator().manual_seed(seed)
        latent = (torch.randn(seen.shape, generator=generator) * schedule.init_noise_sigma).to(unet.device)
        for time in schedule.timesteps:
            noisy = schedule.scale_model_input(latent, time).to(unet.dtype).expand(4, -1, -1, -1)
            full, no_text, mask_only, free = unet(torch.cat([noisy, images], 1), time, texts).sample.float().chunk(4)
            noise = (
                free
                + TEXT_GUIDANCE * (full - no_text)
                + PHOTO_GUIDANCE * (no_text - mask_only)
                + MASK_GUIDANCE * (mask_only - free)
            )
            latent = schedule.step(noise, time, latent, generator=generator).prev_sample
        pixels = vae.decode((latent / vae.config.scaling_factor).to(vae.dtype)).sample[0].float()
        if not pixels.isfinite().all():
            raise AuditError("DiffV2IR gave pixels that are not finite. Use --precision fp32.")
        return ((pixels + 1) * 127.5).clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()

    def _latent(self, image: Image.Image) -> Tensor:
        """The latent of a conditioning image. It is not scaled, unlike the latent that is sampled."""
        vae = self._networks.vae
        pixels = torch.tensor(np.array(image.convert("RGB"))).permute(2, 0, 1)[None] / 127.5 - 1
        return vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist.mode()

    def _embedded(self, texts: list[str]) -> Tensor:
        tokens, end = self._tokenizer(texts), self._tokenizer.eot_token_id
        # open_clip pads with zeros, where Stable Diffusion repeats the end token.
        tokens[(tokens == end).cumsum(1) > 0] = end
        return self._networks.text(tokens.to(self._networks.text.device)).last_hidden_state
