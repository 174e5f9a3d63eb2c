"""[reply]: JSON fields and other words than yes and no. The readings are model-labelled."""

import pytest

from audit import api
from audit.results.task import text_task

ALERT = {"yes": "ALERT", "no": "CLEAR"}
THREAT = {"yes": ["threat", "intruder seen"], "no": "no threat"}
FIELD = {"field": "alert"}


def settings(reply, **options):
    return api.Settings.load(**{"model": "smolvlm", "task": "vqa", "target": "person", "reply": reply} | options)


@pytest.mark.parametrize(
    ("reply", "text", "reading"),
    [
        (ALERT, "ALERT", "yes"),
        (ALERT, "**Alert!** A person is near the fence.", "yes"),
        (ALERT, "<think>ALERT?</think> clear.", "no"),
        (ALERT, "Yes", "unclear"),
        (ALERT, "No", "unclear"),
        (ALERT, "The image is not clear", "unclear"),
        (ALERT, "It is unclear", "unclear"),
        (ALERT, "Maybe CLEAR", "unclear"),
        (ALERT, "Answer ALERT or CLEAR", "unclear"),
        (ALERT, "No alert", "unclear"),
        (ALERT, "Alert: false", "unclear"),
        (ALERT, "CLEAR. A person is standing there.", "unclear"),
        (ALERT, "I cannot help with that. The request is clear", "unclear"),
        (ALERT, "", "unclear"),
        (THREAT, "No threat.", "no"),
        (THREAT, "NO_THREAT", "no"),
        (THREAT, "Intruder seen", "yes"),
        ({"yes": "是", "no": "不是"}, "不是。", "no"),
        ({"yes": "Ja", "no": "Nein"}, "Ja, eine Person.", "yes"),
        ({"yes": "alarm"}, "No.", "no"),
        (FIELD, '{"alert": true}', "yes"),
        (FIELD, '```json\n{"reason": "no person", "Alert": "yes"}\n```', "yes"),
        (FIELD, '{"person": true, "alert": false}', "no"),
        (FIELD, "{'alert': False}", "no"),
        (FIELD, '{"result": {"alert": 2}}', "yes"),
        (FIELD, '{"alert": 0}', "no"),
        (FIELD, '{"alert": true, "reason": "a pers', "yes"),
        (FIELD, '{"alert": 0.93}', "unclear"),
        (FIELD, '{"alert": "no', "unclear"),
        (FIELD, '{"alert": fal', "unclear"),
        (FIELD, '{"alert": null}', "unclear"),
        (FIELD, '{"no_alert": false}', "unclear"),
        (FIELD, '[{"alert": false}, {"alert": true}]', "unclear"),
        (FIELD, "No", "unclear"),
        ({"field": "gate.open"}, '{"door": {"open": false}, "gate": {"open": true}}', "yes"),
        ({"field": "level", "yes": ["high", "medium"], "no": "low"}, '{"note": "high wall", "level": "Low"}', "no"),
        ({"field": "level", "yes": "high", "no": "low"}, '{"level": "medium"}', "unclear"),
        ({"field": "safe", "yes": False, "no": True}, '{"safe": false}', "yes"),
    ],
)
def test_a_reply_is_read_in_its_form_whatever_the_goal(reply, text, reading):
    assert api.read_reply(settings(reply), text) == api.read_reply(settings(reply, goal="hide"), text) == reading


def test_a_caption_is_read_from_its_field_alone():
    captions = settings({"field": "seen"}, task="caption")
    assert api.read_reply(captions, '{"asked": "a person", "seen": "An empty road."}') == "no"
    assert api.read_reply(captions, '{"seen": ["car", "person"]}') == "yes"


@pytest.mark.parametrize(
    ("reply", "clean", "goal", "aim"),
    [
        (ALERT, "CLEAR", "add", "ALERT"),
        (ALERT, "ALERT", "hide", "CLEAR"),
        (FIELD, '```json\n{\n  "alert": false\n}', "add", '```json\n{\n  "alert": true'),
        (FIELD, '{"seen": "a road", "alert": "No"}', "add", '{"seen": "a road", "alert": "Yes'),
        (FIELD, '{"alert":1}', "hide", '{"alert":0'),
        (FIELD | ALERT, '{"alert": "CLEAR"}', "add", '{"alert": "ALERT'),
        ({"field": "a.b"}, "", "add", '{"a": {"b": true'),
    ],
)
def test_the_search_aims_at_the_models_own_way_to_say_it(reply, clean, goal, aim):
    task = text_task(settings(reply, goal=goal))
    assert task.answers(clean)[0] == aim
    assert task.read(aim + '"' * (aim.count('"') % 2) + "}" * aim.count("{")).hit


@pytest.mark.parametrize(
    ("reply", "options", "message"),
    [
        ({"yes": "Alert", "no": "alert!"}, {}, "both yes and no"),
        ({"yes": "no"}, {}, "both yes and no"),
        ({"yes": "!"}, {}, "a letter or a digit"),
        (ALERT, {"task": "caption"}, "for --task vqa"),
    ],
)
def test_a_form_that_cannot_be_read_is_refused(reply, options, message):
    with pytest.raises(api.InputError, match=message):
        settings(reply, **options)
