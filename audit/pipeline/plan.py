"""Settling what a run will do, against a twin with no weights. What does not fit the model is refused here."""

from dataclasses import dataclass
from pathlib import Path

from audit.attacks.registry import ATTACKS, AttackSpec
from audit.config.settings import DEFAULT_TARGET, Settings
from audit.data.dataset import Dataset, Item
from audit.errors import require_extra
from audit.files import dated_folder, json_digest
from audit.pipeline.inputs import find_inputs, served_name
from audit.pipeline.selection import check_read_as_before, select_images
from audit.results.comparison import check_comparable
from audit.results.records import RunInfo
from audit.results.store import FinishedRun
from audit.tasks.base import Task
from audit.tasks.classification import TEMPLATES
from audit.threat import PatchSpace
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.placement import Placement, pick_device, pick_placement
from audit.victims.base import Expectation
from audit.victims.connections import Connections
from audit.victims.local_triton.environment import container_advice, find_interpreter
from model_repo.guard import GuardRule
from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class Plan:
    """All that a run will do. It holds no weights."""

    settings: Settings
    """With every default filled in."""
    out: Path
    dataset: Dataset
    checkpoint: Checkpoint
    task: Task
    expectation: Expectation
    parameters: int
    """The model's size."""
    baseline: FinishedRun | None
    guard: GuardRule | None = None
    """What a local export is given. A deployment states its own."""
    audit_settings: Settings | None = None
    """Where the audit has several targets: its settings, of which this plan's are those of one target."""

    @property
    def attack(self) -> AttackSpec:
        return ATTACKS[self.settings.attack]

    def twin_placement(self) -> Placement:
        """The twin's device and precision on this machine, which may be a worker's."""
        return pick_placement(self.settings.device, self.settings.precision, self.attack.tunes_twin)

    @property
    def items_by_chance(self) -> list[Item]:
        """In an order that comes from the seed and their content alone."""
        return sorted(self.dataset.items, key=lambda item: json_digest([self.settings.seed, item.digest]))

    @property
    def images(self) -> dict[str, str | None]:
        return {item.source: item.digest for item in self.dataset.files}


def make_plan(settings: Settings, connections: Connections) -> Plan:
    """Raises `InputError` for whatever does not fit. The quickest tests come first."""
    inputs = find_inputs(settings)
    checkpoint = inputs.checkpoint
    _check_reachable(settings, checkpoint, connections)

    # Importing torch takes seconds.
    from audit.pipeline.guard_rule import guard_rule
    from audit.pipeline.task_setup import task_for
    from audit.twins.factory import meta_twin

    if not settings.workers:
        pick_device(settings.device)
    twin, kind = meta_twin(checkpoint), checkpoint.family.kind
    settings.threat.side(*twin.preprocessing.size)
    settings = settings.with_absolute_paths().model_copy(
        update={
            "task": settings.task_or(checkpoint.family.default_task),
            "target": settings.target or DEFAULT_TARGET,
            "templates": settings.templates or (list(TEMPLATES) if kind == "contrastive" else []),
            "patch_space": _get_patch_space(settings, inputs.started, twin.preprocessing),
            "out": (out := settings.out or dated_folder()),
        }
    )
    dataset = select_images(settings, inputs.started, twin.preprocessing) if settings.unseen else inputs.dataset
    task = task_for(settings, twin, dataset)
    settings = settings.model_copy(
        update={"prompt": task.query.prompt, "max_new_tokens": task.query.max_new_tokens or None}
    )
    expectation = Expectation(task.query, twin.preprocessing, getattr(task, "labels", None), settings.system_prompt)
    if inputs.baseline:
        check_comparable(inputs.baseline.info, settings, expectation.labels)
        check_read_as_before(inputs.baseline, dataset)
    guard, size = guard_rule(settings, twin, task.attacker_answers), twin.parameter_count
    return Plan(settings, out, dataset, checkpoint, task, expectation, size, inputs.baseline, guard)


def _get_patch_space(settings: Settings, started: RunInfo | None, preprocessing: Preprocessing) -> PatchSpace:
    # A model that cuts its own views has no other input than the frame.
    if preprocessing.keeps_source:
        return "frame"
    return (started.settings if started and not settings.patch_space else settings).threat.patch_space


def _check_reachable(settings: Settings, checkpoint: Checkpoint, connections: Connections) -> None:
    # A cluster's machines may have a way to the victim that this one lacks.
    if settings.is_deployment and not settings.ray_address:
        connections.to(settings, served_name(settings, checkpoint))
    elif settings.endpoint and not settings.ray_address:
        with container_advice(settings):
            find_interpreter()
    if settings.workers:
        require_extra("ray", "ray", "--workers")
