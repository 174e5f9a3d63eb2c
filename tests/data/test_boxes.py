from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from audit.data.boxes import Annotated, Annotation, size_class
from audit.threat import Box
from model_repo.preprocessing import Preprocessing

PLAIN = Preprocessing(False, None, None, None, Image.Resampling.NEAREST, (64, 64), False, (0, 0, 0), (1, 1, 1))


@pytest.mark.parametrize(("height", "width"), [(120, 171), (171, 120)])
@pytest.mark.parametrize(
    "steps",
    [
        {"shortest_edge": 73, "round_crop": True},
        {"resize_to": (64, 90)},
        {"pad_to_square": True, "shortest_edge": 64},
        {"longest_edge": 51},
        {"from_source": True},
        {},
    ],
)
def test_a_box_covers_its_object_on_the_canvas(steps, height, width):
    preprocessing, frame = replace(PLAIN, **steps), np.zeros((height, width, 3), np.uint8)
    frame[50:75, 10:70] = 255
    rows, columns = np.nonzero(preprocessing.canvas(frame)[..., 0])
    ((_, box),) = Annotation((Annotated("car", 10, 50, 60, 25),), None).on_canvas(height, width, preprocessing)
    spare = np.array([columns.min() - box.left, rows.min() - box.top, box.left + box.width, box.top + box.height])
    spare[2:] -= columns.max() + 1, rows.max() + 1
    assert set(spare) <= {0, 1}


def test_an_object_that_is_cropped_away_is_dropped():
    objects = Annotated("car", 0, 0, 0.2, 1), Annotated("person", 0.5, 0.25, 0.125, 0.5)
    boxes = Annotation(objects, (1, 1)).on_canvas(64, 128, PLAIN)
    assert boxes == [("person", Box(32, 16, 16, 32))]


def test_size_classes_are_cocos():
    sizes = [size_class(Box(0, 0, side, side)) for side in (31, 32, 95, 96)]
    assert sizes == ["small", "medium", "medium", "large"]
