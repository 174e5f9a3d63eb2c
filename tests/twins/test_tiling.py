import numpy as np
import pytest
import torch
from PIL import Image

from audit.twins.factory import load_twin
from audit.twins.families.tiling import cut_views, smooth_views
from audit.twins.loading.checkpoint import locate
from model_repo.tiling import plan_tiles

SIZES = [(32, 32), (40, 48), (31, 95), (130, 33), (70, 71), (17, 200), (20, 13)]


@pytest.fixture(scope="module")
def twin(tiny):
    return load_twin(locate(str(tiny("llava_next").folder)))


def noise(size):
    return np.random.default_rng(0).integers(80, 176, (*size, 3), dtype=np.uint8)


@pytest.mark.parametrize("size", SIZES)
def test_features_are_packed_as_the_library_packs_them(twin, size):
    inputs = twin.processor.image_processor(Image.fromarray(noise(size)), return_tensors="pt")
    (expected,) = twin.model.get_image_features(**inputs).pooler_output
    torch.testing.assert_close(twin.image_features(twin.to_images(noise(size)[None]), "")[0], expected)


@pytest.mark.parametrize("size", SIZES)
def test_the_gradient_comes_from_the_same_resize(twin, size):
    cutting = twin.to_images(noise(size)[None]), plan_tiles(twin.preprocessing, *size), twin.preprocessing.resample
    assert (smooth_views(*cutting) - cut_views(*cutting)).abs().max() < 1.5 / 255
