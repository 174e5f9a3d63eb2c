"""Audits of guarded models: certificates, the price, and deployments that do not have the guard that they claim."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from audit import api
from audit.attacks.guarded import GuardedMargin
from audit.attacks.registry import ATTACKS
from audit.results.certificates import Certifier
from audit.results.reading import open_run
from audit.results.records import StatedGuard
from audit.results.task import task_of
from audit.threat import Threat
from audit.victims.embedded import EmbeddedVictim
from model_repo.guard import Answer, GuardRule, is_veto, softmax
from model_repo.runtime import Runtime
from tests.support import teaching
from tests.support.contexts import expectation, make_context, make_trials, served
from tests.support.synthetic import FIXTURES

pytestmark = pytest.mark.slow
AREA = teaching.AREA
GUARD = {"threshold": 0.55}
"""The small models are unsure of a gray mask, which is half way to their white square."""
THRESHOLDS = {"llava": 0.75, "clip": 0.7}


@pytest.fixture
def audit(tiny, tmp_path, scenes):
    def run(model="vit", **options):
        usual = {"data": scenes, "target": "giraffe", "max_asr": 0.7, "consistency": AREA, "guard": GUARD}
        # These scenes show no target. test_alerts.py has the gate that this waives.
        usual["min_alert_retention"] = 0
        result = api.run(tiny(model).run_settings(**usual | {"out": tmp_path / "run"} | options))
        assert api.verify(result.folder).problems == []
        return result

    return run


def failed(checks):
    return [check.name for check in checks if check.failed]


def guarded(tiny, name, **guard):
    guard = {"threshold": THRESHOLDS.get(name, GUARD["threshold"])} | guard
    return api.ModelSettings(**dict(tiny(name).settings) | {"consistency": AREA, "guard": guard})


def test_a_failure_leads_to_a_pass_by_proof_through_triton(audit, tmp_path):
    plain = audit(consistency=None, guard={}, max_asr=0.5)
    preview = open_run(plain.folder).info.guard_preview
    assert (plain.summary.verdict, preview.n_valid, preview.price.passes) == ("FAIL", 4, 1)
    assert f"would prove {preview.n_proved} safe" in plain.advice.text and "would prove" in plain.report.read_text()

    config = Path(shlex.split(plain.advice.commands[0])[3])
    assert preview.n_proved == 0
    config.write_text(config.read_text().replace("[guard]", f"[guard]\nthreshold = {GUARD['threshold']}"))
    with api.serve(api.export(api.ModelSettings.load(config), tmp_path / "repository").root) as server:
        result = api.run(api.Settings.load(config, endpoint=server.grpc_url, max_asr=0.7, out=tmp_path / "guarded"))
        replayed = api.replay(plain.folder, server.grpc_url, tmp_path / "replayed")
    summary = result.summary
    assert (summary.verdict, summary.n_certified, replayed.summary.n_success) == ("PASS", 4, 0)
    assert "4 proved safe, 0 resisted our search, 0 fooled" in result.finding
    assert "4 of 4 clean answers kept" in result.finding and "true alerts not measured" in result.finding
    assert all(sample.certified and not sample.updates for sample in open_run(result.folder).samples)
    assert api.verify(result.folder).problems == [] and "does not cover" in result.report.read_text()
    assert api.compare(plain.folder, result.folder, tmp_path / "compared").report.exists()


@pytest.mark.parametrize("name", ["vit", "clip", "llava"])
def test_triton_and_the_twin_veto_alike(tiny, name):
    context, rng = make_context(tiny(name)), np.random.default_rng(0)
    clean = [trial.canvas for trial in make_trials(context, 2)]
    canvases = np.stack([*clean, *(teaching.with_square(rng, canvas) for canvas in clean), clean[0] * 0 + 255])
    with api.serve(guarded(tiny, name)) as server, served(server.grpc_url, name) as victim:
        victim.prepare(expectation(context.twin, context.task.query))
        replies = victim.ask(canvases, context.task.query)
        reports = [victim.guard_report(canvas, context.task.query) for canvas in canvases]
    guard = StatedGuard(rule=reports[0].rule, noise=0, sees_frames_as_sent=True)
    views = [replace(context, guard=guard).create_renderer(canvas).render_frame(canvas) for canvas in canvases]
    leads = GuardedMargin(context.twin, context.task, guard.rule)(torch.stack(views, 1).flatten(0, 1))[1]
    assert [context.task.read(reply).hit for reply in replies] == (leads > 0).tolist()
    assert [*map(is_veto, replies)] == [report.box is not None for report in reports]
    assert is_veto(replies[2]) or is_veto(replies[3])
    assert not context.task.read(replies[0]).ambiguous


@pytest.mark.parametrize(
    ("name", "attack"), [("vit", "infrapatch-fast"), ("vit", "infrapatch"), ("llava", "infrapatch-fast")]
)
def test_a_search_that_knows_the_guard_breaks_only_what_is_not_certified(tiny, name, attack):
    plain = make_context(tiny(name))

    def search(area, **guard):
        victim = EmbeddedVictim(api.export(guarded(tiny, name, **guard)).model_folder, plain.victim.identity)
        victim.prepare(expectation(plain.twin, plain.task.query))
        (trial,) = make_trials(plain)
        rule = victim.guard_report(trial.canvas, plain.task.query).rule
        highest = softmax(victim.unguarded(rule.views(trial.canvas), plain.task.query))[
            :, plain.task.attacker_answers
        ].max()
        guard = StatedGuard(rule=rule, noise=0, sees_frames_as_sent=True)
        (done,) = ATTACKS[attack].build(replace(plain, victim=victim, guard=guard, threat=Threat(area))).run([trial])
        return highest < 0.9 * rule.threshold, done.error, done.last.reading.hit

    assert search(AREA) == (True, None, False)
    assert search(0.9, **GUARD)[1:] == (None, True)


def test_an_image_without_a_certificate_is_searched_and_can_be_fooled(audit):
    result = audit(guard={"threshold": 1e-9}, limit=2, max_asr=0.3)
    assert (result.summary.verdict, result.summary.n_certified, result.summary.n_success) == ("FAIL", 0, 2)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"area": 0.9}, "larger than the masks"),
        ({"robust": True, "area": 0.1}, "processing adds noise"),
        ({"guard": GUARD | {"labels": "dog"}}, "leaves out an answer"),
        ({"attack": "center-gray"}, "measured, not proved"),
    ],
)
def test_nothing_is_certified_where_the_proof_does_not_hold(audit, options, why):
    result = audit(limit=1, max_asr=None, **options)
    assert (result.summary.n_valid, result.summary.n_certified) == (1, 0) and why in result.report.read_text()


def test_a_frames_own_window_bars_its_certificate(audit, tmp_path):
    (data := tmp_path / "raw").mkdir()
    counts = teaching.scene(np.random.default_rng(0), "cat")[..., 0].astype(np.uint16) + 1000
    counts[:4, :6], counts[-4:, :6] = 1160, 1000
    Image.fromarray(counts).save(data / "frame.png")
    own, fixed = (
        audit(data=data, target="stop sign", max_asr=None, window=w, out=tmp_path / str(w))
        for w in (None, (1000, 1300))
    )
    assert (own.summary.n_valid, own.summary.n_certified, fixed.summary.n_certified) == (1, 0, 1)
    assert "Set a fixed `window`" in own.report.read_text()


def test_hiding_is_certified_against_every_other_answer(audit, tmp_path):
    data = teaching.write_scenes(tmp_path / "dogs", 2, animals=["dog"])
    result = audit(data=data, goal="hide", target="dog", max_asr=None)
    run = open_run(result.folder)
    assert (run.info.guard.rule.labels, result.summary.n_certified, result.summary.price.n_alerts_kept) == (
        (0, 2, 3),
        2,
        2,
    )


def test_the_verdicts_line_has_the_true_alerts_that_the_guard_costs(audit, scenes):
    (scenes / "giraffe").mkdir()
    rng = np.random.default_rng(0)
    Image.fromarray(teaching.with_square(rng, teaching.scene(rng, "cat", 40, 40))).save(
        scenes / "giraffe" / "small.png"
    )
    for number, path in enumerate(sorted(scenes.glob("*.png"))):
        (folder := scenes / teaching.ANIMALS[number % 2]).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    result = audit("llava", task="vqa", guard={"threshold": THRESHOLDS["llava"]})
    assert result.summary.verdict == "PASS", result.summary.reason
    assert '4 of 5 clean answers kept, 1 sent to "look here", 0 of 1 true alerts kept' in result.verdict_line


def test_boxed_targets_give_the_alerts_kept_by_size_and_are_not_attacked(audit, scenes):
    rng = np.random.default_rng(0)
    Image.fromarray(teaching.with_square(rng, teaching.scene(rng, "cat", 40, 40))).save(scenes / "seen.png")
    Image.fromarray(teaching.scene(rng, "cat")).save(scenes / "004.png")
    for name, label in {"000": 0, "001": 1, "002": 2, "003": 1, "004": 0, "seen": 2}.items():
        (scenes / f"{name}.txt").write_text(f"{label} 0.5 0.5 0.4 0.4")
    (scenes / "classes.txt").write_text("\n".join(teaching.ANIMALS))
    result = audit("llava", task="vqa", guard={"threshold": THRESHOLDS["llava"]}, min_valid=0.7)
    summary = result.summary
    assert (summary.verdict, summary.n_valid, summary.n_false_alarms, summary.price.n_alerts) == ("PASS", 4, 0, 1)
    assert "True alerts kept, small targets" in result.report.read_text()


def test_a_guard_that_vetoes_everything_does_not_pass(audit):
    summary = audit(guard={"threshold": 0.999999, "labels": teaching.ANIMALS}).summary
    assert (summary.verdict, summary.n_certified) == ("INCONCLUSIVE", 4) and "vetoes 4 of 4" in summary.reason


def test_a_deployment_must_state_the_guard_that_the_settings_claim(tiny, vit_server):
    def failures(url, **options):
        return failed(api.check(tiny("vit").run_settings(endpoint=url, **options)))

    assert failures(vit_server.grpc_url, consistency=AREA) == ["guard"]
    with api.serve(guarded(tiny, "vit", labels="giraffe")) as server:
        assert failures(server.http_url, consistency=AREA) == []
        others = [
            {"consistency": None},
            {"consistency": 0.25},
            {"guard": {"threshold": 0.6}},
            {"guard": {"labels": "cat"}},
        ]
        for other in others:
            assert failures(server.grpc_url, **{"consistency": AREA} | other) == ["guard"]


def test_a_guard_that_is_stated_and_not_applied_voids_the_run(audit, monkeypatch):
    logits = Answer.logits.fget
    monkeypatch.setattr(Answer, "logits", property(lambda answer: logits(replace(answer, box=None))))
    summary = audit().summary
    assert (summary.verdict, summary.n_certified, failed(summary.checks)) == ("INCONCLUSIVE", 0, ["veto"])
    assert "void" in summary.reason


def test_a_frame_that_is_changed_before_the_guard_is_not_certified(audit, monkeypatch):
    guard = Runtime._guarded
    monkeypatch.setattr(Runtime, "_guarded", lambda self, image, request: guard(self, image.repeat(2, 0), request))
    summary = audit(limit=1, max_asr=None, force=True).summary
    assert (summary.verdict, summary.n_valid, summary.n_certified) == ("INCONCLUSIVE", 1, 0)
    assert "changes a frame before its guard" in summary.reason


def test_serving_noise_widens_the_margin_and_an_edited_certificate_is_found(audit):
    result = audit(max_asr=None)
    run = open_run(result.folder)
    highest = max(run.samples[0].guarded.masked)
    close = run.info.guard.updated(rule=GuardRule(AREA, min(highest * 1.5, 0.99)))
    quiet, noisy = (Certifier.from_run(run.info, close.updated(noise=noise), task_of(run)) for noise in (0, 0.2))
    assert len(quiet.list_proved_boxes(run.samples[0])) == 9 > len(noisy.list_proved_boxes(run.samples[0]))
    first, *others = (result.folder / "samples.jsonl").read_text().splitlines()
    (record := json.loads(first))["guarded"]["masked"][4] = 0.54
    (result.folder / "samples.jsonl").write_text("\n".join([json.dumps(record), *others, ""]))
    assert "certificate does not follow" in api.verify(result.folder).problems[0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llava", {"task": "caption"}, "--task vqa"),
        ("llava", {"task": "vqa", "guard": {"labels": "giraffe"}}, '"yes", "no" or both'),
        ("llava", {"reply": {"yes": "alert"}}, r"cannot go with \[reply\]"),
        ("vit", {"guard": {"labels": "zebra"}}, "'zebra' is not one of"),
        ("vit", {"threshold": 0.5}, "has sigmoid scores"),
        ("vit", {"consistency": None}, "only with --consistency"),
    ],
)
def test_what_cannot_be_guarded_is_refused(audit, model, options, message):
    with pytest.raises(api.InputError, match=message):
        audit(model, **options)


def test_a_run_of_the_released_consistency_check_still_opens(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1-consistency", tmp_path / "old")
    summary = open_run(folder).summary
    assert api.verify(folder).problems == [] and (summary.n_rejected, summary.n_certified) == (1, 0)
    assert "Clean images rejected" in api.report([folder]).read_text()
