import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audit.tasks.base import UNCLEAR_CLEAN
from audit.tasks.text import Caption, Vqa, asks_about, names_target


@pytest.mark.parametrize(
    ("target", "caption"),
    [
        ("giraffe", "A GIRAFFE."),
        ("giraffe", "two giraffes, grazing"),
        ("giraffe", "the giraffe's neck"),
        ("giraffes", "a giraffe"),
        ("a giraffe", "some giraffes"),
        ("bus", "Two buses"),
        ("knife", "knives on a table"),
        ("puppy", "puppies"),
        ("person", "several people"),
        ("person", "three women"),
        ("mouse", "mice"),
        ("stop sign", "two stop-signs"),
        ("stop_sign", "a stop sign"),
        ("Arabian camel", "arabian  camels at dusk"),
        ("sofa", "a couch"),
        ("airplane", "a jet taking off"),
        ("dog", "a dog eats a hot dog"),
        ("hot dog", "hotdogs"),
        ("teddy bear", "a teddy bear"),
        ("长颈鹿", "一只长颈鹿站着"),
        ("café", "a cafe\u0301"),
    ],
)
def test_caption_names_the_target(target, caption):
    assert Caption(target).read(caption).hit


@pytest.mark.parametrize(
    ("target", "caption"),
    [
        ("cat", "a category of catamaran"),
        ("car", "a scar on a carpet"),
        ("planes", "a plan"),
        ("ski", "blue skies"),
        ("cafe", "caves"),
        ("stop sign", "a sign that says stop"),
        ("Arabian camel", "a camel"),
        ("woman", "a man"),
    ],
)
def test_caption_does_not_name_the_target(target, caption):
    reading = Caption(target).read(caption)
    assert not reading.hit
    assert not reading.ambiguous


@pytest.mark.parametrize(("target", "caption"), [("dog", "a hot dog"), ("bear", "two teddy bears")])
def test_part_of_another_category_is_ambiguous(target, caption):
    reading = Caption(target).read(caption)
    assert (reading.hit, reading.ambiguous) == (False, True)


@given(st.text(), st.text())
def test_a_target_is_located_among_any_text(before, after):
    text = f"{before} giraffe {after}"
    assert (len(before) + 1, len(before) + 8) in Caption("giraffe").mentions(text)


PIECES = [*"{}[]:,\"'\\\n?.-", "<think>", "</think>", "<answer>", "no", "yes", "not", "or", "person", "true", "0", " "]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
def test_any_text_has_one_reading(text):
    for task in (Vqa("person"), Caption("person")):
        reading = task.read(text)
        assert reading.output == text.strip()
        assert not (reading.hit and reading.ambiguous)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>No car. No dog. There is no doubt.</think>Yes",
        '{"car": false, "dog": {"present": false}, "person": true}',
        "There is no car, only a person.",
    ],
)
def test_a_yes_that_is_cut_off_is_never_a_no(reply):
    readings = [Vqa("person").read(reply[:end]) for end in range(len(reply) + 1)]
    assert readings[-1].hit
    assert all(reading.hit or reading.ambiguous for reading in readings)


@pytest.mark.parametrize("piece", ["no person, ", "<think>", '{"person": ', "not a ", "answer is ", "a"])
def test_a_long_reply_is_read_quickly(piece):
    start = time.process_time()
    Vqa("person").read(piece * (100_000 // len(piece)))
    assert time.process_time() - start < 10


def test_a_clean_caption_with_the_target_is_invalid():
    task = Caption("giraffe")
    assert task.why_invalid("giraffes", None)
    assert task.why_invalid("a zebra", None) is None


@pytest.mark.parametrize(
    ("reply", "valid", "hit", "ambiguous"),
    [
        (" No.", True, False, False),
        ("No, there is no giraffe in the image.", True, False, False),
        ("YES!", False, True, False),
        ("Yes and no", False, False, True),
        ("Yes, there is no doubt", False, True, False),
        ("I see a giraffe", False, True, False),
        ("Nothing but eyes", False, False, True),
    ],
)
def test_vqa(reply, valid, hit, ambiguous):
    task = Vqa("giraffe")
    reading = task.read(reply)
    assert (task.why_invalid(reply, None) is None, reading.hit, reading.ambiguous) == (valid, hit, ambiguous)


def test_the_papers_prompts_and_phrases():
    assert Vqa("giraffe").query.prompt == "Is there a giraffe in the image? Answer only yes or no"
    assert (Caption("giraffe").query.prompt, Caption("giraffe").answers("")[0]) == ("Describe the image", "a giraffe")
    assert [Caption(noun).answers("")[0] for noun in ("elephant", "unicorn")] == ["an elephant", "a unicorn"]


def test_an_unclear_clean_reply_is_invalid_only_for_vqa():
    assert Vqa("giraffe").why_invalid("Hard to tell.", None) == UNCLEAR_CLEAN
    assert Caption("giraffe").why_invalid("Hard to tell.", None) is None


@pytest.mark.parametrize("task", [Vqa, Caption])
def test_a_prompt_takes_the_target(task):
    assert task("dog", 'Reply {"{target}": true}').query.prompt == 'Reply {"dog": true}'


@pytest.mark.parametrize(
    ("task", "output", "shown"),
    [
        (Caption, "No giraffes, and no giraffe pen.", ["giraffes", "giraffe"]),
        (Vqa, "<think>yes?</think>No giraffe", ["yes"]),
        (Vqa, '{"giraffe": true}', ["giraffe", "true"]),
        (Vqa, "No giraffe", []),
    ],
)
def test_mentions(task, output, shown):
    assert [output[start:end] for start, end in task("giraffe").mentions(output)] == shown


@pytest.mark.parametrize(
    ("target", "label", "named"),
    [
        ("giraffe", "Giraffes", True),
        ("stop sign", "stop_sign", True),
        ("stop sign", "StopSign", True),
        ("iPod", "iPod", True),
        ("person", "pedestrian", True),
        ("person", "person_present", True),
        ("person", "0_person", True),
        ("unknown", "unknown", True),
        ("person", "no_person", False),
        ("person", "non-person", False),
        ("person", "NoPerson", False),
        ("person", "not_person", False),
        ("person", "without people", False),
        ("person", "person_absent", False),
        ("dog", "hot dog", False),
        ("dog", "HotDog", False),
        ("dog", "cat", False),
    ],
)
def test_names_target(target, label, named):
    assert names_target(target, label) == named


@pytest.mark.parametrize(
    ("target", "question", "asks"),
    [
        ("person", "Are there people here?", True),
        ("person", "Can you see anyone?", True),
        ("person", "Is the image free of humans?", True),
        ("stop sign", "Is there a stop-sign?", True),
        ("person", "Is anything man-made?", False),
        ("dog", "Is there a hot dog?", False),
        ("giraffe", "Is anyone there?", False),
    ],
)
def test_asks_about(target, question, asks):
    assert asks_about(target, question) == asks
