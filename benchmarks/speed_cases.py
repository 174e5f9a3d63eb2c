"""The work that the speed benchmark times. The fast attack was tuned on none of its targets but "Arabian camel"."""

import shutil
from dataclasses import dataclass
from itertools import islice

from PIL import Image, ImageOps

VIT, TINY = "vit-b16", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
TARGETS = ("ostrich", "espresso", "fire engine", "Dalmatian", "acoustic guitar")


@dataclass(frozen=True)
class Case:
    model: str
    task: str
    target: str
    area: float = 0.05
    photos: bool = False
    images: int = 24
    baseline_images: int = 3
    """The baselines get the first few of the same images."""

    def gather(self, thermal, photos, folder, count):
        """One flat folder, so that none needs a label: frames and then their mirrors, or each class's first photo.

        All the photos are copied, and a run's `--limit` draws from them.
        """
        folder.mkdir(parents=True, exist_ok=True)
        if self.photos:
            for kind in photos.iterdir():
                shutil.copy(min(kind.iterdir()), folder)
            return folder
        # Neighbours in the list are often of one flight.
        paths = [path for start in range(6) for path in sorted(thermal.iterdir())[start::6]]
        for path, mirrors in islice(((path, mirrors) for mirrors in (False, True) for path in paths), count):
            picture = ImageOps.mirror(Image.open(path)) if mirrors else Image.open(path)
            picture.save(folder / f"{path.stem}{'-mirrored' * mirrors}.png")
        return folder


CASES = {
    **{target.split()[-1].lower(): Case(VIT, "cls", target) for target in TARGETS},
    "vqa": Case("smolvlm", "vqa", "elephant", images=12, baseline_images=1),
    "caption": Case("smolvlm", "caption", "elephant", images=6, baseline_images=1),
    "hard-vit": Case(VIT, "cls", "Arabian camel", 0.01, photos=True, images=16, baseline_images=16),
    "hard-resnet": Case(
        "microsoft/resnet-50", "cls", "Arabian camel", 0.02, photos=True, images=16, baseline_images=16
    ),
    "resisting": Case(TINY, "cls", "ostrich", 0.001, photos=True, images=4, baseline_images=1),
}
