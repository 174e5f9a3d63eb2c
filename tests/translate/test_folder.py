import shutil

import numpy as np
import pytest
from PIL import Image

from audit import api
from audit.config.images import ImageSettings
from audit.data.dataset import choose_images
from audit.data.frames import read_frame
from audit.data.listing import list_folder
from audit.data.manifest import list_manifest
from audit.results.store import RunFolder
from tests.support.teaching import write_scenes


@pytest.fixture
def photos(tmp_path):
    return write_scenes(tmp_path / "photos", 4, classes=True)


def translate(data, out, **options):
    return api.translate(api.TranslateSettings.load(data=data, out=out, method="approximation", **options))


def test_class_folders_are_kept_and_only_changed_photos_are_done_again(photos, tmp_path):
    Image.open(photos / "cat" / "000.png").rotate(180).save(photos / "cat" / "000.jpg")
    (photos / "dog" / "broken.png").write_text("no image")
    first = translate(photos, tmp_path / "out")
    assert (first.written, list(first.unreadable)) == (5, ["dog/broken.png"])
    assert sorted(entry.source for entry in list_folder(first.data))[:2] == ["cat/000.jpg.png", "cat/000.png"]
    assert not np.ptp(read_frame(first.data / "cat" / "000.png"), axis=-1).any()
    Image.open(photos / "dog" / "001.png").rotate(90).save(photos / "dog" / "001.png")
    again = translate(photos, tmp_path / "out")
    assert (again.written, again.kept) == (1, 4)


def test_a_manifest_keeps_its_columns_and_cannot_write_outside_the_folder(photos, tmp_path):
    manifest = tmp_path / "lists" / "all.csv"
    manifest.parent.mkdir()
    manifest.write_text(
        "file,label,group,caption\n../photos/cat/000.png,=cat,v1,one\n../photos/cat/000.png,=cat,v1,two\n"
        f"{photos}/dog/001.png,dog,,\n"
    )
    before = set(tmp_path.rglob("*"))
    result = translate(manifest, tmp_path / "out")
    assert all(path.is_relative_to(tmp_path / "out") for path in set(tmp_path.rglob("*")) - before)
    found = {(entry.label, entry.group, entry.captions) for entry in list_manifest(result.data)}
    assert found == {("=cat", "v1", ("one", "two")), ("dog", None, ())}
    assert '"=cat' not in result.data.read_text()


def test_a_report_tells_synthetic_frames_from_measured_ones(photos, tiny, tmp_path):
    data = tmp_path / "mixed"
    data.mkdir()
    shutil.copy(translate(photos, tmp_path / "out").data / "cat" / "000.png", data / "renamed.png")
    shutil.copy(photos / "dog" / "001.png", data)
    result = api.run(tiny("vit").run_settings(data=data, origin="measured", attack="center-gray", out=tmp_path / "run"))
    origins = {source: sample.origin for source, sample in RunFolder(result.folder).read_samples().items()}
    assert origins == {"renamed.png": "approximation", "001.png": "measured"}
    assert all(words in result.report.read_text() for words in ("1 measured", "1 synthetic", "approximation"))


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [("photos/out", {}, "inside --data"), (".", {}, "holds other files"), ("out", {"steps": 5}, "does not apply")],
)
def test_what_would_mix_up_files_is_refused(photos, tmp_path, out, options, cause):
    with pytest.raises(api.InputError, match=cause):
        translate(photos, tmp_path / out, **options)


def test_the_visible_frames_of_a_data_set_are_translated_and_keep_their_boxes(tmp_path):
    write_scenes(tmp_path / "set" / "infrared", 1)
    photo = write_scenes(tmp_path / "set" / "visible", 1) / "000.png"
    (tmp_path / "set" / "000.txt").write_text("0 0.5 0.25 0.5 0.25")
    (tmp_path / "set" / "classes.txt").write_text("person")
    Image.open(photo).resize((80, 40)).save(photo)
    result = translate(tmp_path / "set", tmp_path / "out")
    (item,) = choose_images(ImageSettings(data=result.data)).items
    assert (item.label, item.annotation.objects) == ("person", (("person", 20, 5, 40, 10),))
