"""Data sets as they are downloaded or labelled."""

import json
import math

import numpy as np
import pytest

from audit import api
from audit.config.images import ImageSettings
from audit.data.dataset import choose_images
from audit.data.labelling import Target
from audit.threat import Box
from model_repo.preprocessing import Preprocessing
from tests.support.thermal_files import celsius, counts, gray, save

WHOLE = Preprocessing(False, None, None, None, 0, (64, 64), False, (), (), from_source=True)
PERSON = [("person", Box(16, 12, 16, 24))]
YOLO = "1 0.375 0.5 0.25 0.5\n"
NAMES = "names: [car, person]\n"


def write(root, *images):
    for seed, name in enumerate(images):
        save(root / name, counts(seed) if name.endswith(".tiff") else gray(seed))
    return root


def text(root, name, content):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root / name


def chosen(data, target=None, **options):
    return choose_images(ImageSettings(data=data, **options), target)


def labels(data, target=None, **options):
    return {item.source: item.label for item in chosen(data, target, **options).items}


def boxes(data, **options):
    return {item.source: item.objects(item.frame(), WHOLE) for item in chosen(data, **options).items}


def voc(shape="<bndbox><xmin>16</xmin><ymin>12</ymin><xmax>32</xmax><ymax>36.0</ymax></bndbox>"):
    size = "<size><width>64</width><height>48</height></size>"
    return f"<annotation>{size}<object><name>person</name>{shape}</object></annotation>"


def coco(name, box=(16, 12, 16, 24), file_key="file_name", list_key="annotations"):
    objects = [{"image_id": 7, "category_id": kind, "bbox": list(box)} for kind in (1, 2)]
    categories = [{"id": 1, "name": "person"}, {"id": 2, "name": "DontCare"}]
    return {
        "images": [{"id": 7, file_key: name, "width": 64, "height": 48}],
        list_key: objects,
        "categories": categories,
    }


@pytest.mark.parametrize(
    ("used", "passed_over", "files"),
    [
        ("LLVIP/infrared/test/1.jpg", ["LLVIP/visible/test/1.jpg"], {"LLVIP/Annotations/1.xml": voc()}),
        ("Ir/1.png", ["Vis/1.png"], {"Annotation/1.xml": voc()}),
        (
            "ir/1.png",
            ["vi/1.png", "Segmentation_labels/1.png"],
            {"labels/1.txt": YOLO, "labels/classes.txt": "a\nperson"},
        ),
        ("images_ir/1.png", ["images/1.png"], {"labels/1.txt": YOLO, "obj.names": "a\nperson"}),
        (
            "images/set00/V001/lwir/I0.jpg",
            ["images/set00/V001/visible/I0.jpg"],
            {
                "annotations-xml-new/set00/V000/I0.xml": "<annotation/>",
                "annotations-xml-new/set00/V001/I0.xml": voc("<bndbox><x>16</x><y>12</y><w>16</w><h>24</h></bndbox>"),
            },
        ),
        ("set00/V000/lwir/I0.jpg", [], {"annotations/set00/V000/I0.txt": "% bbGt version=3\nperson 16 12 16 24 0 0"}),
        (
            "val/thermal_8_bit/F_1.jpeg",
            ["val/RGB/F_1.jpg", "val/thermal_16_bit/F_1.tiff", "val/Annotated_thermal_8_bit/F_1.jpeg"],
            {"val/thermal_annotations.json": coco("thermal_8_bit/F_1.jpeg")},
        ),
        (
            "images_thermal_val/data/a.jpg",
            ["images_thermal_val/analyticsData/a.tiff", "images_rgb_val/data/b.jpg"],
            {"images_thermal_val/coco.json": coco("data/a.jpg"), "images_rgb_val/coco.json": coco("data/b.jpg")},
        ),
        ("JPEGImages/F_1_PreviewData.jpeg", ["JPEGImages/F_1_RGB.jpg"], {"Annotations/F_1_PreviewData.xml": voc()}),
        ("DJI_0001_T.JPG", ["DJI_0002_W.JPG"], {"DJI_0001_T.xml": voc()}),
        (
            "VOCdevkit/VOC2007/JPEGImages/1.jpg",
            ["VOCdevkit/VOC2007/SegmentationClass/1.png"],
            {"VOCdevkit/VOC2007/Annotations/1.xml": voc()},
        ),
        (
            "val/1.jpg",
            [],
            {"annotations/val.json": coco("1.jpg", (24, 24, 24, 16, math.pi / 2), "filename", "annotation")},
        ),
        (
            "valid/images/1.jpg",
            ["runs/detect/results.png"],
            {"data.yaml": f"val: ../valid/images\n{NAMES}", "valid/labels/1.txt": "1 .25 .25 .5 .25 .5 .75"},
        ),
    ],
)
def test_the_infrared_frames_are_used_with_their_boxes(tmp_path, used, passed_over, files):
    write(tmp_path, used, *passed_over)
    for name, content in files.items():
        text(tmp_path, name, content)
    assert (boxes(tmp_path), labels(tmp_path)) == ({used: PERSON}, {used: "person"})
    assert any(note.startswith("Passed over") for note in chosen(tmp_path).notes) == bool(passed_over)


def test_the_raw_values_of_the_same_frames_can_be_chosen(tmp_path):
    write(tmp_path, "thermal_8_bit/1.jpeg", "thermal_16_bit/1.tiff")
    text(tmp_path, "thermal_annotations.json", coco("thermal_8_bit/1.jpeg"))
    assert boxes(tmp_path, radiometric="sensor") == {"thermal_16_bit/1.tiff": PERSON}


@pytest.mark.parametrize(
    "expected",
    [
        {"train/1.png": None, "val/1.png": None, "test2017/1.png": None},
        {"images/1.png": None},
        {"My set/train/cat/1.png": "cat", "My set/valid/dog/1.png": "dog"},
        {"train/train/1.png": "train", "train/bus/1.png": "bus"},
        {"cat/images/1.png": "cat", "dog/train/1.png": "dog"},
        {"frame/1.png": "frame", "glass/1.png": "glass"},
        {"0/1.png": "0", "1/1.png": "1"},
        {"mask/1.png": "mask", "no_mask/1.png": "no_mask"},
        {"thermal_leak/1.png": "thermal_leak", "sound/1.png": "sound"},
        {"thermal_day/1.png": "thermal_day", "thermal_night/1.png": "thermal_night"},
        {"cat/a/1.png": "cat", "cat/b/1.png": "cat"},
    ],
)
def test_splits_and_containers_are_never_classes(tmp_path, expected):
    assert labels(write(tmp_path, *expected)) == expected


@pytest.fixture
def yolo(tmp_path):
    write(tmp_path, "images/train/0.png", "images/train/1.png", "images/val/0.png", "images/val/1.png")
    text(tmp_path, "labels/train/0.txt", f"0 0.5 0.5 0.9 0.9\n{YOLO}")
    text(tmp_path, "labels/train/1.txt", "0 0.5 0.5 0.9 0.9")
    text(tmp_path, "labels/val/1.txt", YOLO)
    text(
        tmp_path, "data.yaml", f"path: C:\\moved\ntrain: images\\train\nval: [/content/set/images/val]\ntest:\n{NAMES}"
    )
    return tmp_path


def test_a_split_has_its_own_boxes_and_can_be_chosen(yolo):
    expected = {"images/val/0.png": None, "images/val/1.png": "person"}
    assert labels(yolo, split="val") == labels(yolo / "data.yaml", split="validation") == expected
    assert (chosen(yolo).classes, chosen(yolo).loose) == (["car", "person"], None)
    with pytest.raises(api.InputError, match=r"Its splits: train \(2\), val \(2\)"):
        chosen(yolo, split="test")
    assert "give that folder as --data" in chosen(yolo / "images" / "val").notes[-1]


def test_the_goal_decides_which_images_are_wanted(yolo, tmp_path_factory):
    assert labels(yolo, Target("person")) == {"images/train/1.png": "car", "images/val/0.png": None}
    hidden = labels(yolo, Target("pedestrian", True, {"person": ["pedestrian"]}), limit=2)
    assert hidden == {"images/train/0.png": "person", "images/val/1.png": "person"}
    folders = write(tmp_path_factory.mktemp("folders"), "cars/1.png", "cars/2.png", "dog/1.png")
    dataset = chosen(folders, Target("car", hide=True), limit=2)
    assert ([item.label for item in dataset.items], dataset.other_classes) == (["cars"] * 2, ["dog"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels/val/1.txt", "5 0.5 0.5 0.1 0.1", "line 1.*names no class 5"),
        ("labels/val/1.txt", f"{YOLO}1 20 20 10 10", "line 2.*not shares"),
        ("labels/val/1.txt", "1 0.5 0.5 0.1", "neither a centre"),
        ("data.yaml", "names: [car", "not a YOLO description at line"),
        ("images/val/0.xml", voc()[:-9], "0.xml: it is not XML"),
        ("images/val/0.xml", voc(""), "has no <bndbox>"),
        ("val.json", coco("0.png", (40, 20, 60, 40)), "two corners"),
        ("val.json", coco("0.png", (0.5, 0.5, 0.1, 0.1)), "shares of the image"),
        ("val.json", json.dumps(coco("0.png"))[:-9], "not a COCO file"),
    ],
)
def test_boxes_that_could_be_misread_are_refused(yolo, name, content, cause):
    text(yolo, name, content)
    with pytest.raises(api.InputError, match=cause):
        chosen(yolo)


def test_boxes_move_with_the_telemetry_rows_that_are_cut(tmp_path):
    save(tmp_path / "1.png", np.vstack([np.zeros((2, 64), np.uint16), counts()]))
    text(tmp_path, "1.txt", "% bbGt version=3\nperson 16 14 16 24")
    assert boxes(tmp_path) == {"1.png": PERSON}


def test_stills_of_one_recording_or_original_are_one_scene(tmp_path):
    copies = [f"a_jpg.rf.{digit * 32}.jpg" for digit in "01"]
    stills = ["set00/V000/1.png", "set00/V000/2.png", "video-x-frame-1.jpg", "video-x-frame-2.jpg"]
    write(tmp_path, *copies, *stills, "set00/V001/1.png", "b.jpg")
    np.savetxt(tmp_path / "b.csv", celsius(20), delimiter=",")
    assert set(chosen(tmp_path).scan.scenes.values()) == {copies[0], *stills[::2], "b.csv"}


def test_stacks_and_tables_are_frames_and_logs_are_not(tmp_path):
    np.save(tmp_path / "stack.npy", np.stack([celsius(n) for n in range(5)]))
    np.savetxt(tmp_path / "frame.txt", celsius())
    header = ",".join(f"loss {letter}" for letter in "abcdefghijklmnop")
    np.savetxt(tmp_path / "results.csv", celsius(1, 20, 16), delimiter=",", header=header, comments="")
    assert labels(tmp_path).keys() == {"frame.txt", *(f"stack.npy#{n}" for n in range(5))}
    assert labels(tmp_path / "frame.txt") == {"frame.txt": None}
    rows = ["file" + ",x" * 12, *["frame.txt" + ",1" * 12] * 12]
    assert labels(text(tmp_path, "features.csv", "\n".join(rows))) == {"frame.txt": None}
    assert len(labels(text(tmp_path, "list.csv", "file,label\nstack.npy,a\nframe.txt,a"))) == 6
