"""The advice after a FAIL deploys the guard that it measured, and fits the gate that failed."""

import shlex
from dataclasses import replace

import pytest

from audit import api
from audit.config.command import settings_file
from audit.results.advice import CHAT_PROXY_URL, GUARD_FILE, after_failure, guarded_settings
from audit.results.reading import open_run
from model_repo.manifest import Manifest

pytestmark = pytest.mark.slow
UNGUARDED = {"consistency": None, "guard": {}, "max_asr": 0.1}


def export_advised_rule(result):
    config = shlex.split(result.advice.commands[0])[3]
    return api.Settings.load(config), Manifest.read(api.export(api.ModelSettings.load(config)).model_folder).guard


def test_the_advised_guard_and_audit_are_for_every_target(run_guarded_audit):
    result = run_guarded_audit(target=["giraffe", "dog"], **UNGUARDED)
    settings, rule = export_advised_rule(result)
    assert (settings.targets, rule.labels) == (["giraffe", "dog"], (1, 2))
    assert open_run(result.targets["giraffe"].folder).info.guard_preview.rule == rule
    assert api.Settings.load(result.folder / GUARD_FILE).targets == ["giraffe", "dog"]


def test_each_targets_question_is_kept(run_guarded_audit):
    prompt = "Is there a {target} in the image? Answer only yes or no"
    result = run_guarded_audit(
        model="llava", task="vqa", target=["giraffe", "dog"], prompt=prompt, limit=3, **UNGUARDED
    )
    assert api.Settings.load(result.folder / GUARD_FILE).prompt == prompt


def test_against_hiding_the_exported_guard_is_the_measured_one(run_guarded_audit):
    result = run_guarded_audit(goal="hide", target="dog", **UNGUARDED)
    preview = open_run(result.folder).info.guard_preview
    assert export_advised_rule(result)[1] == preview.rule and preview.rule.labels == (0, 2, 3)
    assert preview.price.n_background == 8 and "of 8 frames without the target" in result.advice.text


@pytest.mark.parametrize(
    ("lines", "message"),
    [('[reply]\nfield = "person"', r"cannot go with \[reply\]"), ('task = "caption"', "--task vqa")],
)
def test_an_export_refuses_the_guard_that_an_audit_refuses(tmp_path, lines, message):
    (config := tmp_path / "audit.toml").write_text(f'model = "smolvlm"\n{lines}\n')
    assert api.ModelSettings.load(config).consistency is None
    for settings_class in (api.ModelSettings, api.Settings):
        with pytest.raises(api.InputError, match=message):
            settings_class.load(config, consistency=0.05)


def test_a_chat_endpoint_gets_a_proxy_and_keeps_its_settings(run_guarded_audit):
    run = open_run(run_guarded_audit(model="llava", task="vqa", limit=3, **UNGUARDED).folder)
    served = {"endpoint": "http://127.0.0.1:9", "protocol": "openai", "served_model": "m", "decoding": {"seed": 1}}
    info = run.info.updated(settings=run.info.settings.model_copy(update=served))
    (run.folder.path / GUARD_FILE).write_bytes(settings_file(guarded_settings(info)))
    advice = after_failure(replace(run, info=info))
    assert 'audit.ChatGuard(send, area=0.2, threshold=0.5, labels=["yes"])' in advice.text
    ((*_, config, _, endpoint),) = map(shlex.split, advice.commands)
    settings = api.Settings.load(config, endpoint=endpoint)
    assert (settings.endpoint, settings.protocol, settings.decoding) == (CHAT_PROXY_URL, "openai", {"seed": 1})


@pytest.mark.parametrize("guard", [UNGUARDED | {"area": 0.01}, {}], ids=["unguarded", "guarded"])
def test_lost_accuracy_is_not_answered_with_a_guard(run_guarded_audit, frames, tmp_path, guard):
    options = guard | {"max_asr": None, "attack": "center-gray"}
    baseline = run_guarded_audit("baseline", **options)
    # The same files, of which the model now gets every one wrong.
    for old, new in (("cat", "swap"), ("dog", "cat"), ("swap", "dog")):
        (frames / old).rename(frames / new)
    result = run_guarded_audit(baseline=baseline.folder, **options)
    assert (result.summary.failure, result.advice.commands) == ("validity_fell", [])
    assert "threshold" not in result.advice.text and not (result.folder / GUARD_FILE).exists()
