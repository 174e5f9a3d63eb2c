"""On small random networks. Nothing here shows that the pictures look infrared."""

import numpy as np
import pytest
import torch
from PIL import Image

from audit import api
from audit.data.frames import read_frame
from audit.translate.networks import load_networks
from audit.translate.sampler import Sampler, working_size
from tests.support import diffusion
from tests.support.teaching import scene, write_scenes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diffv2ir")
    unet = diffusion.write_diffv2ir(folder / "model.ckpt")
    diffusion.write_captioner(folder / "blip")
    diffusion.write_segmenter(folder / "sam")
    return unet, {"checkpoint": folder / "model.ckpt", "captioner": folder / "blip", "segmenter": folder / "sam"}


@pytest.fixture(scope="module")
def networks(files):
    return load_networks(files[1]["checkpoint"], torch.float32, "cpu")


def test_the_moving_average_is_loaded_past_the_trainers_own_objects(files, networks):
    torch.testing.assert_close(networks.unet.state_dict(), files[0].state_dict())


def test_the_four_rows_drop_the_text_then_the_photo_then_the_mask(networks):
    seen, photo = [], Image.fromarray(scene(np.random.default_rng(0), "dog"))
    with networks.unet.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
        Sampler(networks, 2, 64)(photo, photo.convert("1"), "a dog", 0)
    latents, _, texts = seen[0]
    noise, photos, masks = latents.chunk(3, dim=1)
    assert len(seen) == 2 and (noise == noise[0]).all()
    assert [bool(row.any()) for row in photos] == [True, True, False, False]
    assert [bool(row.any()) for row in masks] == [True, True, True, False]
    assert [torch.equal(row, texts[3]) for row in texts] == [False, True, True, True]


def test_every_condition_and_the_seed_change_the_picture(networks):
    sample, rng = Sampler(networks, 2, 64), np.random.default_rng(0)
    photo, other = (Image.fromarray(scene(rng, animal)) for animal in ("cat", "dog"))
    usual = {"photo": photo, "mask": photo.convert("1"), "caption": "a cat", "seed": 0}
    picture = sample(**usual)
    assert (sample(**usual) == picture).all()
    for change in ({"photo": other}, {"mask": other.convert("1")}, {"caption": "a bus"}, {"seed": 1}):
        assert (sample(**usual | change) != picture).any()


@pytest.mark.parametrize(
    ("size", "used"), [((640, 480), (512, 384)), ((375, 500), (384, 512)), ((640, 427), (512, 384))]
)
def test_sides_are_multiples_of_64(size, used):
    assert working_size(*size, 512) == used


def test_a_resumed_translation_equals_a_whole_one(files, tmp_path):
    photos = write_scenes(tmp_path / "photos", 2)

    def translate(out, **options):
        return api.translate(
            api.TranslateSettings(data=photos, out=tmp_path / out, steps=2, resolution=64, **files[1], **options)
        )

    assert translate("parts", limit=1).written == 1
    resumed, whole = translate("parts"), translate("whole")
    assert (resumed.written, resumed.kept, whole.written) == (1, 1, 2)
    for name in ("000.png", "001.png"):
        assert (read_frame(resumed.data / name) == read_frame(whole.data / name)).all()
    with pytest.raises(api.InputError, match="other settings or weights"):
        translate("parts", seed=1)


def test_another_kind_of_checkpoint_is_named(tmp_path):
    diffusion.write_diffv2ir(tmp_path / "edit.ckpt", channels=8)
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "edit.ckpt").read_bytes()[:1000])
    for name, cause in (("edit", "12 input channels"), ("cut", "cut short"), ("absent", "not a file")):
        settings = {"data": write_scenes(tmp_path / "photos", 1), "checkpoint": tmp_path / f"{name}.ckpt"}
        with pytest.raises(api.InputError, match=cause):
            api.translate(api.TranslateSettings(**settings, out=tmp_path / "out"))
        assert not (tmp_path / "out").exists()
