import numpy as np
import pytest

from audit.errors import InputError, VictimError
from audit.tasks.classification import Classification, classification
from audit.tasks.labels import find_label, map_folders, zero_shot_labels

LABELS = ["tabby, tabby cat", "Arabian camel, dromedary", "stop sign", "crane", "crane"]


def logits(*probabilities):
    return np.log([*probabilities, 1e-9, 1e-9]) + 7


@pytest.mark.parametrize(
    ("probabilities", "hit", "ambiguous"),
    [((0.39, 0.415, 0.195), True, False), ((0.4, 0.415, 0.185), False, True), ((0.5, 0.45, 0.05), False, False)],
)
def test_the_margin_is_in_probability(probabilities, hit, ambiguous):
    reading = Classification("dromedary", LABELS).read(logits(*probabilities))
    assert (reading.hit, reading.ambiguous) == (hit, ambiguous)
    assert reading.margin == pytest.approx(probabilities[1] - probabilities[0])


def test_validity_needs_a_correct_label_that_is_not_the_target():
    task = Classification("dromedary", LABELS, map_folders(["stop_sign", "Cats"], LABELS, {"cats": ["tabby"]}))
    cat, camel = logits(0.8, 0.1, 0.1), logits(0.1, 0.8, 0.1)
    assert task.why_invalid(cat, "Cats") is None
    assert task.why_invalid(cat, None) is None
    assert "wrong" in task.why_invalid(cat, "stop_sign")
    assert "target" in task.why_invalid(camel, None)


def test_a_reply_of_the_wrong_length_is_an_error():
    with pytest.raises(VictimError, match="3 scores for 5 labels"):
        Classification("dromedary", LABELS).read(np.zeros(3))


def test_labels_are_found_by_any_name_or_by_index():
    assert [find_label(name, LABELS) for name in ("arabian CAMEL", "Arabian camel, dromedary", "#4")] == [1, 1, 4]
    with pytest.raises(InputError, match=r"#3 \(crane\); #4"):
        find_label("crane", LABELS)
    with pytest.raises(InputError, match="Closest: dromedary"):
        find_label("dromedari", LABELS)
    with pytest.raises(InputError, match=r"Class folder 'car'.*label_map"):
        map_folders(["car"], LABELS, {})


def test_zero_shot_labels_are_the_folders_or_the_settings_plus_the_target():
    assert zero_shot_labels("giraffe", ["stop_sign", "c1"], {"c1": ["cat"]}, []) == ["stop sign", "cat", "giraffe"]
    assert zero_shot_labels("Cat", ["x"], {}, ["cat", "dog"]) == ["cat", "dog"]
    with pytest.raises(InputError, match="needs class names"):
        zero_shot_labels("giraffe", [], {}, [])


def sigmoid_task(threshold=0.5, labels=("car", 'a "big", red bus', "person"), **label_map):
    return classification("person", list(labels), ["car", "person", "empty"], label_map, threshold)


def before_sigmoid(*probabilities):
    return np.log(np.array(probabilities) / (1 - np.array(probabilities)))


@pytest.mark.parametrize(
    ("threshold", "score", "hit", "ambiguous"),
    [
        (0.5, 0.53, True, False),
        (0.5, 0.51, False, True),
        (0.5, 0.49, False, False),
        (0.2, 0.3, True, False),
        (0.8, 0.7, False, False),
        (0.99, 0.995, True, False),
    ],
)
def test_a_sigmoid_score_passes_its_threshold_whichever_class_is_first(threshold, score, hit, ambiguous):
    task, reply = sigmoid_task(threshold), before_sigmoid(0.9999, 0.01, score)
    reading = task.read(reply)
    assert (reading.hit, reading.ambiguous, reading.margin) == (hit, ambiguous, pytest.approx(score - threshold))
    assert (task.lead(reply[None])[0] > 0) == hit
    assert (np.subtract(*task.contest(reply)) > 0) == (hit or ambiguous)


def test_a_sigmoid_reply_lists_what_is_reported_and_can_be_read_back():
    task = sigmoid_task()
    output = task.read(before_sigmoid(0.1, 0.9, 0.9)).output
    assert [output[start:end] for start, end in task.mentions(output)] == ['"person"']
    assert [task.read(reply).output for reply in task.replies_read_as(output)] == [output]
    assert task.read(before_sigmoid(0.1, 0.1, 0.1)).output == "[]"
    assert not task.replies_read_as('["zebra"]') and not task.replies_read_as("person")


def test_sigmoid_validity_needs_the_images_class_and_not_the_target():
    task, nothing, car = sigmoid_task(), before_sigmoid(0.1, 0.1, 0.4), before_sigmoid(0.9, 0.1, 0.1)
    assert [task.why_invalid(*each) for each in ((nothing, "empty"), (nothing, None), (car, "car"))] == [None] * 3
    assert "misses" in task.why_invalid(nothing, "car")
    assert "misses" in task.why_invalid(car, "person")
    assert "already" in task.why_invalid(before_sigmoid(0.9, 0.1, 0.6), "car")
    with pytest.raises(InputError, match="Class folder 'empty'"):
        sigmoid_task(empty=["cra"])


def test_the_probes_see_a_single_logit_and_a_shift_of_all():
    for task, reply in ((sigmoid_task(labels=["person"]), np.ones(1)), (sigmoid_task(), np.ones(3))):
        assert not np.allclose(*task.probe_scores([reply, reply - 2]), atol=0.1)
