import json
import os
import shutil
from collections import Counter

import pytest
from PIL import Image

from audit import api
from audit.data.dataset import choose_images
from audit.data.labelling import Target
from tests.support.teaching import write_scenes


def chosen(data, limit=None, seed=0, **options):
    return choose_images(
        api.Settings.load(model="any", data=data, limit=limit, seed=seed, **options), Target("giraffe")
    )


def sources(folder, limit=None, seed=0):
    return [item.source for item in chosen(folder, limit, seed).items]


def test_a_limit_draws_across_classes_and_a_larger_one_only_adds(tmp_path):
    write_scenes(tmp_path, 20, classes=True)
    assert Counter(item.label for item in chosen(tmp_path, 6, 0).items) == {"cat": 3, "dog": 3}
    assert sources(tmp_path, 9)[:5] == sources(tmp_path, 5) != sources(tmp_path, 5, seed=1)


def test_strays_copies_and_run_folders_are_not_data(tmp_path):
    write_scenes(tmp_path, 3)
    shutil.copy(tmp_path / "000.png", tmp_path / "copy.PNG")
    for stray in ("._000.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"stray")
    write_scenes(tmp_path / "run" / "images", 5)
    for name in ("run.json", "samples.jsonl"):
        (tmp_path / "run" / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    dataset = chosen(tmp_path, None, 0)
    assert (len(dataset.items), dataset.duplicates, dataset.classes) == (3, 1, [])


def test_a_file_name_that_is_not_utf8_is_still_text(tmp_path):
    write_scenes(tmp_path, 1)
    (tmp_path / "000.png").rename(tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert sources(tmp_path) == ["caf\\xe9.png"]


def test_the_demonstration_images_are_gray():
    for item in chosen(None).items:
        frame, _ = item.read()
        assert (frame == frame[..., :1]).all()
        assert frame.std() > 20


@pytest.mark.parametrize(
    "text",
    [
        "file,label,group\ncat/000.png,cat,v1\ndog/001.png,dog,\n",
        "\ufeffsep=;\r\nMy frames;;\r\nGroup; File Name ;Class\r\nv1;cat\\000.png;cat \r\n;;\r\n;dog\\001.png;dog",
        '"path"\t"note"\t"label"\t"group"\n"cat/000.png"\t"a, b"\tcat\tv1\ndog/001.png\t\tdog\ndog/001.png\t\tdog\n',
    ],
)
def test_a_manifest_as_spreadsheets_save_it(tmp_path, text):
    (write_scenes(tmp_path, 3, classes=True) / "list.csv").write_bytes(text.encode())
    rows = {(item.source, item.label, item.group) for item in chosen(tmp_path / "list.csv").items}
    assert rows == {("cat/000.png", "cat", "v1"), ("dog/001.png", "dog", None)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"000.png,cat", "no header"),
        (b"file,path\n000.png,000.png", "several columns"),
        (b"file\n000.png\nlost.png", "Row 3 .* 'lost.png'"),
        (b"file,label\n000.png,cat\n000.png,dog", "another label"),
        (b"file,label\n000.png,cat,tabby", "more cells"),
        (b"file\ncaf\xe9.png", "not CSV in UTF-8"),
    ],
)
def test_an_ambiguous_manifest_is_refused(tmp_path, content, cause):
    (write_scenes(tmp_path, 1) / "list.csv").write_bytes(content)
    with pytest.raises(api.InputError, match=cause):
        chosen(tmp_path / "list.csv")


def test_a_coco_selection_is_seeded_and_leaves_out_the_target(tmp_path):
    write_scenes(tmp_path / "val2017", 24)
    names = ["giraffe", "cat", "stop sign", "bus"]
    large = [{"image_id": n, "category_id": n % 4, "bbox": [0, 0, 9, 9]} for n in range(24)]
    small = [{"image_id": n, "category_id": 0 if n < 12 else 1, "bbox": [0, 0, 2, 2]} for n in range(24)]
    images = [{"id": n, "file_name": f"{n:03}.png"} for n in range(24)]
    categories = [{"id": n, "name": name} for n, name in enumerate(names)]
    path = tmp_path / "annotations" / "instances_val2017.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"images": images, "annotations": small + large, "categories": categories}))
    draws = [chosen(path, seed=seed, coco={"classes": 2, "per_class": 2}).items for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    assert list(Counter(item.label for item in draws[0]).values()) == [2, 2]
    assert all(
        int(item.path.stem) >= 12 and item.label == names[int(item.path.stem) % 4] for item in draws[0] + draws[2]
    )
    with pytest.raises(api.InputError, match="has 3 classes with 3 images"):
        chosen(path, coco={"classes": 4, "per_class": 3})


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("flight.MP4", b"", "a video"),
        ("frame.heic", b"", "another format"),
        ("frame.npz", b"", "arrays"),
        ("camera.seq", b"", "own recording"),
        ("frame.0001", b"\x89PNG\r\n", "without an image's file extension"),
        ("labels.csv", b"file,label\n" + b"1.png,2\n" * 99, None),
        ("000.txt", b"0 0.5 0.5 0.1 0.1", None),
    ],
)
def test_pictures_of_a_kind_that_is_not_read_are_accounted_for(tmp_path, name, content, kind):
    (write_scenes(tmp_path, 2) / name).write_bytes(content)
    unusable = chosen(tmp_path).scan.unusable
    assert [(source, kind in why) for source, why in unusable.items()] == ([(name, True)] if kind else [])


def test_a_limit_draws_the_same_images_beside_videos_and_a_share_of_those(tmp_path):
    before = sources(write_scenes(tmp_path, 20), 5)
    for n in range(8):
        (tmp_path / f"{n}.mp4").touch()
    assert (sources(tmp_path, 5), len(chosen(tmp_path, 5).unsupported)) == (before, 2)


def test_groups_and_near_repeats_join_into_scenes(tmp_path):
    with Image.open(write_scenes(tmp_path, 4) / "001.png") as image:
        image.point(lambda level: level + 3).save(tmp_path / "copy.png")
    (tmp_path / "list.csv").write_text("file,group\n000.png,a\n001.png,a\ncopy.png,b\n002.png,b\n003.png,")
    scenes = chosen(tmp_path / "list.csv").scan.scenes
    assert scenes == dict.fromkeys(["000.png", "001.png", "002.png", "copy.png"], "000.png")
