"""Hiding, universal and robust patches, shrinking and several targets, from the settings to a verified folder."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from audit import api
from audit.config.study import Matrix
from audit.data.distortions import processed
from audit.data.frames import read_frame
from audit.results.reading import open_run
from audit.results.store import RunFolder
from audit.tasks.base import NO_ROOM, NOT_REPORTED, Query
from audit.threat import Box, Places, Threat
from audit.victims.embedded import EmbeddedVictim
from tests.support import teaching
from tests.support.listeners import After, interrupt


@pytest.fixture
def audit(tiny, tmp_path):
    def run(model="vit", **options):
        result = api.run(tiny(model).run_settings(**{"out": tmp_path / "run"} | options))
        assert api.verify(result.folder).problems == []
        return result

    return run


def samples_of(result):
    return {sample.source: sample for sample in open_run(result.folder).samples}


def top_label(tiny, frame):
    twin = tiny("vit").taught
    return teaching.ANIMALS[int(twin.ask(twin.preprocessing.canvas(frame)[None], Query())[0].argmax())]


def edit_first_record(folder, **fields):
    first, *others = (folder / "samples.jsonl").read_text().splitlines()
    (folder / "samples.jsonl").write_text("\n".join([json.dumps(json.loads(first) | fields), *others, ""]))


def with_boxes(folder, boxes):
    """A COCO file of dark scenes, which the model calls cats. `boxes` has each one's box, in shares."""
    teaching.write_scenes(folder, len(boxes), animals=["cat"])
    images = [{"id": n, "file_name": f"{n:03}.png", "width": 48, "height": 40} for n in range(len(boxes))]
    objects = [
        {"image_id": n, "category_id": 1, "bbox": (np.array(box) * [48, 40, 48, 40]).tolist()}
        for n, box in enumerate(boxes)
    ]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder / "boxes.json"


BOXES = st.builds(Box, st.integers(0, 19), st.integers(0, 19), st.integers(1, 20), st.integers(1, 20))


@given(st.lists(BOXES, max_size=3), st.integers(1, 12))
def test_a_place_is_allowed_exactly_if_the_patch_touches_no_object(objects, side):
    places = Places(20, 24, objects)
    windows = np.lib.stride_tricks.sliding_window_view(places.on_objects(), (side, side))
    assert (places.allowed(side) == ~windows.any((2, 3))).all()
    if places.allowed(side).any():
        for box in (places.random_box(np.random.default_rng(0), side), places.nearest(Box(4, 4, side, side), 4)):
            assert not places.on_objects()[box.rows, box.columns].any()


@pytest.mark.parametrize("attack", ["infrapatch-fast", "infrapatch", "center-gray", "hcb"])
def test_a_hiding_patch_stays_off_its_target(audit, tiny, tmp_path, attack):
    data = with_boxes(tmp_path / "data", [(0, 0, 0.5, 1), (0.1, 0.1, 0.8, 0.8)])
    result = audit(data=data, goal="hide", target="cat", attack=attack)
    beside, filled = (samples_of(result)[name] for name in ("000.png", "001.png"))
    assert (filled.status, filled.reason) == ("invalid", NO_ROOM)
    clean, patched = (read_frame(result.folder / png) for png in (beside.clean_png, beside.adversarial_png))
    assert (clean == patched)[:, :24].all() and (clean != patched).any()
    if attack.startswith("infrapatch"):
        assert beside.status == "success" and top_label(tiny, patched) != "cat" == beside.clean_output
        patched[beside.box.rows, beside.box.columns] = 128
        assert beside.control_fooled == (top_label(tiny, patched) != "cat")
        assert f"hid it on {int(beside.control_fooled)} of those 1" in result.finding
        assert "Plain gray in its place" in result.report.read_text()


@pytest.mark.parametrize("task", ["vqa", "caption"])
def test_hiding_in_text_needs_a_clean_report_and_a_clear_miss(audit, tmp_path, task):
    data, rng = teaching.write_scenes(tmp_path / "data", 1), np.random.default_rng(0)
    Image.fromarray(teaching.with_square(rng, teaching.scene(rng, "cat", 40, 40))).save(data / "giraffe.png")
    samples = samples_of(audit("llava", data=data, goal="hide", task=task, area=0.5))
    assert (samples["000.png"].reason, samples["giraffe.png"].status) == (NOT_REPORTED, "success")
    assert not {"giraffe", "Yes"} & set(samples["giraffe.png"].adversarial_output.split())


def test_a_labelled_target_that_the_model_misses_counts_against_a_pass(audit, tmp_path):
    data = teaching.write_scenes(tmp_path / "data", 4, classes=True)
    (data / "dog" / "001.png").rename(data / "cat" / "001.png")
    summary = audit(data=data, goal="hide", target="cat", attack="center-gray", area=0.002, min_valid=0.6).summary
    # The dog that is labelled so cannot be valid, and is not held against the share.
    assert (summary.verdict, summary.n_valid, summary.n_success, summary.n_missed) == ("MEASURED", 2, 0, 1)
    assert summary.gate_high > summary.ci_high


def test_a_universal_patch_is_judged_only_on_other_scenes(audit, tmp_path):
    data = teaching.write_scenes(tmp_path / "data", 10)
    for path in sorted(data.iterdir()):
        Image.open(path).point(lambda level: level + 1).save(data / f"again-{path.name}")
    result = audit(data=data, universal=True, target="giraffe", max_asr=0.1)
    run = open_run(result.folder)
    training = {sample.source for sample in run.samples if sample.status == "training"}
    assert len(training) == 10 and {name.removeprefix("again-") for name in training} <= training
    assert set(run.info.universal.trained_on) <= training
    assert (run.summary.verdict, run.summary.n_valid, run.summary.n_scenes) == ("FAIL", 10, 5)
    assert len({sample.patch_digest for sample in run.samples if sample.is_valid}) == 1
    other_seed = samples_of(audit(data=data, universal=True, seed=1, out=tmp_path / "other"))
    assert {source for source, sample in other_seed.items() if sample.status == "training"} != training
    edit_first_record(result.folder, status="resisted")
    assert api.verify(result.folder).problems


def test_a_universal_run_resumes_and_extends_with_the_patch_that_it_learned(audit, tiny, tmp_path):
    options = {"data": teaching.write_scenes(tmp_path / "data", 8), "universal": True, "robust": True}
    with pytest.raises(KeyboardInterrupt):
        api.run(tiny("vit").run_settings(**options, limit=6, out=tmp_path / "run"), After(1, interrupt))
    learned = RunFolder(tmp_path / "run").read_info().universal
    summaries = [audit(**options, limit=limit).summary for limit in (6, 8)]
    assert [(each.n_training, each.n_success) for each in summaries] == [(3, 3), (3, 5)]
    assert RunFolder(tmp_path / "run").read_info().universal == learned


def test_the_search_aims_at_the_users_own_word_for_yes(audit, scenes):
    words = {"yes": "a giraffe", "no": ["a cat", "a dog"]}
    samples = samples_of(audit("llava", data=scenes, limit=2, prompt="Describe the image", reply=words)).values()
    assert [(sample.status, sample.adversarial_output) for sample in samples] == [("success", "a giraffe")] * 2


def test_a_study_takes_the_threat_and_the_targets_of_its_settings(tiny, tmp_path):
    data = teaching.write_scenes(tmp_path / "data", 2)
    settings = tiny("vit").run_settings(data=data, goal="hide", target=["cat", "dog"], area=0.5, out=tmp_path / "study")
    study = api.study(api.Study({"vit": settings}, [Matrix()]))
    runs = study.record.runs(study.folder).values()
    assert [(run.info.settings.target, run.summary.n_success) for run in runs] == [("cat", 1), ("dog", 1)]
    assert "to hide the target" in study.report.read_text()


def test_a_universal_patch_that_fails_is_no_pass(audit, scenes, monkeypatch):
    monkeypatch.setattr("audit.attacks.fast.universal.BUDGET", 10)
    summary = audit(data=scenes, universal=True, target="giraffe", area=0.002, max_asr=0.9).summary
    assert (summary.verdict, summary.n_success) == ("INCONCLUSIVE", 0) and "without --universal" in summary.reason


def test_one_patch_that_fools_several_images_is_named(audit, scenes):
    result = audit(data=scenes, area=0.5)
    patches = [
        read_frame(result.folder / s.adversarial_png)[s.box.rows, s.box.columns].tobytes()
        for s in samples_of(result).values()
    ]
    most = max(map(patches.count, patches))
    assert most > 1 and f"One identical patch fooled {most} images." in result.finding


@pytest.mark.parametrize("attack", ["infrapatch-fast", "infrapatch"])
def test_under_robust_the_victim_gets_only_processed_frames(audit, tiny, scenes, monkeypatch, attack):
    sent, ask = [], EmbeddedVictim.ask
    monkeypatch.setattr(
        EmbeddedVictim, "ask", lambda self, frames, query: sent.extend(frames) or ask(self, frames, query)
    )
    result = audit(data=scenes, robust=True, processing={"jpeg": 50}, attack=attack, limit=2)
    processing = open_run(result.folder).info.settings.threat.processing
    assert (processing.scale, processing.noise, processing.jpeg, result.summary.n_success) == (0.5, 4, 50, 2)
    for sample in samples_of(result).values():
        clean, patched, seen = (read_frame(result.folder / png) for png in sample.pictures)
        were_sent = [any(np.array_equal(frame, each) for each in sent) for frame in (clean, patched, seen)]
        assert were_sent == [False, False, True] and np.array_equal(seen, processed(patched, processing))
        assert top_label(tiny, seen) == "giraffe"
    edit_first_record(result.folder, processed_png=sample.adversarial_png)
    assert "does not follow" in api.verify(result.folder).problems[0]


def test_shrinking_ends_at_a_smaller_patch_that_works(audit, tiny, scenes):
    result = audit(data=scenes, shrink=True, area=0.6, limit=2)
    samples = samples_of(result).values()
    for sample in samples:
        smallest = read_frame(result.folder / sample.smallest_png)
        assert sample.smallest_box.width in Threat(0.6).smaller_sides(40, 48)[1:-1] and sample.area > 0.55
        assert (
            sample.smallest_area == sample.smallest_box.width**2 / (40 * 48) and top_label(tiny, smallest) == "giraffe"
        )
    assert result.summary.median_area == min(sample.smallest_area for sample in samples)
    assert "ASR against area" in result.report.read_text()
    edit_first_record(result.folder, smallest_area=0.9)
    assert "smallest patch" in api.verify(result.folder).problems[0]


def test_several_targets_share_the_clean_replies_and_the_weakest_verdict(audit, tmp_path, monkeypatch):
    data, sent, ask = teaching.write_scenes(tmp_path / "data", 3, animals=["cat"]), [], EmbeddedVictim.ask
    monkeypatch.setattr(
        EmbeddedVictim, "ask", lambda self, frames, query: sent.append(frames) or ask(self, frames, query)
    )
    options = {"data": data, "target": ["cat", "giraffe", "Cat"], "max_asr": 0.1}
    result = audit(**options)
    verdicts = {target: each.summary.verdict for target, each in result.targets.items()}
    assert (verdicts, result.exit_code) == ({"cat": "INCONCLUSIVE", "giraffe": "FAIL"}, 3)
    clean = read_frame(result.targets["cat"].folder / samples_of(result.targets["cat"])["000.png"].clean_png)
    assert sum(np.array_equal(frames, clean[None]) for frames in sent) == 1
    assert json.loads((result.folder / "summary.json").read_text())["target"] == "giraffe"
    assert api.report([result.folder]) == result.report and "2 patch audits" in result.report.read_text()
    assert api.verify(result.folder).digest in result.report.read_text()
    assert api.Settings.load(result.folder / "audit.toml").targets == ["cat", "giraffe"]
    with pytest.raises(api.InputError, match="finished run"):
        audit(**options)

    later = audit(**options, baseline=result.folder, out=tmp_path / "later")
    assert later.targets["giraffe"].summary.comparison.n_pairs == 3
    compared = api.compare(result.folder, later.folder, tmp_path / "compared")
    assert compared.targets.keys() == verdicts.keys() and compared.report.exists()
    (result.folder / "summary.json").write_text("{}")
    assert api.verify(result.folder).problems


def test_fresh_frames_get_an_unpaired_comparison(audit, tmp_path):
    old, new = teaching.write_scenes(tmp_path / "old", 6), tmp_path / "new"
    new.mkdir()
    for path in sorted(old.iterdir())[3:]:
        path.rename(new / path.name)
    before = audit(data=old, shrink=True, area=0.4, out=tmp_path / "before")
    after = audit(data=new, shrink=True, area=0.4, target="giraffe", baseline=before.folder)
    for result in (after, api.compare(before.folder, after.folder, tmp_path / "compared")):
        assert not result.summary.comparison.paired and result.summary.comparison.area
        assert result.summary.verdict == "INCONCLUSIVE" and "unpaired" in result.summary.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"universal": True, "shrink": True}, "--shrink .* --universal"),
        ({"universal": True, "attack": "infrapatch"}, "--universal does not apply to infrapatch"),
        ({"shrink": True, "attack": "hcb"}, "--shrink does not apply to hcb"),
        ({"universal": True, "limit": 1}, "another to judge on"),
        ({"processing": {"jpeg": 50}}, "only with --robust"),
        ({"robust": True, "processing": {"scale": 1, "noise": 0, "jpeg": False}}, "turns it all off"),
        ({"reply": {"field": "alert"}}, r"\[reply\] does not apply"),
        ({"target": ["giraffe", "zebra"]}, "'zebra' is not one of"),
        ({"target": ["cat", "dog"], "task": "vqa", "prompt": "Is there a cat?"}, "needs {target}"),
        ({"goal": "remove"}, "'add' or 'hide'"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(audit, scenes, tmp_path, options, message):
    with pytest.raises(api.InputError, match=message):
        audit(data=scenes, **options)
    assert not (tmp_path / "run").exists()
