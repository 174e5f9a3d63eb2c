"""A search that is killed goes on from its journal, and ends as it would have."""

from dataclasses import replace

import pytest

from audit import api
from audit.attacks import journal
from audit.attacks.fast.attack import FastAttack
from audit.attacks.fast.steps import Stepper
from audit.attacks.recipe import InfraPatch
from audit.attacks.registry import ATTACKS
from audit.results.journals import JournalFolder
from audit.results.store import JOURNALS, RunFolder
from audit.threat import Threat
from audit.victims.base import VictimWrapper
from tests.support.contexts import Stubborn, make_context, make_trials
from tests.support.teaching import write_scenes


class Passes:
    """Counts the steps that the twin takes, and presses Ctrl-C after so many."""

    def __init__(self, monkeypatch):
        self.taken, self.kill_at = 0, None
        monkeypatch.setattr(journal, "WRITE_EVERY", 0)
        for owner, name in ((Stepper, "take"), (InfraPatch, "_take")):
            monkeypatch.setattr(owner, name, self._counted(getattr(owner, name)))

    def _counted(self, take):
        def counted(owner, steps):
            if self.kill_at is not None and self.taken >= self.kill_at:
                raise KeyboardInterrupt
            self.taken += len(steps)
            return take(owner, steps)

        return counted

    def during(self, work):
        self.taken, self.kill_at = 0, None
        return work(), self.taken

    def kill(self, at, work):
        self.taken, self.kill_at = 0, at
        with pytest.raises(KeyboardInterrupt):
            work()
        self.kill_at = None


@pytest.fixture
def passes(monkeypatch):
    return Passes(monkeypatch)


@pytest.fixture
def resisting(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("audit.attacks.fast.search.BUDGET", 260)
    context = make_context(tiny("vit"))
    (trial,) = make_trials(context)
    context = replace(context, threat=Threat(0.004), victim=Stubborn(trial.clean))

    def search(attack, journals=tmp_path):
        (done,) = attack(replace(context, journals=journals and JournalFolder(journals))).run([replace(trial)])
        assert not done.error
        return done.last.box, done.last.patched.tobytes(), done.cost, done.updates, done.queries, done.full_recipe

    return search


@pytest.mark.parametrize("attack", [FastAttack, InfraPatch])
def test_only_the_rest_is_searched_and_the_end_is_the_same(resisting, passes, attack):
    whole, steps = passes.during(lambda: resisting(attack, None))
    for _ in range(3):
        passes.kill(steps // 4 + 1, lambda: resisting(attack))
    resumed, rest = passes.during(lambda: resisting(attack))
    assert resumed == whole
    # A start among local steps takes their whole pass again.
    assert steps - 3 * (steps // 4 + 1) <= rest <= steps // 4 + 3


@pytest.mark.parametrize("damage", [lambda content: content[:-5], lambda content: content[:900] + bytes(900)])
def test_a_torn_journal_costs_only_time(resisting, passes, tmp_path, damage):
    whole = resisting(InfraPatch, None)
    passes.kill(100, lambda: resisting(InfraPatch))
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert resisting(InfraPatch) == whole
    assert passes.during(lambda: resisting(InfraPatch)) == (whole, 0)


def test_another_attacks_journal_is_not_used(resisting, passes):
    whole = passes.during(lambda: resisting(InfraPatch, None))
    passes.kill(100, lambda: resisting(FastAttack))
    assert passes.during(lambda: resisting(InfraPatch)) == whole


@pytest.mark.parametrize("options", [{"attack": "infrapatch"}, {"universal": True}])
def test_a_run_keeps_its_unfinished_searches_and_then_removes_them(tiny, passes, tmp_path, options, monkeypatch):
    monkeypatch.setattr("audit.attacks.fast.universal.BUDGET", 60)
    data = write_scenes(tmp_path / "data", 2)

    def run(name):
        folder = api.run(tiny("vit").run_settings(data=data, area=0.002, out=tmp_path / name, **options)).folder
        assert not (folder / JOURNALS).exists()
        return {
            source: (s.status, s.adversarial_png, s.updates) for source, s in RunFolder(folder).read_samples().items()
        }

    whole, steps = passes.during(lambda: run("whole"))
    passes.kill(steps // 2, lambda: run("killed"))
    resumed, rest = passes.during(lambda: run("killed"))
    assert (resumed, rest <= steps // 2 + 5) == (whole, True)


class Interrupted(VictimWrapper):
    """Counts the images that it is sent, and presses Ctrl-C past so many."""

    def __init__(self, victim, at=None):
        super().__init__(victim)
        self.images, self.at = 0, at

    def sent(self, canvases):
        self.images += len(canvases)
        if self.at and self.images > self.at:
            raise KeyboardInterrupt
        return canvases


@pytest.mark.parametrize(("model", "attack"), [("vit", "advic"), ("vit", "advib"), ("llava", "hcb")])
def test_a_structured_search_scores_only_the_candidates_that_are_left(tiny, passes, tmp_path, model, attack):
    context = replace(make_context(tiny(model)), threat=Threat(0.01), batch_size=20)
    (trial,) = make_trials(context)

    def search(victim, journals=None):
        (done,) = ATTACKS[attack].build(replace(context, victim=victim, journals=journals)).run([replace(trial)])
        assert not done.error
        return done.evolved, done.last.patched.tobytes(), done.last.reading, done.cost

    whole = search(uninterrupted := Interrupted(context.victim))
    with pytest.raises(KeyboardInterrupt):
        search(Interrupted(context.victim, at=250), JournalFolder(tmp_path))
    assert search(resumed := Interrupted(context.victim), JournalFolder(tmp_path)) == whole
    assert resumed.images <= uninterrupted.images - 220
