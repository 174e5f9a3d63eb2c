"""An attack's surroundings, for tests that call it directly."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np

from audit import api
from audit.attacks.base import AttackContext, Trial
from audit.results.records import VictimIdentity
from audit.tasks.classification import Classification
from audit.tasks.text import Caption, Vqa
from audit.threat import Threat
from audit.twins.factory import load_twin
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import locate
from audit.victims.base import Expectation
from audit.victims.connections import connect
from audit.victims.embedded import EmbeddedVictim
from tests.support import teaching


def make_context(model, task="vqa", area=teaching.AREA, seed=0, exported=True, **placement):
    twin = load_twin(locate(str(model.folder), model.adapter), **placement)
    identity = VictimIdentity(kind="embedded", model="tiny", version="1")
    victim = EmbeddedVictim(api.export(model.settings).model_folder, identity) if exported else twin
    if isinstance(twin, GenerativeTwin):
        rule = {"vqa": Vqa, "caption": Caption}[task]("giraffe")
    else:
        rule = Classification("giraffe", getattr(twin, "labels", teaching.ANIMALS), query=teaching.queries(twin)[0])
    if exported:
        victim.prepare(expectation(twin, rule.query))
    return AttackContext(twin, victim, rule, Threat(area), seed)


def untaught_context(model, **placement):
    """For comparing gradients. A taught model is so sure that its own is lost in rounding."""
    return make_context(SimpleNamespace(folder=model.folder, adapter=None), exported=False, **placement)


def make_trials(context, count=1):
    rng = np.random.default_rng(3)
    canvases = [context.twin.preprocessing.canvas(teaching.scene(rng, teaching.ANIMALS[n % 2])) for n in range(count)]
    return [Trial(str(n), c, context.victim.ask(c[None], context.task.query)[0]) for n, c in enumerate(canvases)]


class Stubborn:
    """A victim that gives one reply whatever it sees, which no honest model can be made to do on cue."""

    def __init__(self, reply):
        self.reply, self.seen = reply, []

    def ask(self, canvases, query):
        self.seen += list(canvases)
        return [self.reply] * len(canvases)


def served(url, name, twin=None, query=None, **options):
    """A deployment, made ready for the twin's queries."""
    victim = connect(api.Settings.load(model=name, endpoint=url, **options), name)
    if twin:
        victim.prepare(expectation(twin, query or teaching.queries(twin)[0]))
    return closing(victim)


def expectation(twin, query):
    return Expectation(
        query, twin.preprocessing, getattr(twin, "labels", teaching.ANIMALS), twin.checkpoint.system_prompt
    )
